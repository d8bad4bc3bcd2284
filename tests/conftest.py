import importlib.util
import os
from pathlib import Path

import pytest
import torch
from hypothesis import settings

import a3d
from a3d.data import sources as data_sources
from a3d.models import sources as model_sources

TESTBED = Path(__file__).parents[2] / "shared" / "testbed"

if "PYTEST_XDIST_WORKER" in os.environ:  # There is one of these for each core.
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=30, database=None)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def _seeded_and_away(tmp_path, monkeypatch):
    torch.manual_seed(0)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(os, "fsync", lambda _: None)  # It guards against a power cut, and is slow.


@pytest.fixture
def model():
    """The embedded, adversarially trained model."""
    return model_sources.load("sample")


@pytest.fixture(scope="session")
def data():
    images = data_sources.load("sample", "test")[:100]
    return images.floats(), images.labels


@pytest.fixture(scope="session")
def baseline(data):
    return a3d.evaluate("sample", data, eps=0.1, device="cpu")


@pytest.fixture(scope="session")
def testbed():
    """The modules `zoo` and `data` of a folder of other people's models, which is not part of the project."""
    if not TESTBED.is_dir():
        pytest.skip("the test bed of third-party models is not here")
    modules = []
    for name in ("zoo", "data"):
        spec = importlib.util.spec_from_file_location(f"testbed_{name}", TESTBED / f"{name}.py")
        modules.append(importlib.util.module_from_spec(spec))
        spec.loader.exec_module(modules[-1])
    return modules
