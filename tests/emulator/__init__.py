"""A stand-in for the ``cupy`` module, so that the real launch code and CUDA sources run on a CPU.

g++ compiles each kernel into a library in which every CUDA thread is a fiber. Device arrays wrap NumPy arrays and
refuse what CuPy refuses. ``python -m tests.emulator script.py`` runs any program this way.
"""

from .kernel import KernelError, kernels_seen
from .meter import metered
from .namespace import cupy, install
from .settings import LANE_ORDERS, configured

__all__ = ["LANE_ORDERS", "KernelError", "configured", "cupy", "install", "kernels_seen", "metered"]
