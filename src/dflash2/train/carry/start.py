"""`--init auto`: the best drafter that a run can start from."""

from dflash2.backends.select import choose_device
from dflash2.config.options import DEFAULT_MODEL
from dflash2.config.training import TrainSettings
from dflash2.errors import DFlash2Error, notices
from dflash2.loader.model_files import ModelFiles
from dflash2.loader.published import published_target
from dflash2.util.system import memory_limit
from dflash2.weights.hub import weight_bytes

_TRAINING_BYTES = 9  # of memory for each byte of a bfloat16 drafter: float32 weights, gradients and momentum


def best_start(settings: TrainSettings, files: ModelFiles) -> str | None:
    """A drafter that was trained here for this model, a published one, or else the bundled one.

    Nothing is downloaded yet. None if no drafter can be had, as without a network.
    """
    if trained := files.trained_drafter():
        notices.warning("Training goes on from this model's drafter in %s.", trained.path)
        return str(trained.path)
    if files.bundled_drafter():
        notices.warning("Training goes on from this model's bundled drafter.")
        return "bundled"
    own, relative = files.published_drafters()
    for drafter, old_model in ((own, None), (relative, relative and published_target(relative))):
        if drafter:
            try:
                (drafter_bytes, *model_bytes), download = _sizes(drafter, *filter(None, [old_model]))
                _check_memory(settings, files, _TRAINING_BYTES * drafter_bytes + sum(model_bytes))
            except DFlash2Error as error:
                notices.warning("The published drafter %s is not used. %s", drafter, error)
            else:
                notices.warning("Starting from the published drafter %s.%s", drafter, download)
                return drafter
    try:
        _, download = _sizes(DEFAULT_MODEL)
    except DFlash2Error as error:
        notices.warning(
            "Starting from nothing, which takes hours, since the bundled drafter needs its model. %s", error
        )
        return None
    notices.warning("Starting from the bundled drafter, which is carried over from %s.%s", DEFAULT_MODEL, download)
    return "bundled"


def _sizes(*names: str) -> tuple[list[int], str]:
    """The bytes of hub repositories, and a sentence on those that must be downloaded."""
    found = {name: weight_bytes(name) for name in names}
    missing = [f"{name} ({size / 1e9:.2g} GB)" for name, (size, cached) in found.items() if not cached]
    return [size for size, _ in found.values()], f" That downloads {' and '.join(missing)}." if missing else ""


def _check_memory(settings: TrainSettings, files: ModelFiles, needed: int) -> None:
    left = max(0, memory_limit(choose_device(settings.device)) - files.checkpoint.readable_weights.text_size())
    if needed > left:
        raise DFlash2Error(f"Training it takes {needed / 1e9:.0f} GB of memory, and the model leaves {left / 1e9:.0f}.")
