"""From a path or a Hugging Face hub name to files on disk."""

import errno
import glob
import io
import json
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from difflib import get_close_matches
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Any, BinaryIO, NamedTuple, cast
from urllib.parse import quote

from dflash2.errors import DFlash2Error, first_line
from dflash2.util.files import expanded
from dflash2.util.terminal import progress
from dflash2.weights.gguf.names import COMPANION_FILE, DRAFTER_FILE, GGUF_PART
from dflash2.weights.stores import OLLAMA, hub_models, ollama_models

# Data only: no pickles and no code.
SMALL_FILES = ("*.json", "*.jinja", "*.model", "merges.txt", "vocab.txt")
MODEL_FILES = (*SMALL_FILES, "*.safetensors", "mask_embedding.pt")  # the last is a drafter's, and is never unpickled
ADAPTER_CONFIG = "adapter_config.json"

_INDEX = "model.safetensors.index.json"
_HUB_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*")
_HUB_PAGE = re.compile(r"(?:https?://)?(?:huggingface|hf)\.co/([\w.-]+/[\w.-]+(:[\w.-]+)?)")
_TAGGED = re.compile(r"(.{2,}):([\w.-]+)")
_REVISION = re.compile(r"(?!.*\.\.)\w[^\s\\~^:?*\[\x00-\x1f]*")  # git's rules; it becomes a path in the hub cache
_RANGE_BYTES = 4 << 20
_DEFAULT_TAGS = ("Q4_K_M", "Q8_0")  # as in llama.cpp


def locate(
    name: str | os.PathLike[str],
    otherwise: str = "name a local folder",
    files: Sequence[str] = MODEL_FILES,
    *,
    revision: str | None = None,
    drafter: bool = False,
) -> Path:
    """The folder or the GGUF file of a model or a `drafter`.

    From the hub, the matching `files` are downloaded first, or else the one GGUF that `name:TAG` selects.
    `otherwise` ends the message if that fails.
    """
    if not isinstance(name, str | os.PathLike) or not str(name):
        raise DFlash2Error(f"Name a model by its folder, its GGUF file or its hub name, not {name!r}.")
    _check_revision(revision)
    if str(name).startswith(OLLAMA):
        stored = ollama_models()
        if not (blob := stored.get(str(name)) or stored.get(f"{name}:latest")):
            raise DFlash2Error(f"Ollama has no {name} on this machine. `dflash2 models` lists those that it has.")
        name = blob
    try:
        source, tag = _split_tag(name)
        if expanded(source).exists():
            if revision is not None:
                raise DFlash2Error(
                    f"{name} is on this machine, and a revision ({revision}) applies to hub models only. "
                    "Leave the revision out, or name the model as owner/name."
                )
            return _locate_local(expanded(source), tag, drafter=drafter)
    except OSError as error:
        raise DFlash2Error(f"{name} cannot be opened ({error.strerror}). Check the name and its permissions.") from None
    if page := _HUB_PAGE.match(str(name)):
        raise DFlash2Error(f"{name} is a web address. Give the hub name alone: {page[1]}")
    if source.lower().endswith(".gguf"):
        raise DFlash2Error(
            f"There is no file {name}. Name an existing file, or a GGUF on the hub as owner/name:Q4_K_M."
        )
    if not isinstance(name, str) or not _HUB_NAME.fullmatch(source):
        raise DFlash2Error(f"There is no folder {name}. Name an existing folder, or a hub model as owner/name.")
    if Path(source).parent.is_dir():  # it may as well be a mistyped path as a hub name
        otherwise += f" (there is no folder {source} here)"

    if tag is None and not source.upper().endswith("-GGUF"):
        folder = download(source, "model", list(files), ignore=["*/*"], otherwise=otherwise, revision=revision)
        lacks_weights = "*.safetensors" in files and not any(folder.glob("*.safetensors*"))
        if (folder / ADAPTER_CONFIG).exists() or ((folder / "config.json").exists() and not lacks_weights):
            return folder
        return _download_gguf(source, None, revision, otherwise, drafter=drafter) or folder
    if path := _download_gguf(source, tag, revision, otherwise, drafter=drafter):
        return path
    raise DFlash2Error(f"{source} has no GGUF files. Name a repository that has, or its model without a tag.")


def is_local(name: str | os.PathLike[str]) -> bool:
    return str(name).startswith(OLLAMA) or expanded(_split_tag(name)[0]).exists()


