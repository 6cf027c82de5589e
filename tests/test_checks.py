"""The shared assertions fail when they should."""

import numpy as np
import pytest

from tests.checks import assert_close


@pytest.mark.parametrize(
    ("got", "want"),
    [(np.nan, 1), (1, np.nan), (np.inf, 1), (1, np.inf), (np.inf, -np.inf), (1 + 1e-11, 1), ([1, 1], [1]), ([], 1)],
)
def test_assert_close_refuses(got, want):
    with pytest.raises(AssertionError):
        assert_close(got, want)
