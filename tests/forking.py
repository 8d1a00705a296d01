"""Fork while another thread fits, and print how many children hung or failed.

Run as ``python forking.py WORK FORKS``, in a process of its own because the parent can hang too.
"""

import faulthandler
import os
import signal
import sys
import threading
import time
import traceback
import warnings

import numpy as np

import rkhs_fast as rf

PATIENCE = 60  # seconds, for work that takes less than one
X = np.random.default_rng(0).normal(size=(1010, 2))
y, KERNEL = np.sin(X[:, 0]), rf.Gaussian()


def small(progress=False):
    """Short calls, which spend most of their time taking and leaving locks."""
    options = {"reg": 1e-3, "progress": progress, "callback": lambda state: state.model is None}
    rf.fit_exact(X[:60], y[:60], KERNEL, **options).predict(X[:5])
    rf.fit_exact(X[:40], y[:40], KERNEL, loss=rf.losses.Huber(), **options)
    rf.fit_units(X[:60], y[:60], KERNEL, n_units=4, move_centers=False, **options)


def pooled():
    rf.fit_exact(X, y, KERNEL, reg=1e-3, solver="cholesky")


WORK = {
    "small": small,
    "bars": lambda: small(progress=True),
    "pooled": pooled,
    "eigh": lambda: rf.reg_path(X, y, KERNEL, [1e-3]),  # on BLAS's own threads
}


def in_child(work):
    """Whether a child did the work and exited. One that hangs prints where."""
    if pid := os.fork():
        for _ in range(200 * PATIENCE):
            done, status = os.waitpid(pid, os.WNOHANG)
            if done:
                if status:
                    print(f"a child ended with {os.waitstatus_to_exitcode(status)}")
                return status == 0
            time.sleep(0.005)
        os.kill(pid, signal.SIGKILL)
        os.waitpid(pid, 0)
        return False
    try:
        faulthandler.dump_traceback_later(PATIENCE / 2, file=sys.stdout)
        work()
        sys.stderr.flush()  # as multiprocessing does
        os._exit(0)
    finally:
        traceback.print_exc()
        os._exit(1)


def main(work, forks):
    warnings.filterwarnings("ignore", ".*fork", DeprecationWarning)
    done = threading.Event()

    def keep_fitting():
        with rf.config_context(n_threads=2):
            while not done.is_set():
                work()

    fitter = threading.Thread(target=keep_fitting, daemon=True)
    fitter.start()
    lost = sum(not in_child(work if index % 2 else list) for index in range(forks))
    alive = fitter.is_alive()
    done.set()
    fitter.join(PATIENCE)
    print(
        f"lost {lost}, and the parent {'went on' if alive and not fitter.is_alive() else 'did not'}"
    )


if __name__ == "__main__":
    main(WORK[sys.argv[1]], int(sys.argv[2]))