def cached_name(path: Path) -> str | None:
    """The hub name of the repository that a path belongs to, if it lies in a hub cache, the default one or another."""
    from huggingface_hub import scan_cache_dir

    repository = next((each.parent.resolve() for each in path.absolute().parents if each.name == "snapshots"), None)
    with suppress(OSError):
        cached = scan_cache_dir(repository.parent).repos if repository else ()
        return next((each.repo_id for each in cached if each.repo_path == repository), None)
    return None


def base_models(folder: Path) -> list[str]:
    """The `base_model` of a folder's model card. A hub model's card is fetched for this."""
    from huggingface_hub import metadata_load

    try:
        if not (folder / "README.md").exists() and (name := cached_name(folder)):
            download(name, "model", ["README.md"], otherwise="", revision=folder.name)
        stated = (metadata_load(folder / "README.md") or {}).get("base_model")
    except Exception:  # a card is optional, and YAML's errors share no base class with the others
        return []
    return [each for each in (stated if isinstance(stated, list) else [stated]) if isinstance(each, str)]


class HubGguf(NamedTuple):
    """A GGUF model of a repository."""

    name: str  # which selects it
    size: int
    path: Path  # of its first part. It can be opened and read, by range requests


class _RemotePath(PurePosixPath):
    @contextmanager
    def open(self, mode: str) -> Iterator[BinaryIO]:
        from huggingface_hub import HfFileSystem

        with _hub_errors(str(self), "file", None, ""), HfFileSystem().open(str(self), "rb", cache_type="none") as file:
            yield io.BufferedReader(file, _RANGE_BYTES)


def announced_ggufs(name: str | os.PathLike[str], revision: str | None) -> list[HubGguf]:
    """The GGUF that `name` selects on the hub, unless it is cached, and then the others, the nearest in size first."""
    from huggingface_hub import try_to_load_from_cache

    with suppress(OSError, DFlash2Error):  # the download reports what is wrong
        source, tag = _split_tag(name)
        if _is_on_hub(name, revision) and (tag or source.upper().endswith("-GGUF")):
            sizes = _hub_gguf_files(source, revision, otherwise="")
            root = _RemotePath(f"{source}@{quote(revision, safe='')}" if revision else source)

            def described(parts: list[str]) -> HubGguf:
                own = PurePosixPath(GGUF_PART.sub("", parts[0])).name
                return HubGguf(f"{source}:{own}", sum(map(sizes.__getitem__, parts)), cast(Path, root / parts[0]))

            chosen = _choose_gguf(list(sizes), tag, source, drafter=False)
            if not all(try_to_load_from_cache(source, part, revision=revision) for part in chosen):
                parts = _by_model(sizes)
                models = [described(parts[each]) for each in _of_kind(parts, drafter=False) if parts[each] != chosen]
                wanted = described(chosen)
                return [wanted, *sorted(models, key=lambda each: abs(each.size - wanted.size))]
    return []


def announced_folder(name: str | os.PathLike[str], revision: str | None) -> tuple[Path, int] | None:
    """A folder with a hub model's config, and the bytes of its weights, if they are sharded and not downloaded yet."""
    from huggingface_hub import try_to_load_from_cache

    with suppress(OSError, ValueError, LookupError, TypeError):  # the download reports what is wrong
        if isinstance(name, str) and _is_on_hub(name, revision) and _HUB_NAME.fullmatch(name):
            cached = try_to_load_from_cache(name, "config.json", revision=revision)
            if name.upper().endswith("-GGUF") or (
                isinstance(cached, str) and any(Path(cached).parent.glob("*.safetensors"))
            ):
                return None
            # If it is asked for the index alone, the hub's client warns about every model that has none.
            folder = download(name, "model", ["config.json", _INDEX], otherwise="", revision=revision)
            return folder, int(json.loads((folder / _INDEX).read_bytes())["metadata"]["total_size"])
    return None


def _is_on_hub(name: str | os.PathLike[str], revision: str | None) -> bool:
    _check_revision(revision)
    return isinstance(name, str) and bool(_HUB_NAME.fullmatch(_split_tag(name)[0])) and not is_local(name)


