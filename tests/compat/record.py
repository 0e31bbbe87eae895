"""Make the recordings. Run it from this repository's root, with the Python of a checkout of the release:

    git worktree add ../release 21d8ff3 && ../release/run --version
    ../release/.venv/bin/python -m tests.compat.record ../release [PART ...]

Name only the parts that gained a case. The first three train and time, so each run of them gives other files.

Instruction sets round differently from each other, and so do builds of torch. A reply is therefore recorded only up to
its first close call: it is decoded on every instruction set at hand, and again with random offsets on all logits that
are larger than rounding makes them, and it is cut where any of these runs differs.
"""

import contextlib
import io
import itertools
import json
import operator
import os
import random
import shutil
import signal
import sys
import tempfile
from dataclasses import asdict
from pathlib import Path
from unittest import mock

import torch
import transformers
from safetensors import safe_open
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

import dflash2
from dflash2.cli import main

from . import prompts, replies, server, stored, surface
from .common import RECORDINGS, outline

CHECKOUT = Path(sys.argv[1]).resolve()
_END = 257
_SIZES = {"vocab_size": 260, "hidden_size": 32, "intermediate_size": 72, "num_hidden_layers": 4}
_SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16, "max_position_embeddings": 2048}
_LINEAR = {"linear_key_head_dim": 8, "linear_value_head_dim": 8, "linear_num_key_heads": 2, "linear_num_value_heads": 4}
# The largest offset on a logit. int8 rounds activations too, which magnifies a difference in the last bit.
_OFFSETS = {"auto": 0.001, "int8": 0.01, "rejection": 0.03}
_REAL_OFFSETS = {"auto": 0.002, "int8": 0.3}


def save(name, value):
    (RECORDINGS / f"{name}.json").write_text(json.dumps(value, indent=1, ensure_ascii=False) + "\n", "utf-8")


@contextlib.contextmanager
def in_a_copy():
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(shutil.copytree(RECORDINGS, f"{folder}/copy")):
        yield


def record_models():
    """Two random models with a token for each byte, and prompts to train on."""
    for name, model_type, sizes in [("dense", "llama", _SIZES), ("hybrid", "qwen3_5_text", _SIZES | _LINEAR)]:
        torch.manual_seed(0)
        config = transformers.AutoConfig.for_model(model_type, **sizes, eos_token_id=_END, bos_token_id=None)
        model = transformers.AutoModelForCausalLM.from_config(config).requires_grad_(False)
        for key, parameter in model.named_parameters():
            # Large embeddings make the next token depend mostly on the last one, which a tiny drafter can learn.
            parameter.add_(torch.randn_like(parameter) * (1.0 if "embed" in key else 0.5 if "lm_head" in key else 0.1))
            if key.endswith("A_log"):  # from recurrent states that last a token to ones that last hundreds
                parameter.copy_(torch.linspace(1, -6, len(parameter)))
        model.lm_head.weight[_END] *= 0.01  # so that replies run to their limit
        model.bfloat16().save_pretrained(name)
        alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
        tokenizer = Tokenizer(models.BPE({letter: i for i, letter in enumerate(alphabet)}, []))
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        tokenizer.decoder = decoders.ByteLevel()
        tokenizer.add_special_tokens(["<start>", "<end>"])
        tokenizer.save(f"{name}/tokenizer.json", pretty=False)
        save(f"{name}/tokenizer_config", {"eos_token": "<end>", "chat_template": prompts.TEMPLATES["no tools"]})
    rng = random.Random(0)
    texts = ("".join(rng.choices("abcdefghijklmnopqrstuvwxyz 0123456789", k=12)) for _ in range(300))
    Path("prompts.jsonl").write_text("".join(json.dumps({"prompt": text}) + "\n" for text in texts))


class _StopNearTheEnd(io.StringIO):
    def write(self, text):
        if text.startswith("step ") and int(text.split()[2].replace(",", "")) > 22_000:
            signal.raise_signal(signal.SIGTERM)
        return len(text)


def record_drafters():
    for folder in ("stopped-run", "dense-drafter", "hybrid-drafter", "study"):
        shutil.rmtree(folder, ignore_errors=True)
    with contextlib.redirect_stderr(_StopNearTheEnd()):
        assert stored.train("dense", "stopped-run") == 130
    shutil.copytree("stopped-run", "dense-drafter")
    assert stored.train("dense", "dense-drafter") == 0
    assert stored.train("hybrid", "hybrid-drafter") == 0
    stored.study(CHECKOUT)
    for pattern in ("*/README.md", "*/*.png", "*/*.svg", "**/lock"):  # nothing reads these
        for path in Path().glob(pattern):
            path.unlink()


def record_results():
    with in_a_copy():
        for name in stored.RESULTS:
            (RECORDINGS / f"{name}.json").write_text(json.dumps(stored.measure(name, "new-" + name + ".json")) + "\n")
        assert main(["export", "--draft=dense-drafter", "--model=dense", "--out=exported"]) == 0
        with safe_open("exported/model.safetensors", "pt") as file:
            shapes = {name: file.get_slice(name).get_shape() for name in file.keys()}  # noqa: SIM118 (not a dict)
        save("export", {"config": json.loads(Path("exported/config.json").read_text()), "tensors": shapes})


