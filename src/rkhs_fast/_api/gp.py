"""`fit_gp`, which validates its arguments and fits a Gaussian process.

The kernel and the noise are learned by the marginal likelihood (Rasmussen and Williams, 2006), with
or without a prior. The default kernel has a length scale for each feature (ARD). With `n_units`,
the centres are the inducing points of Titsias (2009).
"""

import re
from typing import Any

import numpy as np

from .._data import Monitor, Problem, Settings
from .._data.validation import as_problem
from .._gp.factorization import as_noise
from .._gp.process import GaussianProcess
from .._gp.slopes import Slopes
from .._gp.variational import require_noise
from .._linalg.cholesky import Triangle
from .._local.planning import METHODS, default_method, is_local
from .._local.process import fit_local_process, weights_and_reg
from .._native.types import Array
from .._runtime import memory
from .._runtime.alerts import ConvergenceWarning, warn
from .._runtime.arrays import as_array, as_real
from .._runtime.blas_limit import serial_blas
from .._runtime.frames import by_name
from .._runtime.progress import Progress
from .._runtime.scalars import as_choice, as_count, as_flag, as_generator, as_number
from .._selection.process import ProcessOptions, fit_process
from ..kernels import Kernel, Matern
from ..kernels._completion import uncompleted
from ..kernels._scaling import spreads

#: A step of the search with n units holds this many n x n matrices at once.
_STEP_MATRICES = 14


def fit_gp(
    X: Any,
    y: Any,
    kernel: Kernel | None = None,
    *,
    noise: Any = "auto",
    learn: bool = True,
    method: str = "auto",
    n_units: int | None = None,
    intercept: bool = True,
    trend: int | str = "auto",
    gradients: Any = None,
    fixed: Any = (),
    prior: Any = "auto",
    tol: float | None = None,
    max_iter: int | None = None,
    random_state: Any = 0,
    progress: bool | str = "auto",
) -> GaussianProcess:
    """Fit a Gaussian process, and learn its kernel and noise by the likelihood and a prior.

    The search starts from values that suit the data, so neither X nor y needs scaling. If the noise
    is learned, copies of a record count once, unless ``prior`` is None.

    Parameters
    ----------
    X : array-like of shape (m, d)
        It may be sparse with ``learn=False``, and a Dask array unless the process is exact.
    y : array-like of shape (m,) or (m, k)
        Several outputs share the kernel, up to a learned factor for each.
    kernel : Kernel, optional
        By default a Matérn 5/2 with an amplitude and a scale per feature. The parameters of a
        given kernel are one more starting point for the search.
    noise : "auto", float or array-like of shape (m,)
        The variance of the noise, in the squared units of y. "auto" learns one number, or one
        for each output if the outputs' noises are far apart.
    learn : bool
        Whether to learn the kernel's parameters. A kernel that has no amplitude then gains one.
    method : "auto", "exact" or "local"
        "local" gives a :class:`LocalProcess`, in time and memory that are linear in the rows.
        Without ``kernel`` and ``n_units``, "auto" is "local" from 10000 rows on.
    n_units : int, optional
        Approximate by this many centres, which move to maximise Titsias's bound on the likelihood.
        A step takes O(m n^2) time and O(n^2) memory, where an exact one takes O(m^3) and O(m^2).
    intercept : bool
        Whether the mean is an unknown constant, or 0.
    trend : int or "auto"
        The degree of a polynomial mean, whose coefficients have a flat prior. "auto" follows
        ``intercept``, or gives a conditionally positive definite kernel what it needs. Without a
        ``kernel``, a ``prior`` or ``n_units``, it is also linear in any features that drift.
    gradients : array-like of shape (m, d), optional
        The observed slopes of a single output, with NaN where there is none. The process is then
        exact, and time grows with the cube of the number of values and slopes.
    fixed : str or sequence of str
        Parameters that keep their values, as ``kernel.parameter_names`` has them. A part of a name,
        such as "period", stands for all that have it.
    prior : "auto", None or callable
        "auto" pulls the length scales together as far as the evidence allows, and an exact process
        then widens its band until it covers left-out rows. None is plain maximum likelihood. A
        function takes the kernel's ``parameters`` and returns their log density.
    tol : float, optional
        The search ends once ten steps gain less than this in log likelihood for each entry of y,
        or once no slope is steeper than this. Beyond 800 rows, an exact search also ends once its
        next step is predicted to gain less. By default it is 1e-6, or 5e-4 with ``n_units``.
    max_iter : int, optional
        The cap on the search's iterations.
    random_state : int, numpy.random.Generator or None
        Seeds the samples of rows that give a start, and the initial centres.
    progress : bool or "auto"
        Whether to show a progress bar. "auto" shows one for a long fit in a terminal or a notebook.

    Returns
    -------
    GaussianProcess
        The posterior, with the learned kernel and noise.

    Raises
    ------
    MemoryError
        Before allocating, if the fit needs more memory than is available.

    Warns
    -----
    ConvergenceWarning
        If ``max_iter`` comes before ``tol``.
    AccuracyWarning
        If the noise is so small that jitter was needed, and it changes the mean; or if a target is
        so far out that it spoils the fit.

    Examples
    --------
    >>> import rkhs_fast as rf
    >>> X = np.linspace(0, 6000, 20)[:, None]
    >>> gp = rf.fit_gp(X, 50 + np.sin(X[:, 0] / 1000))
    >>> gp.predict([[1570.8]]).round(2), gp.std([[1570.8]]) < 0.01
    (array([51.]), array([ True]))
    """
    learn, given = as_flag(learn, "learn"), kernel is not None
    n_units = None if n_units is None else as_count(n_units, "n_units")
    tol = None if tol is None else as_number(tol, "tol", at_least=0)
    max_iter = None if max_iter is None else as_count(max_iter, "max_iter")
    rng = as_generator(random_state)
    method, bar = as_choice(method, "method", METHODS), Progress(progress)
    if method == "local" and n_units:
        raise ValueError('n_units and method="local" are two ways to approximate; pass only one')
    if method == "auto":
        method = "exact" if given or n_units or gradients is not None else default_method(X)
    problem, known = _as_problem(X, y, kernel, noise, intercept, trend, n_units, method)
    if (n_units or method == "local") and (problem.trend.needed or gradients is not None):
        cause = "gradients" if gradients is not None else "a conditionally positive definite kernel"
        raise ValueError(f'with {cause} the process must be exact; drop n_units and method="local"')
    local = is_local(method, problem.rows.shape[0])
    settings = Settings(rng, Monitor(problem), tol, max_iter)
    if learn:
        problem.kernel._require_gradient("learn=True", settings.sample(problem.rows, 1).X)
    if not (prior is None or callable(prior)):
        as_choice(prior, "prior, if not None or a function,", ["auto"])
    free = ~_as_fixed(fixed, kernel or problem.kernel) & learn
    # What completes a conditionally positive definite kernel is fixed.
    free = np.pad(free, (0, len(problem.kernel.parameters) - len(free)))
    if callable(function := prior) and kernel is not None and problem.trend.needed:
        prior = lambda values: function(values[: len(kernel.parameters)])  # noqa: E731
    slopes = _as_slopes(gradients, problem)
    is_default = isinstance(trend, str) and isinstance(prior, str) and not (given or n_units)
    may_drift = is_default and intercept and learn and slopes is None
    options = ProcessOptions(known, learn, free, prior, given, n_units, may_drift, slopes)
    if not local:
        _require_memory(problem, n_units)
    with bar as shown, serial_blas():
        shown.stage("learning the kernel")
        found = (fit_local_process if local else fit_process)(problem, settings, options)
    if (info := found.model.info) and info.stop_reason == "max_iter":
        warn(
            f"the search reached max_iter after {info.n_iter} iterations, with the log likelihood "
            f"at {found.log_likelihood:.6g}. Raise max_iter or tol.",
            ConvergenceWarning,
        )
    return found._named(problem.feature_names, problem.target_names)


