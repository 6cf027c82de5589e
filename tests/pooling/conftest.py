import pytest


@pytest.fixture(autouse=True)
def without_kernels(monkeypatch):
    """A test compiles nothing, unless it takes a backend or names a device."""
    monkeypatch.setenv("GPUAURORA_DEVICE", "numpy")
