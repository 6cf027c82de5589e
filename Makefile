# Every target first installs what it needs into $(VENV).
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

# The newest CUDA that the driver supports picks the extra. CuPy has no wheel for those before 12.
DRIVER_CUDA := $(shell nvidia-smi 2>/dev/null | sed -n 's/.*CUDA[A-Z ]* Version: *\([0-9]*\).*/\1/p')
CUDA := $(if $(filter 12,$(DRIVER_CUDA)),cuda12,$(if $(filter-out 10 11,$(DRIVER_CUDA)),cuda13))

EXTRAS_demo := demo$(CUDA:%=,%)
EXTRAS_test := test,$(or $(CUDA),emulator)
EXTRAS_lint := dev

.PHONY: demo test bench lint reference sanitize checkup

demo: $(VENV)/.has-demo
	$(BIN)/python examples/fertility.py
	$(BIN)/python examples/dose_response.py
	$(BIN)/python examples/speed.py

# Each core has a worker, so idle threads of BLAS would only spin.
test: $(VENV)/.has-test
	OPENBLAS_NUM_THREADS=1 $(BIN)/python -m pytest -n auto --maxprocesses 8 $(ARGS)

# Needs a GPU, and compute-sanitizer from the CUDA toolkit. The first run compiles the kernels. CuPy's own are left out;
# should initcheck then take what they wrote for unwritten, pass FILTER= to watch them too.
FILTER ?= --kernel-name-exclude kns=cupy
sanitize: $(VENV)/.has-test
	$(BIN)/python -m tests.gpu.every_kernel
	for tool in memcheck racecheck initcheck; do \
		compute-sanitizer --tool $$tool $(FILTER) --error-exitcode 1 $(BIN)/python -m tests.gpu.every_kernel || exit 1; \
	done

checkup: $(VENV)/.has-test
	$(BIN)/python -m tests.gpu.checkup $(ARGS)

bench: $(VENV)/.has-demo
	$(BIN)/python -m bench $(ARGS)

lint: $(VENV)/.has-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

reference: $(VENV)/.has-lint
	$(BIN)/python docs/make_reference.py

# CuPy's wheels overwrite one another, so a change of driver removes the one installed.
ENVIRONMENT := $(VENV)/.for-$(or $(CUDA),cpu)

$(ENVIRONMENT):
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip uninstall -qq --yes cupy-cuda12x cupy-cuda13x
	rm -f $(VENV)/.for-*
	touch $@

$(VENV)/.has-%: pyproject.toml $(ENVIRONMENT)
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --editable ".[$(EXTRAS_$*)]"
	touch $@
