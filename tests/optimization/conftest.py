import pytest

from gpuaurora.optimization import lbfgs, modified_newton, newton_raphson


def pytest_collection_modifyitems(items):
    """The emulator is slow, and the two Newton methods share their kernels: it leaves one to the tests of its own."""

    def is_repeat(item):
        params = item.callspec.params if hasattr(item, "callspec") else {}
        return params.get("minimise") is newton_raphson and getattr(params.get("backend"), "name", "") == "emulated"

    items[:] = [item for item in items if not is_repeat(item)]


@pytest.fixture(params=[lbfgs, modified_newton, newton_raphson], ids=lambda method: method.__name__)
def minimise(request):
    return request.param


@pytest.fixture(params=[modified_newton, newton_raphson], ids=lambda method: method.__name__)
def newton(request):
    return request.param


@pytest.fixture(params=[True, False], ids=["gradient", "differences"])
def given(request):
    """Passes a gradient function on, or in the other half of the tests withholds it."""
    return lambda gradient: gradient if request.param else None
