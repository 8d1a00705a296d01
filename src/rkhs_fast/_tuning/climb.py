"""Learning a kernel's parameters, and reg, by the likelihood of blocks of rows."""

import math
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from .._exact.factorization import Factorization, factored
from .._exact.likelihood import by_columns, gradient
from .._linalg.dense import dot, row_dots
from .._native.lbfgs import Point, lbfgs
from .._native.types import Array
from .._runtime.arrays import is_dense
from .._runtime.clock import TimeUp
from ..kernels import Gaussian, Kernel
from .blocks import each
from .groups import Groups
from .prior import Prior
from .trials import Log

#: A climb is given up if this many times the gain of two steps would leave it behind a rival.
_HOPE = 3.0
#: No parameter goes further than this many steps in a trial, and the end is rounded to this share
#: of a step, so that rounding in the data does not move it.
_REACH, _GRID = 20.0, 2.0**-6
#: A first step moves no parameter by more than this.
_FIRST_STEP = 1.0
#: The scale at which the numbers of two groups are unrelated, and the first size of their effects.
_UNRELATED, _EFFECT = 0.01, 0.1
_TINY = 1e-300


class Guess(NamedTuple):
    """A kernel, with the reg of the square loss that suits it."""

    kernel: Kernel
    #: One number, or one for each output. Outputs that start with the same one keep sharing it.
    reg: Any
    #: Minus the log likelihood of a target, but for a constant.
    cost: float = math.inf
    #: About how many parameters were fitted to the rows.
    freedom: float = 0.0
    #: For a matrix, the change in each parameter that matters as much as a factor of e in a scale.
    steps: Array | None = None


class Terms(NamedTuple):
    """What a search is held to."""

    #: The reg of the square loss, if it is not to be chosen, and otherwise its least value.
    fixed: float | None
    least: float
    #: Whether the outputs are on one scale, as the signs of classes are.
    pooled: bool
    #: A climb ends when two steps gain less than this for each target. A gain of g lowers the error
    #: of a prediction by about the share g.
    gain: float


