"""Host arrays pass through a GPU that they do not fit on, and give the bits that they would give in it."""

import numpy as np
import pytest

import gpuaurora as ga
from gpuaurora._device import choice
from gpuaurora._device.cuda import transfer
from tests import emulator
from tests.checks import assert_equal
from tests.execution.helpers import assert_same_bits, awkward, capped, poisson, resident
from tests.fitting import REAL_GPU, problem

CAP = 150_000  # bytes; the inputs are at least four times that


@pytest.fixture(autouse=True)
def small_buffers(monkeypatch):
    """Sends arrays of a few kilobytes the way of large ones."""
    monkeypatch.setattr(transfer, "DIRECT", 2**10)
    monkeypatch.setattr(transfer, "BUFFER", 2**13)


@pytest.mark.parametrize("options", [{}, {"nan_policy": "omit"}, {"cov_type": "HC3"}, {"method": "svd"}], ids=str)
@pytest.mark.parametrize("shape", ["own", "shared", "shared along an axis"])
def test_least_squares(gpu, options, shape):
    X, y, _ = awkward((3, 200), 40)
    X = {"own": X, "shared": X[1, 1], "shared along an axis": X[:, :1]}[shape]
    want = resident(gpu, ga.lstsq, X, y, **options)
    with capped(gpu, CAP):
        assert_same_bits(ga.lstsq(X, y, on_status="ignore", **options), want)


def test_generalised_models_with_a_start_for_each(gpu):
    X, y, _ = awkward((500,), 40)
    y, start = np.round(abs(y)), np.random.default_rng(0).normal(0, 0.1, (500, 3))
    want = resident(gpu, poisson, X, y, start=start)
    with capped(gpu, CAP):
        assert_same_bits(poisson(X, y, start=start, on_status="ignore"), want)


@pytest.mark.parametrize("own_x", [False, True])
def test_splines(gpu, own_x):
    X, y, _ = problem((400,), 200)
    x, y[:, ::5] = X[..., 1] if own_x else X[0, :, 1], np.nan
    want = resident(gpu, ga.smooth, x, y, lam=1.0)
    with capped(gpu, CAP * (1 + 2 * own_x)):
        got = ga.smooth(x, y, lam=1.0)
    assert_same_bits(got, want)


@pytest.mark.parametrize("stored", ["<f4", ">f4", ">f8", "<f2", ">i2", "fortran", "reversed", "time first"])
def test_memory_maps_in_their_own_dtype_and_order(backend, tmp_path, stored):
    X, y, _ = problem((300,))
    if stored[0] in "<>":
        X = (100 * X).astype(stored)
    np.save(tmp_path / "X.npy", {"fortran": np.asfortranarray(X), "time first": X.swapaxes(0, 1).copy()}.get(stored, X))
    mapped = np.load(tmp_path / "X.npy", mmap_mode="r")
    mapped = {"reversed": mapped[::-1, ::-1], "time first": mapped.swapaxes(0, 1)}.get(stored, mapped)
    plain = np.array(mapped, {"<f2": "f4"}.get(stored, mapped.dtype.newbyteorder("=")), order="C")
    assert_same_bits(ga.lstsq(mapped, y, cov_type="HC3"), resident(backend, ga.lstsq, plain, y, cov_type="HC3"))


def test_kept_fields_and_one_warning(gpu):
    X, y, _ = awkward((600,), 40)
    want = resident(gpu, ga.lstsq, X, y)
    with capped(gpu, CAP), pytest.warns(ga.FitWarning, match="2 of 600") as caught:
        fit = ga.lstsq(X, y, keep=("pvalue",))
    assert len(caught) == 1
    assert_equal(fit.pvalue, want.pvalue.get())


def test_host_and_device_inputs_together(gpu):
    X, y, _ = problem((600,))
    want, y = resident(gpu, ga.lstsq, X, y), gpu.put(y)
    with capped(gpu, CAP):
        assert_equal(gpu.get(ga.lstsq(X, y, keep="coef").coef), gpu.get(want.coef))


