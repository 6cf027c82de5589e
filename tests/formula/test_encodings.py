"""However a column is stored, its gaps are gaps and its labels stay apart."""

import numpy as np
import pandas as pd
import pytest

import gpuaurora as ga
from tests.checks import assert_close, assert_equal
from tests.formula.tables import in_each_library, to_pandas

pa = pytest.importorskip("pyarrow")
pc = pytest.importorskip("pyarrow.compute")

TEXT = ["b", None, "a", "b", None, "a"]
Y = [1.0, 100.0, 10.0, 3.0, 100.0, 20.0]


def dictionary(places, entries, ordered=False):
    return pa.DictionaryArray.from_arrays(pa.array(places, pa.int8()), pa.array(entries), ordered=ordered)


# Each column, and its keys in order: those of the rows with a mean of 15, and then of 2.
ENCODINGS = {
    "null index": (lambda: pa.array(TEXT).dictionary_encode(), ["a", "b"]),
    "null entry": (lambda: pa.array(TEXT).dictionary_encode(null_encoding="encode"), ["a", "b"]),
    "NaN entry": (lambda: dictionary([0, 1, 2, 0, None, 2], [2.5, np.nan, 1.5]), [1.5, 2.5]),
    "large entries": (lambda: dictionary([0, 1, 2, 0, 1, 2], [2**53 + 1, None, 2**53]), [2**53, 2**53 + 1]),
    "ordered": (lambda: dictionary([2, 1, 0, 3, 1, 0], ["z", None, "a", "a"], ordered=True), ["z", "a"]),
    "chunks": (
        lambda: pa.chunked_array([dictionary([0, 1], ["b", None]), dictionary([0, 1, None, 0], ["a", "b"])]),
        ["a", "b"],
    ),
    "view": (lambda: pa.array(TEXT, pa.string_view()), ["a", "b"]),
    "runs": (lambda: pc.run_end_encode(pa.array(TEXT)), ["a", "b"]),
    "half": (lambda: pa.array(np.array([2.5, np.nan, 1.5] * 2, np.float16)), [1.5, 2.5]),
}


@pytest.mark.parametrize("in_pandas", [False, True], ids=["table", "pandas"])
@pytest.mark.parametrize("encoding", ENCODINGS)
def test_a_gap_inside_an_encoding_drops_its_row(encoding, in_pandas):
    make, keys = ENCODINGS[encoding]
    if encoding == "view" and int(pa.__version__.split(".")[0]) < 18:
        pytest.skip("this Arrow cannot cast a view")
    if in_pandas:
        data = pd.DataFrame({"g": pd.arrays.ArrowExtensionArray(make()), "y": Y})
    else:
        data = pa.table({"g": make(), "y": Y})
    grouped = ga.fit("y ~ 1", data, by="g")
    assert grouped.groups.tolist() == keys
    assert_equal(grouped.coef[:, 0], [15, 2])
    assert_equal(grouped.predict(data), [2, np.nan, 15] * 2)
    shown = grouped.to_frame()["g"]
    assert (shown.tolist() if in_pandas else shown.to_pylist()) == keys
    assert_close(ga.fit("y ~ C(g)", data).coef, [15, -13], 1e-15)


@pytest.mark.skipif(len(pd.factorize(np.array(["a", "a\0"], object))[1]) < 2, reason="this pandas ends text at a NUL")
@in_each_library
@pytest.mark.parametrize("dtype", [object, "category", pd.CategoricalDtype(["a", "a\0"], ordered=True)], ids=str)
def test_a_final_nul_keeps_labels_apart(convert, dtype):
    data = convert(pd.DataFrame({"g": pd.Series(["a\0", "a"] * 2, dtype=dtype), "y": [1.0, 10.0, 3.0, 20.0]}))
    fit = ga.fit("y ~ 1", data, by="g")
    assert fit.groups.tolist() == list(to_pandas(fit.to_frame()).g) == ["a", "a\0"]
    assert_equal(fit.coef[:, 0], [15, 2])
