"""Aliases used in annotations."""

from typing import Any, TypeAlias

Array: TypeAlias = Any  # a NumPy or CuPy array
ArrayLike: TypeAlias = Any  # anything that `_batch.arguments.as_array` accepts
Shape: TypeAlias = tuple[int, ...]
