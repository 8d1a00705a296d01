"""`KernelClassifier`, the scikit-learn estimator for classification, with probabilities."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, Self

import numpy as np
from scipy import special
from sklearn.base import ClassifierMixin
from sklearn.metrics import accuracy_score
from sklearn.utils.class_weight import compute_class_weight
from sklearn.utils.metaestimators import available_if
from sklearn.utils.multiclass import check_classification_targets

from .._api.estimators import fit_classes, gives_log_odds
from .._api.running import as_clock
from .._local.planning import is_local
from .._model.one_vs_one import scores_from_pairs, worst_margins
from .._native.types import Array, Points
from .._runtime import threads
from .._runtime.arrays import is_lazy
from .._runtime.progress import Progress
from .._runtime.scalars import as_choice
from ..kernels import Kernel
from ..losses import Hinge, Logistic, Loss, _as_loss
from ._base import all_or_nothing, as_labels
from ._estimator import KernelEstimator, in_memory

#: A class without weight scores this far below the others, which makes its probability 0.
_ABSENT_CLASS_GAP = 1000.0
#: If calibration makes another class likelier than the predicted one, the predicted class gets this
#: lead in its logit. The lead is large enough to survive rounding to float32.
_PREDICTED_CLASS_LEAD = 1e-6
#: The model's outputs are turned into results about this many at a time.
_BLOCK_ENTRIES = 1 << 21
#: A call to the model gets at least this many rows, to repay its fixed cost.
_MIN_BLOCK_ROWS = 32


def _gives_probabilities(classifier: "KernelClassifier") -> bool:
    old = classifier.__sklearn_is_fitted__() and classifier._slope is None
    if old and not gives_log_odds(classifier.loss):
        raise AttributeError(
            f"an earlier release kept no probabilities for the loss {classifier.loss!r}; fit again"
        )
    return True


class KernelClassifier(ClassifierMixin, KernelEstimator):  # type: ignore[misc]
    """Kernel classification with any loss, exact, local or with a few units.

    Parameters
    ----------
    kernel, reg, method, n_units, fit_intercept
        As in :class:`KernelRegressor`.
    loss : str or Loss
        "square" (a least-squares SVM), "hinge" (an SVM), "logistic" or "softmax". Any other
        loss is fitted, as "square" is, to -1 and +1.
    multi_class : "auto", "ovr" or "ovo"
        One against the rest, or one against one, which needs an exact fit. "auto" is "ovo" for an
        exact fit with the hinge loss. "softmax" fits all classes at once, and takes only "auto".
    class_weight : dict or "balanced", optional
        Multiplies ``sample_weight``. "balanced" gives every class the same total weight.
    centers, move_centers, learn_scale, search, max_norm, max_excess
        As in :class:`KernelRegressor`.
    solver, tol, max_iter, max_time, random_state, progress
        As in :class:`KernelRegressor`.

    Attributes
    ----------
    classes_ : ndarray
        All the labels in y. One whose rows have no weight is never predicted.
    model_ : KernelModel or LocalModel
        It covers the classes that have weight. For two classes it has one output, which is
        positive for the second class. For more, or for "softmax", it has one output per class.
        With "ovo" it has one output per pair (0, 1), (0, 2), ..., which is positive for the second
        class of the pair, and it has no ``info``.
    reg_, encoder_, ignored_columns_, feature_importances_, kernel_
        As in :class:`KernelRegressor`.
    n_iter_, n_features_in_, feature_names_in_
        As in :class:`KernelRegressor`.

    Examples
    --------
    >>> X, y = [[0.0], [1.0], [2.0], [7.0], [8.0], [9.0]], ["low"] * 3 + ["high"] * 3
    >>> KernelClassifier().fit(X, y).predict([[0.5], [8.5]]).tolist()
    ['low', 'high']
    """

    __module__ = "rkhs_fast.sklearn"

    def __init__(
        self,
        kernel: Kernel | None = None,
        *,
        reg: Any = "auto",
        loss: str | Loss = "square",
        method: str = "auto",
        n_units: int | None = None,
        multi_class: str = "auto",
        class_weight: Any = None,
        fit_intercept: bool = True,
        centers: Any = "auto",
        move_centers: bool | str = "auto",
        learn_scale: bool | str = False,
        search: str | None = None,
        max_norm: float | None = None,
        max_excess: float | None = None,
        solver: str = "auto",
        tol: float | None = None,
        max_iter: int | None = None,
        max_time: float | None = None,
        random_state: Any = 0,
        progress: bool | str = "auto",
    ) -> None:
        super().__init__(
            kernel,
            reg=reg,
            loss=loss,
            method=method,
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
            max_time=max_time,
            random_state=random_state,
            progress=progress,
        )
        self.multi_class = multi_class
        self.class_weight = class_weight

    @all_or_nothing
    def fit(self, X: Any, y: Any, sample_weight: Any = None, groups: Any = None) -> Self:
        """Fit the model, after choosing the kernel and ``reg`` if they are not given.

        Parameters
        ----------
        X : data frame, array-like or sparse matrix of shape (m, d)
            It may be a :doc:`raw table </tables>`, with categories, dates and missing cells. It may
            be a Dask collection, unless the fit is exact.
        y : array-like of shape (m,)
            Labels of any type. At least two classes must have positive weight.
        sample_weight : float or array-like of shape (m,), optional
            Only the ratios of the weights matter.
        groups : array-like of shape (m,), optional
            Rows with the same label are left out together, so that the kernel, ``reg`` and the
            probabilities suit new groups, such as new patients.

        Returns
        -------
        self
        """
        clock, loss = as_clock(self.max_time), _as_loss(self.loss)
        scheme = as_choice(self.multi_class, "multi_class", ("auto", "ovr", "ovo"))
        if loss._coupled and scheme != "auto":
            raise ValueError(
                f'"softmax" fits all classes at once, so multi_class={scheme!r} has no meaning'
            )
        units = self._unit_options()
        if scheme == "ovo" and (units is not None or self.method == "local"):
            raise ValueError('multi_class="ovo" needs an exact fit; other models take "ovr"')
        X, y, weight = self._data(X, y, sample_weight)
        labels = labels_of(y, weight)
        factors = self._class_factors(labels.classes, labels.totals)
        if self.class_weight is not None:
            weight = labels.each_row(factors) * (1 if weight is None else weight)
        present = np.flatnonzero(labels.totals * factors)
        if len(present) < 2:
            raise ValueError(
                f"y has {len(present)} class among the rows of positive weight; at least 2 are "
                "needed"
            )
        # A row of an absent class has no weight, so any label will do for it.
        places = np.minimum(np.searchsorted(present, np.arange(len(factors))), len(present) - 1)
        m = X.shape[0] if weight is None or is_lazy(X) else int(np.count_nonzero(weight))
        exact = units is None and not is_local(self._method(X), m)
        like_svc = scheme == "auto" and loss == Hinge() and exact
        pairwise = len(present) > 2 and (scheme == "ovo" or like_svc)
        if np.ndim(self.reg) and pairwise:
            raise ValueError("reg must be one number for a fit of one class against one")

        targets = labels.each_row(_targets(places, len(present), loss))
        # The probabilities are the softmax of the slope times the scores, plus each class's bias.
        with Progress(self.progress):
            two = loss._coupled and len(present) == 2  # whose columns say the same
            X = self._encoded(X, targets[:, 1] if two else targets, weight, groups)
            fitted, self._slope, self._bias = fit_classes(
                self._recipe(X, clock), X, targets, weight, groups, pairwise=pairwise
            )
        self.classes_, self._present = labels.classes, present
        # The outputs for pairs of classes are combined as log odds or as votes.
        self._pairs = None if not pairwise else "odds" if loss == Logistic() else "votes"
        self._keep(fitted)
        return self

    def _exact_only(self) -> dict[str, Any]:
        return super()._exact_only() | ({"multi_class": "ovo"} if self.multi_class == "ovo" else {})

    def _class_factors(self, classes: Array, totals: Array) -> Array:
        """What `class_weight` multiplies each class's weights by."""
        if self.class_weight is None:
            return np.ones(len(classes))
        if isinstance(self.class_weight, dict):
            factors = compute_class_weight(self.class_weight, classes=classes, y=classes)
            if not (np.isfinite(factors) & (factors >= 0)).all():
                raise ValueError(
                    f"class_weight must be finite and not negative, got {self.class_weight}"
                )
        else:
            as_choice(self.class_weight, "class_weight, if not a dict or None,", ["balanced"])
            factors = totals.mean() / np.where(totals > 0, totals, np.inf)
        return np.asarray(factors)

    def decision_function(self, X: Any) -> Array:
        """Compute a score for each class. The predicted class has the highest.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (q, d)
            X may be a Dask collection, which gives a lazy Dask array.

        Returns
        -------
        ndarray of shape (q, n_classes) or (q,)
            The columns follow ``classes_``. For two classes the result is a vector: the second
            class's score minus the first's.
        """
        return self._by_blocks(self._decisions, X)

    def predict(self, X: Any) -> Array:
        """Predict the label with the highest score.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (q, d)
            X may be a Dask collection, which gives a lazy Dask array.

        Returns
        -------
        ndarray of shape (q,)
            Labels from ``classes_``.
        """
        return self._by_blocks(self._labels, X)

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """The accuracy: the weighted share of the rows whose label is predicted.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (q, d)
        y : array-like of shape (q,)
            The true labels.
        sample_weight : array-like of shape (q,), optional

        Returns
        -------
        float
        """
        y, predicted, weight = in_memory(y, self.predict(X), sample_weight)
        return float(accuracy_score(as_labels(y), predicted, sample_weight=weight))

    @available_if(_gives_probabilities)  # type: ignore[untyped-decorator]
    def predict_proba(self, X: Any) -> Array:
        """Predict the probability of each class.

        Under "logistic" and "softmax" the probabilities are the softmax of the scores. Under
        another loss the scores first get a slope, and a bias for each class, which are fitted to
        left-out scores.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (q, d)
            X may be a Dask collection, which gives a lazy Dask array.

        Returns
        -------
        ndarray of shape (q, n_classes)
            The columns follow ``classes_``. The largest entry of a row is the predicted label's.
        """
        return self._by_blocks(partial(self._probabilities, special.softmax), X)

    @available_if(_gives_probabilities)  # type: ignore[untyped-decorator]
    def predict_log_proba(self, X: Any) -> Array:
        """The logarithm of ``predict_proba``, accurate even where a probability is tiny.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (q, d)
            X may be a Dask collection, which gives a lazy Dask array.

        Returns
        -------
        ndarray of shape (q, n_classes)
        """
        return self._by_blocks(partial(self._probabilities, special.log_softmax), X)

    def _by_blocks(self, finish: Callable[[Array], Array], X: Any) -> Array:
        return self._by_chunks(partial(self._finished, finish), X)

    def _finished(self, finish: Callable[[Array], Array], X: Points) -> Array:
        """Apply `finish` to the model's outputs, a block of rows at a time.

        The outputs can dwarf the result, since there may be one for each pair of classes.
        """
        step = max(
            _MIN_BLOCK_ROWS,
            _BLOCK_ENTRIES // max(np.size(self.model_.intercept), len(self.classes_)),
        )
        if X.shape[0] <= step:
            return finish(self.model_.predict(X))
        X = self.model_._queries(X)  # whole, so that an error names the caller's row
        empty = finish(self.model_.predict(X[:0]))
        result = np.empty((X.shape[0], *empty.shape[1:]), empty.dtype)
        for rows in threads.slices(X.shape[0], step):
            result[rows] = finish(self.model_.predict(X[rows]))
        return result

    def _decisions(self, f: Array) -> Array:
        scores = self._with_absent(self._scores(f))
        return scores[:, 1] - scores[:, 0] if scores.shape[1] == 2 else scores

    def _labels(self, f: Array) -> Array:
        return np.asarray(self.classes_[self._present[self._scores(f).argmax(axis=1)]])

    def _probabilities(self, softmax: Callable[..., Array], f: Array) -> Array:
        """The calibrated probabilities or their logarithms, with the predicted class on top."""
        scores = self._scores(f)
        rows, best = np.arange(len(f)), scores.argmax(axis=1)
        scores = worst_margins(f, len(self._present)) if self._pairs == "votes" else scores
        scores = self._slope * scores + self._bias
        top, own = scores.max(axis=1), scores[rows, best]
        scores[rows, best] = np.where(own < top, top + _PREDICTED_CLASS_LEAD, own)
        probabilities = softmax(self._with_absent(scores), axis=1)
        # Rounding may still tie the predicted class with another.
        best = self._present[best]
        tied = np.flatnonzero(probabilities.argmax(axis=1) != best)
        probabilities[tied, best[tied]] = np.nextafter(probabilities[tied].max(axis=1), 1)
        return probabilities

    def _scores(self, f: Array) -> Array:
        """The score of each class that has weight, from the model's outputs f."""
        if f.ndim == 1:
            return np.column_stack([np.zeros_like(f), f])
        return scores_from_pairs(f, len(self._present), self._pairs) if self._pairs else f

    def _with_absent(self, scores: Array) -> Array:
        if len(self._present) == len(self.classes_):
            return scores
        all_scores: Array = np.tile(
            scores.min(axis=1, keepdims=True) - _ABSENT_CLASS_GAP, len(self.classes_)
        )
        all_scores[:, self._present] = scores
        return all_scores


