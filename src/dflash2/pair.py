"""A target, its tokenizer and its drafter, loaded together and checked against each other."""

import os
from pathlib import Path

from dflash2.checkpoint.drafter import BUNDLED, DrafterFiles
from dflash2.checkpoint.weights import WeightFiles
from dflash2.config.fields import Fields
from dflash2.errors import DFlash2Error, notices
from dflash2.hub import locate
from dflash2.ops.choice import choose_device
from dflash2.proposers.loading import LoadedDrafter
from dflash2.targets.loading import load_target, read_end_tokens
from dflash2.text.tokenizer import Tokenizer

Location = str | os.PathLike[str]


class Pair:
    """Without `drafting`, no drafter is looked for or loaded."""

    def __init__(
        self,
        model: Location,
        draft: Location | None,
        *,
        backend: str,
        device: str,
        drafting: bool,
        weights: str = "auto",
    ) -> None:
        # Everything that is quick to check comes before the weights, which may take minutes.
        torch_device = choose_device(device)
        self.name, self.folder = str(model), locate(model)
        if "dflash_config" in Fields.read(self.folder / "config.json").values:
            raise DFlash2Error(f"{model} is a drafter. Pass it as the draft, and its target as the model.")
        self.tokenizer = Tokenizer(self.folder)
        self.end_tokens = read_end_tokens(self.folder)
        if self.tokenizer.end_token is not None:
            self.end_tokens.add(self.tokenizer.end_token)
        files = self._find_drafter(draft) if drafting else None

        self.target = load_target(self.folder, backend, torch_device, weights)
        self.drafter = LoadedDrafter(files, self.target) if files else None
        self.draft_name = str(draft or "bundled") if files else None
        if draft and files and files.trained_for and not _same_weights(files, self.folder):
            notices.warning(
                "The drafter was trained for %s, and %s has other weights. The output is unaffected, "
                "but fewer drafts may be accepted.",
                files.trained_for.name,
                self.name,
            )

    def _find_drafter(self, draft: Location | None) -> DrafterFiles | None:
        bundled = draft is None or draft == "bundled"
        files = DrafterFiles(BUNDLED if bundled else locate(draft or "", "name a drafter's folder, or `bundled`"))
        same_tokenizer = not files.trained_for or files.trained_for.tokenizer == self.tokenizer.fingerprint()
        if draft is None:
            return files if same_tokenizer and _same_weights(files, self.folder) else None
        if files.trained_for and not same_tokenizer:
            raise DFlash2Error(
                f"The drafter was trained for {files.trained_for.name}, whose tokenizer differs from that of "
                f"{self.name}. Use this model's own drafter, or leave the draft out."
            )
        return files


def _same_weights(drafter: DrafterFiles, model: Path) -> bool:
    return drafter.trained_for is not None and drafter.trained_for.weights == WeightFiles.of_model(model).fingerprint()
