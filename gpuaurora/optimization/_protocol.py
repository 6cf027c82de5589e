"""The primitives of the minimisers. Each device has a module that provides them, as ``backend.descent``."""

from typing import Protocol

from gpuaurora.optimization._rules import Limits
from gpuaurora.optimization._rules import Problems
from gpuaurora.optimization._rules import TrialRule
from gpuaurora._types import Array


class DescentPrimitives(Protocol):
    def line_search(self, problems: Problems, rule: TrialRule, limits: Limits, value: Array, gradient: Array) -> None:
        """Judge the trial points by their loss and gradient. Problems that take theirs move, and store their pair."""

    def two_loop(self, problems: Problems, limits: Limits) -> Array:
        """Stop each problem that is TURNING, or give it L-BFGS's direction. Returns all the next trial points."""

    def newton_step(self, problems: Problems, limits: Limits, hessian: Array) -> Array:
        """As `two_loop`, with Newton's direction, shifted until its matrix is positive definite."""
