"""PyTorch and JAX on each device that they can use, behind the few operations that the tests need."""

import dataclasses
import os

import numpy as np
import pytest

from tests.checks import assert_equal
from tests.conftest import GPU

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # or each test process takes most of the GPU
PLACES = ["cpu", "cuda"] if GPU.name == "cuda" else ["cpu"]


class Library:
    """`put` keeps a NumPy array's dtype. `own` makes the array, NumPy's or CuPy's, that runs on the same device."""

    def __init__(self, place):
        self.place = place

    def own(self, values):
        return np.array(values) if self.place == "cpu" else GPU.put(values)

    def check(self, got, want):
        """`got` is `want`, the result for `own` arrays, in this library and on its device."""
        __tracebackhide__ = True
        if dataclasses.is_dataclass(want):
            assert type(got) is type(want)
            for part in dataclasses.fields(want):
                self.check(getattr(got, part.name), getattr(want, part.name))
            return
        want, got = np.asarray(want) if self.place == "cpu" else GPU.get(want), self.get(got)
        assert (got.shape, got.dtype) == (want.shape, want.dtype)
        if want.size:
            assert_equal(got, want)

    def check_fit(self, got, want):
        __tracebackhide__ = True
        assert (type(got), got.shape, got.device) == (type(want), want.shape, want.device)
        for name in filter(want._has, want.field_names()):
            self.check(getattr(got, name), getattr(want, name))


class Torch(Library):
    name = "torch"

    def __init__(self, place):
        super().__init__(place)
        self.module = pytest.importorskip("torch")
        if place == "cuda" and not self.module.cuda.is_available():
            pytest.skip("this PyTorch has no CUDA")

    def put(self, values):
        return self.module.tensor(np.array(values), device=self.place)

    def get(self, tensor):
        assert (type(tensor), tensor.device.type, tensor.requires_grad) == (self.module.Tensor, self.place, False)
        return tensor.cpu().numpy()

    def address(self, tensor):
        return tensor.data_ptr()

    def dense(self, matrix):
        assert matrix.layout == self.module.sparse_csr
        parts = matrix.crow_indices(), matrix.col_indices(), matrix.values()
        return self.module.sparse_csr_tensor(*parts, matrix.shape, check_invariants=True).to_dense()

    def sparse_forms(self, values):
        tensor = self.put(values)
        return tensor.to_sparse_csr(), tensor.to_sparse_csc(), tensor.to_sparse_coo()


class Jax(Library):
    name = "jax"

    def __init__(self, place):
        super().__init__(place)
        self.module = pytest.importorskip("jax")
        if place == "cuda" and self.module.default_backend() != "gpu":
            pytest.skip("this JAX has no CUDA")
        self.device = self.module.devices(place)[0]

    def put(self, values):
        with self.module.enable_x64(True):  # and no longer: the calls are made in JAX's default mode
            return self.module.device_put(np.array(values), self.device)

    def get(self, array):
        assert isinstance(array, self.module.Array)
        assert array.devices() == {self.device}
        return np.asarray(array)

    def address(self, array):
        return array.unsafe_buffer_pointer()

    def dense(self, matrix):
        assert type(matrix).__name__ == "BCSR"
        with self.module.enable_x64(True):
            return matrix.todense()

    def sparse_forms(self, values):
        """With padding."""
        sparse, room = pytest.importorskip("jax.experimental.sparse"), np.count_nonzero(values) + 3
        with self.module.enable_x64(True):
            return [kind.fromdense(self.put(values), nse=room) for kind in (sparse.BCSR, sparse.BCOO)]


def address(array):
    return array.ctypes.data if isinstance(array, np.ndarray) else array.data.ptr
