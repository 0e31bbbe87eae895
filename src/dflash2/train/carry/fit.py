"""Carry a drafter over to another model, by linear regression (docs/training.md).

A drafter meets its target in three linear maps: `fc` on the tapped hidden states, the embedding table and the LM head.
Each is fitted so that the new target gives the drafter what the old one did. Its layers stay as they are.
"""

import gc
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from dflash2.backends.segments import Segment
from dflash2.backends.select import choose_ops
from dflash2.config.training import TrainSettings
from dflash2.engine.contracts import Target, common_length
from dflash2.errors import DFlash2Error
from dflash2.loader.drafter import LoadedDrafter
from dflash2.loader.drafter_layouts import with_settings, with_vocab_size
from dflash2.loader.model import LoadedModel
from dflash2.loader.model_files import ModelFiles, named_target
from dflash2.loader.plan import resolve
from dflash2.models.family import LOGIT_KEYS
from dflash2.speculation.drafter.config import DrafterConfig
from dflash2.speculation.heads.selector import ProjectedSelector, Selector, mean_embedding
from dflash2.train.carry.tokens import TokenMap, in_new_vocabulary
from dflash2.train.recorder import Sample
from dflash2.train.regression import ROWS_AT_ONCE, ridge, ridge_over
from dflash2.util.fields import Fields

# Ridge penalties, as a share of an input channel's mean square.
_FC_PENALTY = 0.1
_TABLE_PENALTY = 0.01
_FC_GAIN = 4  # a norm follows `fc`, so this only gives it a trained matrix's size, on which Muon's steps are gentle
_OUTLIER_NORM = 4  # times the median; attention sinks have hidden states far larger than any other token's
_TABLE_TOKENS = 16_384
_MASK_SHARE = 0.2  # of the weight in the fit of the embeddings: most rows of a block are the mask token


class Contexts(NamedTuple):
    """What the drafter should make of some of a sample's features."""

    positions: Tensor
    states: Tensor  # [positions, hidden]: the normalised output of the old `fc`, where the old model has read as much


class Carry:
    """A drafter's `files`, and the model that it was made for."""

    def __init__(self, source: ModelFiles, target: ModelFiles) -> None:
        assert source.drafter_files
        self.files = source.drafter_files
        self.model = source.name
        self._revision = source.revision
        self._tokens = TokenMap(target.tokenizer, source.tokenizer)
        self._old: LoadedModel | None = None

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
        return cls(ModelFiles(model, settings.init, drafting=True, with_weights=False, revision=revision), target)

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
        if not self._tokens.same:
            changes["mask_token_id"] = loaded.tokenizer.unused_token(head.out_features)
        return with_settings(with_vocab_size(Fields(old, "The drafter"), head.out_features), changes).values

    def shared_tokens(self, vocab_size: int) -> Tensor | None:
        """For another tokenizer: the old model's token for each of the new one's, or -1."""
        return None if self._tokens.same else self._tokens.shared(vocab_size, self.files.config.backbone.vocab_size)

    def old_model(self, settings: TrainSettings) -> LoadedModel:
        """It stays loaded until the end of `fit`."""
        if not self._old:
            options = replace(
                settings, model=self.model, revision=self._revision, draft=self.files.path, chat_template=None
            )
            plan = resolve(replace(options, backend="auto", weights="auto", kv_cache_dtype="auto"), drafting=True)
            if plan.builtin and choose_ops(plan.device, torch.float32, graphs=False).capabilities.repacks_weights:
                plan = replace(plan, options=replace(plan.options, weights="int8"))  # it prefills twice as fast
            self._old = LoadedModel(plan)
        return self._old

    @torch.inference_mode()
    def contexts(self, settings: TrainSettings, sample: Sample) -> Contexts:
        """The old model prefills the sample's text."""
        old = self.old_model(settings)
        target = old.target
        assert old.drafter
        model = old.drafter.model
        reading = self._tokens.read(sample.tokens[:-1].tolist())
        tokens = torch.tensor(reading.tokens[: target.context_length] or [0]).clamp(max=target.vocab_size - 1)
        slot = target.open(len(tokens))
        outputs = []
        for chunk in tokens.split(target.capabilities.prefill_chunk):
            features = target.forward([Segment.of(slot, chunk.tolist())], model.config.taps)[0].features
            assert features is not None
            outputs.append(model.fc(model.ops.cast(features)).to("cpu", torch.float32, copy=True))
            target.commit(slot, range(len(chunk)))
        target.close(slot)
        new, own = (torch.tensor(each, dtype=torch.int64) for each in (reading.new_positions, reading.old_positions))
        usable = (new > 0) & (own > 0) & (own < len(tokens))  # the first token is an attention sink
        return Contexts(new[usable], F.rms_norm(torch.cat(outputs)[own[usable]], [model.fc.out_features]).bfloat16())

    @torch.no_grad()
    def fit(
        self,
        settings: TrainSettings,
        target: Target,
        config: DrafterConfig,
        samples: Sequence[tuple[Sample, Contexts]],
        total: Callable[[Tensor], Tensor],
    ) -> dict[str, Tensor]:
        """The parameters that connect the drafter to `target`. `total` sums a tensor over the run's processes."""
        old = self.old_model(settings).drafter
        assert old
        counts = total(torch.cat([each.tokens for each, _ in samples]).bincount(minlength=target.vocab_size))
        shared = self._tokens.shared(target.vocab_size, old.head.out_features)
        tables = _fit_tables(old, target, config, counts, shared, projected_selector=not self._tokens.same)
        self._old = old = None
        gc.collect()
        device = target.device if target.device.type == "cuda" else torch.device("cpu")
        rows = _regression_rows(samples, device)
        return tables | {"fc.weight": _FC_GAIN * ridge_over(rows, _FC_PENALTY, total)}


