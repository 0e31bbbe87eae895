"""Decide what to load and how, before any weight is read. The result can be printed."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from dflash2.backends.select import choose_device, torch_ops
from dflash2.config.options import GREEDY, ModelOptions, SamplingParams
from dflash2.errors import DFlash2Error, notices
from dflash2.loader.fit import Needs
from dflash2.loader.model_files import MTP, ModelFiles
from dflash2.loader.mtp_files import MtpFiles, has_mtp
from dflash2.loader.preflight import check_before_download
from dflash2.loader.target import is_builtin
from dflash2.models.mtp import Mtp
from dflash2.util.fields import Fields
from dflash2.util.files import expanded


@dataclass(frozen=True)
class Plan:
    options: ModelOptions
    files: ModelFiles
    mtp: MtpFiles | None  # the model's MTP head, if that is what drafts
    builtin: bool  # whether our own decoder runs it
    device: torch.device
    sampling: Mapping[str, Any]  # the settings that the model's files recommend

    @property
    def draft_name(self) -> str | None:
        return MTP if self.mtp else self.files.draft_name

    @property
    def drafter_bytes(self) -> int:
        drafter = self.files.drafter_files or self.mtp
        return drafter.size if drafter else 0

    def __str__(self) -> str:
        weights = self.files.checkpoint.readable_weights
        stored = weights.quantisation or str(weights.main_dtype() or "quantised").removeprefix("torch.")
        rounded = ", rounded to int8" if self.options.weights == "int8" and not weights.quantisation else ""
        drafter = f"{self.draft_name} ({self.drafter_bytes / 1e6:,.0f} MB)" if self.draft_name else "none"
        return (
            f"Model: {self.files.name} ({weights.text_size() / 1e9:.3g} GB, {stored}{rounded}), on the "
            f"{'builtin' if self.builtin else 'transformers'} backend and device {self.device}. Drafter: {drafter}."
        )


def resolve(options: ModelOptions, *, drafting: bool) -> Plan:
    """It downloads what is missing. Without `drafting`, no drafter is looked for."""
    check_before_download(options, choose_device(options.device), drafting=drafting)
    files = ModelFiles(
        options.model, options.draft, drafting=drafting, revision=options.revision, quantised_drafter=True
    )
    if options.chat_template is not None:
        files.tokenizer.use_template(expanded(options.chat_template))
    builtin = is_builtin(files.checkpoint, options.backend)
    mtp = _find_mtp(files, asked=options.draft is not None) if drafting and not files.drafter_files else None
    sampling = recommended_sampling(files.checkpoint.generation_config())
    device = choose_device(options.device, native=builtin)
    if builtin and device.type == "cuda":
        Needs.of(files.checkpoint.config, files.checkpoint.weights.text_size(), files.drafter_files, options).check(
            device, options.context
        )
    return Plan(options, files, mtp, builtin, device, sampling)


def _find_mtp(model: ModelFiles, *, asked: bool) -> MtpFiles | None:
    if not asked and not has_mtp(model.checkpoint):
        return None
    try:
        files = MtpFiles(model.mtp_source or model.checkpoint)
        files.check_target(model.config)
        files.check(Mtp(torch_ops(), files.target).shapes())
    except DFlash2Error as error:
        if asked:
            raise
        notices.warning("The model's MTP head is not used. %s", error)
        return None
    return files


def recommended_sampling(generation_config: Fields) -> dict[str, Any]:
    """The sampling settings in a generation_config.json. One that is out of range is left out, with a note."""
    stated = {name: value for name, value in generation_config.values.items() if name in GREEDY}
    if stated.get("top_k") == -1:  # vLLM's and llama.cpp's way to say that there is no limit
        stated["top_k"] = 0
    for name, value in list(stated.items()):
        try:
            SamplingParams(**{name: value})
        except DFlash2Error as error:
            notices.warning("%s: %s It is ignored.", generation_config.source, error)
            del stated[name]
    samples = generation_config.values.get("do_sample", bool(stated.keys() & {"top_p", "top_k", "min_p"}) or None)
    if samples is False:
        return stated | {"temperature": 0.0}
    return {"temperature": 1.0} | stated if samples else stated