@pytest.mark.parametrize("layout", ["stack", "groups", "windows"])
def test_running_out_of_memory_halves_the_chunk(gpu, monkeypatch, layout):
    """Memory that was free when the call began is gone, as if another program had taken it."""
    X, y, _ = awkward((600,), 40)
    over = {"stack": None, "groups": ga.Groups(np.arange(24_000) % 500), "windows": ga.Rolling(8)}[layout]
    if over:
        X, y = (X.reshape(-1, 3), y.ravel()) if layout == "groups" else (X[:30], y[:30])
    want = resident(gpu, ga.lstsq, X, y, over=over)
    monkeypatch.setattr(choice.gpu(), "free_bytes", lambda: 2**40)
    with capped(gpu, CAP):
        assert_same_bits(ga.lstsq(X, y, over=over, on_status="ignore"), want)


def test_scratch_for_device_inputs_halves_too(gpu):
    X, y, _ = problem((600,))
    X, y = gpu.put(X), gpu.put(y)
    want = ga.lstsq(X, y, cov_type="HC3").stderr
    with capped(gpu, 300_000):
        assert_equal(gpu.get(ga.lstsq(X, y, cov_type="HC3", keep="stderr").stderr), gpu.get(want))


def test_too_little_memory_for_one_model_is_a_clear_error(gpu):
    X, y, _ = problem((5,), 1000)
    ga.lstsq(X, y)
    with capped(gpu, 10_000), pytest.raises(MemoryError, match=r'lacks memory.*device="cpu"'):
        ga.lstsq(X, y)


def test_results_that_do_not_fit_suggest_keep(gpu):
    X, y, _ = problem((2000,))
    y = gpu.put(y)
    with capped(gpu, CAP), pytest.raises(MemoryError, match="keep="):
        ga.lstsq(X, y)


@pytest.mark.parametrize("batch", [(0,), (3, 0)])
def test_empty_batches(gpu, batch):
    X, y, _ = problem(batch)
    assert ga.lstsq(X, y).coef.shape == (*batch, 3)


if not REAL_GPU:

    def test_a_second_gpu_gets_its_copies_on_its_own_streams(gpu):
        X, y, _ = problem((200,))
        want = resident(gpu, ga.lstsq, X, y)
        assert_equal(ga.lstsq(X, y, device="cuda:1").coef, gpu.get(want.coef))
        assert gpu.xp.cuda.Device().id == 0

    def test_a_call_goes_on_without_pinned_memory(gpu):
        X, y, _ = awkward((300,), 40)
        want = resident(gpu, ga.lstsq, X, y)
        with emulator.configured(pinnable=False), emulator.metered() as meter:
            assert_same_bits(ga.lstsq(X, y, on_status="ignore"), want)
            assert_same_bits(ga.lstsq(X[0], y, on_status="ignore"), resident(gpu, ga.lstsq, X[0], y))
        assert meter.peak_pinned_bytes == 0

    def test_memory_is_bounded_and_the_next_chunks_are_sent_before_a_fit(gpu, monkeypatch):
        X, y, _ = problem((1000,))
        X, y, device, sent = X.astype(np.float32), y.astype(np.float32), choice.gpu(), []
        monkeypatch.setattr(device, "free_bytes", lambda: 200_000)

        def upload(array):
            placed, copies = transfer.upload(array)
            sent.append((len(meter.launches), placed.nbytes))
            return placed, copies

        monkeypatch.setattr(device, "upload", upload)
        monkeypatch.setattr("gpuaurora._device.threads.ALLOWED", 2)
        with emulator.metered() as meter:
            ga.lstsq(X, y)
        assert meter.peak_bytes <= 100_000
        assert 0 < meter.peak_pinned_bytes <= 2 * transfer.BUFFER
        assert (meter.live_bytes, meter.pinned_bytes) == (0, 0)
        assert sum(size for _, size in sent) == X.nbytes + y.nbytes
        assert [launches for launches, _ in sent[:6]] == [0] * 6


@pytest.mark.parametrize("call", [ga.lstsq, poisson, ga.smooth], ids=["lstsq", "glm", "smooth"])
@pytest.mark.parametrize("design", [(), (1,), (4,)], ids=str)
def test_models_with_no_rows(gpu, call, design):
    X = np.ones((*design, 0) if call is ga.smooth else (*design, 0, 3))
    fit = call(X, np.ones((4, 0)), weights=np.ones(0), on_status="ignore")
    assert fit.device.startswith("cuda")
    assert_equal(fit.status, [ga.Status.TOO_FEW_ROWS] * 4)
