"""Refuse a hub model that cannot be read or cannot fit, before its weights are downloaded."""

from contextlib import suppress
from dataclasses import replace

import torch

from dflash2.config.options import ModelOptions
from dflash2.errors import DFlash2Error, FitError, UnreadTypeError
from dflash2.loader.checkpoint import GgufCheckpoint
from dflash2.loader.drafter_files import DrafterFiles
from dflash2.loader.fit import Needs
from dflash2.loader.model_files import locate_drafter
from dflash2.loader.published import drafter_copies, published_drafter
from dflash2.util.fields import Fields
from dflash2.weights.hub import HubGguf, announced_folder, announced_ggufs

_HEADERS_TRIED = 4  # of a repository's other files. Each takes a few seconds


def check_before_download(options: ModelOptions, device: torch.device, *, drafting: bool) -> None:
    """Whatever else is wrong, such as the network, is left for the download to report."""
    others: list[HubGguf] = []
    if ggufs := announced_ggufs(options.model, options.revision):
        wanted, *others = ggufs
        try:
            checkpoint = GgufCheckpoint(wanted.path)
        except UnreadTypeError as error:
            other = _first_usable(others, options, device, None)
            raise UnreadTypeError(error.problem, other) if other else error from None
        except DFlash2Error:
            return
        config, size, quantised = checkpoint.config, checkpoint.weights.text_size(), checkpoint.quantised
    elif announced := announced_folder(options.model, options.revision):
        config, size = Fields.read(announced[0] / "config.json", required=False), announced[1]
        quantised = not config.values.keys().isdisjoint({"quantization_config", "quantization"})
    else:
        return
    drafter = None
    if drafting and Needs.of(config, size, None, options).fits(device, None):
        drafter = _expected_drafter(options, config, quantised=quantised)
    needs = Needs.of(config, size, drafter, options)
    try:
        needs.check(device, options.context)
    except FitError as error:
        smaller = [each for each in others if replace(needs, weights=each.size).fits(device, options.context)]
        other = _first_usable(smaller, options, device, drafter)
        raise FitError(f"{error} {other} fits as it is.") if other else error from None


def _expected_drafter(options: ModelOptions, config: Fields, *, quantised: bool) -> DrafterFiles | None:
    published = published_drafter(str(options.model))
    for name in [options.draft] if options.draft else drafter_copies(published, quantised=quantised):
        with suppress(DFlash2Error):
            return DrafterFiles(locate_drafter(name), config)
    return None


def _first_usable(
    files: list[HubGguf], options: ModelOptions, device: torch.device, drafter: DrafterFiles | None
) -> str | None:
    for each in files[:_HEADERS_TRIED]:
        with suppress(DFlash2Error):
            checkpoint = GgufCheckpoint(each.path)
            if Needs.of(checkpoint.config, checkpoint.weights.text_size(), drafter, options).fits(
                device, options.context
            ):
                return each.name
    return None
