"""The public `load`, which opens a saved model or Gaussian process."""

from typing import Any

from ._model import KernelModel, LocalModel, archive
from ._runtime.deferred import imported


def load(path: archive.File) -> Any:
    """Read a model or a Gaussian process that ``save`` wrote, in this release or an earlier one.

    Nothing in the file is unpickled or run.

    Parameters
    ----------
    path : str, path-like or binary file
        The file's name, or the file itself, opened for reading.

    Returns
    -------
    KernelModel, LocalModel or GaussianProcess
        Whichever was saved.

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
    models = {"model": KernelModel._loaded, "local": LocalModel._loaded}
    return archive.read(path, models | {"gp": _load_process, "local_gp": _load_local_process})


def _load_process(file: archive.Fields) -> Any:
    return imported("rkhs_fast._gp.process").GaussianProcess._loaded(file)


def _load_local_process(file: archive.Fields) -> Any:
    return imported("rkhs_fast._local.process").LocalProcess._loaded(file)
