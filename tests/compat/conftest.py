import shutil

import pytest

from .common import RELEASES


@pytest.fixture
def in_release(tmp_path, monkeypatch):
    """Enter a copy of a release's folder. Its files refer to their model and data by relative paths."""
    copy = shutil.copytree(RELEASES, tmp_path / "releases")
    return lambda commit: monkeypatch.chdir(copy / commit)
