"""A `Status` compares with the `status` of a fit in any library, and is still an integer."""

import json
import operator
import pickle

import dask.array as da
import numpy as np
import pandas as pd
import pytest
import xarray as xr

import gpuaurora as ga
from tests.checks import assert_equal
from tests.conftest import GPU

CODES = np.array([0, 1, 3, 5, 0], np.int8)
OPERATORS = [getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge", "add", "sub", "mul", "or_")]
# How to make each library's array, and how to read it
LIBRARIES = {
    "numpy": (np.array, np.asarray),
    "masked": (np.ma.array, np.asarray),
    "cupy": (GPU.put, GPU.get),
    "torch": (lambda codes: pytest.importorskip("torch").tensor(codes), lambda tensor: tensor.numpy()),
    "jax": (lambda codes: pytest.importorskip("jax.numpy").asarray(codes), np.asarray),
    "dask": (lambda codes: da.from_array(codes, 2), lambda array: array.compute()),
    "dask of cupy": (lambda codes: da.from_array(GPU.put(codes), 2), lambda array: GPU.get(array.compute())),
    "pandas": (pd.Series, lambda series: series.to_numpy()),
    "xarray": (xr.DataArray, lambda array: array.data),
    "xarray of cupy": (lambda codes: xr.DataArray(GPU.put(codes)), lambda array: GPU.get(array.data)),
}


@pytest.mark.parametrize("library", LIBRARIES)
def test_operators_in_either_order(library):
    make, read = LIBRARIES[library]
    status = make(CODES)
    for operation in OPERATORS:
        for code in ga.Status.OK, ga.Status.INVALID_DATA:
            assert_equal(read(operation(status, code)), operation(CODES, code.value))
            assert_equal(read(operation(code, status)), operation(code.value, CODES))
    assert read(status == ga.Status.OK).dtype == bool


@pytest.mark.parametrize("library", LIBRARIES)
def test_membership(library):
    make, read = LIBRARIES[library]
    status, solved = make(CODES), [ga.Status.OK, ga.Status.RANK_DEFICIENT]
    if library in ("torch", "jax"):
        found = pytest.importorskip({"jax": "jax.numpy"}.get(library, library)).isin(status, make(solved))
    else:  # CuPy's takes no list
        solved = GPU.put(solved) if "cupy" in library else solved
        found = status.isin(solved) if hasattr(status, "isin") else np.isin(status, solved)
    assert_equal(read(found), CODES <= 1)


def test_a_fit_is_filtered_by_its_status(backend):
    y = np.array([[1, 3, 5], [1, np.nan, 5], [2, 3, 4]])
    fit = ga.lstsq(backend.put(np.vander([0.0, 1, 2], 2)), backend.put(y), on_status="ignore")
    assert_equal(backend.get(fit[fit.status == ga.Status.OK].coef), [[2, 1], [1, 2]])
    assert fit[1].status == ga.Status.INVALID_DATA
    assert [status in (ga.Status.OK, ga.Status.SEPARATED) for status in fit.status] == [True, False, True]


def test_it_is_still_an_integer():
    code = ga.Status.INVALID_DATA
    assert (code == 3, code != ga.Status.OK, code > ga.Status.OK, code == "3") == (True, True, True, False)
    assert {3: "found"}[code] == {code: "found"}[np.int8(3)] == "found"
    assert ga.Status(np.int8(3)) is code is pickle.loads(pickle.dumps(code)) is sorted(ga.Status)[3]
    assert (json.dumps(code), f"{code}", "abcd"[code], 2 * code - 1) == ("3", "3", "d", 5)
