"""A prediction imports little, and all else is there when it is asked for."""

import subprocess
import sys

import numpy as np
import pytest
import reference
from calls import linux_only

import rkhs_fast as rf


def printed_by(code, *arguments):
    command = [sys.executable, "-c", code, *arguments]
    result = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert result.returncode == 0, result.stderr
    return result.stdout.strip()


def test_loading_and_predicting_need_only_numpy(rng, tmp_path):
    X, y = reference.make_data(rng, 200, 2, "logistic")
    for index, kernel in enumerate([rf.Matern(), *reference.NESTED]):
        rf.fit_exact(X, y, kernel, reg=1e-3, loss="logistic").save(tmp_path / f"{index}.npz")
    code = """
import sys, pathlib, numpy as np
before = set(sys.modules)
import rkhs_fast as rf
for path in pathlib.Path(sys.argv[1]).iterdir():
    model = rf.load(path)
    model.predict([[0.0, 1.0]])
    with rf.config_context(n_threads=2):
        model.predict(np.zeros((20000, 2)))
new = set(sys.modules) - before
packages = {name.partition(".")[0] for name in new}
print(sorted(packages & {"narwhals", "scipy", "tqdm", "threadpoolctl"}))
print(sorted(new & {"numpy.ma", "numpy.random", "importlib.metadata", "rkhs_fast._data"}))
"""
    assert printed_by(code, tmp_path) == "[]\n[]"


def test_every_name_is_listed_and_found():
    assert set(rf.__all__) <= set(dir(rf))
    assert all(getattr(rf, name) is not None for name in rf.__all__)
    with pytest.raises(AttributeError, match="no attribute 'fit_all'"):
        rf.fit_all  # noqa: B018


def test_a_process_and_a_sparse_model_load_in_a_new_interpreter(tmp_path):
    from scipy import sparse

    X = np.eye(3)
    rf.fit_gp(X, [1, 2, 3], rf.Gaussian(), noise=1e-9, learn=False).save(tmp_path / "gp")
    rf.KernelModel(rf.Linear(), sparse.csr_array(X), [1, 2, 3]).save(tmp_path / "sparse")
    code = "import sys, rkhs_fast as rf; print(rf.load(sys.argv[1]).predict([[0, 1, 0]]).round(3))"
    assert printed_by(code, tmp_path / "gp") == printed_by(code, tmp_path / "sparse") == "[2.]"


@linux_only
def test_a_fork_waits_for_the_import_of_the_solvers():
    code = """
import os, signal, sys, threading, time, rkhs_fast as rf
threading.Thread(target=getattr, args=(rf, "fit_exact")).start()
while "rkhs_fast._solvers" not in sys.modules:
    time.sleep(0.001)
if not os.fork():
    signal.alarm(100)
    os._exit(rf.fit_exact([[0.0]], [1.0], rf.Gaussian(), reg=1.0).n_units + 6)
print(os.waitstatus_to_exitcode(os.wait()[1]))
"""
    assert printed_by(code) == "7"
