"""`LocalModel`: a coarse model of all the rows, plus small exact models of its residuals."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from .._native.cells import BLENDED
from .._native.types import Array, Points
from .._runtime import arrays, memory, threads
from .._runtime.arrays import FLOAT64, clean
from .._runtime.deferred import imported
from .._runtime.frames import Names
from ..kernels import Kernel
from ..kernels._gram import by_chunks
from . import archive
from .anchors import Anchors
from .cells import Cells, blended
from .info import FitInfo
from .model import KernelModel, importances_among
from .polynomial import PolynomialTrend

#: The cells' values are held for at most this many entries of the result at a time.
_BLOCK_ENTRIES = 1 << 19


@dataclass(frozen=True, eq=False, repr=False)
class LocalModel:
    """A coarse model, plus a continuous blend of exact models on small overlapping cells.

    :func:`fit_local` makes one. It is immutable, and it contains the rows it was fitted to.

    Attributes
    ----------
    coarse : KernelModel
        The model of all the rows, which carries the smooth part and the intercept.
    cell_size : int
        About how many distinct rows there are for each cell. A cell holds three times as many,
        because the cells overlap.
    local_share : float or ndarray of shape (k,)
        The factor, from 0 to 1, with which the cells are added to the coarse model.
    info : FitInfo
        The record of the fit. Its ``objective`` is NaN, because a blend has no RKHS norm.
    """

    __module__ = "rkhs_fast"

    coarse: KernelModel
    cell_size: int
    local_share: Any
    info: FitInfo
    _anchors: Anchors
    _cells: Cells
    #: A row for each member of each cell. The share is included.
    _weights: Array
    #: The noise with which the cells fitted each point: one column, or one for each output.
    _noise: Array

    def __repr__(self) -> str:
        return f"LocalModel({self.kernel}, n_units={self.n_units}, n_cells={self.n_cells})"

    @property
    def kernel(self) -> Kernel:
        """The kernel of the coarse model and of every cell."""
        return self.coarse.kernel

    @property
    def intercept(self) -> Any:
        """The constant of each output."""
        return self.coarse.intercept

    @property
    def trend(self) -> PolynomialTrend | None:
        """The rest of a polynomial trend, if the model has one."""
        return self.coarse.trend

    @property
    def centers(self) -> Points:
        """The distinct training rows, which are the centres of the cells' units."""
        return self._cells.points

    @property
    def n_units(self) -> int:
        """The number of units in the coarse model."""
        return self.coarse.n_units

    @property
    def n_cells(self) -> int:
        """The number of cells."""
        return len(self._cells)

    @property
    def feature_names(self) -> Names:
        """The names by which a data frame's columns are taken, or None."""
        return self.coarse.feature_names

    @property
    def target_names(self) -> Names:
        """The names of the outputs, or None."""
        return self.coarse.target_names

    def predict(self, X: Any) -> Array:
        """The function's values at the rows of X.

        Parameters
        ----------
        X : array-like, sparse matrix or Dask collection of shape (q, d)
            A data frame's columns are taken by ``feature_names``, if the model has those.

        Returns
        -------
        ndarray of shape (q,) or (q, k)
            A Dask X gives a lazy Dask array.
        """
        if arrays.is_lazy(X):
            return by_chunks(self.kernel, self.predict, self._ordered(X))
        f = self.coarse._values(X := self._queries(X))
        if len(f) * f.shape[1] <= _BLOCK_ENTRIES:
            f += self._local_part(X)
        else:
            for rows in threads.slices(len(f), -(-_BLOCK_ENTRIES // f.shape[1])):
                f[rows] += self._local_part(X[rows])
        return f if self.coarse.weights.ndim == 2 else f[:, 0]

    def _local_part(self, X: Points) -> Array:
        blend = self._anchors.blend(self._anchors.images(X))
        return blended(blend.shares, self._cells.values(X, blend, self._weights))

    def predict_gradient(self, X: Any) -> Array:
        """The function's gradient with respect to each row of X.

        Parameters
        ----------
        X : array-like or Dask collection of shape (q, d)
            A data frame's columns are taken by ``feature_names``, if the model has those.

        Returns
        -------
        ndarray of shape (q, d) or (q, k, d)
            The last axis has the model's own order of features. A Dask X gives a lazy Dask array.
        """
        if arrays.is_lazy(X):
            return by_chunks(self.kernel, self.predict_gradient, self._ordered(X))
        X, cells, k = self._queries(X), self._cells, self._weights.shape[1]
        gradient = self.coarse.predict_gradient(X)
        memory.require(4 * BLENDED * gradient.nbytes, "the gradient", "Ask for fewer rows.")
        blend = self._anchors.blend(images := self._anchors.images(X))
        own = np.zeros((blend.shares.size, k, X.shape[1]))

        def differentiate(task: tuple[int, Array]) -> None:
            span, entries = cells.span(task[0]), task[1]
            columns = self.kernel._columns(cells.points[cells.members[span]])
            rows, ones = X[entries // BLENDED], np.ones((len(entries), 1))
            for o, weights in enumerate(self._weights[span].T):
                own[entries, o] = columns.pairing(
                    rows, ones, clean(weights[:, None]), ["rows"]
                ).d_rows

        threads.run(differentiate, list(cells.queried(blend)))
        values, slopes = (
            cells.values(X, blend, self._weights),
            self._anchors.slopes(X, images, blend),
        )
        local = blended(blend.shares, own.reshape(len(X), BLENDED, *own.shape[1:]))
        local += np.einsum("qco,qcd->qod", values, slopes)
        return np.asarray(gradient + local.reshape(gradient.shape))

    def feature_importances(self, X: Any) -> Array:
        """Each feature's share of the variation, as in :meth:`KernelModel.feature_importances`.

        Parameters
        ----------
        X : array-like of shape (q, d)
            The rows over which the mean is taken, such as some of the training rows.

        Returns
        -------
        ndarray of shape (d,)
        """
        return importances_among(self, X)

    def to_onnx(self) -> Any:
        """The model as an ONNX graph, as in :meth:`KernelModel.to_onnx`.

        Returns
        -------
        onnx.ModelProto
        """
        return imported("rkhs_fast._model.onnx_export").exported(self)

    def save(self, path: archive.File) -> None:
        """Write a file that :func:`load` reads, as :meth:`KernelModel.save` does.

        Parameters
        ----------
        path : str, path-like or binary file
            Used as given: no suffix is added.
        """
        archive.write(path, "local", self._saved())

    def _saved(self) -> dict[str, Any]:
        return {name: value._saved() for name, value in self._parts().items()} | self._arrays()

    def _parts(self) -> dict[str, Any]:
        return {"coarse": self.coarse, "embedding": self._anchors.embedding, "info": self.info}

    def _arrays(self) -> dict[str, Any]:
        return {
            "cell_size": self.cell_size,
            "local_share": self.local_share,
            "box": self._anchors.box,
            "anchors": self._anchors.points,
            "centers": self.centers,
            "starts": self._cells.starts,
            "members": self._cells.members,
            "weights": self._weights,
            "noise": self._noise,
        }

    def __getstate__(self) -> dict[str, Any]:
        """A pickle holds the fields of a file, so that it names no private class."""
        return self._parts() | self._arrays()

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(vars(_checked(**state)))

    @classmethod
    def _loaded(cls, file: archive.Fields) -> "LocalModel":
        names = "local_share", "box", "anchors", "starts", "members", "weights", "noise"
        return _checked(
            KernelModel._loaded(file.part("coarse")),
            KernelModel._loaded(file.part("embedding")),
            FitInfo._loaded(file.part("info")),
            file.value("cell_size", np.int64),
            file.points("centers"),
            **{name: file[name] for name in names},
        )

    def _ordered(self, X: Any, name: str = "X") -> Any:
        return self.coarse._ordered(X, name)

    def _queries(self, X: Any) -> Points:
        return self.coarse._queries(X)

    def _named(self, features: Names, targets: Names = None) -> "LocalModel":
        return replace(self, coarse=self.coarse._named(features, targets))


def _checked(
    coarse: KernelModel,
    embedding: KernelModel,
    info: FitInfo,
    cell_size: int,
    centers: Points,
    **fields: Any,
) -> LocalModel:
    """A model from its stored fields. Native code follows their indices, so all are checked."""
    kernel, outputs = coarse.kernel, coarse.weights.shape[1:]
    centers = kernel._own(coarse._queries(centers), FLOAT64)
    arrays.check_features(embedding.centers, "its embedding", centers.shape[1], "the model")
    m, k, r = centers.shape[0], np.size(coarse.intercept), np.size(embedding.intercept)
    count, n = len(fields["anchors"]), len(fields["members"])
    shapes = {
        "local_share": outputs,
        "box": (2, r),
        "anchors": (max(count, 1), r),
        "starts": (count + 1,),
        "members": (n,),
        "weights": (n, k),
        "noise": (m, 1 if fields["noise"].shape[1:] == (1,) else k),
    }
    dtypes = {"starts": np.int64, "members": np.int32}
    for name, shape in shapes.items():
        if (array := arrays.as_real(fields[name], name)).shape != shape:
            raise ValueError(f"its {name} has the shape {array.shape}")
        fields[name] = arrays.frozen(array, dtypes.get(name, np.float64))
    share, box, anchors, starts, members, weights, noise = (fields[name] for name in shapes)
    in_order = starts[0] == 0 and starts[-1] == n and (np.diff(starts) >= 0).all()
    if not (in_order and m and ((members >= 0) & (members < m)).all()):
        raise ValueError("its cells name rows that it does not have")
    parts = (
        Anchors(embedding, box, anchors),
        Cells(kernel, centers, starts, members),
        weights,
        noise,
    )
    return LocalModel(coarse, cell_size, share if outputs else float(share), info, *parts)
