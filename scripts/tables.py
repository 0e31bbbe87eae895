"""Write results of `dflash2 bench` into the docs' tables, and draw the chart. docs/speed.md has the commands."""

import argparse
import json
import re
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

from matplotlib import rc_context
from matplotlib.figure import Figure

Run = dict[str, Any]  # the results of one `bench`, and the `label` from its file's name

PAGES = ("README.md", "docs/speed.md")
CHART = "docs/speed.svg"
SETS = {"gsm8k": "GSM8K", "math500": "MATH-500", "humaneval": "HumanEval", "mbpp": "MBPP", "mt-bench": "MT-Bench"}
_MARKED = re.compile(r"(<!-- bench: (\S+)(?: as (\S+))? -->\n).*?(<!-- /bench -->)", re.DOTALL)
_ENGINES = {"llama.cpp": "#9aa4af", "dflash2, plain": "#4c8fdd", "dflash2 with its drafter": "#2da44e"}


def rows_of(run: Run, contender: str) -> dict[str, Run]:
    """By the title of each set, with the row for all of them last. The contender "peer" is the one given as --url."""
    if contender == "peer":
        contender = run["summary"][-1]["contender"]
    own = [row for row in run["summary"] if row["contender"] == contender]
    return {SETS.get(row["dataset"], "All" if row["dataset"] == "all" else row["dataset"]): row for row in own}


def overall(run: Run, contender: str) -> Run:
    return list(rows_of(run, contender).values())[-1]


def speedup(row: Run) -> str:
    without_loops = f" ({row['speedup_without_loops']:.2f}x)" if row["speedup_without_loops"] else ""
    return f"**{row['speedup']:.2f}x**{without_loops}"


def equal(row: Run) -> str:
    return f"{row['equal']} of {row['requests']}"


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    def cell(value: object) -> str:
        if not isinstance(value, float):
            return str(value)
        return f"{value:,.0f}" if value >= 99.95 else f"{value:#.3g}"

    lines = [f"| {' | '.join(map(cell, row))} |" for row in (header, *rows)]
    return "\n".join([lines[0], "|---|" + "---:|" * (len(header) - 1), *lines[1:]])


def engines(runs: Sequence[Run]) -> str:
    rates = [overall(runs[0], each)["tokens_per_second"] for each in ("peer", "plain", "auto")]
    rows = [[name, rate, f"{rate / rates[0]:.2f}x"] for name, rate in zip(_ENGINES, rates, strict=True)]
    return table([runs[0]["label"], "Tokens/s", "Speedup"], rows)


def headline(runs: Sequence[Run]) -> str:
    plain, auto, peer = (rows_of(runs[0], each) for each in ("plain", "auto", "peer"))
    rows = []
    for name, row in auto.items():
        ours, theirs = row["tokens_per_second"], peer[name]["tokens_per_second"]
        against_plain = [plain[name]["tokens_per_second"], ours, row["acceptance_length"], speedup(row)]
        rows.append([name, row["requests"], *against_plain, theirs, f"**{ours / theirs:.2f}x**"])
    header = ["Set", "Requests", "Plain, tokens/s", "`auto`, tokens/s", "Tokens a pass", "Against plain"]
    return table([*header, "llama.cpp, tokens/s", "Against llama.cpp"], rows)


def acceptance(runs: Sequence[Run]) -> str:
    header = ["Target", *rows_of(runs[0], "chain"), "Requests"]
    chains = {run["label"]: list(rows_of(run, "chain").values()) for run in runs}
    rows = ([name, *(row["acceptance_length"] for row in own), own[-1]["requests"]] for name, own in chains.items())
    return table(header, rows)


def decoding(runs: Sequence[Run]) -> str:
    rows = []
    for run in runs:
        plain, auto = overall(run, "plain"), overall(run, "auto")
        rates = plain["tokens_per_second"], auto["tokens_per_second"], auto["acceptance_length"]
        rows.append([run["label"], *rates, speedup(auto), equal(auto), plain["looping"]])
    return table(["", "Plain, tokens/s", "`auto`, tokens/s", "Tokens a pass", "Speedup", "Equal", "Loops"], rows)


def strategies(runs: Sequence[Run]) -> str:
    rows = []
    for name in ("lookup", "chain", "tree", "auto"):
        *by_set, total = rows_of(runs[0], name).values()
        speedups = [*(f"{row['speedup']:.2f}x" for row in by_set), speedup(total)]
        rows.append([f"`{name}`", *speedups, total["acceptance_length"], equal(total)])
    return table(["Strategy", *rows_of(runs[0], "auto"), "Tokens a pass", "Equal"], rows)


def concurrency(runs: Sequence[Run]) -> str:
    levels = runs[0]["concurrency"]
    rows = (
        [row["concurrency"], plain["tokens_per_second"], row["tokens_per_second"], f"{row['speedup']:.2f}x", equal(row)]
        for plain, row in zip(levels[::2], levels[1::2], strict=True)
    )
    return table(["Requests at once", "Plain, tokens/s", "`auto`, tokens/s", "Speedup", "Equal"], rows)


TABLES: dict[str, Callable[[Sequence[Run]], str]] = {
    each.__name__: each for each in (engines, headline, acceptance, decoding, strategies, concurrency)
}


def draw_chart(run: Run, path: Path) -> None:
    """Without a background, and in colours that show on light and dark pages alike."""
    ink = dict.fromkeys(["text.color", "xtick.color", "axes.edgecolor"], "#768390")
    style: Any = {"svg.fonttype": "none", "svg.hashsalt": "dflash2", "font.size": 11} | ink
    with rc_context(style):
        figure = Figure((8.4, 3.6), layout="constrained")
        axes = figure.subplots()
        for shift, contender, (name, colour) in zip(
            (-1, 0, 1), ("peer", "plain", "auto"), _ENGINES.items(), strict=True
        ):
            rows = rows_of(run, contender)
            rates = [row["tokens_per_second"] for row in rows.values()]
            bars = axes.bar([at + 0.27 * shift for at in range(len(rows))], rates, 0.25, color=colour, label=name)
            axes.bar_label(bars, fmt="{:.0f}", padding=2, fontsize=10)
        axes.set_title(f"{run['label']}: tokens a second", loc="left", fontweight="bold", pad=28)
        axes.legend(ncols=3, frameon=False, loc="lower left", bbox_to_anchor=(0, 1), borderaxespad=0)
        axes.set(xticks=range(len(rows)), xticklabels=list(rows), yticks=[])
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
    for run in runs("headline"):
        draw_chart(run, root / CHART)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path, help="a folder with a subfolder of results for each table")
    write_pages(Path(__file__).parents[1], parser.parse_args().results)
