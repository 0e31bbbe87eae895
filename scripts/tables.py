"""Write results of `dflash2 bench` into the docs' tables, and draw the chart. docs/speed.md has the commands."""

import argparse
import json
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib import rc_context
from matplotlib.figure import Figure
from numpy.typing import NDArray

Run = dict[str, Any]  # the results of one `bench`, and the `label` from its file's name

PAGES = ("README.md", "docs/speed.md")
CHART = "docs/speed.svg"
RESAMPLES = 10_000
_MARKED = re.compile(r"(<!-- bench: (\S+)(?: as (\S+))? -->\n).*?(<!-- /bench -->)", re.DOTALL)
_ENGINES = {"llama.cpp": "#9aa4af", "dflash2, plain": "#4c8fdd", "dflash2 with its drafter": "#2da44e"}


def rates(run: Run, contender: str) -> NDArray[np.float64]:
    """Tokens a second, prefill included: over all requests, and then over each bootstrap resample of them.

    Every contender gets the same resamples, so ratios are paired.
    """
    own = [each for each in run["requests"] if each["contender"] == contender]
    tokens = np.array([each["tokens"] for each in own])
    seconds = np.array([each["time_to_first_token"] + each["decode_seconds"] for each in own])
    picks = np.vstack([np.arange(len(own)), np.random.default_rng(0).integers(len(own), size=(RESAMPLES, len(own)))])
    return np.asarray(tokens[picks].sum(1) / seconds[picks].sum(1))


def peer(run: Run) -> str | None:
    """The server that was given as --url."""
    last = run["summary"][-1]["contender"]
    return None if last == "auto" else last


def speedup(ours: NDArray[np.float64], theirs: NDArray[np.float64]) -> str:
    ratios = ours / theirs
    return "**{:.2f}x** ({:.2f}\u2013{:.2f})".format(ratios[0], *np.quantile(ratios[1:], [0.025, 0.975]))


def table(rows: Sequence[dict[str, str]]) -> str:
    header, *lines = (f"| {' | '.join(cells)} |" for cells in (rows[0], *(row.values() for row in rows)))
    return "\n".join([header, "|---|" + "---:|" * (len(rows[0]) - 1), *lines])


def headline(runs: Sequence[Run]) -> str:
    rows = []
    for run in runs:
        plain, auto = rates(run, "plain"), rates(run, "auto")
        row = {"Model": run["label"], "Tokens/s": f"{auto[0]:.1f}", "Over our plain decoding": speedup(auto, plain)}
        if server := peer(run):
            row["Over llama.cpp"] = speedup(auto, rates(run, server))
        total = [each for each in run["summary"] if each["contender"] == "auto"][-1]
        rows.append(row | {"Equal to plain": f"{total['equal']} of {total['requests']}"})
    return table(rows)


def concurrency(runs: Sequence[Run]) -> str:
    def levels(run: Run) -> dict[str, str]:
        own = (row for row in run["concurrency"] if row["contender"] == "auto")
        return {str(row["concurrency"]): f"{row['speedup']:.2f}x" for row in own}

    return table([{"Requests at once": run["label"]} | levels(run) for run in runs])


TABLES: dict[str, Callable[[Sequence[Run]], str]] = {"headline": headline, "concurrency": concurrency}


def draw_chart(runs: Sequence[Run], path: Path) -> None:
    """Without a background, and in colours that show on light and dark pages alike."""
    ink = dict.fromkeys(["text.color", "xtick.color", "axes.edgecolor"], "#768390")
    style: Any = {"svg.fonttype": "none", "svg.hashsalt": "dflash2", "font.size": 11} | ink
    with rc_context(style):
        figure = Figure((8.4, 2.8), layout="constrained")
        axes = figure.subplots()
        for index, (name, colour) in enumerate(_ENGINES.items()):
            heights = [rates(run, (peer(run) or "", "plain", "auto")[index])[0] for run in runs]
            bars = axes.bar(np.arange(len(runs)) + 0.27 * (index - 1), heights, 0.25, color=colour, label=name)
            axes.bar_label(bars, fmt="{:.0f}", padding=2, fontsize=10)
        axes.set_title("Tokens a second at Q4_K_M, prefill included", loc="left", fontweight="bold", pad=28)
        axes.legend(ncols=3, frameon=False, loc="lower left", bbox_to_anchor=(0, 1), borderaxespad=0)
        axes.set(xticks=range(len(runs)), xticklabels=[run["label"] for run in runs], yticks=[])
        axes.margins(y=0.12)
        axes.spines[["left", "top", "right"]].set_visible(False)
        figure.savefig(path, format="svg", transparent=True, metadata={"Date": None, "Creator": None})


def write_pages(root: Path, results: Path) -> None:
    """`<!-- bench: NAME as TABLE -->` is filled from `results`/NAME/LABEL.json. With no such file it is left alone."""

    def runs(name: str) -> list[Run]:
        paths = sorted((results / name).glob("*.json"), key=lambda path: path.stat().st_mtime)
        return [json.loads(path.read_bytes()) | {"label": path.stem} for path in paths]

    def filled(marked: re.Match[str]) -> str:
        own = runs(marked[2])
        return f"{marked[1]}{TABLES[marked[3] or marked[2]](own)}\n{marked[4]}" if own else marked[0]

    for page in PAGES:
        (root / page).write_text(_MARKED.sub(filled, (root / page).read_text("utf-8")), "utf-8")
    if headlines := runs("headline"):
        draw_chart(headlines, root / CHART)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path, help="a folder with a subfolder of results for each table")
    write_pages(Path(__file__).parents[1], parser.parse_args().results)
