"""An export from start to end. Its folder appears complete and verified, or not at all."""

import shutil
import tempfile
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path

from safetensors import SafetensorError

from dflash2.config.fields import Fields
from dflash2.config.layouts import is_drafter
from dflash2.config.options import DEFAULT_MODEL
from dflash2.config.published import published_target
from dflash2.errors import DFlash2Error, UnsupportedError, first_line, notices
from dflash2.export import gguf
from dflash2.export.card import card, commands, source_files
from dflash2.export.engines import ENGINES, Launch
from dflash2.export.layout import Exporter
from dflash2.hub import SMALL_FILES, locate
from dflash2.loader.model import MTP, ModelFiles, locate_drafter


def export(
    model: str | None, draft: str | None, out: Path, required: Collection[str] = (), llama_cpp: Path | None = None
) -> dict[str, list[str]]:
    """Returns the commands for each engine: the `required` ones, or else all that can run the drafter."""
    with _writing(out):
        if any(out.iterdir()) if out.is_dir() else out.exists() or out.is_symlink():
            raise DFlash2Error(f"{out} exists already. Remove it, or give --out another name.")
    converter = gguf.find_converter(llama_cpp) if llama_cpp else None
    if draft == MTP:
        raise DFlash2Error("An MTP head is part of its model, and other engines read it there. Name a drafter.")
    loaded = ModelFiles(_own_target(draft) if model is None else model, draft, drafting=True, whole=False)
    if not (source := loaded.drafter_files):
        raise DFlash2Error(f"No drafter is known for {loaded.name}. Pass one as --draft; `dflash2 train` makes one.")
    if source.config.markov:
        raise UnsupportedError(
            "The drafter is a DSpark, and only DFlash drafters are exported. Use its folder as it is."
        )
    if source.reduced_vocabulary:
        raise UnsupportedError(
            f"The drafter has a `draft_vocab_size` of {source.reduced_vocabulary}, which the authors' layout cannot "
            "hold. Give it to vLLM as it is, or continue it on the whole vocabulary with `dflash2 train --init`."
        )
    launch = Launch(
        source.config,
        out,
        str(loaded.folder) if loaded.local else loaded.name,
        loaded.config.get("model_type", str, ""),
    )
    obstacles = _obstacles(launch)
    asked = [name for name in ENGINES if not required or name in required or (converter and name == "llama.cpp")]
    engines = [name for name in asked if name not in obstacles]
    must_work = [*required, *(["llama.cpp"] if converter else [])] if engines else asked
    if refusals := [obstacles[name] for name in obstacles if name in must_work]:
        fix = "Leave that engine out" if engines else "Run it with dflash2, or train one without that setting"
        raise UnsupportedError(f"{' '.join(refusals)} {fix}.")

    exporter = Exporter(source, loaded.fetch_weights)
    with _staged(out) as folder:
        exporter.write(folder)
        exporter.check(folder)
        if converter:
            gguf.convert(converter, folder, loaded.fetch_weights())
        kept = source_files(source.folder)
        for name, path in kept.items():
            shutil.copyfile(path, folder / name)
        # A card may be published, so it does not give the path of this machine's hub cache.
        steps = commands(launch, engines, loaded.folder if loaded.local else None, converted=bool(converter))
        (folder / "README.md").write_text(
            card(launch, steps, obstacles, has_source_card=bool(kept)), "utf-8", "replace"
        )
    for name in asked:
        if name in obstacles:
            notices.warning("%s", obstacles[name])
    return commands(
        launch, engines, loaded.folder if loaded.whole else None, converted=bool(converter), converter=converter
    )


def _own_target(draft: str | None) -> str:
    """The model that a drafter says it is for."""
    if draft is None:
        return DEFAULT_MODEL
    config = Fields.read(locate_drafter(draft) / "config.json")
    if not is_drafter(config):
        raise DFlash2Error(f"{draft} is not a drafter. If it is a model, pass it as --model.")
    ours = config.section("dflash2").section("target").optional("name", str)
    theirs = config.section("speculators_config").section("verifier").optional("name_or_path", str)
    if not (model := ours or theirs or published_target(draft)):
        raise DFlash2Error(f"The drafter {draft} does not name its target. Pass that as --model.")
    try:
        locate(model, files=SMALL_FILES)
    except DFlash2Error as error:  # it may be a path on the machine that trained it
        raise DFlash2Error(f"The drafter names {model} as its target; --model gives another. {error}") from None
    return model


def _obstacles(launch: Launch) -> dict[str, str]:
    found = {name: "; ".join(engine.obstacles(launch)) for name, engine in ENGINES.items()}
    return {name: f"{ENGINES[name].title} cannot run this drafter: {why}." for name, why in found.items() if why}


@contextmanager
def _staged(out: Path) -> Iterator[Path]:
    """A folder to fill, which becomes `out` if all goes well."""
    existed = out.is_dir()  # then it may be the working directory or a mount point, and so is kept
    with _writing(out):
        out.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".dflash2-export-", dir=out if existed else out.parent) as scratch:
            folder = Path(scratch, "drafter")
            folder.mkdir()
            yield folder
            if existed:
                for path in folder.iterdir():
                    shutil.move(path, out)
            else:
                folder.rename(out)


@contextmanager
def _writing(out: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, SafetensorError) as error:
        raise DFlash2Error(
            f"{out} cannot be written ({first_line(error)}). Free some disk space, or use another --out."
        ) from None
