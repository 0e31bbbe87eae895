"""The tables of the docs, in Markdown, from the parts' saved data. One whose parts are all missing is empty."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from statistics import fmean
from typing import Any

from decoding import STORED, Requests, summary
from experts import DATASET
from headline import PEER
from inputs import EXPERTS, SIZES
from passes import CONTEXT, LONG_CONTEXT, OURS, PREFILL, WIDTHS

from dflash2.measure.bench.summary import ALL, Row

Data = Mapping[str, Any]  # by part

SETS = {"gsm8k": "GSM8K", "math500": "MATH-500", "humaneval": "HumanEval", "mbpp": "MBPP", "mt-bench": "MT-Bench"}
_SETS_AND_ALL = SETS | {ALL: "**All**"}
_LARGE_MODELS = {
    "muse-glimmer-30b": "Muse Glimmer 30B",
    EXPERTS: "Qwen3-30B-A3B",
    "qwen3.8-27b": "Qwen3.8-27B",
}


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [f"| {' | '.join(map(str, row))} |" for row in rows]
    return "\n".join([f"| {' | '.join(header)} |", "|---|" + "---:|" * (len(header) - 1), *lines]) if lines else ""


def _number(value: float | None) -> str:
    """To three significant digits, or whole."""
    if not value:
        return "–"  # noqa: RUF001
    return f"{value:,.0f}" if value >= 99.95 else f"{value:#.3g}"


def _times(ratio: float | None) -> str:
    return f"{ratio:.2f}x" if ratio else _number(None)


def _speedups(row: Row) -> str:
    return f"**{_times(row.speedup)}** ({_times(row.speedup_without_loops)})"


def _of(count: int, row: Row) -> str:
    return f"{count} of {row.requests}"


def readme_summary(data: Data) -> str:
    if "headline" not in data:
        return ""
    requests = data["headline"]["requests"]
    engines = {"plain": "dflash2, plain decoding", "auto": "**dflash2 with its drafter**"}
    baseline = "plain"
    if "fastest" in data["headline"]:
        engines = {PEER: "llama.cpp at its fastest setting"} | engines
        baseline = PEER
    rows = {client: summary(requests, client, baseline)[ALL] for client in engines}
    cells = [
        [engines[client], _number(row.tokens_per_second), _times(row.speedup), _times(row.speedup_without_loops)]
        for client, row in rows.items()
    ]
    auto = rows["auto"]
    return (
        table(["SmolLM2-1.7B, Q4_K_M", "Tokens/s", "Speedup", "Without looping replies"], cells)
        + f"\n\n{_of(auto.equal, auto)} speculative replies equalled plain decoding's, token for token."
    )


def headline(data: Data) -> str:
    if "headline" not in data:
        return ""
    run = data["headline"]
    plain, auto = (summary(run["requests"], client) for client in ("plain", "auto"))
    header = ["Set", "Requests", "Plain, tokens/s", "`auto`, tokens/s", "Tokens a pass", "Against plain"]
    rows = {
        key: [
            name,
            plain[key].requests,
            _number(plain[key].tokens_per_second),
            _number(auto[key].tokens_per_second),
            _number(auto[key].acceptance_length),
            _speedups(auto[key]),
        ]
        for key, name in _SETS_AND_ALL.items()
    }
    notes = [
        f"{_of(auto[ALL].equal, auto[ALL])} replies of `auto` equalled plain decoding's, and {plain[ALL].looping} loop."
    ]
    if "fastest" in run:
        peer = summary(run["requests"], PEER)
        against = summary(run["requests"], "auto", PEER)
        header += ["llama.cpp, tokens/s", "Against llama.cpp"]
        for key, row in rows.items():
            row += [_number(peer[key].tokens_per_second), _speedups(against[key])]
        trial = [
            [f"**{name}**" if name == run["fastest"] else name, _number(rate)] for name, rate in run["trial"].items()
        ]
        notes[0] += f" {peer[ALL].equal} of llama.cpp's have the same text as ours, and {peer[ALL].looping} loop."
        notes[0] += f" It was faster with flash attention {run['flash_attention']}."
        notes.append(table(["llama-server in the trial", "Tokens/s"], trial))
    return "\n\n".join([table(header, rows.values()), *notes])


def acceptance(data: Data) -> str:
    rows = []
    for size in SIZES:
        if replies := data.get(f"acceptance-{size}"):
            name = f"SmolLM2-{size}" + (", Q4_K_M" if size == "1.7B" else "")
            rows.append(_acceptance_row(f"**{name}**", replies))
            rows.append(_acceptance_row("Without loops", [reply for reply in replies if not reply["loops"]]))
    return table(["Target", *SETS.values(), "Mean of the sets", "Mean of the requests", "Requests"], rows)


def _acceptance_row(name: str, replies: Sequence[Mapping[str, Any]]) -> list[object]:
    by_set = [[reply["acceptance_length"] for reply in replies if reply["dataset"] == key] for key in SETS]
    means = [fmean(lengths) if lengths else 0 for lengths in by_set]
    overall = [fmean(means) if all(means) else 0, fmean([reply["acceptance_length"] for reply in replies] or [0])]
    return [name, *map(_number, means + overall), len(replies)]


def _auto_against_plain(first: str, cases: Iterable[tuple[str, Requests | None, str]]) -> str:
    """Each case has a name, its requests if they were measured, and the set among them."""
    rows = []
    for name, requests, key in cases:
        if requests:
            plain, auto = (summary(requests, client)[key] for client in ("plain", "auto"))
            rates = map(_number, [plain.tokens_per_second, auto.tokens_per_second, auto.acceptance_length])
            rows.append([name, *rates, _speedups(auto), _of(auto.equal, auto), plain.looping])
    return table([first, "Plain, tokens/s", "`auto`, tokens/s", "Tokens a pass", "Speedup", "Equal", "Loops"], rows)


def decoding(data: Data) -> str:
    return _auto_against_plain("Target", [(f"SmolLM2-{size}", data.get(f"decoding-{size}"), ALL) for size in SIZES])


def special_cases(data: Data) -> str:
    cases = [(f"Temperature {each}", data.get(f"temperature-{each}"), ALL) for each in (0.7, 1.5)]
    cases.append(("An edited copy of a file", data.get("special-cases"), "edits"))
    cases.append(("Other languages", data.get("special-cases"), "languages"))
    return _auto_against_plain("Case", cases)


def strategies(data: Data) -> str:
    rows = []
    if requests := data.get("decoding-135M"):
        for name in ("lookup", "chain", "tree", "auto"):
            by_set = summary(requests, name)
            overall = by_set[ALL]
            cells = [*(_times(by_set[key].speedup) for key in SETS), _speedups(overall)]
            rows.append([f"`{name}`", *cells, _number(overall.acceptance_length), _of(overall.equal, overall)])
    return table(["Strategy", *_SETS_AND_ALL.values(), "Tokens a pass", "Equal"], rows)


def _costs(columns: Mapping[str, Mapping[str, Mapping[str, float]]]) -> str:
    """A cell has our figure, llama.cpp's, and for a speed the ratio."""

    def cell(engines: Mapping[str, Mapping[str, float]], key: str, unit: float) -> str:
        ours = engines[OURS][key]
        if not (theirs := engines[PEER].get(key)):
            return f"{ours:.0f}" if key in ("layers", "timings") else _number(ours / unit)
        ratio = "" if key in ("load", "memory") else f" (**{_times(theirs / ours)}**)"
        return f"{_number(ours / unit)}, {_number(theirs / unit)}{ratio}"

    rows = [[name, *(cell(engines, *figure) for engines in columns.values())] for name, figure in _COSTS.items()]
    return table(["", *columns], rows) if columns else ""


