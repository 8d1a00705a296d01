"""Telling true replicates from records that were entered twice, once with fewer digits."""

import math
from dataclasses import replace

import numpy as np

from .._linalg.statistics import deviations
from .._runtime.clock import Clock
from .._solvers.reg_grid import MIN_REG
from ..kernels import Matern
from .forms import FIRST_STAGE, Forms, Stage
from .learner import NEGLIGIBLE_GAIN, NOISE_RATIOS
from .likelihood import Hypothesis
from .records import Records, Standardiser, clusters, dense_numbers, rounded
from .trials import SearchLog

#: Rows may be one record if their features are within this share of the usual spacing.
_MAX_DISTANCE = 0.1
#: Such rows can mislead the likelihood only if their scatter is under this share of y's variance.
_MAX_SCATTER = 0.01


def without_false_replicates(sample: Records) -> Records:
    """Join rows at about one point into one record, if they agree far better than the noise allows.

    The test is whether the likelihood gains when their scatter has a variance of its own, rather
    than the noise variance of the points.
    """
    if (
        sample.labels
        or sample.grouped
        or sample.counts.max() > 1
        or dense_numbers(sample.X) is None
    ):
        return sample
    cluster = clusters(sample, _MAX_DISTANCE)
    spare = len(cluster) - cluster.max() - 1  # the rows beyond the first of each cluster
    if not spare or not (sizes := deviations(sample.y, sample.p)).all():
        return sample
    y = rounded((sample.y - np.einsum("i,ij", sample.p, sample.y)) / sizes)
    points = sample._replace(y=y, point=cluster, group=cluster).merged()
    if np.einsum("i,ij", points.p, points.scatter).max() * len(cluster) / spare > _MAX_SCATTER:
        return sample

    # `joint` explains the scatter within the clusters by the points' noise. `apart` sees only the
    # clusters' means, and their scatter gets a variance of its own.
    forms = Forms(Standardiser(points).sample, None, MIN_REG, SearchLog(Clock()))
    kernel = Matern(forms.radius)
    joint = forms.learner(kernel, Stage(2 * FIRST_STAGE.size, FIRST_STAGE.rows))
    if not (count := joint.likelihood.replicates):
        return sample
    apart = joint._replace(likelihood=replace(joint.likelihood, replicates=0.0, scatter=0.0))
    start = Hypothesis(kernel, np.full(len(sizes), NOISE_RATIOS[0]))
    means = apart.learn(start, forms.prior)
    both = joint.from_starts([start, means], forms.prior)
    scatter = np.maximum(joint.likelihood.scatter / count, MIN_REG)
    own = -count / 2 * float((1 + np.log(math.tau * scatter)).sum())
    agree = (scatter < means.variances * means.noise).all()
    if agree and means.log_likelihood + own > both.log_likelihood + NEGLIGIBLE_GAIN:
        return sample.joined(cluster)
    return sample
