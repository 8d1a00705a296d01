"""The mean target of each level of a category, shrunk by empirical Bayes and kept from leaking.

A level's effect is taken to be normal about 0, with a variance that a one-way analysis of variance
estimates (Micci-Barreca, 2001). A mean of few rows would give a row's own target away, so in the
fit such a level's rows get the mean of the other folds. The rows of a common level keep the plain
mean. Folds would add nothing there but a difference that is opposite to their own targets.
Where most levels are rare, the effects of the columns of numbers are first taken out of y.

A level may also change another column's effect. It then gets its own slope along that column, which
is shrunk and kept from leaking in the same way.

scikit-learn's TargetEncoder takes no weights, no groups and only one output, so it is not used.
"""

import numpy as np

from .._data import Rows
from .._data.outliers import pulled_in
from .._linalg.statistics import deviations, group_means, winsorised
from .._native.types import Array
from .._runtime.deferred import cached_property
from .._selection.records import draw_records

_FOLDS = 10
#: A level is common if it has this many independent observations.
_COMMON_COUNT = 50
#: The effect of a column of numbers is estimated in up to this many bins, in so many sweeps.
_MAX_BINS = 24
_SWEEPS = 2
#: Many outputs are reduced to this many means, along their principal components.
_MAX_MEANS = 4
#: A category's effect counts only if it is this many standard errors above what chance gives.
_MIN_LEAD = 2.0
#: A level gets up to this many slopes. Each is the best of many, so it needs a greater lead, and
#: must explain this share of what the means leave.
_MAX_SLOPES = 3
_MIN_SLOPE_LEAD = 6.0
_MIN_SLOPE_SHARE = 0.03


class TargetMeans:
    """The targets of a fit, as observations that each belong to a fold.

    `numbers` and `codes` hold the columns of numbers and of categories. Together they show the rows
    that are copies. A row's copies, and the rows of a group, share a fold.
    """

    def __init__(
        self, numbers: Array, codes: Array, y: Array, weight: Array | None, groups: Array | None
    ) -> None:
        m, rng = len(y), np.random.default_rng(0)
        records = draw_records(
            Rows.normalised(np.hstack([numbers, codes]), y, weight), m, rng, groups=groups
        )
        rows = records.members[0]  # those that have weight
        record = records.records_of(rows)
        # Each row of a record that stands for several observations is one of them.
        order, sizes = np.argsort(record, kind="stable"), np.bincount(record)
        turn = np.empty(len(rows), np.intp)
        turn[order] = np.arange(len(rows)) - np.repeat(sizes.cumsum() - sizes, sizes)
        turn *= records.counts[record] > 1
        _, self._rows, observation = np.unique(
            record * m + turn, return_index=True, return_inverse=True
        )
        record, turn, self._rows = record[self._rows], turn[self._rows], rows[self._rows]
        #: The observations that are independent of each other have different units.
        self._unit = records.group[record] if groups is not None else np.arange(len(record))
        shuffled = rng.permutation(len(records.p))
        self._fold = (
            shuffled[self._unit] if groups is not None else shuffled[record] + turn
        ) % _FOLDS
        #: Each of the caller's rows has a fold. A row without weight has one of its own.
        self._fold_of_row = np.full(m, _FOLDS)
        self._fold_of_row[rows] = self._fold[observation]
        self._p = records.p[record] / np.bincount(record)[record]
        y = pulled_in(records.y[record], self._p) if _is_real(records.y) else records.y[record]
        y = y - self._p @ y
        self._y = y / np.where((sizes := deviations(y, self._p)) > 0, sizes, 1)
        self._X = numbers[self._rows]

    @cached_property
    def _residuals(self) -> Array:
        return _less_effects(self._X, self._y, self._p)

    @cached_property
    def _standard(self) -> Array:
        """The columns of numbers in standard units, without extreme values."""
        X = winsorised(self._X, self._p)
        X = X - self._p @ X
        return np.asarray(X / np.where((sizes := deviations(X, self._p)) > 0, sizes, 1))

    def of(self, codes: Array, count: int) -> tuple[Array, Array, list[str]]:
        """The features of each of `count` levels, those to train on at each row, and their labels.

        There are none if the levels do not differ.
        """
        # The observations of one unit at one level count as one.
        pairs, first, place = np.unique(
            self._unit * count + codes[self._rows], return_index=True, return_inverse=True
        )
        level, fold = pairs % count, self._fold[first]
        are_rare = np.median(np.bincount(level)[level]) < _COMMON_COUNT
        p, y = group_means(place, self._p, self._residuals if are_rare else self._y)
        y = _leading(level, count, p, y)
        ratios = _noise_ratios(level, count, p, y)
        means, ratios = y[:, np.isfinite(ratios)], ratios[np.isfinite(ratios)]
        terms, width = [p, p**2, p[:, None] * means], 2 + len(ratios)
        slopes = []
        if self._X.size:
            X, rest = (group_means(place, self._p, a)[1] for a in (self._standard, self._residuals))
            rest = _leading(level, count, p, rest)
            slopes = _unlike_slopes(level, count, p, X, rest)
        for column, output, *_ in slopes:
            terms.append(_products(p, X[:, column], rest[:, output]))
        by_fold = _sums(fold * count + level, (_FOLDS + 1) * count, np.column_stack(terms))
        by_fold = by_fold.reshape(_FOLDS + 1, count, -1)
        whole = by_fold.sum(axis=0)
        common = whole[:, :1] ** 2 >= (_COMMON_COUNT - 0.5) * whole[:, 1:2]
        others = np.where(common, whole, (whole - by_fold) * (by_fold[..., :1] < whole[:, :1]))

        def features(sums: Array) -> Array:
            found = [_shrunk(sums[..., :width], ratios)]
            for at, (*_, mean, penalty) in enumerate(slopes):
                squares, products = _centred(sums[..., 0], sums[..., width + 4 * at :][..., :4])
                found.append(((products - mean * squares) / (squares + penalty))[..., None])
            return np.concatenate(found, axis=-1)

        labels = [f"target mean {at + 1}" for at in range(len(ratios))]
        labels += [f"target slope {at + 1}" for at in range(len(slopes))]
        return features(whole), features(others)[self._fold_of_row, codes], labels


