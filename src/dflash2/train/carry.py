"""Carry a drafter over to another model with the same tokenizer, by linear regression (docs/training.md).

A drafter meets its target in three linear maps: `fc` on the tapped hidden states, the embedding table and the LM head.
Each is fitted so that the new target gives the drafter what the old one did. Its layers stay as they are.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from dflash2.backends.segments import Segment
from dflash2.config.training import TrainSettings
from dflash2.engine.contracts import Target
from dflash2.errors import DFlash2Error
from dflash2.loader.drafter import LoadedDrafter
from dflash2.loader.drafter_files import DrafterFiles
from dflash2.loader.drafter_layouts import with_settings, with_vocab_size
from dflash2.loader.model import LoadedModel
from dflash2.loader.model_files import ModelFiles, named_target
from dflash2.loader.plan import resolve
from dflash2.models.family import LOGIT_KEYS
from dflash2.speculation.acceptance import Transcript
from dflash2.speculation.drafter.config import DrafterConfig
from dflash2.speculation.heads.selector import ProjectedSelector, mean_embedding
from dflash2.train.matmul import linear
from dflash2.util.fields import Fields

# Ridge penalties, as a share of an input channel's mean square.
_FC_PENALTY = 0.1
_TABLE_PENALTY = 0.01
_FC_GAIN = 4  # a norm follows `fc`, so this only gives it a trained matrix's size, on which Muon's steps are gentle
_OUTLIER_NORM = 4  # times the median; attention sinks have hidden states far larger than any other token's
_TABLE_TOKENS = 16_384
_MASK_SHARE = 0.2  # of the weight in the fit of the embeddings: most rows of a block are the mask token
_ROWS_AT_ONCE = 2048


@dataclass(frozen=True)
class Carry:
    """A drafter's `files`, and the model that it was made for."""

    files: DrafterFiles
    model: str
    revision: str | None

    @classmethod
    def of(cls, settings: TrainSettings) -> Self | None:
        """The run's carry-over: None without an initial drafter, or with one that fits. It reads no weights."""
        if not settings.init:
            return None
        target = ModelFiles(settings.model, None, drafting=False, with_weights=False, revision=settings.revision)
        if not (settings.init_model or settings.shape.taps) and target.fits(settings.init):
            return None
        model, revision = (
            (settings.init_model, None) if settings.init_model else named_target(settings.init, "--init-model")
        )
        source = ModelFiles(model, settings.init, drafting=True, with_weights=False, revision=revision)
        if source.tokenizer.fingerprint() != target.tokenizer.fingerprint():
            raise DFlash2Error(
                f"The drafter was made for {model}, whose tokenizer differs from that of {settings.model}, so it "
                "cannot be carried over. Use --init auto, or leave out --init."
            )
        assert source.drafter_files
        return cls(source.drafter_files, model, revision)

    def config(self, old: dict[str, Any], loaded: LoadedModel, taps: Sequence[int] | None) -> dict[str, Any]:
        """The drafter's config for its new target. By default it taps the layers at the same relative depths."""
        target = loaded.target
        head = target.embedding_and_head()[1]
        last = max(0, target.layer_count - 2)  # the last that every engine exposes
        old_last = max(1, self.files.config.target_layers - 2)
        taps = taps or list({min(last, round(tap * last / old_last)) for tap in self.files.config.taps})
        stated = loaded.files.config.text_model().values
        changes = {key: stated.get(key) for key in LOGIT_KEYS} | {
            "target_layer_ids": sorted(taps),
            "num_target_layers": target.layer_count,
            "max_position_embeddings": target.context_length,
            "dflash2": {"target_hidden_size": head.in_features},
        }
        return with_settings(with_vocab_size(Fields(old, "The drafter"), head.out_features), changes).values

    def fit(
        self,
        settings: TrainSettings,
        target: Target,
        config: DrafterConfig,
        samples: Sequence[Transcript],
        total: Callable[[Tensor], Tensor],
    ) -> dict[str, Tensor]:
        """The parameters that connect the drafter to `target`. `total` sums a tensor over the run's processes."""
        options = replace(settings, model=self.model, revision=self.revision, draft=self.files.path, chat_template=None)
        old = LoadedModel(resolve(options, drafting=True))
        assert old.drafter
        with torch.no_grad():
            contexts = [_contexts(old.target, old.drafter, each.tokens[:-1]) for each in samples]
            fc = _FC_GAIN * fit_fc(samples, contexts, total, target.device if target.device.type == "cuda" else None)
            counts = total(torch.cat([each.tokens for each in samples]).bincount(minlength=target.vocab_size))
            return {"fc.weight": fc} | fit_tables(old.drafter, target, config, counts)