def _as_fixed(fixed: Any, kernel: Kernel) -> Array:
    """Which of the kernel's parameters have one of these names, whole or in part."""
    names, found = kernel.parameter_names, np.zeros(len(kernel.parameters), bool)
    for name in [fixed] if isinstance(fixed, str) else fixed:
        pattern = re.compile(rf"(^|__){re.escape(str(name))}($|__|\[)")
        if not any(matches := [bool(pattern.search(each)) for each in names]):
            raise ValueError(f"fixed holds {name!r}, but the kernel's parameters are {list(names)}")
        found |= matches
    return found


def _as_slopes(gradients: Any, problem: Problem) -> Slopes | None:
    if gradients is None:
        return None
    X, kernel = problem.rows.in_memory("gradients").X, problem.kernel
    kernel._require_gradient("gradients", X)
    if kernel._has_cusp:
        raise ValueError(f"gradients need a smooth kernel, but {uncompleted(kernel)} has a cusp")
    if problem.k > 1:
        raise ValueError(f"gradients are for one output, but y has {problem.k}")
    G = np.asarray(
        as_array(by_name(gradients, problem.feature_names, "gradients"), "gradients"), float
    )
    if G.shape != X.shape:
        raise ValueError(f"gradients must have the shape of X, {X.shape}, got {G.shape}")
    as_real(np.where(np.isnan(G), 0, G), "gradients")
    return None if np.isnan(G).all() else Slopes.of(G, spreads(X))


def _require_memory(problem: Problem, n_units: int | None) -> None:
    m = problem.rows.shape[0]
    if n_units:
        n = min(n_units, m)
        memory.require(8 * _STEP_MATRICES * n**2, f"a Gaussian process of {n} units", "Use fewer.")
    else:
        memory.require(
            8 * Triangle.entries(m),
            f"an exact Gaussian process on {m} rows",
            'Pass method="local", which is about as accurate, in memory linear in the rows.',
        )


def _as_problem(
    X: Any,
    y: Any,
    kernel: Kernel | None,
    noise: Any,
    intercept: bool,
    trend: Any,
    n_units: int | None,
    method: str,
) -> tuple[Problem, Array | None]:
    """The validated problem, and the noise if it is fixed.

    Unless the process is exact, the rows are weighted by the inverse of a fixed noise.
    """
    needs_all = None if n_units or method == "local" else "an exact fit_gp"
    options: dict[str, Any] = {"reg": 0.0, "intercept": intercept, "trend": trend}
    options["needs_all"] = needs_all
    problem = as_problem(X, y, Matern() if kernel is None else kernel, **options)
    m, d = problem.rows.shape
    if isinstance(noise, str) and noise != "auto":
        raise ValueError(f'noise must be "auto", a number or one for each row, got {noise!r}')
    fixed = None if isinstance(noise, str) else as_noise(noise, m)
    if n_units and fixed is not None:
        require_noise(fixed)
        if fixed.ndim:
            problem = as_problem(X, y, problem.kernel, sample_weight=fixed.min() / fixed, **options)
    elif fixed is not None and fixed.ndim and is_local(method, m):
        problem = as_problem(
            X, y, problem.kernel, sample_weight=weights_and_reg(fixed)[0], **options
        )
    return problem.but(kernel=Matern(np.ones(d), nu=2.5)) if kernel is None else problem, fixed
