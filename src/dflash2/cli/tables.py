"""Print the results of a benchmark or an analysis."""

from collections.abc import Iterable, Sequence

from rich import box
from rich.console import Console
from rich.table import Table

from dflash2.measure.analysis.diagnosis import Results
from dflash2.measure.analysis.sections import sections
from dflash2.util.terminal import printable

_LEGEND = """\
Tokens/s and speedup leave out prefill; the total includes it. Below 1.00x is a slowdown.
Tokens/pass is the acceptance length, with the target's own token: the mean over requests, then pooled over all passes.
Loops: replies in which over 30% of the 8-grams are repeats. They inflate the speedup."""
_SHOWN_PROMPTS = 8


class _Printer:
    """Names, prompts and replies come from files and servers, so neither markup nor escape codes take effect."""

    def __init__(self) -> None:
        self._console = Console(markup=False, emoji=False, highlight=False, width=140)

    def line(self, text: str, *, bold: bool = False, wrap: bool = False) -> None:
        self._console.print(printable(text), style="bold" if bold else None, soft_wrap=not wrap)

    def table(self, headings: Sequence[str], rows: Iterable[Sequence[str]], labels: int = 0) -> None:
        """The first `labels` columns are aligned left, and the others right."""
        table = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
        for index, heading in enumerate(headings):
            table.add_column(heading, justify="left" if index < labels else "right", overflow="fold")
        for row in rows:
            table.add_row(*map(printable, row))
        self._console.print(table)


def print_analysis(results: Results) -> None:
    printer = _Printer()
    _print_heading(printer, results)
    for key, title, note, headings, rows, labels, _ in sections(results):
        shown = rows[:_SHOWN_PROMPTS] if key == "by_prompt" else rows
        printer.line(f"\n{title}", bold=True)
        printer.line(note + (f" The report has all {len(rows)}." if shown != rows else ""), wrap=True)
        printer.table(headings, shown, labels)
    for finding in results["diagnosis"]:
        printer.line(f"\nDiagnosis: {finding['cause']}", bold=True)
        printer.line(f"{finding['evidence']}\nNext: {finding['next_step']}")


def print_results(results: Results) -> None:
    printer = _Printer()
    _print_heading(printer, results)
    if rows := results["summary"]:
        headings = ["Set", "Run", "Tokens/s", "Speedup", "Without\nloops", "Tokens\n/pass", "Pooled"]
        headings += ["First\ntoken", "Total", "Total\nspeedup", "Equal", "Loops"]
        printer.table(headings, map(_summary_cells, rows), labels=2)
        printer.line(_LEGEND)
    if rows := results["concurrency"]:
        headings = ["Concurrency", "Run", "Throughput,\ntokens/s", "Speedup", "Tokens/s\na request", "Total"]
        headings += ["Cached\ntokens", "Equal"]
        printer.table(headings, map(_throughput_cells, rows), labels=2)
        if any(row["cached_tokens"] for row in rows):
            printer.line("Cached tokens inflate a server's throughput. Turn its prefix cache off (ours: --max-idle 0).")
    if rows := results["replay"]:
        headings = ["Turn", "Run", "Cached\ntokens", "First\ntoken", "Against\nturn 1", "Tokens/s", "Equal"]
        printer.table(headings, map(_turn_cells, rows), labels=2)
    if divergence := results["distance"]:
        reference = "the dequantised weights in float32" if results["quantised"] else "the stored weights in float32"
        printer.line(
            f"Against {reference}, over {divergence['tokens']:,} tokens: "
            f"KL divergence {divergence['kl_divergence']:.2g}, "
            f"the same top token {divergence['top_token_agreement']:.1%} of the time."
        )
    if rows := results["pass_costs"]:
        limits = ["The machine's\nlimit", "Against\nthe limit"] if rows[0]["limit"] else []
        printer.table(["Tokens in a pass", "Time", "Against one", *limits], map(_pass_cells, rows))
    if rows := results["prefill_costs"]:
        printer.table(["Prompt tokens", "Prefill", "Tokens/s", "Added memory"], map(_prefill_cells, rows))
    _print_memory(printer, results["memory"])
    _print_differences(printer, results)
    if results["summary"]:
        printer.line(_verdict(results["summary"]), bold=True, wrap=True)


def _verdict(summary: list[Results]) -> str:
    """By the rows for all sets together, which come last."""
    overall = [row for row in summary if row["dataset"] == summary[-1]["dataset"] and row["total_speedup"]]
    best = max(
        (row for row in overall if row["contender"] != "plain"), key=lambda row: row["total_speedup"], default=None
    )
    if not best:
        return "Only plain decoding was measured."
    return (
        f"With prefill counted, {best['contender']} ran at {best['total_speedup']:.2f}x the speed of plain decoding, "
        f"and {best['equal']} of its {best['requests']} replies were the same."
    )


def count_faults(results: Results) -> int:
    """The replies that differ from plain decoding's by more than rounding."""
    return len(_differing(results, "fault")) + sum(row["faults"] for row in results["concurrency"])


def _print_heading(printer: _Printer, results: Results) -> None:
    machine = results["machine"]
    revision = f" at {results['revision']}" if results["revision"] else ""
    effort = f", reasoning effort: {results['reasoning_effort']}" if results["reasoning_effort"] else ""
    printer.line(f"{results['model']}{revision}, drafter: {results['draft'] or 'none'}{effort}")
    printer.line(
        f"{machine['processor']}, threads: {machine['threads']}, {machine['device']}, {results['kernels']} kernels"
        + (", int8 weights" if results["weights"] == "int8" else "")
    )


def _print_memory(printer: _Printer, memory: Results) -> None:
    device = f"; {_megabytes(memory['device_peak_bytes'])} on the device" if memory["device_peak_bytes"] else ""
    printer.line(
        f"Peak memory: {_megabytes(memory['peak_bytes'])} for the whole run, "
        f"of which {_megabytes(memory['libraries_bytes'])} are Python and its libraries{device}"
    )


def _print_differences(printer: _Printer, results: Results) -> None:
    for request in _differing(results, "rounding", "fault"):
        difference = request["difference"]
        printer.line(
            f"{request['dataset']}, prompt {request['prompt'] + 1}: {request['contender']} differs from plain at token "
            f"{difference['position']}, with a logit gap of {_figure(difference['gap'], '.2g')}: {difference['kind']}"
        )
    if _differing(results, "text", "draw"):
        printer.line(
            "Another engine rounds differently, and rejection sampling draws differently: neither need equal plain."
        )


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


def _throughput_cells(row: Results) -> list[str]:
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


def _pass_cells(row: Results) -> list[str]:
    limit = [f"{row['limit'] * 1000:.1f} ms", f"{row['seconds'] / row['limit']:.2f}x"] if row["limit"] else []
    return [str(row["tokens"]), f"{row['seconds'] * 1000:.1f} ms", f"{row['relative']:.2f}x", *limit]


def _prefill_cells(row: Results) -> list[str]:
    return [
        f"{row['tokens']:,}",
        f"{row['seconds']:.2f} s",
        f"{row['tokens'] / row['seconds']:.0f}",
        _megabytes(row["added_bytes"]),
    ]


def _figure(value: float | None, style: str, unit: str = "") -> str:
    return "-" if value is None else f"{value:{style}}{unit}"


def _megabytes(size: int | None) -> str:
    return _figure(size and size / 1e6, ",.0f", " MB")
