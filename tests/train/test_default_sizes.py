"""A new drafter's sizes divide over GPUs, and a stopped run keeps the sizes that it began with."""

import json
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from helpers.training import stop_at, train

from dflash2.config.training import DrafterSizes
from dflash2.speculation.drafter.config import DrafterConfig
from dflash2.train import default_config as defaults
from dflash2.train.export.engines import tensor_parallel_warning
from dflash2.util.fields import Fields


def default_drafter(hidden, device):
    head = SimpleNamespace(in_features=hidden, out_features=1000)
    target = SimpleNamespace(
        embedding_and_head=lambda: (head, head), device=torch.device(device), layer_count=32, context_length=4096
    )
    loaded = SimpleNamespace(target=target, files=SimpleNamespace(config=Fields({}, "test")))
    config = defaults.default_config(loaded, DrafterSizes(mask_token=0))
    return DrafterConfig.parse(Fields(config, "test"))


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_default_sizes_divide_over_two_four_and_eight_gpus(device):
    for hidden in range(256, 16_385, 32):
        config = default_drafter(hidden, device)
        for gpus in (2, 4, 8):  # the assertions of vLLM's and SGLang's layers
            assert config.attention.num_heads % gpus == config.mlp_size % gpus == 0
            assert max(config.attention.num_kv_heads, gpus) % min(config.attention.num_kv_heads, gpus) == 0
        assert tensor_parallel_warning(config) is None
        assert 2 / 3 * min(hidden, 4096) < config.attention.num_heads * config.attention.head_dim <= 2 * hidden


def test_a_run_resumes_with_the_heads_of_the_release_that_began_it(settings, tmp_path, monkeypatch):
    released = {"num_attention_heads": 15, "num_key_value_heads": 5, "head_dim": 8}
    settings = replace(settings, tokens=160, shape=DrafterSizes(layers=1))
    with monkeypatch.context() as patch:
        patch.setattr(defaults, "default_heads", lambda hidden: released)
        stop_at(1, settings, tmp_path / "out")
    assert train(settings, tmp_path / "out").state.step > 1
    assert json.loads((tmp_path / "out" / "config.json").read_text()).items() >= released.items()