def record_surface():
    save("api", surface.describe_api())
    save("commands", surface.describe_commands())
    llm = replies.load("dense", strategy="plain")
    *_, last = llm.stream("Hi", dflash2.SamplingParams(4))
    save("piece", sorted(outline(asdict(last))))
    params = {"temperature": 1.0, "seed": 0, "stop": ["never", "ab"], "logit_bias": None}
    text = llm.generate("Hi", dflash2.SamplingParams(24, **params)).text
    params["stop"][1] = next(text[i : i + 2] for i in range(4, len(text)) if text[i : i + 2].isascii())
    reply = llm.generate("Hi", dflash2.SamplingParams(**params))
    save("stop", {"prompt": "Hi", "params": params, "text": reply.text, "token_ids": reply.token_ids})


def record_server():
    save("server", server.with_server(server.ROUTE_FLAGS, server.describe_server))


def record_prompts():
    from dflash2.text.tokenizer import Tokenizer as ReleasedTokenizer  # only the recorder looks inside the release

    def last_prompt():
        return spy.call_args.args[1]

    def library(folder):
        llm = dflash2.LLM(folder, strategy="plain", device="cpu")
        for name, messages in prompts.HISTORIES.items():
            with contextlib.suppress(dflash2.DFlash2Error):
                llm.chat(messages, dflash2.SamplingParams(1))
                yield name, last_prompt()

    def visit(client):
        taken = (name for name, request in prompts.REQUESTS.items() if client.send("POST", *request)[0] == 200)
        return {name: last_prompt() for name in taken}

    found = {}
    encode = ReleasedTokenizer.encode
    with in_a_copy(), mock.patch.object(ReleasedTokenizer, "encode", autospec=True, side_effect=encode) as spy:
        for family in prompts.TEMPLATES:
            folder = prompts.model_with_template(family)
            served = server.with_server(["--model", folder, "--strategy=plain"], visit)
            found[family] = {"library": dict(library(folder)), "server": served}
    save("prompts", found)


def _safe_replies(model, variant):
    """The replies up to their first close calls, and the passes that strategy chain takes for them."""
    options = {"verification": "rejection"} if variant == "rejection" else {"weights": variant}
    offset = (_REAL_OFFSETS if model == "real" else _OFFSETS)[variant]
    vocabulary = 49152 if model == "real" else _SIZES["vocab_size"]
    cases = replies.requests(model)
    lengths = dict.fromkeys(cases, 20 if model == "real" else 32)
    llm = replies.load(model, strategy="chain", **options)
    usual = replies.answer(llm, cases, lengths)

    def cut(others):
        for name, other in others.items():
            equal = map(operator.eq, usual[name].token_ids, other.token_ids)
            lengths[name] = sum(itertools.takewhile(bool, equal))
            if not lengths[name]:
                del lengths[name]

    for kernels in replies.NATIVE_KERNELS:
        if other := replies.load(model, kernels, strategy="chain", **options):
            cut(replies.answer(other, cases, dict(lengths)))
    rng = random.Random(0)
    for _ in range(6):
        offsets = [rng.choice((-offset, offset)) for _ in range(vocabulary)]
        shaken = {}
        for name, (prompt, fields) in cases.items():
            biases = {token: value + fields.get("logit_bias", {}).get(token, 0) for token, value in enumerate(offsets)}
            shaken[name] = (prompt, fields | {"logit_bias": biases})
        cut(replies.answer(llm, shaken, dict(lengths)))
    kept = replies.answer(llm, cases, lengths)
    passes = sum(reply.stats.passes for reply in kept.values())
    print(f"{model}, {variant}: {sum(lengths.values())} tokens in {passes} passes", file=sys.stderr)
    keys = ("token_ids", "text", "finish_reason")
    return {
        "chain_passes": passes,
        "replies": {name: {key: getattr(reply, key) for key in keys} for name, reply in kept.items()},
    }


def record_replies():
    found = {
        model: {variant: _safe_replies(model, variant) for variant in (_REAL_OFFSETS if model == "real" else _OFFSETS)}
        for model in ("dense", "hybrid", "real")
    }
    (RECORDINGS / "replies.json").write_text(json.dumps(found) + "\n")


PARTS = {
    "models": record_models,
    "drafters": record_drafters,
    "results": record_results,
    "surface": record_surface,
    "server": record_server,
    "prompts": record_prompts,
    "replies": record_replies,
}

if __name__ == "__main__":
    if not Path(dflash2.__file__).is_relative_to(CHECKOUT):
        sys.exit(f"This Python imports {dflash2.__file__}. Use the one in {CHECKOUT}/.venv.")
    RECORDINGS.mkdir(exist_ok=True)
    os.chdir(RECORDINGS)
    for part in sys.argv[2:] or PARTS:
        PARTS[part]()
