"""What is believed of a kernel and its noise before the rows are seen, whatever their units.

The log length scales of a kernel's features, each over its feature's spread, are normal about a
common level. Their deviation, the prior's *width*, is chosen by the evidence: a narrow one is
nearly one shared scale, and a wide one is automatic relevance determination (ARD). The evidence is
Laplace's approximation, as in MacKay's evidence framework.
"""

from collections.abc import Callable
from typing import Literal, TypeAlias

import numpy as np
from scipy import optimize

from .._linalg.dense import dot
from .._native.types import Array, Points
from ..kernels import Kernel
from ..kernels._scaling import natural_steps, scale_spans

#: The prior that this module describes, a flat one, or a log density of a kernel's parameters.
Belief: TypeAlias = Literal["auto"] | Callable[[Array], float] | None

WIDTHS = (0.15, 0.5, 1.5, 3.0)
#: The deviation of the scales' level about the data's radius, and of any other logarithm.
_DEVIATION = 2.0
#: The deviation of an entry of a matrix, in its natural steps.
_ENTRY_DEVIATION = 0.5
#: The mean of the log ratio of noise to signal.
_NOISE_MEAN = -3.0
#: Its deviation.
_NOISE_DEVIATION = 8.0


class Prior:
    """About the parameters of a kernel whose scales suit some `typical` rows."""

    def __init__(
        self, kernel: Kernel, typical: Points, free: Array | None = None, belief: Belief = "auto"
    ) -> None:
        self.mean, self._belief = kernel.parameters, belief
        #: Which of the parameters are learned.
        self.free = np.ones(len(self.mean), bool) if free is None else free
        #: The places of each part's free length scales.
        self.spans = [own for span in scale_spans(kernel) if len(own := span[self.free[span]])]
        self._deviations = np.full(len(self.mean), _DEVIATION)
        if (is_entry := self.free & (kernel._fields_of_parameters == "matrix")).any():
            self._deviations[is_entry] = _ENTRY_DEVIATION * natural_steps(kernel, typical)[is_entry]

    def deviations(self, width: float) -> Array:
        """Of each parameter, given all the others."""
        found = self._deviations.copy()
        for span in self.spans:
            found[span] = width if len(span) > 1 else _DEVIATION
        return found

    def log_density(self, parameters: Array, width: float) -> tuple[float, Array]:
        """But for a constant, and its gradient."""
        if callable(function := self._belief):
            return float(function(parameters)), optimize.approx_fprime(parameters, function)
        moves = (parameters - self.mean) * self.free * (self._belief is not None)
        slopes = -moves / self._deviations**2
        for span in self.spans:
            level = moves[span].mean()
            slopes[span] = (level - moves[span]) / width**2 - level / (len(span) * _DEVIATION**2)
        return dot(moves, slopes) / 2, slopes

    def of_noise(self, log_ratios: Array) -> tuple[float, Array]:
        """The same for the logarithms of the noise over K's height."""
        slopes = (_NOISE_MEAN - log_ratios) / _NOISE_DEVIATION**2 * (self._belief == "auto")
        return dot(log_ratios - _NOISE_MEAN, slopes) / 2, slopes

    def freedom(self, information: Array, width: float) -> float:
        """MacKay's number of well-determined parameters."""
        sharpness = (information * self.deviations(width) ** 2)[self.free]
        return float((sharpness / (1 + sharpness)).sum())

    def best_width(self, parameters: Array, information: Array, width: float) -> float:
        """From the most probable parameters at one width, for a quadratic log likelihood."""
        spans = [span for span in self.spans if len(span) > 1]
        if not spans:
            return width
        moves, F = parameters - self.mean, information[np.concatenate(spans)]
        apart = np.concatenate([moves[span] - moves[span].mean() for span in spans])
        slopes = apart * (F + 1 / width**2)  # of the likelihood, where the scales are alike

        def log_posterior(other: float) -> float:
            """Features seldom matter equally, so a width's prior odds grow as its square to 1.5."""
            evidence = (slopes**2 / (F + 1 / other**2) - np.log1p(F * other**2)).sum() / 2
            return float(evidence + 2 * np.log(min(other, 1.5)))

        return max(WIDTHS, key=log_posterior)
