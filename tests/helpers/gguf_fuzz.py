"""Damage a GGUF file's header at random. For a longer run than the tests':

PYTHONPATH=tests python -m helpers.gguf_fuzz 20000
"""

import random
import re
import struct
import sys
import tempfile
from collections import Counter
from pathlib import Path

import gguf

from dflash2 import DFlash2Error
from dflash2.backends.eager.ops import EagerOps
from dflash2.loader.checkpoint import open_checkpoint
from dflash2.loader.drafter_files import DrafterFiles
from dflash2.loader.drafter_layouts import is_drafter
from dflash2.models.targets.builtin import BuiltinTarget
from dflash2.speculation.drafter.network import Drafter
from helpers import gguf_files, tiny

_NUMBERS = [*range(14), 31, 32, 255, 256, 4096, 2**20, 2**24, 2**31 - 1, 2**32 - 1, 0x7FC00000, 0x3F800000, 0xBF800000]


def originals(folder):
    """A Llama, a hybrid, Muse Glimmer, a fused mixture of experts and a drafter, with some quantised matrices."""
    models = [
        tiny.save_model(folder / family, tiny.random_model(family, hidden_size=96))
        for family in ("llama3", "hybrid-unusual", "muse", "hybrid-experts")
    ]
    config = tiny.drafter_config(
        hidden_size=96, layer_types=["sliding_attention"] * 2, use_sliding_window=True, sliding_window=8
    )
    drafter = gguf_files.of_drafter(tiny.save_drafter(folder / "drafter", config), models[0])
    contents = [*map(gguf_files.of_model, models[:-1]), gguf_files.of_model(models[-1]).fused(), drafter]
    return [each.quantise(["Q4_0", "Q8_0", "F16"]).write(folder / f"{i}.gguf") for i, each in enumerate(contents)]


def fuzz(original, seeds):
    """Each damaged copy must load, or be refused in one short line. Returns how often each happened."""
    data = original.read_bytes()
    header_size = gguf.GGUFReader(original).data_offset
    # A value, or a tensor's shape, type and offset, follows each name.
    name_ends = [match.end() for match in re.finditer(rb"[a-z0-9_]+\.[a-z0-9_.]+", data[:header_size])]
    path = original.with_name("damaged.gguf")
    outcomes = Counter()
    for seed in seeds:
        path.write_bytes(_damaged(data, header_size, name_ends, random.Random(seed)))
        try:
            _load(path)
            outcomes["loaded"] += 1
        except DFlash2Error as error:
            message = str(error)
            assert message.isprintable(), (seed, message)
            assert len(message) < 2000, (seed, message)
            outcomes["refused"] += 1
        except BaseException as error:
            error.add_note(f"With seed {seed} on {original.name}")
            raise
    return outcomes


def _damaged(data, header_size, name_ends, rng):
    data = bytearray(data)
    for _ in range(rng.choice([1, 1, 1, 2, 5])):
        anywhere = rng.randrange(header_size)
        field = rng.choice([4, *name_ends[:30], *rng.choices(name_ends, k=15)]) + rng.choice(
            [0, 4, 4, 4, 8, 12, 20, 24]
        )
        match rng.randrange(8):
            case 0:
                data[anywhere : anywhere + 1] = rng.randbytes(1)
            case 1:
                data[anywhere : anywhere + rng.randrange(9)] = rng.randbytes(rng.randrange(9))
            case 2:
                del data[rng.choice([anywhere, rng.randrange(len(data) + 1)]) :]
            case 3:
                data[field : field + 8] = struct.pack("<Q", rng.getrandbits(rng.randint(1, 64)))
            case _:
                data[field : field + 4] = struct.pack("<I", rng.choice(_NUMBERS))
    return data


def _load(path):
    checkpoint = open_checkpoint(path)
    checkpoint.fingerprint()
    checkpoint.weights.norm_fingerprint()
    if is_drafter(checkpoint.config):
        files = DrafterFiles(checkpoint)
        model = Drafter(EagerOps(), files.config)
        files.check(model.shapes())
        model.load(files.read)
        return
    tokenizer = checkpoint.tokenizer()
    tokenizer.decode(tokenizer.encode("Hi 東京<end>"))
    checkpoint.end_tokens()
    BuiltinTarget(checkpoint.config, checkpoint.weights, EagerOps())


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        for file in originals(Path(scratch)):
            print(dict(fuzz(file, range(int(sys.argv[1])))), flush=True)
