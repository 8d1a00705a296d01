"""compress."""

import dataclasses

from .._centers.nearest import nearest_function
from .._linalg.dense import magnitudes
from .._model import KernelModel, as_model
from .._runtime.arrays import FLOAT64, as_matrix, clean
from .._runtime.blas_limit import serial_blas
from .._runtime.scalars import as_count


def compress(model: KernelModel, n_units: int) -> KernelModel:
    """The model of at most ``n_units`` units that is nearest in the RKHS norm. It needs no data.

    Forward selection among the model's centres meets the Maurey-Jones-Barron bound. The centres
    then move to a local minimum of the distance, if the kernel is built in and they are dense.

    The intercept is kept. So is the problem in ``info``, for :func:`certify`, but its
    ``objective`` is NaN. A model that is small enough is returned as it is.

    Examples
    --------
    >>> import rkhs_fast as rf
    >>> pair = rf.KernelModel(rf.Gaussian(), [[-0.1], [0.1]], [1.0, 1.0])
    >>> rf.compress(pair, 1).rkhs_distance(pair) < 0.02
    True
    """
    n = as_count(n_units, "n_units")
    if as_model(model, "model").n_units <= n:
        return model
    kernel, info = model.kernel, model.info
    W = clean(as_matrix(model.weights))
    unit = magnitudes(W.ravel())  # squared distances must neither overflow nor vanish
    with serial_blas():
        found = nearest_function(kernel, kernel._own(model.centers, FLOAT64), W / unit, n)
    weights = unit * found.weights.reshape(-1, *model.weights.shape[1:])
    if info is not None:
        unknown = dict.fromkeys(("center_indices", "residual", "gap", "multipliers", "excess"))
        info = dataclasses.replace(
            info,
            objective=float("nan"),
            solver="compress",
            rank=len(weights),
            n_iter=0,
            history=(),
            **unknown,  # type: ignore[arg-type]
        )
    return model._but(centers=found.centers, weights=weights, info=info)
