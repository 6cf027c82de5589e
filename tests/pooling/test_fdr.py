import numpy as np
import pytest
from scipy import stats

import gpuaurora as ga
from tests.checks import assert_close, assert_equal


def adjusted(pvalues):
    result, known = np.full(len(pvalues), np.nan), ~np.isnan(pvalues)
    result[known] = stats.false_discovery_control(pvalues[known]) if known.any() else []
    return result


@pytest.mark.parametrize("seed", range(8))
def test_it_agrees_with_scipy_among_ties_and_gaps(backend, seed):
    rng = np.random.default_rng(seed)
    given = (rng.random(rng.integers(1, 20, 3 - seed % 3)) ** 3).round(2).astype(np.float32 if seed % 2 else float)
    given[rng.random(given.shape) < 0.3] = np.nan
    on_device, exact = backend.put(given), given.astype(float)
    for axis in range(-1, given.ndim):
        assert_close(backend.get(ga.fdr(on_device, axis)), np.apply_along_axis(adjusted, axis, exact))
    assert_close(backend.get(ga.fdr(on_device, None)), adjusted(exact.ravel()).reshape(given.shape))
    assert_equal(backend.get(on_device), given)


@pytest.mark.parametrize("given", [0.2, [], [[], []], [np.nan, np.nan], [0, 1]])
def test_edge_cases_stay_as_they_are(backend, given):
    assert_equal(backend.get(ga.fdr(backend.put(given))), given)


def test_what_is_no_p_value_or_no_axis_is_refused():
    for bad in (-3.5, 1.5, np.inf):
        with pytest.raises(ValueError, match=f"between 0 and 1, .* holds {bad}"):
            ga.fdr([0.5, bad])
    with pytest.raises(TypeError, match=r"write ga.fdr\(pvalue\) < 0.05"):
        ga.fdr([0.5], 0.05)
    with pytest.raises(TypeError, match="holds true and false"):
        ga.fdr(np.array([0.5, 0.01]) < 0.05)
    with pytest.raises(ValueError, match="axis 1 is out of bounds"):
        ga.fdr([0.5], 1)
