"""The DFlash authors' own package, as an oracle."""

import json
from unittest import mock

import torch
from dflash import model as reference


def load(folder):
    (kind,) = json.loads((folder / "config.json").read_text())["architectures"]
    return getattr(reference, kind).from_pretrained(folder, dtype=torch.float32).eval().requires_grad_(False)


def decode(drafter, target, prompt, max_tokens, end_tokens=None):
    """Their greedy loop: the reply, and the tokens that each pass yielded."""
    with mock.patch("torch.cuda.synchronize"):  # their timer calls it on any device
        result = reference.dflash_generate(
            drafter, target, torch.tensor([prompt]), max_tokens, end_tokens, return_stats=True
        )
    return result.output_ids[0, len(prompt) :].tolist(), result.acceptance_lengths
