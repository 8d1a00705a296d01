"""Plots of models and of their errors, drawn with matplotlib.

Each function draws on `ax`, or on a new figure if there is none, and returns the axes.
``import rkhs_fast`` never imports this module.
"""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import Normalize

from . import bounds, certify
from ._gp.process import GaussianProcess
from ._model import FitInfo, KernelModel, LocalModel, Model, as_model
from ._model.model import check_same_names
from ._native.types import Array
from ._runtime import arrays, frames
from ._runtime.scalars import as_count
from ._tables.effects import responses, tried_values
from ._tables.reading import Table, read_table

__all__ = ["effect", "excess", "feature_importances", "fit", "leave_one_out"]

_BOUND_STYLES: dict[str, Any] = {
    "outputs": {"color": "0.65", "linestyle": ":"},
    "separation": {"color": "0.65", "linestyle": "--"},
    "spectrum": {"color": "0.45", "linestyle": "-."},
    "solution": {"color": "0.3", "linestyle": "--"},
    "sharp": {"color": "0.15", "linestyle": "-"},
}
#: With these options, matplotlib does not take the dollar signs in a name for mathematics.
_AS_TEXT: dict[str, Any] = {"parse_math": False, "usetex": False}
#: A bound looks smooth when it is drawn through this many points.
_BOUND_POINTS = 60
#: A model's curve looks smooth when it is drawn through this many points.
_CURVE_POINTS = 600
#: A map looks smooth with this many points along each side.
_MAP_POINTS = 160
#: The margin around the points is this share of their extent.
_RELATIVE_MARGIN = 0.06
#: The margin has this size if the points have no extent.
_FALLBACK_MARGIN = 3.0
#: A Gaussian has 95% of its mass within this many standard deviations.
_BAND_DEVIATIONS = 1.959964


def excess(
    models: Iterable[KernelModel] | Mapping[str, Iterable[KernelModel]],
    X: Any,
    y: Any,
    *,
    exact: KernelModel | None = None,
    methods: str | Iterable[str] | None = None,
    sample_weight: Any = None,
    ax: Axes | None = None,
) -> Axes:
    """Plot the certified excess against the number of units, beside the a-priori bounds.

    The axes are logarithmic, so an excess of zero is left out.

    Parameters
    ----------
    models : sequence of KernelModel, or a mapping from labels to such sequences
        Fits of one problem, with different numbers of units.
    X : array-like or sparse matrix of shape (m, d)
        The rows that the models were fitted to.
    y : array-like of shape (m,) or (m, k)
        Their targets.
    exact : KernelModel, optional
        The exact fit of the same problem, which adds the true excess.
    methods : str or sequence of str, optional
        Methods of :func:`rkhs_fast.bounds.rate`; by default, all that apply. Two of them solve
        the exact problem, so pass ``()`` if that is too large.
    sample_weight : array-like of shape (m,), optional
        The weights that the models were fitted with.
    ax : matplotlib.axes.Axes, optional

    Returns
    -------
    matplotlib.axes.Axes

    Examples
    --------
    >>> import numpy as np, rkhs_fast as rf, rkhs_fast.plot
    >>> X = np.linspace(0, 9, 50)[:, None]
    >>> y = np.sin(X[:, 0])
    >>> models = [rf.fit_units(X, y, rf.Gaussian(), reg=1e-3, n_units=n) for n in (1, 2, 4)]
    >>> rf.plot.excess(models, X, y).get_xlabel()
    'units'
    """
    named = models if isinstance(models, Mapping) else {"": models}
    families = {
        label: sorted((as_model(m, "each of models") for m in family), key=lambda m: m.n_units)
        for label, family in named.items()
    }
    fits = [model for family in families.values() for model in family]
    if not fits:
        raise ValueError("models is empty")
    info = _shared_info(fits if exact is None else [*fits, as_model(exact, "exact")])
    for model in fits:  # the bounds take X and y as the models do
        X, y = model._ordered(X), frames.by_name(y, model.target_names, "y")
    certified = {
        label: [certify(m, X, y, sample_weight=sample_weight).excess for m in family]
        for label, family in families.items()
    }
    rates = _rates(methods, X, y, fits[0], sample_weight)

    ax = _axes(ax)
    sizes = [max(model.n_units, 1) for model in fits]
    grid = np.geomspace(min(sizes), max(sizes), _BOUND_POINTS)
    for rate in rates:
        style = _BOUND_STYLES[rate.method]
        ax.plot(
            grid,
            _positive_or_nan(rate.excess(grid)),
            lw=1.3,
            label=f"bound: {rate.method}",
            **style,
        )
    for label, family in families.items():
        n = [model.n_units for model in family]
        prefix = f"{label}: " if label else ""
        (rings,) = ax.plot(n, _positive_or_nan(certified[label]), "o", mfc="none", ms=8, mew=1.2)
        rings.set(label=f"{prefix}certificate", linestyle="-" if exact is None else "none")
        if exact is not None:
            true = [_info(model).objective - info.objective for model in family]
            ax.plot(
                n, _positive_or_nan(true), ".-", c=rings.get_color(), label=f"{prefix}true excess"
            )
    ax.set(yscale="log", xlabel="units", ylabel="excess over the exact optimum")
    ax.set_xscale("log", base=2)
    ax.xaxis.set_major_formatter("{x:g}")
    ax.legend(fontsize="small", loc="upper left", bbox_to_anchor=(1, 1), frameon=False)
    return ax


