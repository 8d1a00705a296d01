"""One step of iteratively reweighted least squares, by which square-loss cells fit any loss.

About the present predictions, each point's loss is replaced by a parabola. Its lowest point is the
working target, and its curvature the point's weight. For a loss with linear pieces the parabola is
that of Hunter and Lange (2000), and otherwise it is Newton's, with a bound on the step.
"""

import numpy as np

from .._data import Problem
from .._linalg.statistics import group_means, quantiles
from .._native.types import Array
from .._selection.records import Records
from ..losses import Loss

#: A kink is rounded off over this share of the median residual.
_KINK_WIDTH = 0.25
#: Under a smooth loss, a working target is at most this far from the prediction. The unit is that
#: of a logarithm, or for a custom loss, the spread of y.
_MAX_STEP = 2.0
#: No weight is less than this share of the mean.
_MIN_WEIGHT = 1e-9


def working_targets(
    problem: Problem, records: Records, f: Array, *, is_first: bool
) -> tuple[Array, Array]:
    """For predictions f at the points, each point's step to its working target, and its weight.

    A weight is 1 under the square loss. Classes share one column of weights, and so one factor.
    A loss that leans to one side creeps toward the rows from the other. So for a loss of the
    residual, the first round goes straight toward y.
    """
    loss, y, f = problem.loss._stated, records.y, f[records.point]
    if loss._kinked or loss._robust:
        distances = np.abs(y - f)
        usual = quantiles(distances, records.p, 0.5)
        low, high = loss._box(y)
        # Rounding moves a quantile, and a far one the most, because few rows lie beyond it.
        tail = 2 * np.min(np.minimum(-low, high) / (high - low))
        size = 1.0 if records.labels else tail * np.where(usual > 0, usual, problem.scale)
        width = _KINK_WIDTH * size
        smoothed = loss._smoothed(float(np.min(width))) if loss._kinked else loss
        slopes = smoothed._pointwise().evaluate(f, y)[1]
        curvatures = np.minimum((high - low) / (2 * np.maximum(distances, width)), loss._curvature)
        slopes = curvatures * (f - y) if is_first and not records.labels else slopes
    else:
        _, slopes, curvatures = loss._pointwise().evaluate(f, y)
        unit = problem.scale if loss._targets == "any" else 1.0
        curvatures = np.maximum(
            loss._newton_weights(slopes, curvatures, y), np.abs(slopes) / (_MAX_STEP * unit)
        )
    if records.labels:
        curvatures = curvatures.max(axis=1, keepdims=True)
    slopes, curvatures = (group_means(records.point, records.p, a)[1] for a in (slopes, curvatures))
    curvatures = np.maximum(curvatures, _MIN_WEIGHT * curvatures.mean(axis=0) + 1e-100)
    return -slopes / curvatures, curvatures / 2


def coarse_loss(loss: Loss) -> Loss:
    """The loss of the coarse model. A hinge is rounded as in the cells, which saves many steps."""
    return loss._smoothed(_KINK_WIDTH) if loss._kinked and loss._targets == "signs" else loss
