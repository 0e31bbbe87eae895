"""From an analysis's figures to what is wrong, and what to do about it."""

import shlex
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from dflash2.loader.model_files import MTP

Results = dict[str, Any]

_USELESS_ACCEPTANCE = 1.15  # tokens a pass
# Shifted target layers must lift recall on new text by this factor, and by this much.
_SHIFT_GAIN_FACTOR = 1.05
_SHIFT_GAIN_POINTS = 0.02
_MUCH_WORSE = 0.65  # as a factor on recall on new text
_MIN_NEW_TOKENS = 30  # for that recall to mean anything
_LONG_CONTEXT = 1024
_HIGH_TEMPERATURE = 0.5
_LOW_SPEEDUP = 1.2
_MIN_TRAINING_PROMPTS = 200  # on fewer, a drafter learns their replies by heart


class Finding(NamedTuple):
    """The fields are stored keys."""

    cause: str
    evidence: str
    next_step: str


def diagnose(results: Results) -> list[Finding]:
    """A broken drafter is slow on every text, so the text and the costs are judged only if the drafter works."""
    thinking = list(_thinking_findings(results))
    if broken := list(_drafter_findings(results)):
        return broken + thinking
    findings = [*thinking, *_text_findings(results, judge_domain=not thinking), *_cost_findings(results)]
    if results["matched"] is False:
        evidence = "The drafter works, but it was trained for other weights than this model's."
        findings.append(Finding("wrong pair", evidence, f"Adapt it to this model: {_train(results)}"))
    if findings:
        return findings
    overall = results["overall"]
    _, chain, auto = results["cycles"]
    evidence = (
        f"The drafter yields {overall['selector']:.2f} tokens a pass here, and a perfect choice among its candidates "
        f"would yield {overall['perfect']:.2f}. Strategy auto, the default, ran at {auto['speedup']:.2f}x plain "
        f"decoding, and chain at {chain['speedup']:.2f}x."
    )
    return [Finding("nothing wrong", evidence, f"To gain more, train it on prompts like these: {_train(results)}")]


def _drafter_findings(results: Results) -> Iterator[Finding]:
    if not results["controls"]:
        return
    configured = results["controls"][0]
    best = max(results["controls"], key=lambda control: control["new_text_recall"])
    recall = configured["new_text_recall"]
    needed = max(recall * _SHIFT_GAIN_FACTOR, recall + _SHIFT_GAIN_POINTS)
    if best["acceptance"] >= _USELESS_ACCEPTANCE and best["new_text_recall"] >= needed:
        yield Finding(
            "shifted taps",
            f"Taking each hidden state from one target layer {'later' if best['shift'] > 0 else 'earlier'} lifts the "
            f"first draft token's recall on everyday prompts from {recall:.0%} to {best['new_text_recall']:.0%}. "
            "Some trainers count layers from 1.",
            f"Make `target_layer_ids` in the drafter's config {[tap + best['shift'] for tap in results['taps']]}.",
        )
    elif max(configured["acceptance"], results["overall"]["selector"]) < _USELESS_ACCEPTANCE:
        evidence = f"Even on everyday prompts the drafter yields {configured['acceptance']:.2f} tokens a pass"
        if results["matched"]:
            yield Finding(
                "weak drafter",
                f"{evidence}, though it was trained for this very model.",
                f"Check that its config is as it was saved, and train it for longer: {_train(results)}",
            )
        else:
            known = ", and it was trained for other weights" if results["matched"] is False else ""
            yield Finding(
                "wrong pair",
                f"{evidence}{known}.",
                f"Use the model that it was made for, or make one for this model: {_train(results, anew=True)}",
            )


def _thinking_findings(results: Results) -> Iterator[Finding]:
    if results["trained_without_thinking"] and results["replies_with_reasoning"]:
        yield Finding(
            "trained without thinking",
            f"The drafter was trained with thinking off, and the model reasons in {results['replies_with_reasoning']} "
            f"of these {results['overall']['requests']} replies. Fewer draft tokens are accepted in reasoning.",
            f"Use --reasoning-effort none, or train it on replies that reason: {_train(results)}",
        )