def leave_one_out(path: Any, *, ax: Axes | None = None) -> Axes:
    """Plot the leave-one-out error against reg, with a curve for each output, and mark the best.

    Parameters
    ----------
    path : RegPath
        The result of :func:`rkhs_fast.reg_path`.
    ax : matplotlib.axes.Axes, optional

    Returns
    -------
    matplotlib.axes.Axes

    Examples
    --------
    >>> import numpy as np, rkhs_fast as rf, rkhs_fast.plot
    >>> X = np.linspace(0, 9, 50)[:, None]
    >>> path = rf.reg_path(X, np.sin(X[:, 0]), rf.Gaussian(), np.logspace(-8, 0, 9))
    >>> rf.plot.leave_one_out(path).get_xlabel()
    'reg'
    """
    order = np.argsort(path.regs)
    regs, errors = path.regs[order], arrays.as_matrix(path.loo_error)[order]
    ax = _axes(ax)
    for index, error in enumerate(errors.T):
        ax.plot(regs, error, ".-", label=f"output {index}" if errors.shape[1] > 1 else None)
    ax.axvline(path.best_reg, c="0.3", ls="--", lw=1, label=f"best reg: {path.best_reg:.2g}")
    ax.set(xscale="log", xlabel="reg", ylabel="leave-one-out mean square error")
    ax.set_yscale("log" if (errors > 0).all() else "linear")
    ax.legend(fontsize="small")
    return ax


def feature_importances(model: Any, X: Any, *, most: int = 20, ax: Axes | None = None) -> Axes:
    """Plot ``model.feature_importances(X)`` as bars, with the largest at the top.

    Parameters
    ----------
    model : KernelModel, LocalModel, KernelRegressor or KernelClassifier
        An estimator's bars are for the columns of its raw table.
    X : array-like of shape (m, d)
        The bars bear the model's ``feature_names``, or else the names of a data frame's columns.
    most : int
        The largest number of features to show.
    ax : matplotlib.axes.Axes, optional

    Returns
    -------
    matplotlib.axes.Axes

    Examples
    --------
    >>> import rkhs_fast as rf, rkhs_fast.plot
    >>> model = rf.KernelModel(rf.Linear(), [[1.0, 3.0]], [1.0])
    >>> ax = rf.plot.feature_importances(model, [[0.0, 0.0], [1.0, 1.0]])
    >>> [label.get_text() for label in ax.get_yticklabels()]
    ['x0', 'x1']
    """
    most = as_count(most, "most")
    if _is_estimator(model):
        rows = model._queries(X)
        shares, names = (
            model._importances(model.model_.feature_importances(rows)),
            model._feature_names,
        )
    else:
        shares, names = _any_model(model).feature_importances(X), model.feature_names
    names = names or frames.names_of(X) or [f"x{j}" for j in range(len(shares))]
    shown = np.argsort(-shares, kind="stable")[:most][::-1]
    ax = _axes(ax)
    ax.barh(range(len(shown)), shares[shown])
    ax.set_yticks(range(len(shown)), [str(names[j]) for j in shown], **_AS_TEXT)
    ax.set(xlabel="share of the function's changes")
    return ax


