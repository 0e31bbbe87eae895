"""Decode speed with lookup in earlier replies, over the speed without it: on new prompts, and on repeated ones."""

import argparse
from pathlib import Path

from dflash2.config.options import DEFAULT_MODEL, SamplingParams, Speculation
from dflash2.config.serving import ServeSettings
from dflash2.data.prompts import read_prompts
from dflash2.loader.drafter import build_proposer
from dflash2.runner import Runner, load_model
from dflash2.speculation.history import ReplyHistory, salt_hash


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path, help="prompts: the first are measured, and the others fill the history")
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--prompts", type=int, default=24)
    parser.add_argument("--max-tokens", type=int, default=128)
    options = parser.parse_args()

    speculation = Speculation()
    loaded = load_model(speculation, options.model)
    prompts = read_prompts(options.file)
    history = ReplyHistory(ServeSettings.lookup_history)
    filled = 0
    for conversation in prompts[options.prompts :]:
        tokens = loaded.tokenizer.encode(conversation.messages[-1]["content"])
        history.add(salt_hash(""), tokens, 0)
        filled += len(tokens)
        if filled >= ServeSettings.lookup_history:
            break
    print(f"The history was given {filled:,} tokens.")
    without = Runner.of(loaded, speculation)
    with_it = Runner.of(loaded, speculation, build_proposer(speculation, loaded.target, loaded.drafter_or_mtp, history))
    params = SamplingParams(options.max_tokens)
    seconds = dict.fromkeys(("without", "new", "repeated"), 0.0)
    for index, conversation in enumerate(prompts[: options.prompts]):
        for name in ("without", "new", "repeated") if index % 2 else ("new", "repeated", "without"):
            (reply,) = (without if name == "without" else with_it).generate([conversation], params)
            seconds[name] += reply.stats.decode_seconds
    for name in ("new", "repeated"):
        print(f"{name} prompts: {seconds['without'] / seconds[name]:.2f}x")


if __name__ == "__main__":
    main()
