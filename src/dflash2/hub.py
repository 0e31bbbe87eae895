"""From a folder or a Hugging Face hub name to files on disk."""

import json
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from dflash2.errors import DFlash2Error, first_line

# Data only: no pickles and no code.
SMALL_FILES = ("*.json", "*.jinja", "*.model", "merges.txt", "vocab.txt")
MODEL_FILES = (*SMALL_FILES, "*.safetensors")
_INDEX = "model.safetensors.index.json"
_HUB_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*")
_REVISION = re.compile(r"(?!.*\.\.)\w[^\s\\~^:?*\[\x00-\x1f]*")  # as git's names: it becomes a path in the cache
_HUB_PAGE = re.compile(r"(?:https?://)?(?:huggingface|hf)\.co/([\w.-]+/[\w.-]+)")


def locate(
    name: str | os.PathLike[str],
    otherwise: str = "name a local folder",
    files: Sequence[str] = MODEL_FILES,
    *,
    revision: str | None = None,
) -> Path:
    """The folder of a model or a drafter. If `name` is a hub name, its `files` are downloaded first."""
    if not isinstance(name, str | os.PathLike) or not str(name):
        raise DFlash2Error(f"Name a model by its folder or its hub name, not {name!r}.")
    _check_revision(revision)
    path = expanded(name)
    try:
        if revision is not None and path.exists():
            raise DFlash2Error(
                f"{name} is on this machine, and a revision ({revision}) applies to hub models only. "
                "Leave the revision out, or name the model as owner/name."
            )
        if path.is_dir():
            return path
        if path.exists():
            kind = "GGUF file, which only llama.cpp reads" if path.suffix == ".gguf" else "file"
            raise DFlash2Error(
                f"{name} is a {kind}. Name the folder that holds config.json and the .safetensors files."
            )
    except OSError as error:
        raise DFlash2Error(f"{name} cannot be opened ({error.strerror}). Check the name and its permissions.") from None
    if page := _HUB_PAGE.match(str(name)):
        raise DFlash2Error(f"{name} is a web address. Give the hub name alone: {page[1]}")
    if not isinstance(name, str) or not _HUB_NAME.fullmatch(name):
        raise DFlash2Error(f"There is no folder {name}. Name an existing folder, or a hub model as owner/name.")
    return download(name, "model", list(files), ignore=["*/*"], otherwise=otherwise, revision=revision)


def _check_revision(revision: object) -> None:
    if revision is not None and not (isinstance(revision, str) and _REVISION.fullmatch(revision)):
        raise DFlash2Error(f"A revision is a branch, a tag or a commit hash, such as main, not {revision!r}.")


def expanded(path: str | os.PathLike[str]) -> Path:
    """A shell leaves `~` alone in quotes and after `--option=`. As there, an unknown user's stays as it is."""
    return Path(os.path.expanduser(path))  # noqa: PTH111 (pathlib's raises)


def announced_size(name: str | os.PathLike[str], revision: str | None = None) -> int | None:
    """The bytes of a sharded hub model whose weights were never downloaded, from its index alone."""
    if not isinstance(name, str) or not _HUB_NAME.fullmatch(name):
        return None
    from huggingface_hub import try_to_load_from_cache

    try:
        _check_revision(revision)
        if Path(name).exists():
            return None
        cached = try_to_load_from_cache(name, "config.json", revision=revision)
        if isinstance(cached, str) and any(Path(cached).parent.glob("*.safetensors")):
            return None
        # Asked for the index alone, the hub's client warns about every model that has none.
        index = download(name, "model", ["config.json", _INDEX], otherwise="", revision=revision) / _INDEX
        return int(json.loads(index.read_bytes())["metadata"]["total_size"])
    except (OSError, ValueError, LookupError, TypeError):  # the download proper says what is wrong
        return None


def download(
    name: str,
    kind: str,
    files: list[str],
    *,
    ignore: list[str] | None = None,
    otherwise: str,
    revision: str | None = None,
) -> Path:
    """Fetch the matching files of a hub repository. A cached copy serves when the hub cannot be reached."""
    from huggingface_hub import errors, snapshot_download
    from huggingface_hub.utils.tqdm import tqdm

    class PatientBar(tqdm):
        """Stays out of sight when everything is cached already."""

        def __init__(self, *arguments: Any, **options: Any) -> None:
            super().__init__(*arguments, **options | {"delay": 1})

        def display(self, *arguments: Any, **options: Any) -> Any:
            # A new description is drawn whatever the delay.
            return self.n and self.format_dict["elapsed"] >= 1 and super().display(*arguments, **options)

    try:
        return Path(
            snapshot_download(
                name,
                repo_type=kind,
                revision=revision,
                allow_patterns=files,
                ignore_patterns=ignore,
                tqdm_class=PatientBar,
            )
        )
    except errors.GatedRepoError:
        problem = f"The {kind} {name} is gated. Accept its terms on the hub and run `hf auth login`"
    except errors.RevisionNotFoundError:
        problem = f"The {kind} {name} has no branch, tag or commit {revision or 'main'}. Check the revision"
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        problem = f"The hub has no {kind} {name} that you may read. Check the name and `hf auth login`"
    except Exception as error:  # the HTTP client's errors share no base class with the hub's
        cause = first_line(error.__cause__ or error).removesuffix(": None")
        wanted = f"revision {revision} of {name}" if revision else name
        problem = (
            f"Cannot get {wanted} from the Hugging Face hub ({cause}), "
            "and no whole copy is cached. Check the name and the connection"
        )
    raise DFlash2Error(f"{problem}, or {otherwise}.")