def effect(model: Any, X: Any, feature: Any, *, output: int = 0, ax: Axes | None = None) -> Axes:
    """Plot how the prediction depends on one column, as a mean over the rows of X, with its band.

    This is the column's partial dependence. For a regressor or a process, the band is the mean of
    the rows' 95% intervals for a new y. Otherwise it holds the middle 95% of the rows' predictions.

    Parameters
    ----------
    model : KernelRegressor, KernelClassifier, KernelModel, LocalModel or a Gaussian process
        A classifier's plot is of a probability.
    X : data frame or array-like of shape (m, d)
        For an estimator, a raw table.
    feature : str or int
        The column's name, or else its place.
    output : int
        Which of several outputs or classes to show. Of two classes, the second is shown.
    ax : matplotlib.axes.Axes, optional

    Returns
    -------
    matplotlib.axes.Axes

    Examples
    --------
    >>> import rkhs_fast as rf, rkhs_fast.plot
    >>> model = rf.KernelModel(rf.Linear(), [[1.0, 3.0]], [1.0])
    >>> rf.plot.effect(model, [[0.0, 0.0], [1.0, 2.0]], 0).lines[0].get_ydata()
    array([3., 4.])
    """
    output = as_count(output, "output", at_least=0)
    if _is_estimator(model):
        table = model._table(X)
    else:
        plain = _any_model(model.model if isinstance(model, GaussianProcess) else model)
        table = read_table(plain._queries(X), plain.feature_names or frames.names_of(X))
    names = [column.name for column in table.columns]
    if feature not in names and feature not in range(len(names)):
        raise ValueError(f"feature must be one of {names} or a column's place, got {feature!r}")
    column = table.columns[place := names.index(feature) if feature in names else int(feature)]
    found = responses(partial(_with_ends, model), table, place, values := tried_values(column))
    if output >= found.shape[2]:
        raise ValueError(f"output must be below {found.shape[2]}, got {output}")
    f, *ends = np.moveaxis(found[:, :, output], -1, 0)
    low, high = np.mean(ends, axis=2) if ends else np.quantile(f, [0.025, 0.975], axis=1)
    ax, label = _axes(ax), "95% of y" if ends else "95% of the rows"
    if column.is_text:
        (dots,) = ax.plot(f.mean(axis=1), "o", label="mean prediction")
        ax.vlines(range(len(f)), low, high, dots.get_color(), alpha=0.3, lw=6, label=label)
        ax.set_xticks(range(len(f)), [v or "(missing)" for v in values], rotation=90, **_AS_TEXT)
    else:
        x = (1e3 * values).astype("datetime64[ms]") if column.kind == "date" else values
        (line,) = ax.plot(x, f.mean(axis=1), label="mean prediction")
        ax.fill_between(x, low, high, fc=line.get_color(), alpha=0.2, label=label)
    ax.set_xlabel(f"{column.name}{' (seconds)' * (column.kind == 'duration')}", **_AS_TEXT)
    ax.set_ylabel("probability" if hasattr(model, "classes_") else "prediction")
    ax.legend(fontsize="small")
    return ax


