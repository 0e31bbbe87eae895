"""Copy the drafters from scripts/train_shared.py into the package: their layers once, and all matrices as int8."""

import argparse
import json
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import asdict
from itertools import filterfalse
from pathlib import Path

import torch
from safetensors.torch import load_file, save

from dflash2.loader.drafter_files import BUNDLED, COMPACT_VERSION, SHARED_FILE, TrainedFor, is_shared
from dflash2.loader.model_files import ModelFiles
from dflash2.loader.ngram_file import SLOTS, write_ngrams
from dflash2.measure.bench.answers import is_looping
from dflash2.speculation.lookup.successors import Successors
from dflash2.train.offline.replies import load_replies
from dflash2.weights.safetensors import rounded


def bundle(drafters: Mapping[str, Path], out: Path) -> None:
    """Each drafter is named for its model, whichever copy of that model it was trained on.

    One whose layers are not those of the first keeps its own.
    """
    shared: dict[str, torch.Tensor] = {}
    for model, source in drafters.items():
        tensors = load_file(source / "compact.safetensors")
        shared = shared or {name: each for name, each in tensors.items() if is_shared(name)}
        if shares := all(torch.equal(shared[name], tensors[name]) for name in shared):
            tensors = {name: each for name, each in tensors.items() if name not in shared}
        files = ModelFiles(model, None, drafting=False)
        fingerprints = files.tokenizer.fingerprint(), files.checkpoint.fingerprint()
        target = asdict(TrainedFor(model, *fingerprints, norms=files.checkpoint.norm_fingerprint()))
        config = json.loads((source / "config.json").read_text())
        config["dflash2"] |= {"format_version": COMPACT_VERSION, "shared_layers": shares}
        config["dflash2"]["target"] = {key: value for key, value in target.items() if value}
        (folder := out / Path(model).name.lower()).mkdir(parents=True, exist_ok=True)
        (folder / "compact.safetensors").write_bytes(save(rounded(tensors), {"format": "pt"}))
        (folder / "config.json").write_text(json.dumps(config, indent=2) + "\n")
    (out / SHARED_FILE).write_bytes(save(rounded(shared), {"format": "pt"}))


def bundle_ngrams(replies: Mapping[str, Path], out: Path) -> None:
    """Models with one tokenizer get one table, from the replies of them all. Replies that loop are left out."""
    texts: defaultdict[str, list[list[int]]] = defaultdict(list)
    tokenizers = {model: ModelFiles(model, None, drafting=False).tokenizer.fingerprint() for model in replies}
    for model, folder in replies.items():
        samples = (sample for path in sorted(folder.glob("*.safetensors")) for sample in load_replies(path)[0])
        texts[tokenizers[model]] += (sample.tokens[sample.reply_start :].tolist() for sample in samples)
    for model, tokenizer in tokenizers.items():
        table = Successors.empty(SLOTS)
        table.add_texts(filterfalse(is_looping, texts[tokenizer]))
        write_ngrams(out / Path(model).name.lower(), table)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--part", nargs=3, action="append", required=True, metavar=("MODEL", "DRAFT", "REPLIES"))
    parser.add_argument("--out", type=Path, default=BUNDLED.parent)
    options = parser.parse_args()
    bundle({model: Path(draft) for model, draft, _ in options.part}, options.out)
    bundle_ngrams({model: Path(replies) for model, _, replies in options.part}, options.out)