def weight_bytes(name: str) -> tuple[int, bool]:
    """The size of a hub repository's safetensors files, and whether they are cached. It raises if the hub refuses."""
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils.tqdm import disable_progress_bars

    wanted: dict[str, Any] = {"allow_patterns": "*.safetensors", "ignore_patterns": "*/*"}
    with suppress(OSError):
        if cached := list(Path(snapshot_download(name, local_files_only=True, **wanted)).glob("*.safetensors")):
            return sum(path.stat().st_size for path in cached), True
    with _hub_errors(name, "model", None, "choose a drafter with --init"), disable_progress_bars():
        files = snapshot_download(name, dry_run=True, **wanted)
    return sum(each.file_size or 0 for each in files), False


def download(
    name: str,
    kind: str,
    files: list[str],
    *,
    ignore: list[str] | None = None,
    otherwise: str,
    revision: str | None = None,
) -> Path:
    """Fetch the matching files of a hub repository. The hub is not asked if they are known to be cached."""
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils.tqdm import tqdm

    class Bar(tqdm):
        """Reports the hub client's count of bytes, after a second of downloading, so never for cached files."""

        def __init__(self, *arguments: Any, **options: Any) -> None:
            super().__init__(*arguments, **options | {"file": io.StringIO(), "disable": False})

        def display(self, *arguments: Any, **options: Any) -> None:
            if self.unit == "B" and self.n and self.total and self.format_dict["elapsed"] >= 1:
                show(f"Downloading {name}, MB", self.n // 10**6, self.total // 10**6)

    fetch = partial(
        snapshot_download, name, repo_type=kind, revision=revision, allow_patterns=files, ignore_patterns=ignore
    )
    with _hub_errors(name, kind, revision, otherwise), progress() as show:
        if _cached_listing(name, kind, revision):  # without one, the client takes any cached folder as whole
            with suppress(FileNotFoundError):
                return Path(fetch(local_files_only=True))
        return Path(fetch(tqdm_class=Bar))


def _cached_listing(name: str, kind: str, revision: str | None) -> dict[str, int]:
    """The size of each file that a repository had at its last download, if there was one."""
    from huggingface_hub import errors, get_cached_repo_tree

    with suppress(errors.CachedRepoTreeNotFoundError):
        return {each.path: each.size for each in get_cached_repo_tree(name, repo_type=kind, revision=revision)}
    return {}


def _check_revision(revision: object) -> None:
    if revision is not None and not (isinstance(revision, str) and _REVISION.fullmatch(revision)):
        raise DFlash2Error(f"A revision is a branch, a tag or a commit hash, such as main, not {revision!r}.")


def _split_tag(name: str | os.PathLike[str]) -> tuple[str, str | None]:
    """`owner/name:TAG` or `folder:TAG` in its two parts. A path that exists has no tag, whatever it is called."""
    tagged = _TAGGED.fullmatch(str(name))
    return (tagged[1], tagged[2]) if tagged and not expanded(name).exists() else (str(name), None)


def _locate_local(path: Path, tag: str | None, *, drafter: bool) -> Path:
    if not path.is_dir():
        if tag:
            raise DFlash2Error(f"{path} is one file, so there is nothing for the tag {tag} to choose. Leave it out.")
        return path
    if tag is None and any(path.glob("*.safetensors*")):
        return path
    if names := _gguf_files_in(path, subfolders=tag is not None):
        return path / _choose_gguf(names, tag, str(path), drafter=drafter, same_model=False)[0]
    if tag:
        raise DFlash2Error(f"{path} has no GGUF files for the tag {tag} to choose from. Leave it out.")
    return path


def _gguf_files_in(folder: Path, *, subfolders: bool) -> list[str]:
    paths = [*folder.glob("*.gguf"), *(folder.glob("*/*.gguf") if subfolders else ())]
    return sorted(path.relative_to(folder).as_posix() for path in paths)


def _by_model(names: Iterable[str]) -> dict[str, list[str]]:
    """The parts of each GGUF, under its name without their numbers."""
    parts: dict[str, list[str]] = {}
    for name in sorted(names):
        parts.setdefault(GGUF_PART.sub("", name), []).append(name)
    return parts


def _of_kind(names: Iterable[str], *, drafter: bool) -> list[str]:
    models = [name for name in names if not COMPANION_FILE.search(PurePosixPath(name).name)]
    return [name for name in models if bool(DRAFTER_FILE.search(PurePosixPath(name).name)) == drafter] or models


def _choose_gguf(
    names: list[str], tag: str | None, source: str, *, drafter: bool, same_model: bool = True
) -> list[str]:
    """The parts of the one GGUF among `names` that has the tag.

    A hub repository holds one model in many sizes, so there is a default tag. A local folder may hold any models,
    so without `same_model` the choice must be the only one.
    """
    parts = _by_model(names)
    models = _of_kind(parts, drafter=drafter)

    def tagged(tag: str, among: Sequence[str]) -> list[str]:
        pattern = re.compile(rf"(^|[-./]){re.escape(tag)}([-.]|$)", re.IGNORECASE)
        found = [name for name in among if pattern.search(name)]
        # Q4_K_M also matches UD-Q4_K_M, which is taken only if there is no plain one.
        return [name for name in found if f"ud-{tag}".lower() not in name.lower()] or found

    if tag:
        found = tagged(tag, models) or (tagged(tag, list(parts)) if tag.lower().endswith(".gguf") else [])
    else:
        defaults = (tagged(each, models) for each in (_DEFAULT_TAGS if same_model else ()))
        found = next(filter(None, defaults), models)
    if len(found) == 1:
        return parts[found[0]]
    choices = [PurePosixPath(name).name for name in found or models or parts]
    problem = f"{len(found)} GGUF models" if found else "no GGUF model"
    raise DFlash2Error(
        f"{source} has {problem}{f' with the tag {tag}' if tag else ''}. Name one as {source}:TAG, where TAG is "
        f"a file's name or a part of it: {', '.join(choices[:30])}{', ...' if len(choices) > 30 else ''}."
    )


def _download_gguf(name: str, tag: str | None, revision: str | None, otherwise: str, *, drafter: bool) -> Path | None:
    """The first part of the chosen GGUF, or None if the repository has none."""
    if not (names := list(_hub_gguf_files(name, revision, otherwise))):
        return None
    parts = _choose_gguf(names, tag, name, drafter=drafter)
    return download(name, "model", list(map(glob.escape, parts)), otherwise=otherwise, revision=revision) / parts[0]


def _hub_gguf_files(name: str, revision: str | None, otherwise: str) -> dict[str, int]:
    """The size of each GGUF file in a repository. When the hub cannot be reached, of each one in the cache."""
    from huggingface_hub import errors, model_info, snapshot_download

    with _hub_errors(name, "model", revision, otherwise):
        if known := _cached_listing(name, "model", revision):
            return {path: size for path, size in known.items() if path.lower().endswith(".gguf")}
        try:
            listed = model_info(name, revision=revision, files_metadata=True, timeout=10).siblings or []
            return {each.rfilename: each.size or 0 for each in listed if each.rfilename.lower().endswith(".gguf")}
        except errors.RevisionNotFoundError:
            raise
        except Exception:  # the HTTP client's errors share no base class with the hub's
            with suppress(errors.LocalEntryNotFoundError):
                snapshot = Path(snapshot_download(name, revision=revision, allow_patterns=[], local_files_only=True))
                if cached := _gguf_files_in(snapshot, subfolders=True):
                    return {each: (snapshot / each).stat().st_size for each in cached}
            raise


@contextmanager
def _hub_errors(name: str, kind: str, revision: str | None, otherwise: str) -> Iterator[None]:
    from huggingface_hub import errors

    try:
        yield
        return
    except errors.GatedRepoError:
        problem = f"The {kind} {name} is gated. Accept its terms on the hub and run `hf auth login`"
    except errors.RevisionNotFoundError:
        problem = f"The {kind} {name} has no branch, tag or commit {revision or 'main'}. Check the revision"
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        problem = f"The hub has no {kind} {name} that you may read. Check the name and `hf auth login`"
    except Exception as error:  # the HTTP client's errors share no base class with the hub's
        if getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT) or "No space left" in str(error):
            raise DFlash2Error(
                f"The disk is full, so {name} cannot be downloaded. Free some space, or set HF_HOME to a folder "
                "on a larger disk."
            ) from None
        cause = first_line(error.__cause__ or error).removesuffix(": None")
        wanted = f"revision {revision} of {name}" if revision else name
        problem = (
            f"Cannot get {wanted} from the Hugging Face hub ({cause}), "
            "and no whole copy is cached. Check the name and the connection"
        )
    cached = hub_models() if kind == "model" else {}
    meant = [] if name in cached else get_close_matches(name, cached, 1, 0.8)
    suggestion = f" Did you mean {meant[0]}, which is cached?" if meant else ""
    raise DFlash2Error(f"{problem}, or {otherwise}.{suggestion}") from None