def fit(
    model: Model | GaussianProcess,
    X: Any = None,
    y: Any = None,
    *,
    output: int = 0,
    ax: Axes | None = None,
) -> Axes:
    """Plot a model of one feature as a curve, or of two as a map, with its centres.

    A Gaussian process's curve is its mean, with 95% bands for the function and, if the noise is one
    number, for a new observation. Its map is of the mean alone.

    Parameters
    ----------
    model : KernelModel, LocalModel or GaussianProcess
    X : array-like or sparse matrix of shape (m, 1) or (m, 2), optional
        Points to show. The plot covers them and the centres.
    y : array-like of shape (m,) or (m, k), optional
        Their targets.
    output : int
        Which of several outputs to show.
    ax : matplotlib.axes.Axes, optional

    Returns
    -------
    matplotlib.axes.Axes

    Examples
    --------
    >>> import rkhs_fast as rf, rkhs_fast.plot
    >>> model = rf.KernelModel(rf.Gaussian(), [[0.0], [3.0]], [1.0, -1.0])
    >>> rf.plot.fit(model).get_ylabel()
    'f(x)'
    """
    gp, model = (model, model.model) if isinstance(model, GaussianProcess) else (None, model)
    plain = model.coarse if isinstance(model, LocalModel) else as_model(model, "model")
    centers = _coordinates(model.centers, "the model's centres")
    if (d := centers.shape[1]) > 2:
        raise ValueError(f"only models of one or two features can be drawn, but this one has {d}")
    if as_count(output, "output", at_least=0) >= (k := np.size(plain.intercept)):
        raise ValueError(f"output must be below {k}, the model's number of outputs, got {output}")
    if X is None and y is not None:
        raise ValueError("y needs its X")
    points = centers[:0] if X is None else _coordinates(model._queries(X), "X")
    if y is not None:
        y = frames.by_name(y, model.target_names, "y")
        y = arrays.as_matrix(arrays.as_columns(y, "y", len(points), "X"))
        if y.shape[1] != k:
            raise ValueError(f"y has {y.shape[1]} outputs, but the model has {k}")
        y = y[:, output].astype(np.float64)
    ticks = _ticks(np.vstack([centers, points]), _CURVE_POINTS if d == 1 else _MAP_POINTS)
    ax, centers = _axes(ax), centers if plain is model else centers[:0]  # cells have too many
    if d == 2:
        _draw_map(ax, model, output, ticks, centers, points, y)
    else:
        ticks = np.sort(np.vstack([ticks, centers]), axis=0)  # a narrow peak sits at a centre
        marked = centers if gp is None or model.n_units < gp._m else centers[:0]
        color = _draw_curve(ax, model, output, ticks, marked, points, y)
        if gp is not None:
            _draw_bands(ax, gp, output, ticks, color)
    ax.legend(fontsize="small", loc="lower left", bbox_to_anchor=(0, 1), ncols=5, frameon=False)
    return ax


def _is_estimator(model: Any) -> bool:
    """Whether it is a KernelRegressor or a KernelClassifier, which this module does not import."""
    return hasattr(model, "_table")


def _any_model(model: Any) -> Model:
    return model if isinstance(model, LocalModel) else as_model(model, "model")


def _with_ends(model: Any, table: Table) -> Array:
    """For each row and output, the prediction and then the ends of its 95% interval, if any."""
    X = table if _is_estimator(model) else np.column_stack([c.values for c in table.columns])
    if hasattr(model, "classes_"):
        found = [model.predict_proba(X)[:, int(len(model.classes_) == 2) :]]
    else:
        found = [f := model.predict(X)]
    if isinstance(model, GaussianProcess):
        noise = 0 if model._noise_by_row else model.output_scales**2 * model.noise
        width = _BAND_DEVIATIONS * np.sqrt(model.std(X) ** 2 + noise)
        found += [f - width, f + width]
    elif "residuals" in (getattr(model, "_bars", None) or ()):
        found += model.predict_interval(X, 0.95)
    return np.stack([arrays.as_matrix(each) for each in found], axis=-1)


def _info(model: KernelModel) -> FitInfo:
    if model.info is None:
        raise ValueError("the plot needs fitted models, but one has no info to name its problem")
    return model.info


def _shared_info(models: Sequence[KernelModel]) -> FitInfo:
    """Check that all the models solve the same problem, and return the last one's `info`."""
    check_same_names(models, "one of the models")
    names = ("loss", "reg", "intercept", "max_norm", "weighted")
    others: list[dict[str, Any]]
    last: dict[str, Any]
    *others, last = (
        {"kernel": m.kernel} | {n: getattr(_info(m), n) for n in names} for m in models
    )
    for problem in others:
        for name, value in problem.items():
            if not (np.array_equal(value, last[name]) if name == "reg" else value == last[name]):
                raise ValueError(
                    f"the models must solve one problem, but their {name} differs: {value} and "
                    f"{last[name]}"
                )
    return _info(models[-1])


def _rates(
    methods: str | Iterable[str] | None, X: Any, y: Any, model: KernelModel, sample_weight: Any
) -> list[bounds.Rate]:
    info = _info(model)

    def rate(method: str) -> bounds.Rate:
        if info.max_norm is not None:
            raise bounds.HypothesisError("the a-priori bounds need a problem without max_norm")
        if model.trend is not None or model.kernel._trend_degree >= 0:
            raise bounds.HypothesisError("the a-priori bounds need a problem without a trend")
        if np.ndim(info.reg):
            raise bounds.HypothesisError("the a-priori bounds need one reg for all the outputs")
        return bounds.rate(
            X,
            y,
            model.kernel,
            reg=info.reg,
            method=method,
            loss=info.loss,
            sample_weight=sample_weight,
            intercept=info.intercept,
        )

    if methods is not None:
        return [rate(method) for method in ([methods] if isinstance(methods, str) else methods)]
    rates = []
    for method in bounds.METHODS:
        with suppress(bounds.HypothesisError):
            rates.append(rate(method))
    return rates


