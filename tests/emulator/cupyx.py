"""The stand-in for the parts of ``cupyx.scipy`` that the package uses: SciPy's routines, on device arrays.

The real modules cannot be imported without cuBLAS, so the signatures are written out here, and a test compares them
with CuPy's source.
"""

import sys
from importlib.machinery import ModuleSpec
from types import ModuleType

import numpy as np
import scipy.interpolate
import scipy.sparse
import scipy.sparse.linalg

from . import arrays, devices


def _host(array):
    if not isinstance(array, arrays.ndarray):
        raise TypeError(f"Unsupported type {type(array)}")
    devices.require_current(array.device.id)
    return array.get()


class _Sparse:
    """What the formats share. Only csr and csc expose their index arrays."""

    __array_ufunc__ = None
    ndim = 2

    def __init__(self, arg1, shape=None, dtype=None, copy=False, *, maxprint=None):
        build = getattr(scipy.sparse, f"{self.format}_array")
        if isinstance(arg1, tuple) and len(arg1) == 3 and self.format != "coo":
            if not all(isinstance(part, arrays.ndarray) and part.ndim == 1 for part in arg1):
                raise ValueError("data, indices, and indptr must be 1-D cupy arrays")
            self.shape = build(tuple(map(_host, arg1)), shape).shape
            parts = [part.copy() if copy else part for part in arg1]
        else:
            if isinstance(arg1, np.ndarray | list):
                raise ValueError("Unsupported initializer format")
            matrix = build(arg1.get() if issparse(arg1) else arg1 if scipy.sparse.issparse(arg1) else _host(arg1))
            self.shape = matrix.shape
            names = ("data", "row", "col") if self.format == "coo" else ("data", "indices", "indptr")
            parts = [arrays.array(getattr(matrix, name)) for name in names]
        self.data, self._index = parts[0].astype(dtype or parts[0].dtype, copy=False), parts[1:]
        if self.data.dtype.kind not in "fcb":
            raise ValueError("Only bool, float32, float64, complex64 and complex128 are supported")

    dtype = property(lambda self: self.data.dtype)
    nnz = property(lambda self: self.data.size)

    def get(self, stream=None):
        data, *index = (part.get() for part in (self.data, *self._index))
        parts = (data, tuple(index)) if self.format == "coo" else (data, *index)
        return getattr(scipy.sparse, f"{self.format}_array")(parts, self.shape)

    def _operand(self):
        """The host's copy, for arithmetic. As in CuPy, that first sorts and merges the entries, in place."""
        devices.require_current(self.data.device.id)
        matrix = self.get()
        if self.format != "coo" and not matrix.has_canonical_format:
            matrix.sum_duplicates()
            self.data, self._index[0] = self.data[: matrix.nnz], self._index[0][: matrix.nnz]
            for part, name in zip((self.data, *self._index), ("data", "indices", "indptr"), strict=True):
                part[...] = arrays.array(getattr(matrix, name))
        return matrix

    def sum_duplicates(self):
        self._operand()

    def tocsr(self, copy=False):
        return self if self.format == "csr" and not copy else csr_array(self)

    def toarray(self, order=None, out=None):
        return arrays.array(self._operand().toarray())

    def diagonal(self, k=0):
        return arrays.array(self._operand().diagonal(k))

    @property
    def T(self):
        return {"csr": csc_array, "csc": csr_array, "coo": coo_array}[self.format](self.get().T)

    def __matmul__(self, other):
        if issparse(other):
            return csr_array(self._operand() @ other._operand())
        return arrays.array(self._operand() @ _host(other))

    def __mul__(self, other):
        return csr_array(self._operand() * other) if np.isscalar(other) else NotImplemented

    def __add__(self, other):
        return csr_array(self._operand() + other._operand()) if issparse(other) else NotImplemented

    def __sub__(self, other):
        return csr_array(self._operand() - other._operand()) if issparse(other) else NotImplemented


class _Compressed(_Sparse):
    indices = property(lambda self: self._index[0])
    indptr = property(lambda self: self._index[1])


class csr_array(_Compressed):
    format = "csr"

    def __getitem__(self, rows):
        if not isinstance(rows, slice | arrays.ndarray):
            raise NotImplementedError("only a choice of rows is emulated")
        return csr_array(self.get()[rows if isinstance(rows, slice) else _host(rows)])


class csc_array(_Compressed):
    format = "csc"


class coo_array(_Sparse):
    format = "coo"


def issparse(x):
    return isinstance(x, _Sparse)


def kronsum(A, B, format=None):
    return {"csr": csr_array, None: coo_array}[format](scipy.sparse.kronsum(A._operand(), B._operand()))


class LinearOperator:
    def __init__(self, shape, matvec, rmatvec=None, matmat=None, dtype=None, rmatmat=None):
        self._on_host = scipy.sparse.linalg.LinearOperator(
            shape, lambda x: _host(matvec(arrays.array(x))), dtype=dtype or float
        )


def _iterate(solver, A, b, x0, M, callback, **options):
    x, info = solver(
        A._on_host,
        _host(b),
        None if x0 is None else _host(x0),
        M=M and M._on_host,
        callback=callback and (lambda x: callback(arrays.array(x))),
        **options,
    )
    return arrays.array(x), info


def cg(A, b, x0=None, *, rtol=1e-5, atol=0.0, maxiter=None, M=None, callback=None):
    if not _host(b).any():
        return b, 0
    if maxiter == 0:
        raise UnboundLocalError("cannot access local variable 'resid' where it is not associated with a value")
    return _iterate(scipy.sparse.linalg.cg, A, b, x0, M, callback, rtol=rtol, atol=atol, maxiter=maxiter)


def minres(A, b, x0=None, shift=0.0, tol=1e-5, maxiter=None, M=None, callback=None, check=False):
    options = {"rtol": tol, "shift": shift, "maxiter": maxiter, "check": check}
    return _iterate(scipy.sparse.linalg.minres, A, b, x0, M, callback, **options)


class BSpline:
    @classmethod
    def design_matrix(cls, x, t, k, extrapolate=False):
        x, t = _host(x), _host(t)
        if not len(x) or np.isnan(x).any():
            raise ValueError("CuPy launches an empty grid for no points, and gives NaN the column -1")
        return csr_array(scipy.interpolate.BSpline.design_matrix(x, t, k, extrapolate))


MEMBERS = {
    "cupyx": (),
    "cupyx.scipy": (),
    "cupyx.scipy.interpolate": (BSpline,),
    "cupyx.scipy.sparse": (coo_array, csc_array, csr_array, issparse, kronsum),
    "cupyx.scipy.sparse.linalg": (LinearOperator, cg, minres),
}


def install():
    """Make ``import cupyx.scipy.sparse`` and its like give the stand-ins."""
    for name, members in MEMBERS.items():
        module = sys.modules[name] = ModuleType(name)
        vars(module).update({member.__name__: member for member in members})
        vars(module).update(__spec__=ModuleSpec(name, None), __path__=[])
        parent, _, child = name.rpartition(".")
        if parent:
            setattr(sys.modules[parent], child, module)
