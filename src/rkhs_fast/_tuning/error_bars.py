"""The standard deviation of a new y about a square-loss model's prediction.

Its square is floor + gain v(x), where v is the variance that a Gaussian process with the model's
kernel and reg has left after the centres. Left-out residuals set the two numbers, so the bars are
as wide as the errors are even where that process is not the truth.
"""

import numpy as np

from .._gp.exact import ExactPosterior
from .._linalg.dense import dot, magnitudes
from .._model import KernelModel
from .._native.types import Array, Points
from .._problem import Problem
from .._runtime.blas_limit import serial_blas
from .blocks import images_of, neighbours
from .reg import LEAST_REG
from .unseen import BLOCK, Unseen

#: Ratios of floor to gain, over the one that the process itself has.
_RATIOS = np.logspace(-6, 12, 73)
#: That one is left only as far as needed to come within this of the best log likelihood.
_PLAUSIBLE = 2.0


@serial_blas()
def fitted_bars(model: KernelModel, left: Unseen, problem: Problem) -> dict[str, Array]:
    """All that `deviations_at` needs beside the model.

    "units" are centres, a block of neighbours after another; "ends" says where each block ends, and
    "mass" what share of the data each unit stands for. "reg", "floor" and "gain" are per output,
    the last two as standard deviations.
    """
    assert model.info is not None
    reg, m = np.full(problem.k, model.info.effective_reg), problem.rows.shape[0]
    blocks, centers = [np.arange(len(left.units))], model.centers[left.units]
    if len(left.units) > BLOCK:
        blocks = neighbours(images_of(model.kernel, centers, left.mass), BLOCK)
    height, order = dot(left.p, model.kernel._diagonal(left.X)) or 1.0, np.concatenate(blocks)
    bars = {
        "units": left.units[order],
        "ends": np.cumsum([len(block) for block in blocks]),
        "mass": left.mass[order],
        "reg": np.maximum(reg, LEAST_REG * height / m),
        "intercept": np.array(problem.intercept),
    }
    v = _variances(model, bars, left.X) if left.variances is None else left.variances
    unit = magnitudes(residuals := left.y - left.f)
    noise = bars["reg"] * (m if left.variances is None else len(left.units))
    sizes = [
        _sizes(squares, own, left.p, ratio)
        for squares, own, ratio in zip((residuals / unit).T ** 2, v.T, noise, strict=True)
    ]
    floor, gain = unit * np.sqrt(np.transpose(sizes))
    return bars | {"floor": floor, "gain": gain}


def _sizes(squares: Array, v: Array, p: Array, noise: float) -> tuple[float, float]:
    """The floor and gain of one output."""
    shapes = v + noise * _RATIOS[:, None]
    gains = np.einsum("j,ij->i", p * squares, 1 / shapes)
    costs = np.log(np.maximum(gains, 1e-300)) + np.einsum("j,ij->i", p, np.log(shapes))
    plausible = np.flatnonzero(costs - costs.min() <= 2 * _PLAUSIBLE * dot(p, p))
    best = plausible[np.abs(np.log(_RATIOS[plausible])).argmin()]
    return float(gains[best] * noise * _RATIOS[best]), float(gains[best])


def _variances(model: KernelModel, bars: dict[str, Array], X: Points) -> Array:
    """Each block bounds v from above, and the least bound is taken."""
    found = np.full((X.shape[0], len(bars["reg"])), np.inf)
    if not len(bars["units"]):
        return np.zeros_like(found)
    for block in np.split(np.arange(len(bars["units"])), bars["ends"][:-1]):
        centers, y = model.centers[bars["units"][block]], np.zeros((len(block), 1))
        for reg in np.unique(bars["reg"]):
            noise, own = reg / bars["mass"][block], bars["reg"] == reg
            posterior = ExactPosterior(model.kernel, centers, y, noise, bool(bars["intercept"]))
            found[:, own] = np.minimum(found[:, own], posterior.variance(X)[:, None])
    return found


@serial_blas()
def deviations_at(model: KernelModel, bars: dict[str, Array], X: Points) -> Array:
    """Shaped like the model's predictions."""
    v = _variances(model, bars, model._queries(X))
    found = np.hypot(bars["floor"], bars["gain"] * np.sqrt(v))
    return np.asarray(found if model.weights.ndim == 2 else found[:, 0])