def _draw_curve(
    ax: Axes, model: Model, output: int, ticks: Array, centers: Array, X: Array, y: Any
) -> Any:
    """Draw a model of one feature with its data and centres, and return the curve's colour."""
    if y is not None:
        ax.scatter(X[:, 0], y, s=9, c="0.65", lw=0, label="data")
    elif len(X):
        ax.plot(X[:, 0], np.full(len(X), 0.02), "|", c="0.65", transform=ax.get_xaxis_transform())
    color = ax.plot(ticks[:, 0], _values(model, ticks, output), label="model")[0].get_color()
    if len(centers):
        values = _values(model, centers, output)
        ax.plot(centers[:, 0], values, "o", c=color, mfc="white", mew=1.5, label="centres")
    ax.set(xlabel="x", ylabel="f(x)")
    return color


def _draw_bands(ax: Axes, gp: GaussianProcess, output: int, ticks: Array, color: Any) -> None:
    mean, std = _values(gp.model, ticks, output), arrays.as_matrix(gp.std(ticks))[:, output]
    bands = {"95% of f": std}
    if not gp._noise_by_row:
        noise = np.atleast_1d(gp.output_scales**2 * gp.noise)[output]
        bands["95% of y"] = np.sqrt(std**2 + noise)
    for (label, spread), alpha in zip(bands.items(), (0.3, 0.12), strict=False):
        low, high = mean - _BAND_DEVIATIONS * spread, mean + _BAND_DEVIATIONS * spread
        ax.fill_between(ticks[:, 0], low, high, fc=color, alpha=alpha, label=label, zorder=0.9)


def _draw_map(
    ax: Axes, model: Model, output: int, ticks: Array, centers: Array, X: Array, y: Any
) -> None:
    grid = np.stack(np.meshgrid(*ticks.T), axis=-1)
    f = _values(model, grid.reshape(-1, 2), output).reshape(grid.shape[:2])
    shown = f.ravel() if y is None else np.append(f, y)
    classifier = model.info is not None and model.info.loss in ("hinge", "logistic")
    if classifier:  # the colours' middle is the boundary between the classes
        shown = np.append(shown, -shown)
    colours: dict[str, Any] = {"cmap": "coolwarm", "norm": Normalize(shown.min(), shown.max())}
    surface = ax.pcolormesh(*ticks.T, f, shading="gouraud", rasterized=True, **colours)
    ax.figure.colorbar(surface, ax=ax, label="f(x)")
    if classifier and f.min() < 0 < f.max():
        ax.contour(*ticks.T, f, levels=[0], colors="0.15", linewidths=1)
    if len(X):
        fill = {"c": "white"} if y is None else {"c": y, **colours}
        ax.scatter(X[:, 0], X[:, 1], s=12, edgecolors="0.3", lw=0.3, label="data", **fill)
    ax.plot(centers[:, 0], centers[:, 1], "X", c="0.1", mec="white", ms=9, label="centres")
    ax.set(xlabel="feature 0", ylabel="feature 1")


def _coordinates(points: Any, name: str) -> Array:
    if not arrays.is_dense(points) and points.shape[1] > 2:
        return np.empty((0, points.shape[1]))  # too wide to draw, and perhaps to make dense
    return arrays.clean(
        arrays.as_real(points if arrays.is_dense(points) else points.toarray(), name)
    )


def _ticks(points: Array, count: int) -> Array:
    """For each feature, a column of evenly spaced values that cover the points and a margin."""
    low, high = (points.min(axis=0), points.max(axis=0)) if len(points) else (points.sum(0),) * 2
    margin = np.where(high > low, _RELATIVE_MARGIN * (high - low), _FALLBACK_MARGIN)
    return np.linspace(low - margin, high + margin, count)


def _values(model: Model, X: Array, output: int) -> Array:
    return arrays.as_matrix(model.predict(X))[:, output]


def _positive_or_nan(values: Any) -> Array:
    return np.where(np.asarray(values) > 0, values, np.nan)


def _axes(ax: Axes | None) -> Axes:
    return plt.subplots(layout="constrained")[1] if ax is None else ax
