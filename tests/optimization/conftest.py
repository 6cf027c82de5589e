import pytest

from gpuaurora.optimization import lbfgs, modified_newton, newton_raphson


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
