"""A target, its tokenizer and its drafter, found and checked against each other, and then loaded."""

import os
from pathlib import Path

from dflash2.backends.eager.ops import EagerOps
from dflash2.backends.select import choose_device
from dflash2.checkpoint.drafter import BUNDLED, DrafterFiles
from dflash2.checkpoint.mtp import MtpFiles, has_mtp
from dflash2.checkpoint.safetensors import WeightFiles
from dflash2.config.fields import Fields
from dflash2.config.layouts import is_drafter
from dflash2.config.published import published_drafter
from dflash2.errors import DFlash2Error, notices
from dflash2.hub import MODEL_FILES, SMALL_FILES, expanded, locate
from dflash2.loader.drafter import LoadedDrafter, LoadedMtp
from dflash2.loader.target import check_before_download, load_target, read_end_tokens
from dflash2.models.mtp import Mtp
from dflash2.system import trim_heap
from dflash2.text.tokenizer import Tokenizer

Location = str | os.PathLike[str]
MTP = "mtp"  # as a draft, the model's own head


class ModelFiles:
    """All that is quick to check, before weights that may take minutes. Without `drafting`, no drafter is sought.

    Unless it is `whole`, a hub model's `folder` lacks the weights until `fetch_weights` is called.
    """

    def __init__(
        self,
        model: Location,
        draft: Location | None,
        *,
        drafting: bool,
        whole: bool = True,
        revision: str | None = None,
    ) -> None:
        self.name = str(model)
        self.revision = revision
        self.folder = locate(model, files=MODEL_FILES if whole else SMALL_FILES, revision=revision)
        self.local = self.folder == expanded(model)
        self.whole = whole or self.local
        self.config = Fields.read(self.folder / "config.json")
        if is_drafter(self.config):
            raise DFlash2Error(f"{model} is a drafter. Pass it as the draft, and its target as the model.")
        self.tokenizer = Tokenizer(self.folder)
        self.draft_name: str | None = None
        self.drafter_files: DrafterFiles | None = None
        self.matched: bool | None = None  # whether the drafter was trained for these very weights, if it says
        if drafting and draft is None:
            self._take_known()
        elif drafting and draft is not None and draft != MTP:
            self._take(draft)
        elif draft is not None and not drafting:
            notices.warning("The draft %s is not loaded, since this strategy uses none.", draft)

    def fetch_weights(self) -> Path:
        if not self.whole:
            self.folder = locate(self.name, revision=self.revision)
            self.whole = True
        return self.folder

    def _take_known(self) -> None:
        bundled = DrafterFiles(BUNDLED)
        if self._same_tokenizer(bundled) and _same_weights(bundled, self.fetch_weights()):
            self.draft_name, self.drafter_files, self.matched = "bundled", bundled, True
        elif published := published_drafter(self.name):
            try:
                self._take(published)
            except DFlash2Error as error:  # nobody asked for it, and the model runs without
                notices.warning("The published drafter %s is not used. %s", published, error)

    def _take(self, draft: Location) -> None:
        files = DrafterFiles(locate_drafter(draft), self.config)
        if files.trained_for and not self._same_tokenizer(files):
            raise DFlash2Error(
                f"The drafter was trained for {files.trained_for.name}, whose tokenizer differs from that of "
                f"{self.name}. Name the model that it was made for, or use this model's own drafter."
            )
        # A size that the config spells otherwise is checked once the target is loaded.
        text, wanted = self.config.text_model(), files.config
        files.check_target(
            hidden_size=text.get("hidden_size", int, wanted.backbone.hidden_size),
            vocab_size=text.get("vocab_size", int, wanted.backbone.vocab_size),
            layers=text.get("num_hidden_layers", int, wanted.target_layers),
        )
        self.matched = _same_weights(files, self.fetch_weights()) if files.trained_for else None
        if files.trained_for and not self.matched:
            notices.warning(
                "The drafter was trained for %s, and %s has other weights. The output is unaffected, "
                "but fewer drafts may be accepted.",
                files.trained_for.name,
                self.name,
            )
        self.draft_name, self.drafter_files = str(draft), files

    def _same_tokenizer(self, drafter: DrafterFiles) -> bool:
        return drafter.trained_for is not None and drafter.trained_for.tokenizer == self.tokenizer.fingerprint()


class LoadedModel(ModelFiles):
    def __init__(
        self,
        model: Location,
        draft: Location | None,
        *,
        backend: str,
        device: str,
        drafting: bool,
        weights: str = "auto",
        revision: str | None = None,
    ) -> None:
        torch_device = choose_device(device)
        check_before_download(model, torch_device, weights, revision)
        super().__init__(model, draft, drafting=drafting, revision=revision)
        self.weights = weights
        self.end_tokens = read_end_tokens(self.folder)
        if self.tokenizer.end_token is not None:
            self.end_tokens.add(self.tokenizer.end_token)
        files = self.drafter_files
        mtp = self._find_mtp(asked=draft == MTP) if drafting and not files else None
        either = files or mtp
        self.target = load_target(
            self.folder, backend, torch_device, weights, drafter_size=either.size if either else 0
        )
        trim_heap()
        self.drafter = LoadedDrafter(files, self.target) if files else None
        self.drafter_or_mtp = self.drafter or (LoadedMtp(mtp, self.target) if mtp else None)

    def _find_mtp(self, *, asked: bool) -> MtpFiles | None:
        if not asked and not has_mtp(WeightFiles.of_model(self.folder)):
            return None
        try:
            files = MtpFiles(self.folder)
            files.check(Mtp(EagerOps(), files.target).shapes())
        except DFlash2Error as error:
            if asked:
                raise
            notices.warning("The model's MTP head is not used. %s", error)
            return None
        self.draft_name = MTP
        return files


def locate_drafter(draft: Location) -> Path:
    if draft == "bundled":
        return BUNDLED
    # Its card gives its authors and its licence, which an export passes on.
    return locate(draft, "name a drafter's folder, or `bundled`", (*MODEL_FILES, "README.md"))


def _same_weights(drafter: DrafterFiles, model: Path) -> bool:
    return drafter.trained_for is not None and drafter.trained_for.weights == WeightFiles.of_model(model).fingerprint()
