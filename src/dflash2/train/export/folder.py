"""An export from start to end. Its folder appears complete and verified, or not at all."""

import shutil
import tempfile
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from safetensors import SafetensorError

from dflash2.config.flags import command_line
from dflash2.config.options import DEFAULT_MODEL
from dflash2.errors import DFlash2Error, UnsupportedError, first_line, notices
from dflash2.loader.drafter_files import DrafterFiles
from dflash2.loader.model_files import MTP, ModelFiles, named_target
from dflash2.loader.trained import COMPACT_FOLDER
from dflash2.train.export.card import card, commands, find_converter, source_files
from dflash2.train.export.engines import ENGINES, GGUF_NAME, Launch, tensor_parallel_warning
from dflash2.train.export.gguf import write_gguf
from dflash2.train.export.layout import Exporter, exported_config, read_embedding, read_head


def export(
    model: str | None,
    draft: str | None,
    out: Path,
    required: Collection[str] = (),
    llama_cpp: Path | None = None,
    revision: str | None = None,
    context: int | None = None,
) -> dict[str, list[str]]:
    """Returns the commands for each engine: the `required` ones, or else all that can run the drafter."""
    with _writing(out):
        if any(out.iterdir()) if out.is_dir() else out.exists() or out.is_symlink():
            raise DFlash2Error(f"{out} exists already. Remove it, or give --out another name.")
    converter = find_converter(llama_cpp) if llama_cpp else None
    if draft == MTP:
        raise DFlash2Error("An MTP head is part of its model, and other engines read it there. Name a drafter.")
    if model is None:
        model, revision = named_target(draft, "--model", revision) if draft else (DEFAULT_MODEL, revision)
    files = ModelFiles(model, draft, drafting=True, with_weights=False, revision=revision)
    source = _exportable_drafter(files)
    if draft is None and source.path.name == COMPACT_FOLDER:  # that run's portable drafter suits every engine
        source = DrafterFiles(source.path.parent, files.config)
    launch = _launch(files, source, out, context)
    if launch.quantisation == "gguf" and not (required or converter) and "llama.cpp" in _obstacles(launch):
        launch = _for_original(launch, files, source)
    obstacles = _obstacles(launch)
    engines = _choose_engines(obstacles, required, converting=bool(converter))
    split = any(ENGINES[name].tensor_parallel for name in engines)
    warning = tensor_parallel_warning(exported_config(source)) if split else None

    embed = None
    head = None
    if source.compact or source.config.carried:
        files.fetch_weights()
        embed = read_embedding(files.checkpoint, source)
        head = read_head(files.checkpoint, embed) if source.config.carried else None
    exporter = Exporter(source, embed, head)
    with _staged(out) as folder:
        exporter.write(folder)
        exporter.check(folder)
        if "llama.cpp" in engines:
            write_gguf(folder / GGUF_NAME, source.config, exporter.tensors, files.checkpoint)
        for engine in engines:
            for name, content in ENGINES[engine].files.items():
                (folder / name).write_text(content(launch), "utf-8", "replace")
        kept = source_files(source.path)
        for name, path in kept.items():
            shutil.copyfile(path, folder / name)
        # A card may be published, so it does not give the path of this machine's hub cache.
        steps = commands(launch, engines, files.checkpoint.path if files.local else None)
        without_thinking = files.drafter_trained_without_thinking
        text = card(
            launch, steps, obstacles, warning=warning, has_source_card=bool(kept), without_thinking=without_thinking
        )
        (folder / "README.md").write_text(text, "utf-8", "replace")
    if not required:
        for obstacle in obstacles.values():
            notices.warning("%s", obstacle)
    if warning:
        notices.warning("%s", warning)
    target_path = files.checkpoint.path if files.with_weights else None
    return commands(launch, engines, target_path, converter)


def _exportable_drafter(files: ModelFiles) -> DrafterFiles:
    if not (drafter := files.drafter_files):
        command = command_line("train", {"--model": files.name, "--revision": files.revision})
        raise DFlash2Error(f"No drafter is known for {files.name}. Pass one as --draft, or make one: {command}")
    if drafter.checkpoint.quant_method:
        raise UnsupportedError(
            f"The drafter {files.draft_name} is a GGUF or is quantised, and an export holds float weights. "
            "Use it as it is, or give --draft the drafter that it was made from."
        )
    if not drafter.config.is_dflash:
        raise UnsupportedError(
            f"The drafter is a {drafter.config.head_type.title}, and only DFlash drafters are exported. "
            "Its folder is in its authors' layout already: give that to an engine that runs such drafters."
        )
    drafter.require_trainable("exported", "Use its folder as it is.")
    if drafter.reduced_vocabulary:
        raise UnsupportedError(
            f"The drafter has a `draft_vocab_size` of {drafter.reduced_vocabulary}, which the authors' layout cannot "
            "hold. Give it to vLLM as it is, or continue it on the whole vocabulary with `dflash2 train --init`."
        )
    return drafter


def _launch(files: ModelFiles, drafter: DrafterFiles, out: Path, context: int | None) -> Launch:
    checkpoint = files.checkpoint
    if checkpoint.adapter:
        raise UnsupportedError(
            f"{files.name} is a LoRA adapter, and engines are started on a whole model. "
            "Give --model the adapter's base, or the two merged."
        )
    return Launch(
        drafter.config,
        out,
        target=str(checkpoint.path) if files.local else files.name,
        revision=files.revision,
        family=files.config.get("model_type", str, ""),
        context_length=files.config.text_model().get(
            "max_position_embeddings", int, drafter.config.backbone.max_positions
        ),
        quantisation=checkpoint.quant_method,
        context=context,
    )


def _for_original(launch: Launch, files: ModelFiles, drafter: DrafterFiles) -> Launch:
    """Only llama.cpp takes a GGUF target. The drafter suits the model that it was converted from just as well."""
    known = files.matched and files.draft_name == "bundled" and drafter.trained_for
    name = known.name if known else "ORIGINAL_MODEL"
    notices.warning("No engine runs this drafter beside a GGUF. The commands name its safetensors original, %s.", name)
    return replace(launch, target=name, revision=None, quantisation=None)


def _choose_engines(obstacles: Mapping[str, str], required: Collection[str], *, converting: bool) -> list[str]:
    """Refuses the export if a required engine cannot run the drafter, or if none can. A converter implies llama.cpp."""
    must_work = {*required, *(["llama.cpp"] if converting else [])}
    asked = [name for name in ENGINES if not required or name in must_work]
    engines = [name for name in asked if name not in obstacles]
    if refusals := [obstacles[name] for name in asked if name in obstacles and (name in must_work or not engines)]:
        able = " or ".join(["dflash2", *(engine.title for name, engine in ENGINES.items() if name not in obstacles)])
        fix = "Leave that engine out" if engines else f"Run it with {able}"
        raise UnsupportedError(f"{' '.join(refusals)} {fix}.")
    return engines


def _obstacles(launch: Launch) -> dict[str, str]:
    found = {name: "; ".join(engine.obstacles(launch)) for name, engine in ENGINES.items()}
    return {name: f"{ENGINES[name].title} cannot run this drafter: {why}." for name, why in found.items() if why}


@contextmanager
def _staged(out: Path) -> Iterator[Path]:
    """A folder to fill, which becomes `out` if all goes well."""
    existed = out.is_dir()  # an existing folder is kept, since it may be the working directory or a mount point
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
