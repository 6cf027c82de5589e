"""Test problems of Moré, Garbow and Hillstrom (ACM TOMS 7, 1981): sums of squares, with their published minima."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np


@dataclass
class Problem:
    name: str
    residuals: Callable
    start: np.ndarray
    minima: tuple[float, ...]

    @np.errstate(all="ignore")  # a search may probe where the residuals overflow
    def loss(self, x):
        return (self.residuals(x) ** 2).sum()

    def gradient(self, x):
        """By the complex step, which is exact to rounding."""
        return np.array([self.loss(x + 1e-100j * unit).imag * 1e100 for unit in np.eye(len(x))])

    def is_solved(self, value):
        return any(abs(value - least) <= (1e-4 * least or 1e-7) for least in self.minima)


PROBLEMS = []


def problem(start, *minima):
    def register(residuals):
        PROBLEMS.append(Problem(residuals.__name__, residuals, np.array(start, float), minima))

    return register


def upto(n):
    return np.arange(1.0, n + 1)


@problem([-1.2, 1], 0)
def rosenbrock(x):
    return np.array([10 * (x[1] - x[0] ** 2), 1 - x[0]])


@problem([0.5, -2], 0, 48.9842)
def freudenstein_roth(x):
    return x[0] + np.array([-13 + ((5 - x[1]) * x[1] - 2) * x[1], -29 + ((x[1] + 1) * x[1] - 14) * x[1]])


@problem([0, 1], 0)
def powell_badly_scaled(x):
    return np.array([1e4 * x[0] * x[1] - 1, np.exp(-x).sum() - 1.0001])


@problem([1, 1], 0)
def brown_badly_scaled(x):
    return np.array([x[0] - 1e6, x[1] - 2e-6, x[0] * x[1] - 2])


@problem([1, 1], 0)
def beale(x):
    return np.array([1.5, 2.25, 2.625]) - x[0] * (1 - x[1] ** np.arange(1, 4))


@problem([0.3, 0.4], 124.362)
def jennrich_sampson(x):
    return 2 + 2 * upto(10) - np.exp(upto(10) * x[0]) - np.exp(upto(10) * x[1])


@problem([-1, 0, 0], 0)
def helical_valley(x):
    turn = np.arctan(x[1] / x[0]) / (2 * np.pi) + 0.5 * (x[0].real < 0)
    return np.array([10 * (x[2] - 10 * turn), 10 * (np.sqrt(x[0] ** 2 + x[1] ** 2) - 1), x[2]])


@problem([1, 1, 1], 8.21487e-3)
def bard(x):
    y = np.array([14, 18, 22, 25, 29, 32, 35, 39, 37, 58, 73, 96, 134, 210, 439]) / 100
    u = upto(15)
    return y - x[0] - u / ((16 - u) * x[1] + np.minimum(u, 16 - u) * x[2])


@problem([0.4, 1, 0], 1.12793e-8)
def gaussian(x):
    y = np.array([9, 44, 175, 540, 1295, 2420, 3521, 3989, 3521, 2420, 1295, 540, 175, 44, 9]) / 1e4
    return x[0] * np.exp(-x[1] * ((8 - upto(15)) / 2 - x[2]) ** 2 / 2) - y


@problem([0.02, 4000, 250], 87.9458)
def meyer(x):
    y = [34780, 28610, 23650, 19630, 16370, 13720, 11540, 9744, 8261, 7030, 6005, 5147, 4427, 3820, 3307, 2872]
    return x[0] * np.exp(x[1] / (45 + 5 * upto(16) + x[2])) - y


@problem([5, 2.5, 0.15], 0)
def gulf(x):
    t = upto(99) / 100
    distance = 25 + (-50 * np.log(t)) ** (2 / 3) - x[1]
    return np.exp(-((distance * np.sign(distance.real)) ** x[2]) / x[0]) - t


@problem([0, 10, 20], 0)
def box(x):
    t = upto(10) / 10
    return np.exp(-t * x[0]) - np.exp(-t * x[1]) - x[2] * (np.exp(-t) - np.exp(-10 * t))


@problem([3, -1, 0, 1], 0)
def powell_singular(x):
    return np.array([x[0] + 10 * x[1], 5**0.5 * (x[2] - x[3]), (x[1] - 2 * x[2]) ** 2, 10**0.5 * (x[0] - x[3]) ** 2])


@problem([-3, -1, -3, -1], 0)
def wood(x):
    pairs = [10 * (x[1] - x[0] ** 2), 1 - x[0], 90**0.5 * (x[3] - x[2] ** 2), 1 - x[2]]
    return np.array([*pairs, 10**0.5 * (x[1] + x[3] - 2), (x[1] - x[3]) / 10**0.5])


@problem([0.25, 0.39, 0.415, 0.39], 3.07505e-4)
def kowalik_osborne(x):
    y = np.array([1957, 1947, 1735, 1600, 844, 627, 456, 342, 323, 235, 246]) / 1e4
    u = np.array([4, 2, 1, 0.5, 0.25, 0.167, 0.125, 0.1, 0.0833, 0.0714, 0.0625])
    return y - x[0] * (u * u + u * x[1]) / (u * u + u * x[2] + x[3])


@problem([25, 5, -5, -1], 85822.2)
def brown_dennis(x):
    t = upto(20) / 5
    return (x[0] + t * x[1] - np.exp(t)) ** 2 + (x[2] + x[3] * np.sin(t) - np.cos(t)) ** 2


@problem([0.5, 1.5, -1, 0.01, 0.02], 5.46489e-5)
def osborne(x):
    y = [844, 908, 932, 936, 925, 908, 881, 850, 818, 784, 751, 718, 685, 658, 628, 603, 580]
    y += [558, 538, 522, 506, 490, 478, 467, 457, 448, 438, 431, 424, 420, 414, 411, 406]
    t = 10.0 * np.arange(33)
    return np.array(y) / 1000 - x[0] - x[1] * np.exp(-t * x[3]) - x[2] * np.exp(-t * x[4])


@problem([1, 2, 1, 1, 1, 1], 0, 5.65565e-3)
def biggs(x):
    t = upto(13) / 10
    y = np.exp(-t) - 5 * np.exp(-10 * t) + 3 * np.exp(-4 * t)
    return x[2] * np.exp(-t * x[0]) - x[3] * np.exp(-t * x[1]) + x[5] * np.exp(-t * x[4]) - y


@problem([0] * 6, 2.28767e-3)
def watson(x):
    powers = (upto(29) / 29)[:, None] ** np.arange(6)
    return np.append(powers[:, :5] @ (upto(5) * x[1:]) - (powers @ x) ** 2 - 1, [x[0], x[1] - x[0] ** 2 - 1])


@problem(upto(4), 2.24997e-5)
def penalty(x):
    return np.append(1e-5**0.5 * (x - 1), (x * x).sum() - 0.25)


@problem(1 - upto(10) / 10, 0)
def variably_dimensioned(x):
    total = (upto(10) * (x - 1)).sum()
    return np.append(x - 1, [total, total**2])


@problem([0.1] * 10, 0, 2.79506e-5, 4.21863e-5)  # the last is a local minimum that the paper does not list
def trigonometric(x):
    return 10 - np.cos(x).sum() + upto(10) * (1 - np.cos(x)) - np.sin(x)


@problem([0.5] * 10, 0, 1)
def brown_almost_linear(x):
    return np.append(x[:-1] + x.sum() - 11, x.prod() - 1)


@problem([-1] * 10, 0)
def broyden_tridiagonal(x):
    padded = np.pad(x, 1)
    return (3 - 2 * x) * x - padded[:-2] - 2 * padded[2:] + 1


def valley(x):
    """Rosenbrock's function along the last axis, in any array library."""
    return (100 * (x[..., 1:] - x[..., :-1] ** 2) ** 2 + (1 - x[..., :-1]) ** 2).sum(-1)


def valley_gradient(x):
    gap, gradient = x[..., 1:] - x[..., :-1] ** 2, 0 * x
    gradient[..., :-1] = -400 * x[..., :-1] * gap - 2 * (1 - x[..., :-1])
    gradient[..., 1:] += 200 * gap
    return gradient


class Counted:
    """A function that counts its calls."""

    def __init__(self, function):
        self.function, self.calls = function, 0

    def __call__(self, *args, **kwargs):
        self.calls += 1
        return self.function(*args, **kwargs)
