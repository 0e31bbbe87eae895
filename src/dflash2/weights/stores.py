"""The models that the hub's client, Ollama, LM Studio and llama.cpp keep on this machine."""

import json
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from dflash2.weights.gguf.names import COMPANION_FILE, GGUF_PART

OLLAMA = "ollama://"
_OLLAMA_DEFAULTS = re.compile(r"^registry\.ollama\.ai/(library/)?")


def stored_models() -> dict[str, Path]:
    """Each one's folder or GGUF file, under a name that selects it. Some may turn out to be no language models."""
    home = Path.home()
    cache = Path(os.environ.get("XDG_CACHE_HOME") or home / ".cache")
    folders = (
        *(home / ".lmstudio/models", cache / "lm-studio/models"),
        *(
            [Path(own)]
            if (own := os.environ.get("LLAMA_CACHE"))
            else [cache / "llama.cpp", home / "Library/Caches/llama.cpp"]
        ),
    )
    loose = {str(path): path for folder in folders for path in _models_under(folder)}
    return hub_models() | ollama_models() | loose


def hub_models() -> dict[str, Path]:
    from huggingface_hub import constants

    found = {}
    for reference in sorted(Path(constants.HF_HUB_CACHE).glob("models--*/refs/main")):
        repository = reference.parents[1]
        name = repository.name.removeprefix("models--").replace("--", "/")
        for path in _models_under(repository / "snapshots" / reference.read_text().strip()):
            if path.suffix == ".gguf":
                found[f"{name}:{GGUF_PART.sub('', path.name).removesuffix('.gguf')}"] = path
            elif path.parent.name == "snapshots":
                found[name] = path
    return found


def ollama_models() -> dict[str, Path]:
    """A manifest names the GGUF file by its hash."""
    own = os.environ.get("OLLAMA_MODELS")
    found = {}
    for root in [Path(own)] if own else [Path("/usr/share/ollama/.ollama/models"), Path.home() / ".ollama/models"]:
        with suppress(OSError):
            for manifest in sorted(root.glob("manifests/*/*/*/*")):
                name = _OLLAMA_DEFAULTS.sub("", manifest.parent.relative_to(root / "manifests").as_posix())
                with suppress(ValueError, LookupError, TypeError):
                    for layer in json.loads(manifest.read_bytes())["layers"]:
                        digest = re.fullmatch(r"sha256:([0-9a-f]{64})", layer["digest"])
                        if digest and layer["mediaType"] == "application/vnd.ollama.image.model":
                            found[f"{OLLAMA}{name}:{manifest.name}"] = root / "blobs" / f"sha256-{digest[1]}"
    return found


def _models_under(folder: Path) -> Iterator[Path]:
    yield from (path.parent for path in sorted(folder.rglob("config.json")) if any(path.parent.glob("*.safetensors")))
    for path in sorted(folder.rglob("*.gguf")):
        part = GGUF_PART.search(path.name)
        if not COMPANION_FILE.search(path.name) and (not part or int(part[1]) == 1):
            yield path
