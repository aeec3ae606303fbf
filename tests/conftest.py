import os
import shutil

# Test processes share the cores, and OpenMP's idle threads spin.
os.environ.setdefault("OMP_NUM_THREADS", "1")

import pytest

from helpers import TINY_RECIPE, Project
from snakeclef.tables.synthetic import write_download


@pytest.fixture(scope="session")
def download(tmp_path_factory):
    """A small synthetic 2022 download. Tests that change it use `project`, which has a copy."""
    folder = tmp_path_factory.mktemp("download")
    write_download(folder, classes=6, most=24, test_each=3, side=40)
    return folder


@pytest.fixture
def project(download, tmp_path, capsys):
    shutil.copytree(download, tmp_path / "data")
    (tmp_path / "tiny.toml").write_text(TINY_RECIPE)
    return Project(tmp_path, capsys)


@pytest.fixture
def own(tmp_path, capsys):
    """A project whose data the test lays out itself."""
    (tmp_path / "tiny.toml").write_text(TINY_RECIPE)
    return Project(tmp_path, capsys)
