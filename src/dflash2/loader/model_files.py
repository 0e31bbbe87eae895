"""Find a model, its tokenizer and its drafter on disk or on the hub, and check them against each other."""

from collections.abc import Iterable, Iterator
from functools import cached_property
from pathlib import Path

from dflash2.config.options import Location
from dflash2.errors import DFlash2Error, notices
from dflash2.loader.checkpoint import Checkpoint, open_checkpoint
from dflash2.loader.drafter_files import BUNDLED, DrafterFiles
from dflash2.loader.drafter_layouts import is_drafter
from dflash2.loader.mtp_files import has_mtp
from dflash2.loader.published import (
    drafter_copies,
    drafter_of_base,
    drafter_of_relative,
    is_copy_of,
    published_drafter,
    published_target,
    trained_without_thinking,
)
from dflash2.loader.trained import trained_drafters
from dflash2.weights.hub import MODEL_FILES, SMALL_FILES, cached_name, is_local, locate

MTP = "mtp"  # as a draft: the model's own MTP head
_BASES_DRAFTER = "%s is taken for a fine-tune of %s, and gets its drafter. The output is unaffected."


class ModelFiles:
    """A model and its drafter on disk, with every check that is quick. Loading the weights may take minutes.

    Without `drafting`, no drafter is looked for. Without `with_weights`, a hub model's safetensors files are not
    downloaded until `fetch_weights` is called. `revision` is the model's, not the drafter's. With
    `quantised_drafter`, a quantised model gets the quantised copy of its published drafter.
    """

    def __init__(
        self,
        model: Location,
        draft: Location | None,
        *,
        drafting: bool,
        with_weights: bool = True,
        revision: str | None = None,
        quantised_drafter: bool = False,
    ) -> None:
        self._quantised_drafter = quantised_drafter
        self.name = str(model)
        self.revision = revision
        path = locate(model, files=MODEL_FILES if with_weights else SMALL_FILES, revision=revision)
        self.checkpoint: Checkpoint = open_checkpoint(path)
        self.local = is_local(model)
        self.with_weights = with_weights or self.local or self.checkpoint.is_gguf
        self.config = self.checkpoint.config
        if is_drafter(self.config):
            raise DFlash2Error(f"{model} is a drafter. Pass it as the draft, and its target as the model.")
        self.tokenizer = self.checkpoint.tokenizer()
        self.draft_name: str | None = None
        self.drafter_files: DrafterFiles | None = None
        self.mtp_source: Checkpoint | None = None  # if the draft is a GGUF file with the model's MTP head
        # Whether the drafter was trained for this model, or for the original of this copy. None if it does not say.
        self.matched: bool | None = None
        if drafting and draft is None:
            self._find_drafter()
        elif drafting and draft is not None and draft != MTP:
            self._open_drafter(draft)
        elif draft is not None and not drafting:
            notices.warning("The draft %s is not loaded, since this strategy uses none.", draft)

    @property
    def drafter_trained_without_thinking(self) -> bool:
        files = self.drafter_files
        if files and files.trained_for:
            return files.trained_for.reasoning_effort == "none"
        return trained_without_thinking(self.draft_name or "")

    def fetch_weights(self) -> Path:
        if not self.with_weights:
            self.checkpoint = open_checkpoint(locate(self.name, revision=self.revision))
            self.with_weights = True
        return self.checkpoint.path

    def published_drafters(self) -> tuple[str | None, str | None]:
        """To train on from: the model's own or its base's, and another model's with this vocabulary."""
        known = [*map(published_drafter, self._names()), *map(drafter_of_base, self._base_names())]
        sizes = (self.config.text_model().get(key, int, 0) for key in ("vocab_size", "hidden_size"))
        return next(filter(None, known), None), drafter_of_relative(*sizes)

    def bundled_drafter(self) -> DrafterFiles | None:
        """The bundled drafter for a model with this tokenizer, width and depth."""
        folders = [config.parent for config in sorted(BUNDLED.parent.glob("*/config.json"))]
        return next(self._fitting(folders), None) if "hidden_size" in self.config.text_model().values else None

    def trained_drafter(self) -> DrafterFiles | None:
        """The newest in the user's cache that was trained for this model, or for another copy of it."""
        return next(filter(self._is_target_of, self._fitting(trained_drafters())), None)

    def locate_drafter(self, draft: Location) -> Path:
        """Here `bundled` means the bundled drafter for this model, if there is one."""
        bundled = self.bundled_drafter() if draft == "bundled" else None
        return bundled.path if bundled else locate_drafter(draft)

    def fits(self, draft: Location) -> bool:
        """Whether the model has the sizes and the tokenizer that the drafter was made for."""
        checkpoint = open_checkpoint(self.locate_drafter(draft))
        if not is_drafter(checkpoint.config):
            raise DFlash2Error(f"{draft} is not a drafter. Name a DFlash, DFlash 2, DSpark, Domino or DSpine drafter.")
        files = DrafterFiles(checkpoint, self.config)
        same_tokenizer = not files.trained_for or self._has_tokenizer_of(files)
        return same_tokenizer and not files.mismatches(self.config.text_model().values)

    def _names(self) -> list[str]:
        """What the model is called, or the model that it is a quantised copy of."""
        path = self.checkpoint.path
        return [self.name, path.name, *filter(None, [cached_name(path)]), *self.checkpoint.origins()]

    def _base_names(self) -> list[str]:
        """What the model is called, and the models that its files say it was fine-tuned from."""
        return [*self._names(), *self.checkpoint.bases()]

    def _find_drafter(self) -> None:
        """The model's own drafter, or else its base's: a fine-tune accepts nearly as many of its draft tokens."""
        if trained := self.trained_drafter():
            self.draft_name, self.drafter_files, self.matched = str(trained.path), trained, True
            return
        if bundled := self.bundled_drafter():
            self.draft_name = "bundled"
            self.drafter_files = bundled
            self.matched = self._is_target_of(bundled)
            if not self.matched:
                notices.warning(_BASES_DRAFTER, self.name, bundled.trained_for and bundled.trained_for.name)
            return
        own = next(filter(None, map(published_drafter, self._names())), None)
        published = own or next(filter(None, map(drafter_of_base, self._base_names())), None)
        for name in drafter_copies(published, quantised=self.checkpoint.quantised and self._quantised_drafter):
            try:
                self._open_drafter(name)
            except DFlash2Error as error:  # nobody asked for it, and the model runs without it
                notices.warning("The published drafter %s is not used. %s", name, error)
            else:
                if not own:
                    notices.warning(_BASES_DRAFTER, self.name, published_target(name))
                return

    def _fitting(self, folders: Iterable[Path]) -> Iterator[DrafterFiles]:
        sizes = self.config.text_model().values
        for folder in folders:
            try:
                files = DrafterFiles(folder, self.config)
            except DFlash2Error as error:
                notices.warning("The drafter in %s is passed over. %s", folder, error)
                continue
            if not files.mismatches(sizes) and self._has_tokenizer_of(files):
                yield files

    def _open_drafter(self, draft: Location) -> None:
        checkpoint = open_checkpoint(self.locate_drafter(draft))
        if checkpoint.is_gguf and not is_drafter(checkpoint.config):
            if not has_mtp(checkpoint):
                raise DFlash2Error(f"{draft} is a model, not a drafter. Name a DFlash drafter, or an MTP head's file.")
            self.mtp_source = checkpoint
            return
        files = DrafterFiles(checkpoint, self.config)
        if files.trained_for and not self._has_tokenizer_of(files):
            raise DFlash2Error(
                f"The drafter was trained for {files.trained_for.name}, whose tokenizer differs from that of "
                f"{self.name}. Name the model that it was made for, or carry it over with `dflash2 train --init`."
            )
        files.check_target(self.config.text_model().values)
        self.matched = self._is_target_of(files) if files.trained_for else None
        if files.trained_for and not self.matched:
            notices.warning(
                "The drafter was trained for %s, and %s has other weights. The output is unaffected, "
                "but fewer drafts may be accepted.",
                files.trained_for.name,
                self.name,
            )
        self.draft_name = str(draft)
        self.drafter_files = files

    @cached_property
    def _norms(self) -> str | None:
        """Their fingerprint reads every norm, so it is asked for only once the weights are fetched."""
        return self.checkpoint.norm_fingerprint()

    def _has_tokenizer_of(self, drafter: DrafterFiles) -> bool:
        """Hashing a vocabulary is slow, and needless for the very model that the drafter was trained for."""
        if not (target := drafter.trained_for):
            return False
        if self.with_weights and target.norms and target.norms == self._norms:
            return True
        return target.tokenizer == self.tokenizer.fingerprint()

    def _is_target_of(self, drafter: DrafterFiles) -> bool:
        """Whether the drafter was trained for these weights, or either is a quantised or GGUF copy of the other."""
        target = drafter.trained_for
        assert target
        self.fetch_weights()
        if target.weights == self.checkpoint.fingerprint():
            return True
        if self.checkpoint.adapter or not (self.checkpoint.quant_method or target.quantised):
            return False
        if any(is_copy_of(name, target.name) or is_copy_of(target.name, name) for name in self._names()):
            return True
        return target.norms is not None and target.norms == self._norms


