"""From an analysis's figures to what is wrong, and what to do about it."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

Results = dict[str, Any]

_USELESS = 1.15  # tokens a pass
_SHIFT_GAIN, _LEAST_SHIFT_GAIN = 1.05, 0.02  # of recall on new text: as a factor, and in points
_MUCH_WORSE = 0.65  # of recall on new text
_FEWEST_TOKENS = 30  # of new text, to judge by
_LONG, _HOT, _SLOW = 1024, 0.5, 1.2

_TRAIN = "`dflash2 train --init DRAFT` (this drafter's folder, or `bundled`)"


class Finding(NamedTuple):
    cause: str
    evidence: str
    next_step: str


def diagnose(results: Results) -> list[Finding]:
    """A broken drafter is slow on every text, so its text and its costs are judged only if it is sound."""
    if broken := list(_of_the_drafter(results)):
        return broken
    findings = [*_of_the_text(results), *_of_the_costs(results)]
    if results["matched"] is False:
        evidence = "The drafter works, but it was trained for other weights than this model's."
        findings.append(Finding("wrong pair", evidence, f"Adapt it to this model: {_TRAIN}."))
    if findings:
        return findings
    overall, (_, chain, auto) = results["overall"], results["cycles"]
    evidence = (
        f"The drafter yields {overall['selector']:.2f} tokens a pass here, and a perfect choice among its candidates "
        f"would yield {overall['perfect']:.2f}. Strategy auto, the default, ran at {auto['speedup']:.2f}x plain "
        f"decoding, and chain at {chain['speedup']:.2f}x."
    )
    return [Finding("nothing wrong", evidence, f"For more, run {_TRAIN} on prompts like these.")]


def _of_the_drafter(results: Results) -> Iterator[Finding]:
    if not results["controls"]:
        return
    own, best = results["controls"][0], max(results["controls"], key=lambda each: each["new_text_recall"])
    was, could = own["new_text_recall"], best["new_text_recall"]
    if best["acceptance"] >= _USELESS and could >= max(was * _SHIFT_GAIN, was + _LEAST_SHIFT_GAIN):
        yield Finding(
            "shifted taps",
            f"Reading each tapped layer one {'later' if best['shift'] > 0 else 'earlier'} lifts the first draft's "
            f"recall on everyday prompts from {was:.0%} to {could:.0%}. Some trainers count layers from 1.",
            f"Make `target_layer_ids` in the drafter's config {[tap + best['shift'] for tap in results['taps']]}.",
        )
    elif max(own["acceptance"], results["overall"]["selector"]) < _USELESS:
        evidence = f"Even on everyday prompts the drafter yields {own['acceptance']:.2f} tokens a pass"
        if results["matched"]:
            yield Finding(
                "weak drafter",
                f"{evidence}, though it was trained for this very model.",
                f"Check that its config is as it was saved, and train it for longer: {_TRAIN}.",
            )
        else:
            known = ", and it was trained for other weights" if results["matched"] is False else ""
            yield Finding(
                "wrong pair",
                f"{evidence}{known}.",
                "Use the model that it was made for, or make one for this model with `dflash2 train`.",
            )


def _of_the_text(results: Results) -> Iterator[Finding]:
    if not results["controls"]:
        return
    everyday, temperature = results["controls"][0]["new_text_recall"], results["sampling"]["temperature"]
    short = _pooled([row for row in results["by_context"] if row["from"] < _LONG])
    long = _pooled([row for row in results["by_context"] if row["from"] >= _LONG])
    # A model that samples freely is hard to guess, however familiar the prompts.
    if temperature >= _HOT and (own := _pooled([results["overall"]])) is not None and own < _MUCH_WORSE * everyday:
        evidence = f"The first draft of new text is right {own:.0%} of the time, against {everyday:.0%} when greedy."
        yield Finding("high temperature", evidence, "Lower --temperature, or analyse at 0 to see the other causes.")
        return
    usual = everyday if short is None else short
    if long is not None and long < _MUCH_WORSE * usual:
        yield Finding(
            "long context",
            f"Past {_LONG:,} tokens the first draft of new text is right {long:.0%} of the time, against {usual:.0%} "
            + ("on short everyday prompts, so the subject may be a cause too." if short is None else "before that."),
            f"Run {_TRAIN} on long prompts like these, with a --max-length that holds them.",
        )
        if short is None or short >= _MUCH_WORSE * everyday:
            return
    for row in results["by_set"]:
        if (own := _pooled([row])) is not None and own < _MUCH_WORSE * everyday:
            yield Finding(
                "unfamiliar domain",
                f"On {row['dataset']} the first draft of new text is right {own:.0%} of the time, against "
                f"{everyday:.0%} on everyday English, maths and code. The language or the subject is new to it.",
                f"Run {_TRAIN} on a few thousand prompts like these.",
            )


def _of_the_costs(results: Results) -> Iterator[Finding]:
    plain, chain, auto = results["cycles"]
    if max(chain["speedup"], auto["speedup"]) >= _SLOW or chain["tokens"] < _SLOW:
        return
    verifying, drafting = chain["target"] / plain["target"] - 1, chain["drafting"] / plain["target"]
    evidence = (
        f"Checking {chain['rows']:.0f} tokens adds {verifying:.0%} to a plain pass here, and drafting them "
        f"{drafting:.0%}, so strategy chain runs at {chain['speedup']:.2f}x plain decoding, and auto at "
        f"{auto['speedup']:.2f}x."
    )
    if verifying > drafting:
        yield Finding("costly verification", evidence, "Keep to auto, and give it more cores, idle ones, or a GPU.")
    else:
        yield Finding("costly drafter", evidence, "Keep to auto, or make a smaller drafter: `dflash2 train --layers`.")


def _pooled(rows: Sequence[Results]) -> float | None:
    """Recall on new text, if there was enough of it."""
    tokens = sum(row["new_tokens"] for row in rows)
    hits = sum(row["new_tokens"] * (row["new_text_recall"] or 0) for row in rows)
    return hits / tokens if tokens >= _FEWEST_TOKENS else None