def _text_findings(results: Results, *, judge_domain: bool) -> Iterator[Finding]:
    if not results["controls"]:
        return
    everyday = results["controls"][0]["new_text_recall"]
    overall = _pooled_recall([results["overall"]])
    short = _pooled_recall([row for row in results["by_context"] if row["from"] < _LONG_CONTEXT])
    long = _pooled_recall([row for row in results["by_context"] if row["from"] >= _LONG_CONTEXT])
    # At a high temperature any text is hard to draft, which hides the other causes.
    is_hot = results["sampling"]["temperature"] >= _HIGH_TEMPERATURE
    if is_hot and overall is not None and overall < _MUCH_WORSE * everyday:
        yield Finding(
            "high temperature",
            f"On new text the first draft token is accepted {overall:.0%} of the time, against {everyday:.0%} "
            "when greedy.",
            "Lower the temperature, or repeat this analysis with `--temperature 0` to see the other causes.",
        )
        return
    usual = everyday if short is None else short
    if long is not None and long < _MUCH_WORSE * usual:
        longest = results["by_context"][-1]["to"] + 1
        yield Finding(
            "long context",
            f"On new text past {_LONG_CONTEXT:,} tokens, the first draft token is accepted {long:.0%} of the time, "
            f"against {usual:.0%} "
            + ("on short everyday prompts, so the subject may be a cause too." if short is None else "before that."),
            f"Train it on long prompts like these: {_train(results, '--max-length', str(longest))}",
        )
        if short is None or short >= _MUCH_WORSE * everyday:
            return
    for row in results["by_set"] if judge_domain else ():
        if (recall := _pooled_recall([row])) is not None and recall < _MUCH_WORSE * everyday:
            yield Finding(
                "unfamiliar domain",
                f"On new text in {row['dataset']}, the first draft token is accepted {recall:.0%} of the time, against "
                f"{everyday:.0%} on everyday English, maths and code. The language or the subject is new to it.",
                f"Train it on a few thousand prompts like these: {_train(results)}",
            )


def _cost_findings(results: Results) -> Iterator[Finding]:
    plain, chain, auto = results["cycles"]
    if max(chain["speedup"], auto["speedup"]) >= _LOW_SPEEDUP or chain["tokens"] < _LOW_SPEEDUP:
        return
    verifying = chain["target"] / plain["target"] - 1
    drafting = chain["drafting"] / plain["target"]
    evidence = (
        f"Verifying {chain['rows']:.0f} tokens adds {verifying:.0%} to a plain pass here, and drafting them "
        f"{drafting:.0%}, so strategy chain runs at {chain['speedup']:.2f}x plain decoding, and auto at "
        f"{auto['speedup']:.2f}x."
    )
    if verifying > drafting:
        yield Finding("costly verification", evidence, "Keep to auto, and give it more cores, idle ones, or a GPU.")
    else:
        fewer_layers = len(results["attention_in_block"] or ()) // 2
        command = _train(results, "--layers", str(fewer_layers), anew=True)
        smaller = f", or make a smaller drafter: {command}" if fewer_layers else "."
        yield Finding("costly drafter", evidence, f"Keep to auto{smaller}")


def _train(results: Results, *more: str, anew: bool = False) -> str:
    """A command to paste. It ends its sentence, with no full stop that could be copied along."""
    init = None if anew or results["draft"] == MTP else results["draft"]
    files = results["prompt_files"] if results["prompts_in_files"] >= _MIN_TRAINING_PROMPTS else []
    options = {
        "--model": results["model"],
        "--revision": results["revision"],
        "--reasoning-effort": results["reasoning_effort"],
        "--init": "none" if anew else init,
        "--field": results["field"],
    }
    given = [word for flag, value in options.items() if value for word in (flag, value)]
    command = shlex.join(["dflash2", "train", *given, *more, "--data", *(files or ["prompts.jsonl"])])
    gather = "" if files else f"put at least {_MIN_TRAINING_PROMPTS} prompts in prompts.jsonl, and run "
    return f"{gather}`{command}`"


def _pooled_recall(rows: Sequence[Results]) -> float | None:
    """Recall on new text, if there was enough of it."""
    tokens = sum(row["new_tokens"] for row in rows)
    hits = sum(row["new_tokens"] * (row["new_text_recall"] or 0) for row in rows)
    return hits / tokens if tokens >= _MIN_NEW_TOKENS else None