def locate_drafter(draft: Location) -> Path:
    if draft == "bundled":
        return BUNDLED
    # The model card names the drafter's authors and licence, which an export passes on.
    return locate(draft, "name a drafter's folder, or `bundled`", (*MODEL_FILES, "README.md"), drafter=True)


def named_target(draft: Location, flag: str, revision: str | None = None) -> tuple[str, str | None]:
    """The model that a drafter says it is for, and the revision that it was trained on unless one is given.

    `flag` is the option with which the user can name another.
    """
    config = open_checkpoint(locate_drafter(draft)).config
    if not is_drafter(config):
        raise DFlash2Error(f"{draft} is not a drafter. If it is a model, pass it as --model.")
    ours = config.section("dflash2").section("target")
    speculators = config.section("speculators_config").section("verifier")
    model = ours.optional("name", str) or speculators.optional("name_or_path", str) or published_target(str(draft))
    if not model:
        raise DFlash2Error(f"The drafter {draft} does not name its target. Pass that as {flag}.")
    if revision is None:
        revision = ours.optional("revision", str)
    try:
        locate(model, files=SMALL_FILES, revision=revision)
    except DFlash2Error as error:  # it may be a path on the machine that trained it
        raise DFlash2Error(f"The drafter names {model} as its target; {flag} gives another. {error}") from None
    return model, revision
