"""KernelClassifier."""

from collections.abc import Callable
from itertools import combinations
from typing import Any, Self

import numpy as np
from scipy import special
from sklearn.base import ClassifierMixin
from sklearn.utils.class_weight import compute_class_weight
from sklearn.utils.metaestimators import available_if
from sklearn.utils.multiclass import check_classification_targets

from .._model import KernelModel
from .._native.types import Array, Points
from .._runtime import threads
from .._runtime.scalars import as_choice
from ..kernels import Kernel
from ..losses import Hinge, Logistic, Loss, Softmax, _as_loss
from ._base import all_or_nothing, as_labels, as_weights
from ._combine import Part, combine
from ._learner import Learner, iterations

#: A class without weight scores this far below the others, which makes its probability 0.
_ABSENT = 1000.0
#: The model's outputs are turned into results about this many at a time.
_BLOCK = 1 << 21
#: But a call to the model gets at least this many rows, to repay its fixed cost.
_FEWEST_ROWS = 32


def _gives_probabilities(classifier: "KernelClassifier") -> bool:
    if classifier.loss not in ("logistic", "softmax", Logistic(), Softmax()):
        raise AttributeError(
            f'the loss {classifier.loss!r} gives no probabilities; use "logistic" or "softmax"'
        )
    return True


