"""A fork in the middle of another thread's fit hangs neither the child nor the parent."""

import functools
import inspect
import multiprocessing
import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import forking
import numpy as np
import pytest
import threadpoolctl
from calls import linux_only

import rkhs_fast as rf
from rkhs_fast._linalg import dense
from rkhs_fast._native import blas
from rkhs_fast._runtime import blas_limit
from rkhs_fast._runtime.deferred import cached_property

pytestmark = [linux_only, pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")]


@pytest.mark.parametrize(
    ("work", "forks"),
    [("small", 20), ("bars", 20), ("pooled", 6)]
    + [pytest.param(work, 200, marks=pytest.mark.slow) for work in forking.WORK],
)
def test_no_process_hangs(work, forks):
    command = [sys.executable, forking.__file__, work, str(forks)]
    result = subprocess.run(command, capture_output=True, text=True, timeout=300 + 5 * forks)
    assert result.stdout == "lost 0, and the parent went on\n", result.stderr[-2000:]


def test_an_idle_child_does_not_call_blas():
    """OpenBLAS starts its threads when it is called to set their number."""
    inside, done = threading.Event(), threading.Event()

    def pause(state):
        inside.set()
        done.wait(200)

    def count_threads():
        sys.exit(len(os.listdir("/proc/self/task")))

    with threadpoolctl.threadpool_limits(2, "blas"), ThreadPoolExecutor(1) as other:
        other.submit(rf.fit_exact, [[0]], [1], rf.Gaussian(), reg=1, callback=pause)
        assert inside.wait(200)
        child = multiprocessing.get_context("fork").Process(target=count_threads)
        child.start()
        done.set()
        child.join(200)
    assert child.exitcode == 1


def test_a_fork_waits_for_a_call_on_blas_threads(monkeypatch):
    inside, forked, ended = threading.Event(), threading.Event(), []

    def syevd(A):
        inside.set()
        ended.append(forked.wait(0.3))

    monkeypatch.setattr(blas, "syevd", syevd)
    with ThreadPoolExecutor(1) as other:
        other.submit(blas_limit.serial_blas()(dense.eigh), np.empty((1001, 1001)))
        assert inside.wait(200)
        child = multiprocessing.get_context("fork").Process(target=lambda: sys.exit(len(ended)))
        child.start()
        forked.set()
        child.join(200)
    assert (child.exitcode, ended) == (1, [False])


def test_a_child_starts_no_openmp_threads(monkeypatch):
    class Library(threading.local):
        internal_api, num_threads = "mkl", 8

        def set_num_threads(self, count):
            self.num_threads = count

    def threads_used():
        with rf.config_context(n_threads=3), blas_limit.serial_blas():
            return dense.eigh(np.empty((1001, 1001)))[0]

    library = Library()
    monkeypatch.setattr(blas_limit, "libraries", lambda: [library])
    monkeypatch.setattr(blas_limit, "max_threads", lambda: 64)
    monkeypatch.setattr(blas, "syevd", lambda _: library.num_threads)
    child = multiprocessing.get_context("fork").Process(
        target=lambda: sys.exit(threads_used() + 10)
    )
    child.start()
    child.join(200)
    assert (threads_used(), child.exitcode) == (3, 11)


def test_a_cached_property_takes_no_lock():
    both = threading.Barrier(2)

    class Meeting:
        @cached_property
        def place(self):
            return both.wait(60)

    meetings = [Meeting(), Meeting()]
    with ThreadPoolExecutor(2) as pool:
        places = list(pool.map(lambda meeting: meeting.place, meetings))
    assert sorted(places) == [0, 1]
    assert [meeting.place for meeting in meetings] == places


def test_every_cached_property_is_that_one():
    kinds = {
        (cls.__name__, name): type(member)
        for module_name, module in list(sys.modules.items())
        if module_name.startswith("rkhs_fast")
        for _, cls in inspect.getmembers(module, inspect.isclass)
        if cls.__module__.startswith("rkhs_fast")
        for name, member in vars(cls).items()
        if isinstance(member, functools.cached_property)
    }
    assert set(kinds.values()) == {cached_property}, kinds


def test_fits_import_nothing_that_a_fork_would_not_wait_for():
    """A child would wait for ever for a module that another thread was importing."""
    code = """
import sys, numpy as np, rkhs_fast as rf
from calls import CALLS
from rkhs_fast._runtime.blas_limit import libraries
rf.fit_exact, rf.bounds, rf.theory, libraries()
before = set(sys.modules)
for call in CALLS.values():
    call(call.case(m=10, n=2))
rf.gram(rf.Gaussian(), np.zeros((1500, 1)))  # large enough to ask the system for its memory
print(sorted(set(sys.modules) - before))
"""
    command, folder = [sys.executable, "-c", code], os.path.dirname(os.path.dirname(__file__))
    result = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=300)
    assert result.stdout == "[]\n", result.stderr
