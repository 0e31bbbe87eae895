"""The results of a benchmark or an analysis, for reading."""

from collections.abc import Iterable, Sequence

from rich import box
from rich.console import Console
from rich.table import Table

from dflash2.analysis.diagnosis import Results
from dflash2.analysis.sections import sections

_LEGEND = """\
Tokens/s and speedup leave out prefill; the total includes it. Below 1.00x is a slowdown.
Tokens/pass counts the target's own token: the mean over requests, then all tokens over all passes.
Loops: replies in which over 30% of the 8-token phrases repeat. They flatter speculation."""
_SHOWN_PROMPTS = 8


def print_analysis(results: Results) -> None:
    console = _open(results)
    for key, title, note, headings, rows, labels in sections(results):
        shown = rows[:_SHOWN_PROMPTS] if key == "by_prompt" else rows
        console.print(f"\n{title}", style="bold")
        console.print(note + (f" The report has all {len(rows)}." if shown != rows else ""))
        console.print(_table(headings, shown, labels), end="")
    for finding in results["diagnosis"]:
        console.print(f"\nDiagnosis: {finding['cause']}", style="bold")
        console.print(finding["evidence"], f"Next: {finding['next_step']}", sep="\n", soft_wrap=True)


def print_results(results: Results) -> None:
    console, memory = _open(results), results["memory"]
    if results["summary"]:
        headings = ["Set", "Run", "Tokens/s", "Speedup", "Without\nloops", "Tokens\n/pass", "Pooled"]
        headings += ["First\ntoken", "Total", "Total\nspeedup", "Equal", "Loops"]
        console.print(_table(headings, map(_summary_cells, results["summary"]), labels=2))
        console.print(_LEGEND)
    if results["concurrency"]:
        headings = [
            "At once",
            "Run",
            "Tokens/s\nin all",
            "Speedup",
            "Tokens/s\neach",
            "Total",
            "Cached\ntokens",
            "Equal",
        ]
        console.print(_table(headings, map(_load_cells, results["concurrency"]), labels=2))
        if any(row["cached_tokens"] for row in results["concurrency"]):
            console.print("Cached tokens flatter the server. Turn its prompt cache off (ours: --max-idle 0).")
    if results["replay"]:
        headings = ["Turn", "Run", "Cached\ntokens", "First\ntoken", "Against\nturn 1", "Tokens/s", "Equal"]
        console.print(_table(headings, map(_turn_cells, results["replay"]), labels=2))
    if far := results["distance"]:
        console.print(
            f"Against the stored weights, over {far['tokens']:,} tokens: KL divergence {far['kl_divergence']:.4f}, "
            f"the same top token {far['top_token_agreement']:.1%} of the time."
        )
    if costs := results["pass_costs"]:
        rows = [[str(c["tokens"]), f"{c['seconds'] * 1000:.1f} ms", f"{c['relative']:.2f}x"] for c in costs]
        console.print(_table(["Tokens in a pass", "Time", "Against one"], rows))
    if costs := results["prefill_costs"]:
        rows = [
            [
                f"{c['tokens']:,}",
                f"{c['seconds']:.2f} s",
                f"{c['tokens'] / c['seconds']:.0f}",
                _megabytes(c["added_bytes"]),
            ]
            for c in costs
        ]
        console.print(_table(["Prompt tokens", "Prefill", "Tokens/s", "Added memory"], rows))
    device = f"; {_megabytes(memory['device_peak_bytes'])} on the device" if memory["device_peak_bytes"] else ""
    console.print(
        f"Peak memory: {_megabytes(memory['peak_bytes'])} for the whole run, "
        f"of which {_megabytes(memory['libraries_bytes'])} are Python and its libraries{device}"
    )
    for request in _differing(results, "rounding", "fault"):
        found = request["difference"]
        console.print(
            f"{request['dataset']}, prompt {request['prompt'] + 1}: {request['contender']} leaves plain at token "
            f"{found['position']}, with a logit gap of {_figure(found['gap'], '.2g')}: {found['kind']}"
        )
    if _differing(results, "text", "draw"):
        console.print(
            "Another engine rounds differently, and rejection sampling draws differently: neither need equal plain."
        )


def faults(results: Results) -> int:
    return len(_differing(results, "fault")) + sum(row["faults"] for row in results["concurrency"])


def _open(results: Results) -> Console:
    """A console, with a heading that says what ran where."""
    console = Console(markup=False, emoji=False, highlight=False, width=140)  # names are users' text
    machine = results["machine"]
    console.print(f"{results['model']}, drafter: {results['draft'] or 'none'}", soft_wrap=True)
    console.print(
        f"{machine['processor']}, threads: {machine['threads']}, {machine['device']}, {results['kernels']} kernels"
        + (", int8 weights" if results["weights"] == "int8" else "")
    )
    return console


def _differing(results: Results, *kinds: str) -> list[Results]:
    return [each for each in results["requests"] if each["difference"] and each["difference"]["kind"] in kinds]


def _summary_cells(row: Results) -> list[str]:
    return [
        row["dataset"],
        row["contender"],
        _figure(row["tokens_per_second"], ".1f"),
        _figure(row["speedup"], ".2f", "x"),
        _figure(row["speedup_without_loops"], ".2f", "x"),
        _figure(row["acceptance_length"], ".2f"),
        _figure(row["acceptance_length_pooled"], ".2f"),
        f"{row['time_to_first_token'] * 1000:.0f} ms",
        f"{row['total_seconds']:.1f} s",
        _figure(row["total_speedup"], ".2f", "x"),
        f"{row['equal']}/{row['requests']}",
        str(row["looping"]),
    ]


def _load_cells(row: Results) -> list[str]:
    return [
        str(row["concurrency"]),
        row["contender"],
        f"{row['tokens_per_second']:.1f}",
        f"{row['speedup']:.2f}x",
        _figure(row["tokens_per_second_each"], ".1f"),
        f"{row['seconds']:.1f} s",
        f"{row['cached_tokens']:,}",
        f"{row['equal']}/{row['requests']}",
    ]


def _turn_cells(row: Results) -> list[str]:
    return [
        str(row["turn"] + 1),
        row["contender"],
        f"{row['cached_tokens']:,}",
        f"{row['time_to_first_token'] * 1000:,.0f} ms",
        f"{row['against_cold']:.3f}x",
        _figure(row["tokens_per_second"], ".1f"),
        "yes" if row["equal"] else "no",
    ]


def _table(headings: Sequence[str], rows: Iterable[Sequence[str]], labels: int = 0) -> Table:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for index, heading in enumerate(headings):
        table.add_column(heading, justify="left" if index < labels else "right", overflow="fold")
    for row in rows:
        table.add_row(*row)
    return table


def _figure(value: float | None, style: str, unit: str = "") -> str:
    return "-" if value is None else f"{value:{style}}{unit}"


def _megabytes(size: int | None) -> str:
    return _figure(size and size / 1e6, ",.0f", " MB")
