"""Short training runs on tiny models."""

import errno
import json
import shutil
import signal
import time
from contextlib import contextmanager

import huggingface_hub
import pytest
import torch
from compat.common import RECORDINGS
from safetensors.torch import load_file, save_file

from dflash2.train.offline.budget import Budget
from dflash2.train.offline.loop import Trainer
from dflash2.train.offline.process_group import ProcessGroup
from dflash2.train.offline.store import RunFolder
from helpers import tiny

SMALL = {"round_prompts": 6, "buffer_rounds": 2, "step_sequences": 3, "sequence_anchors": 8, "held_out": 4}
# Like Qwen3.5's, it opens the reasoning unless thinking is off, and leaves earlier reasoning out of the history.
THINKING_TEMPLATE = (
    "{% for m in messages %}<start>{{ m.role }}\n{{ m.content }}<end>{% endfor %}<start>assistant\n"
    "{% if enable_thinking is false %}<think></think>{% else %}<think>{% endif %}"
)


def train(settings, out, *, at_step=None, **overrides):
    """`at_step` maps a step to a function to call just after it."""
    folder = RunFolder(out)
    try:
        budget = Budget(settings, time.monotonic())
        trainer = Trainer(settings, folder, ProcessGroup("cpu"), budget, print, **SMALL | overrides)
        step = trainer._step
        trainer._step = lambda progress: (step(progress), (at_step or {}).get(trainer._state.step, int)())
        return trainer.run()
    finally:
        folder.release()


def stop_at(step, settings, out, number=signal.SIGINT, **changes):
    with pytest.raises(KeyboardInterrupt):
        train(settings, out, at_step={step: lambda: signal.raise_signal(number)}, **changes)


def weights(out):
    """In full precision, with the optimiser's state."""
    return load_file(max((out / "run").glob("step-*")))


def command(settings, out, *more):
    given = ["--model", settings.model, "--data", *settings.data, "--init", "none", "--out", str(out)]
    return ["train", *given, *map(str, more)]


def disk_full(*_, **__):
    raise OSError(errno.ENOSPC, "No space left on device")


def serve_from_hub(monkeypatch, folder, revision):
    """Every hub model is `folder`, and has only this revision."""

    def download(name, **options):
        assert options["revision"] == revision
        return folder

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)


@contextmanager
def signal_handler(number, handler):
    before = signal.signal(number, handler)
    try:
        yield
    finally:
        signal.signal(number, before)


def with_another_tokenizer(model, copy):
    """The same function again, which numbers its tokens in reverse and has other names for its control tokens."""
    shutil.copytree(model, copy)
    tiny.save_tokenizer(copy, reverse=True)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        (copy / name).write_text((copy / name).read_text().replace("<start>", "<turn>").replace("<end>", "</turn>"))

    def renumber(tensors):
        for name in ("model.embed_tokens.weight", "lm_head.weight"):
            tensors[name][:256] = tensors[name][:256].flip(0)

    tiny.edit_tensors(copy / "model.safetensors", renumber)
    return copy


def save_relative(folder):
    """The tiny dense model in another form: twice as wide, rotated, a layer deeper, with spare tokens."""
    folder = shutil.copytree(RECORDINGS / "dense", folder)
    config = json.loads((folder / "config.json").read_text())
    old = {name: each.float() for name, each in load_file(folder / "model.safetensors").items()}
    hidden = config["hidden_size"]
    depth = config["num_hidden_layers"]
    torch.manual_seed(0)
    basis = torch.linalg.qr(torch.randn(2 * hidden, hidden))[0]
    norms = {"lm_head": "model.norm", "self_attn": "input_layernorm", "mlp": "post_attention_layernorm"}
    new = {}
    for name, value in old.items():
        if name.endswith(("layernorm.weight", "model.norm.weight")):
            value = torch.ones(2 * hidden)
        elif name.endswith(("o_proj.weight", "down_proj.weight")):
            value = basis @ value * 2**0.5
        elif "embed_tokens" in name:
            value = value @ basis.T * 2**0.5
        elif value.ndim == 2:
            part = next(part for part in norms if part in name)
            value = value * old[f"{name.partition(part)[0]}{norms[part]}.weight"] @ basis.T / 2**0.5
        new[name] = torch.nn.functional.pad(value, (0, 0, 0, 60)) if len(value) == config["vocab_size"] else value
    new |= {name.replace(".0.", f".{depth}."): torch.zeros_like(new[name]) for name in old if ".0." in name}
    save_file({name: each.contiguous() for name, each in new.items()}, folder / "model.safetensors", {"format": "pt"})
    sizes = {"hidden_size": 2 * hidden, "num_hidden_layers": depth + 1, "vocab_size": config["vocab_size"] + 60}
    tiny.edit_json(folder / "config.json", **sizes, layer_types=None, dtype="float32")
    return folder
