"""Write the tables into the docs, each between `<!-- figures: NAME -->` and `<!-- /figures -->`, and draw the chart."""

import re
from collections.abc import Mapping
from pathlib import Path

from chart import draw
from store import Origin, Result
from tables import TABLES

from dflash2.errors import DFlash2Error
from dflash2.util.atomic import write_atomically

PAGES = ("README.md", "docs/speed.md")
CHART = "docs/speed.svg"
NOT_MEASURED = "Not measured."
_NO_CHART = f'<svg xmlns="http://www.w3.org/2000/svg" height="24"><text y="16" fill="gray">{NOT_MEASURED}</text></svg>'
BLOCK = re.compile(r"(<!-- figures: (\S+) -->\n).*?(<!-- /figures -->)", re.DOTALL)


def write_pages(root: Path, results: Mapping[str, Result]) -> None:
    """A table whose parts have no result says so: no figure of an earlier run is left standing."""
    if not results:
        raise DFlash2Error("No part has a saved result, so the docs are left as they are. Measure some first.")
    for page in PAGES:
        write_atomically(root / page, filled((root / page).read_text("utf-8"), results))
    headline = results.get("headline")
    write_atomically(root / CHART, draw(headline.data, headline.origin) if headline else _NO_CHART)


def filled(page: str, results: Mapping[str, Result]) -> str:
    return BLOCK.sub(lambda block: f"{block[1]}{_content(block[2], results) or NOT_MEASURED}\n{block[3]}", page)


def _content(name: str, results: Mapping[str, Result]) -> str:
    if name == "origin":
        return _origins(results)
    if name not in TABLES:
        raise DFlash2Error(f"The docs ask for a table `{name}`. The tables are: origin, {', '.join(TABLES)}.")
    text = TABLES[name]({part: result.data for part, result in results.items()})
    return f"{text} Measured {results['headline'].origin}." if text and name == "summary" else text


def _origins(results: Mapping[str, Result]) -> str:
    origins: list[Origin] = []
    for result in results.values():
        if result.origin not in origins:
            origins.append(result.origin)
    minutes = sum(result.seconds for result in results.values()) / 60
    if len(origins) == 1:
        lines = [f"Every figure was measured {origins[0]}, in {minutes:.0f} minutes."]
    else:
        lines = ["The figures are from more than one run:\n"]
        for origin in origins:
            lines.append(f"- {', '.join(name for name in results if results[name].origin == origin)}: {origin}.")
    if unfinished := [name for name, result in results.items() if not result.complete]:
        lines.append(f"\nThese parts failed after some rounds, and have only those: {', '.join(unfinished)}.")
    return "\n".join(lines)
