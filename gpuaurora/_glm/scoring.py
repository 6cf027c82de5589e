"""The rules of Fisher scoring that `glm` and `optimization.irls` share. They run on any arrays, and can be traced."""

from gpuaurora._trace.tracer import Value


def score_and_weight(residual: Value, slope: Value, gain: Value) -> tuple[Value, Value]:
    """A row's score in eta, and its working weight. Their ratio is the working residual, ``(y - mu) / slope``.

    `residual` is ``y - mu``, `slope` is ``d mu / d eta``, and `gain` is ``slope / V(mu)``. Against overflow, the caller
    may divide the first two by mu and multiply the third by it.
    """
    return residual * gain, slope * gain


def is_improvement(loss: Value, base_loss: Value, noise: Value, slopes_agree: Value) -> Value:
    """Whether to accept a trial point, or else cut the step.

    The loss decides if it has changed by more than `noise`, its rounding error. Near the optimum it has not, but the
    score is still accurate, and `slopes_agree`, a test of the slopes at both ends of the step, decides.
    """
    return (loss < base_loss - noise) | ((loss <= base_loss + noise) & slopes_agree)
