import itertools

import onnx
import pytest
from huggingface_hub import constants
from hypothesis import HealthCheck, settings

import samebits as sb
from samebits.models.resolve import open_model
from support import MINILM

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.fixture
def save(tmp_path):
    numbers = itertools.count()

    def write(model, **options):
        path = tmp_path / f"model{next(numbers)}.onnx"
        onnx.save(model, path, **options)
        return path

    return write


@pytest.fixture(scope="session")
def minilm():
    return open_model(MINILM).path


@pytest.fixture(scope="session")
def minilm_int8(tmp_path_factory):
    folder = tmp_path_factory.mktemp("minilm") / "int8"
    sb.quantize_model(MINILM, folder)
    return folder


@pytest.fixture
def export_cache(tmp_path, monkeypatch):
    """An empty one, for this process and those that it starts."""
    monkeypatch.setenv("HF_ASSETS_CACHE", str(tmp_path / "assets"))
    monkeypatch.setattr(constants, "HF_ASSETS_CACHE", str(tmp_path / "assets"))
    return tmp_path / "assets"


@pytest.fixture
def machines(monkeypatch):
    """Calling it sets each backend and thread count in turn, for eager calls."""

    def each():
        for backend, threads in itertools.product(sb.backends(), (1, 2, 5)):
            monkeypatch.setenv("SAMEBITS_BACKEND", backend)
            sb.set_num_threads(threads)
            yield backend, threads

    yield each
    sb.set_num_threads(2)
