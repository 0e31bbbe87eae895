"""Copy a trained drafter into the package, with its matrices rounded to int8. Its card is left as it is."""

import argparse
import json
from pathlib import Path

from safetensors.torch import load_file, save

from dflash2.loader.drafter_files import BUNDLED, COMPACT_VERSION
from dflash2.weights.safetensors import rounded


def bundle(source: Path, folder: Path) -> None:
    config = json.loads((source / "config.json").read_text())
    config["dflash2"]["format_version"] = COMPACT_VERSION
    tensors = rounded(load_file(source / "compact.safetensors"))
    folder.mkdir(exist_ok=True)
    (folder / "compact.safetensors").write_bytes(save(tensors, {"format": "pt"}))
    (folder / "config.json").write_text(json.dumps(config, indent=2) + "\n")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", type=Path, help="the --out of a finished run")
    parser.add_argument("name", help="of its folder in the package, such as smollm2-360m-instruct")
    options = parser.parse_args()
    bundle(options.source, BUNDLED.with_name(options.name))
