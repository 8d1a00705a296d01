"""Opening a saved file, whichever layer wrote it."""

from typing import Any

from ._model import KernelModel, archive
from ._runtime.deferred import imported


def load(path: archive.File) -> Any:
    """Read a model or a Gaussian process that ``save`` wrote, in this release or an earlier one.

    Nothing in the file is unpickled or run.

    Parameters
    ----------
    path : str, path-like or binary file

    Returns
    -------
    KernelModel or GaussianProcess

    Raises
    ------
    ValueError
        If the file is damaged, is not a saved model, or has a newer format.

    Examples
    --------
    >>> import pathlib, tempfile
    >>> import rkhs_fast as rf
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     path = pathlib.Path(folder, "model.npz")
    ...     rf.KernelModel(rf.Gaussian(2.0), [[0.0]], [3.0]).save(path)
    ...     rf.load(path)
    KernelModel(Gaussian(length_scale=2.0), n_units=1)
    """
    return archive.read(path, {"model": KernelModel._loaded, "gp": _process})


def _process(file: archive.Fields) -> Any:
    return imported("rkhs_fast._gp.process").GaussianProcess._loaded(file)
