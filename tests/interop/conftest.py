import pytest

from tests.interop.libraries import PLACES, Jax, Torch


@pytest.fixture(autouse=True)
def where_the_inputs_are(monkeypatch):
    monkeypatch.delenv("GPUAURORA_DEVICE", raising=False)


@pytest.fixture(params=[(kind, at) for kind in (Torch, Jax) for at in PLACES], ids=lambda p: f"{p[0].name}-{p[1]}")
def library(request):
    kind, place = request.param
    return kind(place)


@pytest.fixture(params=PLACES)
def tensors(request):
    return Torch(request.param)


@pytest.fixture(params=PLACES)
def jax_arrays(request):
    return Jax(request.param)
