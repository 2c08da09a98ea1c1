import hypothesis
import pytest
import torch

import nybl

hypothesis.settings.register_profile(
    "nybl",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=25,
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("nybl")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        hopper = next(backend for backend in nybl.backends() if backend.name == "hopper")
        if not hopper.devices:
            pytest.skip(f"no Hopper GPU: {hopper.description}")
        if not torch.cuda.is_available():
            pytest.skip("torch has no CUDA")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(5)
