"""The Maurey-Jones-Barron bound: how well n elements of a dictionary approximate a function.

The argument is Maurey's (in Pisier, 1981), and was developed by Jones (1992) and Barron (1993). The
mean of n elements, drawn at random from an expansion of the function, has an error of variance a /
n.
"""

import math
from typing import Any

import numpy as np

from .._linalg.dense import row_dots
from .._model import KernelModel, as_model
from .._runtime.arrays import as_matrix, clean
from .._runtime.scalars import as_flag, as_number
from ._inputs import as_numbers, unwrap

#: Rounding may have put a computed norm above its limit by this share.
_ROUNDING_ALLOWANCE = 1e-6


def maurey_jones_barron(
    n: Any, *, variation: float, norm: float, radius: float = 1.0, sharper: bool = False
) -> Any:
    """A bound on the distance from f to the nearest combination of n elements of a dictionary.

    It is ``sqrt(a / n)`` with ``a = (radius variation)^2 - norm^2``, in any Hilbert space.

    Parameters
    ----------
    n : int or array-like
        The number of elements, at least 1.
    variation : float
        At least f's variation norm: the sum of ``|c_j|`` in any expansion of f will do.
    norm : float
        The norm of f.
    radius : float
        At least the norm of every element; for kernel units, ``sqrt(K(x, x))``.
    sharper : bool
        Use ``sqrt(a / (n + a / norm^2))``, which is smaller and never exceeds `norm`.

    Returns
    -------
    float or ndarray
        It has the shape of `n`.

    Examples
    --------
    >>> import rkhs_fast as rf
    >>> rf.bounds.maurey_jones_barron([1, 4], variation=5.0, norm=3.0)
    array([4., 2.])
    """
    n = as_numbers(n, "n", at_least=1)
    a = sampling_variance(variation, norm, radius)
    if as_flag(sharper, "sharper"):
        square = float(norm) ** 2
        n = n + (a / square if square else math.inf)
    return unwrap(np.sqrt(a / n))


def variation(model: KernelModel) -> float:
    """The sum of the weights' sizes, which bounds the model's variation norm from above.

    With several outputs, a unit's size is the Euclidean norm of its weights.

    Parameters
    ----------
    model : KernelModel

    Returns
    -------
    float

    Examples
    --------
    >>> import rkhs_fast as rf
    >>> rf.bounds.variation(rf.KernelModel(rf.Gaussian(), [[0.0], [1.0]], [2.0, -1.0]))
    3.0
    """
    W = clean(as_matrix(as_model(model, "model").weights))
    return float(np.sqrt(row_dots(W, W)).sum())


def compression_bound(model: KernelModel, n: Any, *, sharper: bool = False) -> Any:
    """Bound the RKHS distance from a model to the nearest combination of n of its own units.

    This is :func:`maurey_jones_barron` with the model's units as the dictionary.

    Parameters
    ----------
    model : KernelModel
    n : int or array-like
        The number of units to keep, at least 1.
    sharper : bool
        Use the sharper form of the bound, which never exceeds the model's norm.

    Returns
    -------
    float or ndarray
        It has the shape of `n`.

    Examples
    --------
    >>> import rkhs_fast as rf
    >>> model = rf.KernelModel(rf.Gaussian(), [[0.0], [99.0]], [1.0, 1.0])
    >>> round(rf.bounds.compression_bound(model, 1, sharper=True), 6)
    1.0
    """
    size = variation(model)
    radius = math.sqrt(model.kernel._diagonal(model.centers).max(initial=0))
    return maurey_jones_barron(
        n, variation=size, norm=model.rkhs_norm(), radius=radius, sharper=sharper
    )


def sampling_variance(variation: Any, norm: Any, radius: Any) -> float:
    """a = (radius variation)^2 - norm^2, which bounds the variance of one sampled element."""
    norm = as_number(norm, "norm", at_least=0)
    reach = as_number(radius, "radius", at_least=0) * as_number(variation, "variation", at_least=0)
    if norm > reach * (1 + _ROUNDING_ALLOWANCE):
        raise ValueError(
            f"no function has a norm above radius * variation, but norm is {norm:g} and the "
            f"product is {reach:g}"
        )
    return max((reach - norm) * (reach + norm), 0.0)
