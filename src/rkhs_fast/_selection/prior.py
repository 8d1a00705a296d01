"""The prior on a kernel's parameters and its noise, which does not depend on the data's units.

The log length scales of a kernel's features, each over its feature's spread, are normal about a
common level. Their deviation, the prior's *width*, is chosen by the evidence. A narrow prior gives
nearly one shared scale, and a wide one gives automatic relevance determination (ARD). The evidence
is Laplace's approximation, as in the evidence framework of MacKay (1992).
"""

from collections.abc import Callable
from typing import Literal, TypeAlias

import numpy as np
from scipy import optimize

from .._linalg.dense import dot
from .._native.types import Array, Points
from ..kernels import Kernel
from ..kernels._scaling import natural_steps, scale_spans

#: "auto" is the prior that this module describes, None is a flat prior, and a function gives the
#: log density of a kernel's parameters.
Belief: TypeAlias = Literal["auto"] | Callable[[Array], float] | None

#: The evidence chooses among these widths.
WIDTHS = (0.15, 0.5, 1.5, 3.0)
#: The scales' common level has this deviation about the data's radius. So does the logarithm of
#: any other parameter about its start.
_LOG_DEVIATION = 2.0
#: An entry of a matrix has this deviation, in its natural steps.
_ENTRY_DEVIATION = 0.5
#: The log ratio of noise to signal has this mean.
_NOISE_MEAN = -3.0
#: The log ratio of noise to signal has this deviation.
_NOISE_DEVIATION = 8.0


class Prior:
    """A prior centred on the parameters of `kernel`, whose scales suit the `typical` rows."""

    def __init__(
        self, kernel: Kernel, typical: Points, free: Array | None = None, belief: Belief = "auto"
    ) -> None:
        self.mean, self._belief = kernel.parameters, belief
        #: Which of the parameters are learned.
        self.free = np.ones(len(self.mean), bool) if free is None else free
        #: For each part of the kernel, the indices of its free length scales.
        self.spans = [own for span in scale_spans(kernel) if len(own := span[self.free[span]])]
        self._deviations = np.full(len(self.mean), _LOG_DEVIATION)
        if (is_entry := self.free & (kernel._fields_of_parameters == "matrix")).any():
            self._deviations[is_entry] = _ENTRY_DEVIATION * natural_steps(kernel, typical)[is_entry]

    def deviations(self, width: float) -> Array:
        """The prior deviation of each parameter, given all the others."""
        found = self._deviations.copy()
        for span in self.spans:
            found[span] = width if len(span) > 1 else _LOG_DEVIATION
        return found

    def log_density(self, parameters: Array, width: float) -> tuple[float, Array]:
        """The log density of the kernel's parameters, up to a constant, and its gradient."""
        if callable(function := self._belief):
            return float(function(parameters)), optimize.approx_fprime(parameters, function)
        moves = (parameters - self.mean) * self.free * (self._belief is not None)
        slopes = -moves / self._deviations**2
        for span in self.spans:
            level = moves[span].mean()
            slopes[span] = (level - moves[span]) / width**2 - level / (
                len(span) * _LOG_DEVIATION**2
            )
        return dot(moves, slopes) / 2, slopes

    def of_noise(self, log_ratios: Array) -> tuple[float, Array]:
        """The log density and its gradient for the log ratios of noise to K's mean diagonal."""
        slopes = (_NOISE_MEAN - log_ratios) / _NOISE_DEVIATION**2 * (self._belief == "auto")
        return dot(log_ratios - _NOISE_MEAN, slopes) / 2, slopes

    def freedom(self, information: Array, width: float) -> float:
        """MacKay's number of well-determined parameters."""
        sharpness = (information * self.deviations(width) ** 2)[self.free]
        return float((sharpness / (1 + sharpness)).sum())

    def best_width(self, parameters: Array, information: Array, width: float) -> float:
        """The most probable of `WIDTHS`, if the log likelihood is taken to be quadratic.

        `parameters` must be the most probable ones at the present `width`.
        """
        spans = [span for span in self.spans if len(span) > 1]
        if not spans:
            return width
        moves, F = parameters - self.mean, information[np.concatenate(spans)]
        apart = np.concatenate([moves[span] - moves[span].mean() for span in spans])
        # This is the gradient of the log likelihood at the point where all the scales are equal.
        slopes = apart * (F + 1 / width**2)

        def log_posterior(other: float) -> float:
            evidence = (slopes**2 / (F + 1 / other**2) - np.log1p(F * other**2)).sum() / 2
            # Features seldom matter equally, so a width's prior grows as its square, up to 1.5.
            return float(evidence + 2 * np.log(min(other, 1.5)))

        return max(WIDTHS, key=log_posterior)
