import pytest


@pytest.fixture(autouse=True)
def on_numpy(monkeypatch):
    """Each model has kernels of its own, so only a test that asks for a backend compiles any."""
    monkeypatch.setenv("GPUAURORA_DEVICE", "numpy")