class Blocks:
    """Independent blocks of merged rows, whose outputs are centred and have unit size.

    The amplitude is solved for: one for each output, unless they are pooled. The rows of a group
    also share an effect of their own, so that the kernel gains nothing by telling groups apart.
    """

    def __init__(self, blocks: list[Groups], terms: Terms, log: Log) -> None:
        self._d, self._terms, self._log = blocks[0].X.shape[1], terms, log
        self._grouped = is_dense(blocks[0].X) and any(block.is_grouped for block in blocks)
        self._blocks = [
            block._replace(X=np.column_stack([block.X, block.group])) if self._grouped else block
            for block in blocks
        ]
        self._varies = np.any([block.y.any(axis=0) for block in blocks], axis=0)
        self._varies |= not self._varies.any()
        self.m, self.k = sum(len(block.p) for block in blocks), int(self._varies.sum())

    def _whole(self, kernel: Kernel) -> Kernel:
        if not self._grouped:
            return kernel
        return kernel.on(range(self._d)) + _EFFECT * Gaussian(_UNRELATED).on(self._d)

    def _cost(
        self, kernel: Kernel, reg: float, outputs: Array
    ) -> tuple[float, list[Factorization], list[Array]]:
        """The share of some outputs, with each block's factor L and L^-1 y over the amplitudes."""

        def whiten(index: int) -> tuple[Factorization, Array]:
            block = self._blocks[index]
            M = factored(kernel, block.X, reg / block.mass)
            return M, M._factor.solve_rows(block.y.T[outputs].copy())

        factors, whitened = zip(*each(whiten, len(self._blocks)), strict=True)
        variances = np.maximum(sum(row_dots(z, z) for z in whitened) / self.m, _TINY)
        if self._terms.pooled:
            variances[:] = variances.mean()
        cost = (sum(M.logdet() for M in factors) / self.m + np.log(variances)).sum() / (2 * self.k)
        self._log.tick()
        return float(cost), list(factors), [z / np.sqrt(variances)[:, None] for z in whitened]

    def _sharing(self, reg: Any) -> list[tuple[float, Array]]:
        """Each distinct reg, with those of its outputs that are not constant."""
        regs = np.broadcast_to(reg, len(self._varies))
        return [(float(r), (regs == r) & self._varies) for r in np.unique(regs[self._varies])]

    def priced(self, guess: Guess) -> Guess:
        whole = self._whole(guess.kernel)
        return guess._replace(cost=sum(self._cost(whole, *s)[0] for s in self._sharing(guess.reg)))

    def fair(self, guess: Guess) -> float:
        """The cost, with Akaike's allowance. Outputs are correlated, so they count less than k."""
        return guess.cost + guess.freedom / (
            sum(b.n_groups for b in self._blocks) * math.sqrt(self.k)
        )

    def _slopes(self, kernel: Kernel, reg: float, outputs: Array) -> tuple[float, Array, float]:
        """Their cost, and its gradients in the parameters and in the logarithm of reg."""
        cost, factors, whitened = self._cost(kernel, reg, outputs)

        def term(index: int) -> Array:
            system, factor = factors[index]._system, factors[index]._factor
            a = factor.solve_rows(whitened[index], transposed=True)
            d_parameters, d_noise = gradient(by_columns(system.columns), factor.invert(), a)
            return np.append(d_parameters, dot(d_noise, system.noise))

        slopes = -np.sum(each(term, len(factors)), axis=0) / (self.m * self.k)
        return cost, slopes[:-1], slopes[-1]

    def climb(self, start: Guess, max_steps: int, rival: float = math.inf) -> Guess:
        """The most probable parameters near a start, unless they cannot reach a rival's cost."""
        if self._log.late:
            return start._replace(cost=math.inf)
        whole, sharing = self._whole(start.kernel), self._sharing(start.reg)
        origin = np.append(whole.parameters, [math.log(reg) for reg, _ in sharing])
        count, targets = len(origin) - len(sharing), self.m * self.k
        prior = Prior(start.kernel, origin, count, self._d, start.steps)
        prior.steps[count:] = self._terms.fixed is None
        floor = math.log(self._terms.least) if self._terms.fixed is None else -math.inf

        def evaluate(x: Array, _: object = None) -> Point[float]:
            if np.abs(x).max() > _REACH:
                return Point(x, math.inf, np.zeros_like(x), math.inf)
            if x.any():
                self._log.clock.check()
            at = origin + prior.steps * x
            kernel, cost, slopes = whole.with_parameters(at[:count]), 0.0, np.zeros_like(x)
            # A sum with the floor, since clipping would leave no slope to lead back.
            for place, log in enumerate(np.logaddexp(at[count:], floor), count):
                found = self._slopes(kernel, math.exp(log), sharing[place - count][1])
                cost += found[0]
                slopes[:count] += found[1]
                slopes[place] = found[2] * math.exp(at[place] - log)
            price, pull = prior.price(x)
            slopes = prior.steps * slopes + pull / targets
            return Point(x, cost + price / targets, slopes, cost)

        def precondition(slopes: Array, point: Point[float]) -> Array:
            step = slopes / prior.curvatures(point.x)
            return step if len(points) > 1 else step / max(np.abs(step).max() / _FIRST_STEP, 1)

        points = [evaluate(np.zeros(len(origin)))]
        with suppress(TimeUp):
            for point in lbfgs(evaluate, precondition, points[0]):
                points.append(point)
                gain = points[-3].value - point.value if len(points) > 2 else math.inf
                if (
                    gain < self._terms.gain
                    or point.detail - _HOPE * gain > rival
                    or len(points) > max_steps
                ):
                    break
        x = np.round(points[-1].x / _GRID) * _GRID
        end = origin + prior.steps * x
        regs = np.maximum(np.exp(end[count:]), self._terms.least)
        own = np.searchsorted([reg for reg, _ in sharing], start.reg).clip(max=len(regs) - 1)
        return start._replace(
            kernel=start.kernel.with_parameters(end[: len(start.kernel.parameters)]),
            reg=regs[own] if self._terms.fixed is None else start.reg,
            cost=points[-1].detail,
            freedom=prior.freedom(x) + (0 if start.steps is None else start.freedom),
        )
