"""What a run reports: its learning curve and the drafter's model card."""

import io
import json
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path

from dflash2.config.flags import command_line
from dflash2.config.training import TrainSettings
from dflash2.train.offline.loop import USEFUL_ACCEPTANCE, Outcome
from dflash2.train.offline.store import Metrics
from dflash2.util.files import write_atomically

_UNTRAINED = 1.05  # the acceptance length of an untrained drafter is lower
_FEW_TOKENS = 1000  # an acceptance length on fewer is mostly noise
_TOO_SHORT = "That is too little to help yet. Train on with --init and a larger budget."
_NO_STEP = "The run took no training step, so this is the drafter as it starts. Give it a larger budget."
_WORSE = (
    "That is less than the drafter it began from, so keep that one. Try more prompts, a larger budget or a lower "
    "--learning-rate."
)
_WITHOUT_THINKING = " Thinking was off, so fewer of its draft tokens are accepted while the model reasons."
_RECIPE_SETTINGS = ("weights", "seed", "reply_tokens", "max_length", "temperature", "reasoning_effort")


def usage(settings: TrainSettings, outcome: Outcome, *, by_default: bool = False) -> str:
    options = {
        "--model": settings.model,
        "--revision": settings.revision,
        "--chat-template": settings.chat_template,
        "--reasoning-effort": settings.reasoning_effort,
        "--draft": None if by_default else outcome.drafter,
    }
    return command_line("chat", options) if outcome.chats else f"{command_line('generate', options)} 'Once upon a time'"


def export_command(settings: TrainSettings, folder: Path) -> str:
    options = {"--model": settings.model, "--revision": settings.revision, "--draft": folder, "--out": "exported"}
    return command_line("export", options)


def findings(outcome: Outcome, speedups: Mapping[str, float], requests: int) -> list[str]:
    if not outcome.acceptance:
        return [_NO_STEP]
    acceptance = ", ".join(f"{length:.2f} {when}" for when, length in outcome.acceptance.items())
    speed = ", ".join(f"{ratio:.2f}x with strategy {name}" for name, ratio in speedups.items())
    rough = f"That is rough, since their replies had only {outcome.held_out_tokens} tokens. `bench` measures more."
    return [
        f"Tokens a pass on {len(outcome.held_out)} held-out prompts (chain, greedy): {acceptance}.",
        *([rough] if outcome.held_out_tokens < _FEW_TOKENS else []),
        *([f"Decode speed against plain decoding, on {requests} of them: {speed}."] if speedups else []),
        *(_advice(outcome.acceptance["before"], outcome.acceptance["after"]) if outcome.state.step else [_NO_STEP]),
    ]


def _advice(before: float, after: float) -> list[str]:
    if round(after, 2) < round(before, 2) and before > _UNTRAINED:
        return [_WORSE]
    return [_TOO_SHORT] if after < USEFUL_ACCEPTANCE else []


def write_card(folder: Path, settings: TrainSettings, outcome: Outcome, results: list[str], machine: str) -> None:
    state = outcome.state
    config = outcome.config
    sources = {
        "target": settings.model,
        "revision": settings.revision,
        "continued from": settings.init,
        "prompts": [Path(name).name for name in settings.data] or "written by the target",
    }
    recipe = {key: getattr(settings, key) for key in _RECIPE_SETTINGS}
    thinking = _WITHOUT_THINKING if settings.reasoning_effort == "none" else ""
    replies = "the data's replies, or else the target's" if settings.existing_replies else "the target's replies"
    export = "`dflash2 export` converts it for other engines, such as vLLM. " if config.is_dflash else ""
    card = f"""\
# A {config.head_type.title} drafter

A draft model for speculative decoding, trained with dflash2. It changes its target's speed, not its output.{thinking}

{_block(usage(settings, outcome))}

{export}DFlash and DFlash 2 are the work of Z Lab and Inco AI.

## Results

{chr(10).join(f"- {line}" for line in results)}

"Tokens a pass" is the acceptance length: the tokens that each forward pass of the target yields, 1 without drafts.

![Loss and held-out acceptance over the run](curve.png)

## Training

- Size: {outcome.parameters / 1e6:.1f}M parameters in {config.backbone.depth} layers.
- Data: {state.written_tokens:,} tokens of {replies}, at {state.written_tokens / state.writing_seconds:.0f} a second.
- Steps: {state.step:,}, over {state.anchors:,} draft blocks, at \
{state.anchors / (state.stepping_seconds or 1):.0f} blocks a second.
- Time: {state.seconds / 60:.1f} minutes on {machine}.

{_block(json.dumps(sources | recipe | asdict(outcome.recipe), indent=2, ensure_ascii=False))}
"""
    write_atomically(folder / "README.md", card)


def _block(text: str) -> str:
    """An indented code block, so that names from users are not read as Markdown."""
    return "\n".join(f"    {line}" for line in text.splitlines())


def write_curve(folder: Path, metrics: Metrics) -> None:
    from matplotlib.figure import Figure

    figure = Figure((9, 3.4), layout="constrained")
    panels = {"loss": "Training loss", "acceptance": "Held-out acceptance (tokens a pass)"}
    for axes, (key, title) in zip(figure.subplots(1, 2), panels.items(), strict=True):
        entries = [entry for entry in metrics if key in entry]
        axes.plot([entry["seconds"] / 60 for entry in entries], [entry[key] for entry in entries], marker=".")
        axes.set(title=title, xlabel="Minutes", xlim=(0, None))
        axes.grid(alpha=0.3)
    picture = io.BytesIO()
    figure.savefig(picture, format="png", dpi=110)
    write_atomically(folder / "curve.png", picture.getvalue())
