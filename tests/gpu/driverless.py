"""The real CuPy on a machine without a driver: host memory stands in for the device's, and kernels do nothing.

So choice, dtypes, strides, copies and errors are CuPy's own, and computed values are not. CuPy's compiled modules
call CUDA through pointers that they fetch on import, which `load` replaces first. So it needs a process of its own.
"""

import ctypes
import itertools
import os
import pickle
import re
import subprocess
import sys
from pathlib import Path

ALIGNMENT = 512
C_TYPES = {
    "PyObject": ctypes.py_object,
    "struct": ctypes.c_void_p,
    "intptr_t": ctypes.c_ssize_t,
    "size_t": ctypes.c_size_t,
    "unsigned": ctypes.c_uint,
}
# Those of an H100, by their numbers in cudaDeviceAttr
ATTRIBUTES = {1: 1024, 8: 49152, 10: 32, 16: 132, 39: 2048, 75: 9, 97: 232448}

_calloc = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_size_t, ctypes.c_size_t)(("calloc", ctypes.CDLL(None)))
_handles = itertools.count(4096, 256)


def _allocate(nbytes, *_):
    """Zeros, which are never freed or reused, so that what a kernel should have written is always zero."""
    address = _calloc(nbytes + ALIGNMENT, 1)
    return address + -address % ALIGNMENT


def _copy(target, source, nbytes, *_):
    ctypes.memmove(target, source, nbytes)


def _fill(target, byte, nbytes, *_):
    ctypes.memset(target, byte, nbytes)


def _giving(value):
    return lambda *_: value


RUNTIME = {
    "malloc hostAlloc": _allocate,
    "free freeHost": _giving(None),
    "memcpy memcpyAsync": _copy,
    "memset memsetAsync": _fill,
    "_ensure_context setDevice deviceSynchronize eventDestroy eventRecord eventSynchronize": _giving(None),
    "streamDestroy streamSynchronize streamWaitEvent": _giving(None),
    "getDevice eventQuery streamQuery streamIsCapturing pointerGetMemoryType": _giving(0),
    "eventCreate eventCreateWithFlags streamCreateWithFlags streamCreateWithPriority": lambda *_: next(_handles),
    "driverGetVersion runtimeGetVersion": _giving(13000),
    "getDeviceCount": _giving(1),
    "getDeviceProperties": _giving({"name": b"No GPU", "major": 9, "minor": 0, "warpSize": 32}),
    "deviceGetAttribute": lambda attribute, _: ATTRIBUTES.get(attribute, 0),
    "memGetInfo": _giving((2**33, 2**33)),
}
DRIVER = {
    "funcSetAttribute launchKernel moduleUnload": _giving(None),
    "moduleGetFunction moduleLoadData": lambda *_: next(_handles),
    "funcGetAttribute": _giving(1024),
    "ctxGetCurrent": _giving(1),
}


def _replace(module, name, function):
    """For Python's callers, and for compiled ones. The name of a function's capsule is its C signature."""
    api, capsule = ctypes.pythonapi, ctypes.py_object(module.__pyx_capi__[name])
    api.PyCapsule_GetName.restype = ctypes.c_char_p
    result, parameters = re.match(r"(.*?)\((.*)\)", api.PyCapsule_GetName(capsule).decode()).groups()
    kinds = [kind.split()[0] for kind in (result, *parameters.split(",")) if kind != "void"]
    callback = ctypes.PYFUNCTYPE(*(C_TYPES.get(kind, ctypes.c_int) for kind in kinds))(function)
    api.Py_IncRef(ctypes.py_object(callback))  # CuPy calls it until the process ends
    api.PyCapsule_SetPointer(capsule, ctypes.cast(callback, ctypes.c_void_p))
    setattr(module, name, function)


def load():
    assert "cupy" not in sys.modules
    os.environ["CUPY_ACCELERATORS"] = ""
    from cupy_backends.cuda.api import driver, runtime

    for module, functions in (runtime, RUNTIME), (driver, DRIVER):
        for names, function in functions.items():
            for name in names.split():
                _replace(module, name, function)

    import cupy
    from cupy.cuda import UnownedMemory, compiler, thrust

    def compile_nothing(source, options=(), name_expressions=None, **_):
        module = cupy.cuda.Module()
        module.load(b"no code")
        module._set_mapping({name: name for name in name_expressions or ()})
        return module

    compiler._compile_module_with_cache = compile_nothing
    thrust.sort = thrust.argsort = thrust.lexsort = _giving(None)
    cupy.cuda.set_allocator(lambda size: cupy.cuda.MemoryPointer(UnownedMemory(_allocate(size), size, None, 0), 0))


def on_real_cupy(function, *args):
    """``function(*args)``, in a process in which ``import cupy`` gives the real one. Both are sent by pickle."""
    command, root = [sys.executable, "-m", __name__], Path(__file__).parents[2]
    done = subprocess.run(command, input=pickle.dumps((function, args)), capture_output=True, cwd=root, check=False)
    assert done.returncode == 0, done.stderr.decode()
    return pickle.loads(done.stdout)


if __name__ == "__main__":
    load()
    function, args = pickle.load(sys.stdin.buffer)
    sys.stdout.buffer.write(pickle.dumps(function(*args)))
    sys.stdout.flush()
    os._exit(0)  # arrays that are freed as the interpreter ends would call back into it