def _targets(labels: Array, k: int, loss: Loss) -> Array:
    chosen = labels[:, None] == np.arange(k)
    if loss._coupled:
        return np.asarray(chosen, np.float64)
    return np.where(chosen if k > 2 else chosen[:, 1], 1.0, -1.0)


class Labels(NamedTuple):
    classes: Array
    #: The index of each row's class in `classes`. It is a Dask array if y was.
    places: Any
    #: The weight of each class.
    totals: Array

    def each_row(self, table: Array) -> Any:
        """Look up each row's entry in a table that has an entry for each class."""
        if not is_lazy(self.places):
            return table[self.places]
        chunks = (*self.places.chunks, *((size,) for size in table.shape[1:]))
        axes = list(range(1, table.ndim))
        return self.places.map_blocks(
            table.__getitem__, chunks=chunks, new_axis=axes, meta=table[:0]
        )


def labels_of(y: Any, weight: Any) -> Labels:
    if not is_lazy(y):
        return Labels(*_tally(y, weight))
    from dask.base import compute  # Dask is optional
    from dask.delayed import delayed

    if y.ndim != 1:
        raise ValueError(f"y must be a vector of labels, got shape {y.shape}")
    parts = y.to_delayed()
    weights = [None] * len(parts) if weight is None else weight.to_delayed()
    found = compute(*(delayed(_summary)(*pair) for pair in zip(parts, weights, strict=True)))
    seen, totals = map(np.concatenate, zip(*found, strict=True))
    classes, places = np.unique(seen, return_inverse=True)
    lazy = y.map_blocks(classes.searchsorted, meta=np.empty(0, np.intp))
    return Labels(classes, lazy, np.bincount(places, totals))


def _tally(y: Array, weight: Array | None) -> tuple[Array, Array, Array]:
    check_classification_targets(y)
    classes, places = np.unique(y, return_inverse=True)
    return classes, places, np.bincount(places, weight).astype(np.float64)


def _summary(y: Array, weight: Array | None) -> tuple[Array, Array]:
    """The classes in one chunk of labels, and their total weights."""
    return _tally(y, weight)[::2] if len(y) else (y, np.empty(0))
