"""Telling replicates from records that were entered twice, once with fewer digits."""

import math
from dataclasses import replace

import numpy as np

from .._linalg.statistics import deviations
from .._runtime.clock import Clock
from .._solvers.reg_grid import LEAST_REG
from ..kernels import Matern
from .forms import FIRST, Forms, Stage
from .learner import NEGLIGIBLE, NOISE_RATIOS
from .likelihood import Hypothesis
from .records import Records, Standardiser, clusters, dense_numbers, rounded
from .trials import SearchLog

#: Rows may be one record if their features are within this share of the usual spacing.
_REACH = 0.1
#: They can mislead only if they leave under this share of y's variance between them.
_AGREEING = 0.01


def without_false_replicates(sample: Records) -> Records:
    """Rows at about one point are one record, if they agree far better than the noise allows.

    That is so if the likelihood gains when their scatter need not be the points' noise.
    """
    if (
        sample.labels
        or sample.grouped
        or sample.counts.max() > 1
        or dense_numbers(sample.X) is None
    ):
        return sample
    cluster = clusters(sample, _REACH)
    if (
        not (spare := len(cluster) - cluster.max() - 1)
        or not (sizes := deviations(sample.y, sample.p)).all()
    ):
        return sample
    y = rounded((sample.y - np.einsum("i,ij", sample.p, sample.y)) / sizes)
    points = sample._replace(y=y, point=cluster, group=cluster).merged()
    if np.einsum("i,ij", points.p, points.scatter).max() * len(cluster) / spare > _AGREEING:
        return sample
    forms = Forms(Standardiser(points).sample, None, LEAST_REG, SearchLog(Clock()))
    joint = forms.learner(kernel := Matern(forms.radius), Stage(2 * FIRST.size, FIRST.rows))
    if not (count := joint.likelihood.replicates):
        return sample
    apart = joint._replace(likelihood=replace(joint.likelihood, replicates=0.0, scatter=0.0))
    start = Hypothesis(kernel, np.full(len(sizes), NOISE_RATIOS[0]))
    means = apart.learn(start, forms.prior)
    both = joint.from_starts([start, means], forms.prior)
    scatter = np.maximum(joint.likelihood.scatter / count, LEAST_REG)
    own = -count / 2 * float((1 + np.log(math.tau * scatter)).sum())
    agree = (scatter < means.variances * means.noise).all()
    if agree and means.log_likelihood + own > both.log_likelihood + NEGLIGIBLE:
        return sample.joined(cluster)
    return sample
