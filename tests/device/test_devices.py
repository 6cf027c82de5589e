"""Where a call runs, what it says when the GPU cannot be used, and ``python -m gpuaurora``."""

import inspect
import runpy

import numpy as np
import pytest

import gpuaurora as ga
from gpuaurora._device import choice, crossover
from tests.fitting import assert_matches_lapack, fit_on, problem

X, Y, _ = problem()


@pytest.fixture
def no_default(gpu, monkeypatch):
    monkeypatch.delenv("GPUAURORA_DEVICE")
    return gpu


@pytest.fixture
def broken_gpu(no_default, monkeypatch):
    """Makes opening the GPU raise an error, on a machine with the given driver."""

    def set_up(error, driver):
        def fail(*_):
            raise error

        monkeypatch.setattr(choice, "_open", fail)
        monkeypatch.setattr(choice, "driver_version", lambda: driver)
        monkeypatch.setattr(choice, "gpu_gains", lambda _: True)

    return set_up


@pytest.mark.parametrize(
    ("device", "ran_on"), [("cpu", "cpu"), ("numpy", "numpy"), ("cuda", "cuda:0"), ("cuda:0", "cuda:0")]
)
def test_device_beats_the_environment_and_results_follow_the_inputs(backend, device, ran_on):
    fit = fit_on(backend, X, Y, device=device)
    assert fit.device == ran_on
    assert_matches_lapack(fit, X, Y)


def test_the_environment_sets_the_default(backend, monkeypatch):
    assert ga.lstsq(X, Y).device == backend.device
    monkeypatch.setenv("GPUAURORA_DEVICE", "fastest")
    with pytest.raises(ValueError, match="GPUAURORA_DEVICE must be"):
        ga.lstsq(X, Y)


def chosen(models, call=ga.lstsq, p=8, **options):
    """The device for a batch of 64 rows a model, which is not run."""
    X, y = np.broadcast_to(np.empty((models, 1, 1)), (models, 64, p)), np.broadcast_to(1.0, (models, 64))
    plan = inspect.unwrap(call)(X, y, **options)
    return choice.choose(plan.options.device, choice.CPU, plan.workload()).name


@pytest.fixture
def one_thread(no_default, monkeypatch):
    monkeypatch.setattr("gpuaurora._device.threads.ALLOWED", 1)


@pytest.mark.usefixtures("one_thread")
def test_host_inputs_go_to_the_gpu_if_that_repays_starting_it():
    assert [chosen(models) for models in (1, 20_000, 10**7)] == ["cpu", "cpu", "cuda:0"]
    assert [chosen(10**6), chosen(10**6, ga.glm)] == ["cpu", "cuda:0"]


@pytest.mark.usefixtures("one_thread")
def test_the_choice_does_not_depend_on_earlier_calls():
    assert {chosen(200_000) for _ in range(300)} == {"cpu"}
    assert ga.lstsq(X, Y, device="cuda").device == chosen(10**7) == "cuda:0"
    assert chosen(200_000) == ga.lstsq(X, Y).device == "cpu"


@pytest.mark.usefixtures("one_thread")
def test_device_inputs_stay_and_host_results_come_back(no_default, monkeypatch):
    assert fit_on(no_default, X, Y).device == "cuda:0"
    monkeypatch.setattr(crossover, "STARTING", -9.0)
    fit = ga.lstsq(X, Y)
    assert (fit.device, type(fit.coef)) == ("cuda:0", np.ndarray)


def test_devices_lists_the_cpu_and_each_gpu(gpu):
    assert ga.devices() == ["cpu", *(f"cuda:{n}" for n in range(gpu.xp.cuda.runtime.getDeviceCount())), "numpy"]


def test_a_gpu_that_does_not_exist(gpu):
    with pytest.raises(ga.DeviceError, match="no cuda:99"):
        ga.lstsq(X, Y, device="cuda:99")


def test_too_wide_a_design_is_refused(backend):
    with pytest.raises(ValueError, match=r"10,000 columns.*at most 4,096"):
        ga.lstsq(np.ones((50, 10_000)), np.ones(50))


@pytest.mark.parametrize(
    ("error", "driver", "message"),
    [
        (ImportError("No module named 'cupy'"), (13, 0), "No module named 'cupy'.*cuda13"),
        (RuntimeError("no CUDA headers"), (12, 4), "no CUDA headers.*cuda12"),
        (RuntimeError("cudaErrorInsufficientDriver"), (11, 8), "update it"),
        (RuntimeError("cudaErrorInitializationError"), (13, 0), "fork.*spawn"),
    ],
)
def test_an_unusable_gpu_is_never_passed_over_in_silence(broken_gpu, error, driver, message):
    broken_gpu(error, driver)
    with pytest.raises(ga.DeviceError, match=message):
        ga.lstsq(X, Y, device="cuda")
    with pytest.warns(ga.DeviceWarning, match=message):
        assert ga.lstsq(X, Y).device == "cpu"


@pytest.mark.parametrize(
    ("error", "driver", "message"),
    [(ImportError("cupy"), None, "No NVIDIA driver"), (RuntimeError("cudaErrorNoDevice"), (13, 0), "VISIBLE_DEVICES")],
)
def test_an_absent_gpu_is_an_error_only_when_asked_for(broken_gpu, error, driver, message):
    broken_gpu(error, driver)
    assert ga.lstsq(X, Y).device == "cpu"
    assert ga.devices() == ["cpu", "numpy"]
    with pytest.raises(ga.DeviceError, match=message):
        ga.lstsq(X, Y, device="cuda")


def run_module(capsys):
    with pytest.raises(SystemExit) as ending:
        runpy.run_module("gpuaurora", run_name="__main__")
    return ending.value.code, capsys.readouterr().out


def test_the_module_checks_a_fit_on_each_device(gpu, capsys):
    code, text = run_module(capsys)
    assert code == 0
    assert text.count("a small fit is exact") == len(ga.devices()) >= 2
    for part in (ga.__version__, "NVIDIA driver:", "CuPy: cupy", "cuda:0"):
        assert part in text


@pytest.mark.parametrize(("driver", "wanted_code", "mend"), [((13, 0), 1, "cuda13"), (None, 0, "No NVIDIA driver")])
def test_the_module_fails_only_for_a_gpu_that_is_present(broken_gpu, capsys, driver, wanted_code, mend):
    broken_gpu(ImportError("cupy"), driver)
    code, text = run_module(capsys)
    assert (code, text.count("a small fit is exact")) == (wanted_code, 2)
    assert mend in text