_COSTS = {  # each row's figure and its unit
    "Plain decoding, ms a token": ("decode", 1e-3),
    f"Prefill of {PREFILL} tokens, ms a token": ("prefill", 1e-3),
    **{f"A pass of {width} tokens, ms": (f"pass {width}", 1e-3) for width in WIDTHS},
    "Load, s": ("load", 1),
    "Peak memory, GB": ("memory", 1e9),
    "The file, GB": ("file", 1e9),
    "Layers": ("layers", 1),
    "Timings of each speed": ("timings", 1),
}


def gguf(data: Data) -> str:
    return _costs({"SmolLM2-1.7B": data["gguf"]} if "gguf" in data else {})


def large_models(data: Data) -> str:
    columns = {name: data[part] for part, name in _LARGE_MODELS.items() if part in data}
    return _costs(columns)


def experts(data: Data) -> str:
    return _auto_against_plain("Random weights", [(_LARGE_MODELS[EXPERTS], data.get("experts"), DATASET)])


def mlx(data: Data) -> str:
    if not (run := data.get("mlx")):
        return ""
    cells = [_number(run["mlx"]), _number(run["chain"]), _times(run["ratio"]), run["tokens"]]
    return table(
        ["Tokens a pass", "In the MLX loop", "Our `chain`", "Ratio", "Tokens", "Equal"],
        [[f"MLX {run['versions']['mlx']}", *cells, f"{run['equal_replies']} of {run['prompts']}"]],
    )