def _leading(level: Array, count: int, p: Array, y: Array) -> Array:
    """y, or of many outputs, the few combinations that differ most between the levels."""
    if y.shape[1] <= _MAX_MEANS:
        return y
    sizes = np.sqrt(np.bincount(level, p, count) + 1e-300)[:, None]
    totals = _sums(level, count, p[:, None] * y) / sizes
    axes = np.linalg.svd(totals, full_matrices=False)[2][:_MAX_MEANS].T
    return np.asarray(y @ (axes * np.where(axes[0] < 0, -1, 1)))


def _products(p: Array, x: Array, y: Array) -> Array:
    return np.column_stack([p * x, p * y, p * x * x, p * x * y])


def _centred(totals: Array, sums: Array) -> tuple[Array, Array]:
    """Each level's sums of x^2 and x y about its own means, from its sums of p and `_products`."""
    x, y, squares, products = np.moveaxis(sums, -1, 0)
    mean = x / np.where(totals > 0, totals, 1)
    return np.maximum(squares - mean * x, 0), products - mean * y


def _unlike_slopes(
    level: Array, count: int, p: Array, X: Array, Y: Array
) -> list[tuple[int, int, float, float]]:
    """The columns and outputs whose slope differs most between the levels, if it clearly does.

    With each come the mean slope, and the penalty that shrinks a level's slope toward it.
    """
    totals, found = np.bincount(level, p, count), []
    spare = 1 / (p @ p) - 2 * np.count_nonzero(totals)  # the degrees of freedom of the residuals
    for output, y in enumerate(Y.T if spare > _COMMON_COUNT else ()):
        within = p @ y**2 - np.bincount(level, p * y, count) ** 2 @ (1 / (totals + 1e-300))
        for column, x in enumerate(X.T):
            squares, products = _centred(totals, _sums(level, count, _products(p, x, y)))
            if (n := int((varies := squares > 1e-9 * totals).sum()) - 1) < 1:
                continue
            squares, products = squares[varies], products[varies]
            mean, explained = products.sum() / squares.sum(), (products**2 / squares).sum()
            noise = max(within - explained, 1e-12 * within, 1e-300) / spare
            excess = explained - mean * products.sum() - n * noise
            if excess > max(_MIN_SLOPE_LEAD * np.sqrt(2 * n) * noise, _MIN_SLOPE_SHARE * within):
                found.append((excess, column, output, mean, noise * squares.sum() / excess))
    return [each[1:] for each in sorted(found, reverse=True)[:_MAX_SLOPES]]


def _less_effects(X: Array, y: Array, p: Array) -> Array:
    """y less an additive model of X's columns, whose effects would be noise in a level's mean.

    The model is constant between quantiles, and is fitted by backfitting (Hastie and Tibshirani,
    1990). A bin is as large as a common level, so it gives no row's target away.
    """
    count = min(_MAX_BINS, len(p) // _COMMON_COUNT)
    if count < 2:
        return y
    edges = np.quantile(X, np.arange(1, count) / count, axis=0, method="lower")
    bins = [np.searchsorted(own, column) for own, column in zip(edges.T, X.T, strict=True)]
    effects = np.zeros((len(bins), count, y.shape[1]))
    for _ in range(_SWEEPS):
        for own, effect in zip(bins, effects, strict=True):
            y = y + effect[own]
            sums = _sums(own, count, np.column_stack([p, p**2, p[:, None] * y]))
            ratios = _noise_ratios(own, count, p, y).clip(max=1e100)
            effect[:] = _shrunk(sums, ratios)
            y = y - effect[own]
    return np.asarray(y - p @ y)


def _is_real(y: Array) -> bool:
    return len(np.unique(y)) > 2


def _sums(place: Array, count: int, values: Array) -> Array:
    return np.column_stack([np.bincount(place, column, count) for column in values.T])


def _shrunk(sums: Array, ratios: Array) -> Array:
    """The posterior mean of each level's effect, from its sums of p, p^2 and p y."""
    total, squares, targets = sums[..., :1], np.abs(sums[..., 1:2]), sums[..., 2:]
    return np.asarray(total * targets / (total**2 + ratios * squares + 1e-300))


def _noise_ratios(level: Array, count: int, p: Array, y: Array) -> Array:
    """Each output's variance within the levels over that between them, or inf if none is shown."""
    totals, squares = (np.bincount(level, each, count) for each in (p, p**2))
    seen, y = totals > 0, y - p @ y / p.sum()
    means = _sums(level, count, p[:, None] * y) / np.where(seen, totals, 1)[:, None]
    # `chance` is the share of the noise's variance that the levels' means hold.
    chance, levels = (squares[seen] / totals[seen]).sum(), int(seen.sum())
    within = p @ (y - means[level]) ** 2 / max(1 - chance, 1e-12)
    excess = totals @ means**2 - within * (chance - p @ p)
    error = (p @ y**2) * (chance - p @ p) * np.sqrt(2 / max(levels - 1, 1))
    shown = (excess > _MIN_LEAD * error) & (1 < levels < len(p))
    between = excess / max(1 - totals @ totals, 1e-12)
    return np.where(shown, within / np.where(shown, between, 1), np.inf)