class KernelClassifier(ClassifierMixin, Learner):  # type: ignore[misc]
    """Kernel classification with any loss, exact or with a few units.

    Parameters
    ----------
    kernel, reg, n_units, fit_intercept
        As in :class:`KernelRegressor`.
    loss : str or Loss
        "square" (a least-squares SVM), "hinge" (an SVM), "logistic" or "softmax". The last two
        give ``predict_proba``. Any other loss is fitted, as "square" is, to -1 and +1.
    multi_class : "auto", "ovr" or "ovo"
        One against the rest, or one against one, which needs an exact fit. "auto" is "ovo" for an
        exact fit with the hinge loss. "softmax" fits all classes at once, and takes only "auto".
    class_weight : dict or "balanced", optional
        Multiplies ``sample_weight``. "balanced" gives every class the same total weight.
    centers, move_centers, learn_scale, search, max_norm, max_excess
        As in :class:`KernelRegressor`.
    solver, tol, max_iter, random_state
        As in :class:`KernelRegressor`.

    Attributes
    ----------
    classes_ : ndarray
        All the labels in y. One whose rows have no weight is never predicted.
    model_ : KernelModel
        Over the classes that have weight. For two it has one output, positive for the second.
        For more, or for "softmax", it has one per class; or with "ovo" one per pair (0, 1),
        (0, 2), ..., positive for the second, and then no ``info``.
    kernel_, reg_, n_iter_, n_features_in_, feature_names_in_
        As in :class:`KernelRegressor`.

    Examples
    --------
    >>> X, y = [[0.0], [1.0], [2.0], [7.0], [8.0], [9.0]], ["low"] * 3 + ["high"] * 3
    >>> KernelClassifier().fit(X, y).predict([[0.5], [8.5]]).tolist()
    ['low', 'high']
    """

    __module__ = "rkhs_fast.sklearn"  # pickles hold this name, which outlasts the private layout

    def __init__(
        self,
        kernel: Kernel | None = None,
        *,
        reg: float | str = "auto",
        loss: str | Loss = "square",
        n_units: int | None = None,
        multi_class: str = "auto",
        class_weight: Any = None,
        fit_intercept: bool = True,
        centers: Any = "auto",
        move_centers: bool | str = "auto",
        learn_scale: bool = False,
        search: str | None = None,
        max_norm: float | None = None,
        max_excess: float | None = None,
        solver: str = "auto",
        tol: float | None = None,
        max_iter: int | None = None,
        random_state: Any = 0,
    ) -> None:
        super().__init__(
            kernel,
            reg=reg,
            loss=loss,
            n_units=n_units,
            fit_intercept=fit_intercept,
            centers=centers,
            move_centers=move_centers,
            learn_scale=learn_scale,
            search=search,
            max_norm=max_norm,
            max_excess=max_excess,
            solver=solver,
            tol=tol,
            max_iter=max_iter,
            random_state=random_state,
        )
        self.multi_class = multi_class
        self.class_weight = class_weight

    @all_or_nothing
    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Fit to labels of any type. Only the ratios of the weights matter."""
        loss = _as_loss(self.loss)
        scheme = as_choice(self.multi_class, "multi_class", ("auto", "ovr", "ovo"))
        if loss._coupled and scheme != "auto":
            raise ValueError(
                f'"softmax" fits all classes at once, so multi_class={scheme!r} has no meaning'
            )
        units = self._unit_options()
        if scheme == "ovo" and units is not None:
            raise ValueError('multi_class="ovo" needs an exact fit; n units are shared by "ovr"')
        X, y = self._validated(X, y)
        check_classification_targets(y)
        classes, labels = np.unique(y, return_inverse=True)
        weight = self._weights(classes, labels, as_weights(sample_weight, len(y)))
        present = np.flatnonzero(np.bincount(labels, weight))
        if len(present) < 2:
            raise ValueError(
                f"y has {len(present)} class among the rows of positive weight; at least 2 are "
                "needed"
            )
        # A row of an absent class has no weight, so any label will do for it.
        labels = np.minimum(np.searchsorted(present, labels), len(present) - 1)
        like_svc = scheme == "auto" and loss == Hinge() and units is None
        pairwise = len(present) > 2 and (scheme == "ovo" or like_svc)

        targets = _targets(labels, len(present), loss)
        kernel, reg = self._choose(X, targets, weight, loss)
        if pairwise:
            model, n_iter = self._solve_pairs(X, labels, len(present), weight, kernel, reg)
        else:
            model = self._solve(X, targets, weight, kernel, reg, units)
            n_iter = iterations(model)
        self.classes_, self._present = classes, present
        self._pairs = None if not pairwise else "odds" if loss == Logistic() else "votes"
        self._keep(model, reg, n_iter)
        return self

    def _weights(self, classes: Array, labels: Array, weight: Array | None) -> Array | None:
        if self.class_weight is None:
            return weight
        if isinstance(self.class_weight, dict):
            factors = compute_class_weight(self.class_weight, classes=classes, y=classes)
            if not (np.isfinite(factors) & (factors >= 0)).all():
                raise ValueError(
                    f"class_weight must be finite and not negative, got {self.class_weight}"
                )
        else:
            as_choice(self.class_weight, "class_weight, if not a dict or None,", ["balanced"])
            totals = np.bincount(labels, weight)
            factors = totals.mean() / np.where(totals > 0, totals, np.inf)
        return np.asarray(factors[labels] * (1 if weight is None else weight))

    def _solve_pairs(
        self, X: Points, labels: Array, k: int, weight: Array | None, kernel: Kernel, reg: float
    ) -> tuple[KernelModel, int]:
        """Each pair's loss keeps its share of the whole, so all pairs have the same C."""
        totals, parts, n_iter = np.bincount(labels, weight), [], 0
        for output, (first, second) in enumerate(combinations(range(k), 2)):
            rows = np.flatnonzero((labels == first) | (labels == second))
            model = self._solve(
                X[rows],
                np.where(labels[rows, None] == second, 1.0, -1.0),
                None if weight is None else weight[rows],
                kernel,
                reg * (totals.sum() / (totals[first] + totals[second])),
                None,
            )
            parts.append(Part.of(model, [output], rows))
            n_iter = max(n_iter, iterations(model))
        return combine(kernel, X, parts, len(parts)), n_iter

    def decision_function(self, X: Any) -> Array:
        """A score for each class, of shape (q, classes); for two, the second's less the first's."""
        return self._from_scores(X, lambda s: s[:, 1] - s[:, 0] if s.shape[1] == 2 else s)

    def predict(self, X: Any) -> Array:
        """The label with the highest score."""
        return self._from_scores(X, lambda s: self.classes_[s.argmax(axis=1)])

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """The weighted share of the rows whose label is predicted."""
        return float(super().score(X, as_labels(y), sample_weight))

    @available_if(_gives_probabilities)  # type: ignore[untyped-decorator]
    def predict_proba(self, X: Any) -> Array:
        """The softmax of the scores, of shape (q, classes)."""
        return self._from_scores(X, lambda s: special.softmax(s, axis=1))

    @available_if(_gives_probabilities)  # type: ignore[untyped-decorator]
    def predict_log_proba(self, X: Any) -> Array:
        """The logarithm of ``predict_proba``, accurate where that is tiny."""
        return self._from_scores(X, lambda s: special.log_softmax(s, axis=1))

    def _from_scores(self, X: Any, finish: Callable[[Array], Array]) -> Array:
        """By blocks of rows, because one output per pair of classes can dwarf the result."""
        X = self._queries(X)
        step = max(_FEWEST_ROWS, _BLOCK // max(np.size(self.model_.intercept), len(self.classes_)))
        if X.shape[0] <= step:
            return finish(self._scores(X))
        X = self.model_._queries(X)  # whole, so that an error names the caller's row
        empty = finish(self._scores(X[:0]))
        result = np.empty((X.shape[0], *empty.shape[1:]), empty.dtype)
        for rows in threads.slices(X.shape[0], step):
            result[rows] = finish(self._scores(X[rows]))
        return result

    def _scores(self, X: Points) -> Array:
        scores: Array = self.model_.predict(X)
        if scores.ndim == 1:
            scores = np.column_stack([np.zeros_like(scores), scores])
        elif self._pairs:
            scores = _from_pairs(scores, len(self._present), self._pairs)
        if len(self._present) == len(self.classes_):
            return scores
        everyone: Array = np.tile(scores.min(axis=1, keepdims=True) - _ABSENT, len(self.classes_))
        everyone[:, self._present] = scores
        return everyone


def _targets(labels: Array, k: int, loss: Loss) -> Array:
    chosen = labels[:, None] == np.arange(k)
    if loss._coupled:
        return np.asarray(chosen, np.float64)
    return np.where(chosen if k > 2 else chosen[:, 1], 1.0, -1.0)


def _from_pairs(f: Array, k: int, rule: str) -> Array:
    """Log-odds coupled as p_i = 1 / sum_j (p_j / p_i), or votes.

    The first of the classes with most votes wins, as in LIBSVM and kernlab. The margins only
    order the rows within a class, for ROC curves.
    """
    first, second = np.triu_indices(k, 1)
    scores = np.empty((len(f), k))
    for label in range(k):
        margins = np.hstack([f[:, second == label], -f[:, first == label]])
        if rule == "odds":
            scores[:, label] = -np.logaddexp(0, special.logsumexp(-margins, axis=1))
        else:
            total = margins.sum(axis=1)
            scores[:, label] = (margins > 0).sum(axis=1)
            scores[:, label] += (total / (3 * (np.abs(total) + 1)) - label) / k
    return scores