def long_context(data: Data) -> str:
    rows = [
        [name, *(_number(1 / each[key]) for key in ("prefill", "short", "long")), f"{each['short'] / each['long']:.0%}"]
        for name, each in data.get("long-context", {}).items()
    ]
    header = [f"Prefill of {LONG_CONTEXT:,} tokens", f"Decoding behind {CONTEXT}", f"Behind {LONG_CONTEXT:,}"]
    return table(["Tokens/s", *header, "Speed kept"], rows)


def divergence(data: Data) -> str:
    rows = [
        [name, f"{each['kl_divergence']:.4f}", f"{each['top_token_agreement']:.1%}", each["tokens"]]
        for name, each in data.get("divergence", {}).items()
    ]
    return table(["", "KL divergence", "The same top token", "Tokens"], rows)


def int8(data: Data) -> str:
    if "int8" not in data:
        return ""
    names = {STORED: "bfloat16, plain", "plain": "int8, plain", "auto": "int8, `auto`"}
    rows = {name: summary(data["int8"]["requests"], client, STORED)[ALL] for client, name in names.items()}
    cells = [[name, _number(row.tokens_per_second), _speedups(row), row.requests] for name, row in rows.items()]
    error = data["int8"]["divergence"]
    return (
        f"{table(['', 'Tokens/s', 'Speedup', 'Requests'], cells)}\n\n"
        f"Over {error['tokens']:,} tokens of replies, the KL divergence from bfloat16 is {error['kl_divergence']:.4f}, "
        f"and {error['top_token_agreement']:.1%} have the same top token."
    )


def concurrency(data: Data) -> str:
    saved = data.get("concurrency", [])
    rows = [
        [
            auto["concurrency"],
            _number(plain["tokens_per_second"]),
            _number(auto["tokens_per_second"]),
            _times(auto["speedup"]),
            f"{auto['equal']} of {auto['requests']}",
        ]
        for plain, auto in zip(saved[::2], saved[1::2], strict=True)
    ]
    return table(["Requests at once", "Plain, tokens/s", "`auto`, tokens/s", "Speedup", "Equal"], rows)


def prefix_caching(data: Data) -> str:
    rows = [
        [name, f"{stats['prompt_tokens']:,}", f"{stats['cached_tokens']:,}", f"{stats['time_to_first_token']:.2f}"]
        for name, stats in data.get("prefix-caching", {}).items()
    ]
    return table(["Request", "Prompt tokens", "Cached", "First token, s"], rows)


TABLES: dict[str, Callable[[Data], str]] = {
    "summary": readme_summary,
    "headline": headline,
    "acceptance": acceptance,
    "decoding": decoding,
    "strategies": strategies,
    "special-cases": special_cases,
    "large-models": large_models,
    "experts": experts,
    "gguf": gguf,
    "divergence": divergence,
    "int8": int8,
    "long-context": long_context,
    "concurrency": concurrency,
    "prefix-caching": prefix_caching,
    "mlx": mlx,
}
