"""An analysis's tables, the same for the terminal and for the report."""

from collections.abc import Container, Iterator
from statistics import fmean
from typing import NamedTuple

from dflash2.measure.analysis.diagnosis import Results
from dflash2.measure.analysis.recall import RULES

_STEP_PARTS = ("drafting", "target", "rest")


class Section(NamedTuple):
    key: str  # where the results hold these figures
    title: str
    note: str
    headings: list[str]
    rows: list[list[str]]
    labels: int = 1  # the leading columns that hold text
    minor: Container[int] = ()  # the columns that a narrow screen leaves out


def sections(results: Results) -> Iterator[Section]:
    k = results["candidates"]
    sets = results["by_set"]
    yield Section(
        "by_set",
        "Acceptance",
        "The acceptance length (tokens a pass) of strategy chain, as a mean over requests: with each position's top "
        f"token, with the selector's choice, and with a perfect choice among the {k} candidates. Recall on new text is "
        "how often the first draft token is accepted where it could not be copied from earlier text.",
        ["Set", "Requests", "Top tokens", "Selector", "Perfect", "Recall on new text"],
        [
            [row["dataset"], str(row["requests"]), *(f"{row[rule]:.2f}" for rule in RULES), _new_text(row)]
            for row in (sets if len(sets) == 1 else [*sets, results["overall"] | {"dataset": "all"}])
        ],
        minor=(1, 2),
    )
    yield Section(
        "by_position",
        "Recall by draft position",
        "The acceptance rate at each position, given that the draft tokens before it were accepted. Each column thus "
        "has its own cases, and with few prompts the late positions are noisy.",
        ["Position", "Top token (Recall@1)", "Selector", f"Perfect (Recall@{k})"],
        [[str(row["position"]), *(_percent(row[rule]) for rule in RULES)] for row in results["by_position"]],
    )
    if shares := results["attention_in_block"]:
        yield Section(
            "attention_in_block",
            "Attention that stays inside the block",
            "In percent, from the first head to the last. The rest goes to the context. Neither extreme is a fault.",
            ["Layer", "By head", "Mean"],
            [
                [str(layer), " ".join(f"{100 * share:3.0f}" for share in heads), _percent(fmean(heads))]
                for layer, heads in enumerate(shares, 1)
            ],
            labels=2,
            minor=(1,),
        )
    yield Section(
        "by_context",
        "Acceptance by context length",
        "A mean over passes, which comes out lower than one over requests.",
        ["Tokens of context", "Passes", "Tokens a pass", "Recall on new text"],
        [
            [f"{row['from']:,} to {row['to']:,}", f"{row['passes']:,}", f"{row['acceptance']:.2f}", _new_text(row)]
            for row in results["by_context"]
        ],
    )
    yield Section(
        "by_prompt",
        "Acceptance by prompt",
        "The lowest first. A reply that loops is easy to draft.",
        ["Prompt", "Reply", "Their tokens", "Tokens a pass", "Recall on new text", "Loops"],
        [
            [
                _one_line(f"{row['dataset']}: {row['opening']}" if len(sets) > 1 else row["opening"]),
                _one_line(row["reply_opening"]),
                f"{row['prompt_tokens']:,} + {row['tokens']:,}",
                f"{row['selector']:.2f}",
                _new_text(row),
                "yes" if row["loops"] else "no",
            ]
            for row in sorted(results["by_prompt"], key=lambda row: row["selector"])
        ],
        labels=2,
        minor=(1, 2, 4),
    )
    yield Section(
        "controls",
        "Everyday prompts",
        "Short greedy replies to six built-in prompts, whatever the options. A correct drafter does best with the "
        "target layers that its config names.",
        ["Target layers", "Tokens a pass", "Recall on new text"],
        [
            [
                {0: "As configured", -1: "One earlier", 1: "One later"}[row["shift"]],
                f"{row['acceptance']:.2f}",
                _new_text(row),
            ]
            for row in results["controls"]
        ],
    )
    yield Section(
        "cycles",
        "Where the time goes",
        "The parts of one decode step, as means over a few short replies. A longer step wins if it generates enough "
        "tokens. `dflash2 bench` measures speed more precisely.",
        [
            "Strategy",
            "Drafting",
            "Target",
            "The rest",
            "Tokens verified",
            "Tokens generated",
            "Time a token",
            "Speedup",
        ],
        [
            [
                row["strategy"],
                *(f"{row[part] * 1000:.2f} ms" for part in _STEP_PARTS),
                f"{row['rows']:.1f}",
                f"{row['tokens']:.2f}",
                f"{sum(row[part] for part in _STEP_PARTS) * 1000 / row['tokens']:.2f} ms",
                f"{row['speedup']:.2f}x",
            ]
            for row in results["cycles"]
        ],
        minor=(1, 2, 3, 4),
    )


def _new_text(row: Results) -> str:
    count = f" of {row['new_tokens']:,}" if row.get("new_tokens") else ""
    return _percent(row["new_text_recall"]) + count


def _one_line(text: str) -> str:
    return " ".join("".join(c if c.isprintable() else " " for c in text).split())


def _percent(share: float | None) -> str:
    return "-" if share is None else f"{share:.1%}"
