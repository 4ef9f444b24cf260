import hashlib

import pytest
import torch
from sources import RELU

from kernel_contract import Verifier


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs an NVIDIA GPU")


@pytest.fixture(scope="session")
def write(tmp_path_factory):
    folder = tmp_path_factory.mktemp("problems")

    def save(source):
        path = folder / f"p{hashlib.sha256(source.encode()).hexdigest()[:8]}.py"
        path.write_text(source)
        return str(path)

    return save


@pytest.fixture(scope="session")
def relu(write):
    return write(RELU)


@pytest.fixture(scope="session")
def verifier():
    """On the GPU if there is one."""
    with Verifier() as shared:
        yield shared


@pytest.fixture(scope="session")
def cpu_verifier(verifier):
    if torch.cuda.is_available():
        with Verifier(device="cpu") as shared:
            yield shared
    else:
        yield verifier


@pytest.fixture
def judge(request, write):
    chosen = request.getfixturevalue("cpu_verifier" if request.node.get_closest_marker("cpu") else "verifier")
    return lambda problem, candidate, seed=1: chosen.verify(write(problem), candidate, seed=seed)