def _regression_rows(
    samples: Sequence[tuple[Sample, Contexts]], device: torch.device
) -> Iterator[tuple[Tensor, Tensor]]:
    """Features and their contexts, in batches. A prefix that samples share, such as a system prompt, counts once."""
    ordered = sorted(samples, key=lambda each: each[0].tokens.tolist())
    limit = _OUTLIER_NORM * torch.cat([each.features.float().norm(dim=1) for each, _ in ordered[:32]]).median()
    batch: list[tuple[Tensor, Tensor]] = []
    before: list[int] = []
    for index, (sample, (positions, states)) in enumerate(ordered, 1):
        tokens = sample.tokens.tolist()
        features = sample.features[positions].float()
        used = (positions >= common_length(before, tokens)) & (features.norm(dim=1) < limit)
        batch.append((features[used], states[used].float()))
        before = tokens
        if index == len(ordered) or sum(len(each) for each, _ in batch) >= ROWS_AT_ONCE:
            inputs, outputs = (torch.cat(each).to(device) for each in zip(*batch, strict=True))
            batch = []
            if len(inputs):
                yield inputs, outputs


def _fit_tables(
    old: LoadedDrafter,
    target: Target,
    config: DrafterConfig,
    counts: Tensor,
    shared: Tensor,
    *,
    projected_selector: bool,
) -> dict[str, Tensor]:
    """Projections of the new target's tables that stand in for the old one's. They cover the unshared tokens too."""
    model = old.model
    rows = partial(table_rows, device=target.device)
    listed = old.files.frequent_tokens()
    ranked = in_new_vocabulary(torch.arange(old.head.out_features) if listed is None else listed, shared)
    if not len(ranked):
        raise DFlash2Error(
            "The two models have no token in common, so the drafter cannot be carried over. Use --init none."
        )
    tokens, weights = weighted_tokens(counts * (shared >= 0), ranked)
    old_tokens = shared[tokens]

    def centred(table: Tensor) -> Tensor:
        return table - weights @ table

    embedding, head = target.embedding_and_head()
    with_new_mask, mask_weights = with_mask(tokens, weights, config.mask_token)
    embeddings = rows(embedding.rows, with_new_mask)
    wanted = rows(
        lambda ids: model.embedded(model.ops.cast(old.embedding.rows(ids))),
        with_mask(old_tokens, weights, model.config.mask_token)[0],
    )
    fitted = {"embedding_projection.weight": ridge(embeddings, wanted, mask_weights, _TABLE_PENALTY)}

    # A softmax ignores what all tokens share, so the heads are compared without their means.
    wanted = centred(rows(model.lm_head(old.head).rows, old_tokens))
    wanted *= model.config.head.logit_scale / config.head.logit_scale
    outward = ridge(centred(rows(head.rows, tokens)), wanted, weights, _TABLE_PENALTY)
    fitted["head_projection.weight"] = outward.T.contiguous()

    selector = model.head
    if isinstance(selector, Selector if projected_selector else ProjectedSelector):
        codes = rows(lambda ids: torch.cat(list(selector.codes(ids)), -1), old_tokens)
        inputs = embeddings[:-1] - mean_embedding(embedding.rows, target.vocab_size, target.device).cpu()
        projections = ridge(inputs, codes, weights, _TABLE_PENALTY).chunk(2)
        for side, projection in zip(("predecessor", "successor"), projections, strict=True):
            fitted[f"candidate_selector.{side}_projection.weight"] = projection
    return fitted


def weighted_tokens(counts: Tensor, ranked: Tensor) -> tuple[Tensor, Tensor]:
    """The tokens to fit a table on, and weights that sum to one and favour the frequent.

    The `counts` of the replies give the frequencies of common tokens, and Zipf's law those of the `ranked` rest.
    """
    frequency = counts / counts.sum().clamp_min(1)
    frequency[ranked] += 0.1 / torch.arange(100, 100 + len(ranked))
    weights, tokens = frequency.topk(min(int((frequency > 0).sum()), _TABLE_TOKENS))
    return tokens, weights.sqrt() / weights.sqrt().sum()


def with_mask(tokens: Tensor, weights: Tensor, mask_token: int) -> tuple[Tensor, Tensor]:
    return torch.cat([tokens, torch.tensor([mask_token])]), torch.cat([weights, torch.tensor([_MASK_SHARE])])


def table_rows(look_up: Callable[[Tensor], Tensor], tokens: Tensor, device: torch.device) -> Tensor:
    return torch.cat([look_up(each.to(device)).float().cpu() for each in tokens.split(ROWS_AT_ONCE)])
