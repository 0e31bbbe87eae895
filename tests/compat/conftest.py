import shutil

import pytest

from .common import RECORDINGS


@pytest.fixture(autouse=True)
def _no_settings_from_outside(monkeypatch):
    for name in ("DFLASH2_KERNELS", "DFLASH2_COMPILE", "DFLASH2_API_KEY", "DFLASH2_URL_KEY"):
        monkeypatch.delenv(name, raising=False)


@pytest.fixture
def in_a_copy(tmp_path, monkeypatch):
    """Work in a copy of the recordings. What the release stored refers to its model and data by relative paths."""
    monkeypatch.chdir(shutil.copytree(RECORDINGS, tmp_path / "recordings"))
