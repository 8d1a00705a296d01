"""Converting a fitted scikit-learn SVM or kernel ridge regression into a `KernelModel`."""

import math
from typing import Any

import numpy as np
from sklearn import kernel_ridge, svm
from sklearn.utils.validation import check_is_fitted

from .._model import FitInfo, KernelModel
from .._native.types import Array
from .._runtime.arrays import as_points, is_dense
from ..kernels import CustomKernel
from ..losses import EpsilonInsensitive, Loss
from ._base import Estimator, as_weights, fitted_names
from ._ridge import PairwiseKernel, built_in, ridge_kernel


def from_estimator(estimator: Any, *, sample_weight: Any = None) -> KernelModel:
    """A fitted scikit-learn estimator's function, ready for ``compress`` and ``certify``.

    Parameters
    ----------
    estimator : SVC, NuSVC, SVR, NuSVR or KernelRidge
        A classifier must have two classes; the model is its ``decision_function``, and its labels
        are -1 for ``classes_[0]`` and +1 for ``classes_[1]``. This module's own estimators give
        their ``model_``.
    sample_weight : array-like of shape (m,), optional
        The weights of a weighted fit, multiplied by any class weights. scikit-learn does not keep
        them, and ``reg`` depends on their sum.

    Returns
    -------
    KernelModel
        Its ``info`` states the problem that the estimator solved, with an ``objective`` of NaN.
        It is None where that is not known: for ``NuSVC`` and ``NuSVR``, an ``alpha`` per target,
        and class weights without ``sample_weight``. Its ``feature_names`` are those that the
        estimator kept, which scikit-learn's do only if they are strings.

    Examples
    --------
    >>> svc = svm.SVC(C=5.0, kernel="linear").fit([[0.0], [2.0]], ["no", "yes"])
    >>> model = from_estimator(svc)
    >>> model.predict([[3.0]]), model.info.reg
    (array([2.]), 0.05)
    """
    known = Estimator, kernel_ridge.KernelRidge, svm.SVC, svm.NuSVC, svm.SVR, svm.NuSVR
    if not isinstance(estimator, known):
        raise TypeError(
            f"estimator must be an SVC, SVR or KernelRidge, got {type(estimator).__name__}. Of a "
            "Pipeline pass the last step, and of a search its best_estimator_."
        )
    check_is_fitted(estimator)
    if estimator.kernel == "precomputed":
        raise ValueError('with kernel="precomputed" the estimator knows no kernel function')
    if getattr(estimator, "_encodes", False):
        raise ValueError(
            "the estimator encodes its table, so its function is not one of the caller's columns. "
            "Use its model_ on what its encoder_ makes of the rows."
        )
    ridge = isinstance(estimator, kernel_ridge.KernelRidge)
    if isinstance(estimator, Estimator) and (estimator.model_.info or not ridge):
        model: KernelModel = estimator.model_
    else:
        model = (_from_ridge if ridge else _from_svm)(estimator, sample_weight)
    return model._named(fitted_names(estimator), model.target_names)


def _from_ridge(ridge: Any, sample_weight: Any) -> KernelModel:
    kernel = ridge_kernel(ridge) or CustomKernel(PairwiseKernel.of(ridge))
    weights = np.asarray(ridge.dual_coef_, np.float64)
    m, alpha = len(weights), np.unique(ridge.alpha)
    weight, info = as_weights(sample_weight, m), None
    if len(alpha) == 1:
        info = _info("square", float(alpha[0]), m, weight, intercept=False, rank=m)
    targets = getattr(ridge, "_target_names", None)
    return KernelModel(kernel, ridge.X_fit_, weights, info=info, target_names=targets)


def _from_svm(machine: Any, sample_weight: Any) -> KernelModel:
    if len(classes := getattr(machine, "classes_", ())) > 2:
        raise ValueError(f"the classifier must have two classes, but it has {len(classes)}")
    gamma = machine._gamma  # no public attribute holds the value of "scale" or "auto"
    kernel = built_in(machine.kernel, gamma, machine.degree, machine.coef0)
    if callable(machine.kernel):
        kernel = kernel or CustomKernel(machine.kernel)
        # With a callable kernel, support_vectors_ is empty.
        centers = as_points(machine._BaseLibSVM__Xfit, "X", numeric=False)[machine.support_]
    elif kernel is None:
        raise ValueError(
            f"kernel={machine.kernel!r} with gamma={gamma:g}, degree={machine.degree} and "
            f"coef0={machine.coef0:g} is not a positive definite kernel of this library"
        )
    else:
        centers = machine.support_vectors_
    dual = machine.dual_coef_
    weights = (dual if is_dense(dual) else dual.toarray()).ravel()
    m = machine.shape_fit_[0]
    weight, info = as_weights(sample_weight, m), None
    loss: str | Loss | None = None
    if isinstance(machine, svm.SVR):
        loss = EpsilonInsensitive(machine.epsilon)
    elif isinstance(machine, svm.SVC) and (weight is not None or all(machine.class_weight_ == 1)):
        loss = "hinge"
    if loss is not None:
        done = machine.fit_status_ == 0
        info = _info(loss, 0.5 / machine.C, m, weight, intercept=True, rank=len(weights), done=done)
    return KernelModel(kernel, centers, weights, machine.intercept_[0], info=info)


def _info(
    loss: str | Loss,
    alpha: float,
    m: int,
    weight: Array | None,
    *,
    intercept: bool,
    rank: int,
    done: bool = True,
) -> FitInfo:
    """The record of scikit-learn's fit. `alpha` is its penalty beside the summed loss."""
    reg = alpha / (m if weight is None else float(weight.sum()))
    return FitInfo(
        loss=loss,
        reg=reg,
        effective_reg=reg,
        intercept=intercept,
        max_norm=None,
        weighted=weight is not None,
        objective=math.nan,
        converged=done,
        stop_reason="tolerance" if done else "max_iter",
        n_iter=0,
        solver="scikit-learn",
        rank=rank,
    )
