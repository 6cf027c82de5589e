import dask
import pytest


@pytest.fixture(autouse=True)
def two_threads():
    with dask.config.set(num_workers=2):
        yield