def _contexts(target: Target, drafter: LoadedDrafter, tokens: Tensor) -> Tensor:
    """[tokens, hidden]: what the drafter's `fc` makes of its old target's hidden states, normalised."""
    model = drafter.model
    tokens = tokens[: target.context_length].clamp(max=target.vocab_size - 1)
    slot = target.open(len(tokens))
    outputs = []
    with torch.inference_mode():
        for chunk in tokens.split(target.capabilities.prefill_chunk):
            features = target.forward([Segment.of(slot, chunk.tolist())], model.config.taps)[0].features
            assert features is not None
            outputs.append(model.fc(model.ops.cast(features)).to("cpu", torch.float32, copy=True))
            target.commit(slot, range(len(chunk)))
    target.close(slot)
    return F.rms_norm(torch.cat(outputs), [model.fc.out_features]).bfloat16()


def fit_fc(
    samples: Sequence[Transcript],
    contexts: Sequence[Tensor],
    total: Callable[[Tensor], Tensor],
    device: torch.device | None,
) -> Tensor:
    """[hidden, taps * target hidden]: from each sample's features to its `contexts`."""
    inputs = torch.cat([sample.features[1 : len(each)] for sample, each in zip(samples, contexts, strict=True)])
    outputs = torch.cat([each[1:] for each in contexts])
    norms = torch.cat([rows.float().norm(dim=1) for rows in inputs.split(_ROWS_AT_ONCE)])
    weights = (norms < _OUTLIER_NORM * norms.median()).float()
    return _ridge(inputs, outputs, weights.to(device), _FC_PENALTY, total)


def fit_tables(old: LoadedDrafter, target: Target, config: DrafterConfig, counts: Tensor) -> dict[str, Tensor]:
    """Projections of the new target's tables that stand in for the old one's, most closely for frequent tokens."""
    model = old.model
    shared = min(target.vocab_size, old.head.out_features)
    listed = old.files.frequent_tokens()
    ranked = torch.arange(shared) if listed is None else listed[listed < shared]
    # The replies so far give the frequencies of common tokens, and Zipf's law those of the rest.
    frequency = counts[:shared] / counts.sum()
    frequency[ranked] += 0.1 / torch.arange(100, 100 + len(ranked))
    weights, tokens = frequency.topk(min(shared, _TABLE_TOKENS))
    weights = weights.sqrt() / weights.sqrt().sum()

    def rows(look_up: Callable[[Tensor], Tensor], ids: Tensor) -> Tensor:
        return torch.cat([look_up(each.to(target.device)).float().cpu() for each in ids.split(_ROWS_AT_ONCE)])

    def centred(table: Tensor) -> Tensor:
        return table - weights @ table

    embedding, head = target.embedding_and_head()
    embeddings = rows(embedding.rows, torch.cat([tokens, torch.tensor([config.mask_token])]))
    wanted = rows(
        lambda ids: model.embedded(model.ops.cast(old.embedding.rows(ids))),
        torch.cat([tokens, torch.tensor([model.config.mask_token])]),
    )
    with_mask = torch.cat([weights, torch.tensor([_MASK_SHARE])])
    fitted = {"embedding_projection.weight": _ridge(embeddings, wanted, with_mask, _TABLE_PENALTY)}

    # A softmax ignores what all tokens share, so the heads are compared without their means.
    wanted = (
        centred(rows(model.lm_head(old.head).rows, tokens)) * model.config.head.logit_scale / config.head.logit_scale
    )
    fitted["head_projection.weight"] = _ridge(
        centred(rows(head.rows, tokens)), wanted, weights, _TABLE_PENALTY
    ).T.contiguous()

    if isinstance(selector := model.head, ProjectedSelector):
        codes = rows(lambda ids: torch.cat(list(selector.codes(ids)), -1), tokens)
        inputs = embeddings[:-1] - mean_embedding(embedding.rows, target.vocab_size, target.device).cpu()
        projections = _ridge(inputs, codes, weights, _TABLE_PENALTY).chunk(2)
        for side, projection in zip(("predecessor", "successor"), projections, strict=True):
            fitted[f"candidate_selector.{side}_projection.weight"] = projection
    return fitted


def _ridge(
    inputs: Tensor, outputs: Tensor, weights: Tensor, penalty: float, total: Callable[[Tensor], Tensor] = lambda x: x
) -> Tensor:
    """[outputs, inputs]: weighted least squares over the rows, with each input channel standardised.

    It is computed on the device of the `weights`.
    """
    gram = weights.new_zeros(inputs.shape[1], inputs.shape[1])
    cross = weights.new_zeros(inputs.shape[1], outputs.shape[1])
    for x, y, root in zip(*(each.split(_ROWS_AT_ONCE) for each in (inputs, outputs, weights.sqrt())), strict=True):
        x = (x.to(root) * root[:, None]).T.contiguous()
        gram += linear(x, x)
        cross += x @ (y.to(root) * root[:, None])
    scale = total(gram).diagonal().clamp_min(1e-20).sqrt()[:, None]
    gram.div_(scale).div_(scale.T).diagonal().add_(penalty)
    return (torch.cholesky_solve(total(cross) / scale, torch.linalg.cholesky(gram)) / scale).T.contiguous().cpu()
