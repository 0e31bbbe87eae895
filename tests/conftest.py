import functools
import gc
import os
import shutil
import uuid

import pytest
import torch
from helpers import tiny

from dflash2.config.training import TrainSettings
from dflash2.loader.target import load_target

if not torch.cuda.is_available():  # Triton reads this when it is first imported
    os.environ.setdefault("TRITON_INTERPRET", "1")


def pytest_collection_finish():
    gc.freeze()  # or each full collection would spend half a second on the objects of torch and transformers


@pytest.fixture(autouse=True)
def _own_environment(monkeypatch, tmp_path_factory):
    monkeypatch.setenv("DFLASH2_HOME", str(tmp_path_factory.getbasetemp() / "homes" / uuid.uuid4().hex))
    monkeypatch.delenv("DFLASH2_KERNELS", raising=False)
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def _on_the_cpu(request, monkeypatch):
    """Device "auto" must mean the native kernels, also on a machine with a GPU."""
    if not request.node.get_closest_marker("gpu"):
        monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
        monkeypatch.setattr(torch.backends.mps, "is_available", lambda: False)


@pytest.fixture(scope="session")
def saved(tmp_path_factory):
    """A family's random transformers model, and the folder it is saved in."""

    @functools.cache
    def save(family):
        model = tiny.random_model(family)
        return model, tiny.save_model(tmp_path_factory.mktemp(family), model)

    return save


@pytest.fixture
def load(monkeypatch):
    """Load a folder as a target on the named kernels, or through transformers. Its KV cache rounds nothing."""

    def load(folder, kernels=tiny.NATIVE[0]):
        backend = "transformers" if kernels == "transformers" else "builtin"
        monkeypatch.setenv("DFLASH2_KERNELS", "torch" if kernels == "transformers" else kernels)
        return load_target(folder, backend, torch.device("cpu"), kv_cache_dtype="float32")

    return load


@pytest.fixture
def target(saved, load):
    return load(saved("llama")[1])


@pytest.fixture
def model_folder(saved, tmp_path):
    """A copy that a test may damage."""
    return shutil.copytree(saved("llama")[1], tmp_path / "model")


@pytest.fixture
def drafter_folder(tmp_path):
    return tiny.save_drafter(tmp_path / "drafter")


@pytest.fixture(scope="session")
def predictable(tmp_path_factory):
    """Models whose next token depends mostly on the last, which a drafter learns in seconds."""

    def save(family):
        model = tiny.random_model(family, tie_word_embeddings=False)
        model.get_input_embeddings().weight.mul_(40)
        return str(tiny.save_model(tmp_path_factory.mktemp(family), model))

    return {family: save(family) for family in ("llama", "phi3")}


@pytest.fixture
def settings(predictable, tmp_path):
    (tmp_path / "prompts.txt").write_text("\n".join(f"Prompt {i * 7919}" for i in range(80)))
    return TrainSettings(predictable["llama"], (str(tmp_path / "prompts.txt"),), tokens=480, reply_tokens=20)
