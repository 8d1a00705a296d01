"""Settings, and the pool of threads."""

import math
import multiprocessing
import os
import re
import threading
from concurrent.futures import ThreadPoolExecutor

import joblib
import numpy as np
import pytest
import reference
import threadpoolctl
from calls import CALLS, each, linux_only, memory_available, python, threads_in_use

import rkhs_fast as rf
from rkhs_fast._linalg import dense
from rkhs_fast._native import blas
from rkhs_fast._runtime import blas_limit, cgroups, threads


class TestSettings:
    def test_contexts_nest_and_end(self):
        before = threads_in_use()
        with pytest.raises(KeyError), rf.config_context(n_threads=7, max_memory=1e6):
            with rf.config_context(n_threads=3):
                assert (threads_in_use(), memory_available()) == (3, 1e6)
            assert threads_in_use() == 7
            raise KeyError
        assert threads_in_use() == before
        assert memory_available() > 1e6

    @pytest.mark.parametrize(
        ("name", "value"),
        [("n_threads", 0), ("n_threads", 1.5), ("max_memory", 0), ("max_memory", "1GB")],
    )
    def test_bad_values(self, name, value):
        with (
            pytest.raises((ValueError, TypeError), match=f"{name} must be"),
            rf.config_context(**{name: value}),
        ):
            pass

    @pytest.mark.parametrize(("value", "expected"), [("2", 2), ("3,1", 3), ("9", 4), ("x", 4)])
    def test_threads_follow_affinity_and_openmp(self, monkeypatch, value, expected):
        monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0, 1, 2, 5}, raising=False)
        monkeypatch.setattr(cgroups, "cpu_quota", lambda: math.inf)
        monkeypatch.setenv("OMP_NUM_THREADS", value)
        assert threads_in_use() == expected

    def test_no_more_threads_than_openblas_was_built_for(self, monkeypatch):
        builds = (
            threadpoolctl.ThreadpoolController().select(internal_api="openblas").lib_controllers
        )
        if {library.threading_layer for library in builds} != {"pthreads"}:
            pytest.skip("only OpenBLAS on its own threads cuts a limit down to its maximum")
        asked = python(
            "import scipy.linalg, threadpoolctl as t; t.threadpool_limits(5000, 'blas');"
            "print(min(library['num_threads'] for library in t.threadpool_info()))"
        )
        monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(5000), raising=False)
        monkeypatch.setattr(cgroups, "cpu_quota", lambda: math.inf)
        monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
        assert threads_in_use() == int(asked.stdout)
        with rf.config_context(n_threads=5000):
            assert threads_in_use() == int(asked.stdout)

    def test_show_config(self, capsys, simd):
        with rf.config_context(n_threads=5, max_memory=2e6):
            rf.show_config()
        shown = capsys.readouterr().out
        for line in (f"SIMD: {simd} ", "threads: 5\n", "memory: 0.002 GB"):
            assert line in shown

    def test_the_environment_chooses_the_instructions(self):
        shown = python("import rkhs_fast; rkhs_fast.show_config()", RKHS_FAST_SIMD="portable")
        assert "SIMD: portable" in shown.stdout
        refused = python("import rkhs_fast", RKHS_FAST_SIMD="mmx")
        assert re.search(r"ValueError: RKHS_FAST_SIMD is 'mmx'.*portable", refused.stderr)


def work():
    """The bytes of results large enough to be shared between threads, and of every call."""
    rng = np.random.default_rng(0)
    X, y = reference.make_data(rng, 2100, 3)
    kernel, wide = rf.Gaussian(), rng.normal(size=(30000, 3))
    model = rf.KernelModel(kernel, X, y)
    results = [
        rf.gram(kernel, X, X[:600]),
        rf.matvec(kernel, X[:50], wide, wide),
        model.predict(X),
        model.predict_gradient(X),
        model.rkhs_norm(),
        rf.fit_exact(X[:700], y[:700], kernel, reg=1e-4, solver="cholesky").weights,
        rf.fit_exact(X[:1100], y[:1100], kernel, reg=1e-3, solver="cg").weights,
    ]
    results += [call.numbers(call.case(m=10, n=2)) for call in CALLS.values()]
    return [np.asarray(result).tobytes() for result in results]


@pytest.fixture(scope="module")
def serial():
    with rf.config_context(n_threads=1):
        return work()


def on_three_threads(_=None):
    with rf.config_context(n_threads=3):
        return work()


def blas_threads():
    info = threadpoolctl.threadpool_info()
    return [library["num_threads"] for library in info if library["user_api"] == "blas"]


class TestThreads:
    def test_same_bits_on_any_number(self, serial):
        assert on_three_threads() == serial

    @each()
    def test_same_bits_from_every_call(self, call, monkeypatch):
        monkeypatch.setattr(threads, "MIN_TASK", 3000)  # so that small loops are shared too
        case, results = call.case(m=600 if call.loss == "square" else 110, n=4), set()
        for count in (1, 3):
            with rf.config_context(n_threads=count):
                results.add(call.numbers(case).tobytes())
        assert len(results) == 1

    def test_joblib_workers_share_the_cpus(self, serial, monkeypatch):
        monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
        jobs = [joblib.delayed(work)(), joblib.delayed(threads_in_use)()]
        result, count = joblib.Parallel(n_jobs=2)(jobs)
        assert result == serial
        assert count == max(joblib.cpu_count() // 2, 1)

    def test_python_threads_at_once(self, serial):
        with threadpoolctl.threadpool_limits(2, "blas"), ThreadPoolExecutor(2) as pool:
            before = blas_threads()
            assert all(result == serial for result in pool.map(on_three_threads, range(2)))
            assert blas_threads() == before

    @linux_only
    @pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
    def test_after_fork(self, serial):
        with rf.config_context(n_threads=3):
            rf.gram(rf.Gaussian(), np.zeros((2000, 1)))  # starts the threads
        with multiprocessing.get_context("fork").Pool(1) as pool:
            assert pool.apply_async(on_three_threads).get(timeout=200) == serial

    @linux_only
    @pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
    def test_a_child_forked_during_a_fit_gets_its_blas_threads_back(self):
        inside, done = threading.Event(), threading.Event()

        def pause(state):
            inside.set()
            done.wait(200)

        with threadpoolctl.threadpool_limits(2, "blas"), ThreadPoolExecutor(1) as other:
            before = blas_threads()
            other.submit(rf.fit_exact, [[0]], [1], rf.Gaussian(), reg=1, callback=pause)
            assert inside.wait(200)
            with multiprocessing.get_context("fork").Pool(1) as pool:
                done.set()
                assert pool.apply_async(blas_threads).get(timeout=200) == before

    def test_blas_is_limited_from_any_thread_and_stays_the_users_to_limit(self):
        def fit():
            seen = []
            rf.fit_exact(
                [[0]], [1], rf.Gaussian(), reg=1, callback=lambda _: seen.extend(blas_threads())
            )
            return set(seen)

        def limit():
            with threadpoolctl.threadpool_limits(1, "blas"):
                return set(blas_threads())

        with ThreadPoolExecutor(1) as other:
            with threadpoolctl.threadpool_limits(2, "blas"):
                assert other.submit(fit).result() <= {1}
            assert fit() <= {1}
            assert other.submit(limit).result() <= {1}

    def test_a_blas_that_cannot_be_limited(self, monkeypatch):
        """threadpoolctl does not find Apple's Accelerate, which then keeps its own threads."""
        X = np.random.default_rng(0).normal(size=(1100, 3))

        def answers():
            given = X, np.sin(X[:, 0]), rf.Matern()
            models = [rf.fit_exact(*given, reg=reg) for reg in (1e-4, "auto")]
            models += [rf.fit_local(*given, reg=1e-4)]
            models += [rf.fit_units(*given, reg=1e-4, n_units=300, move_centers=False)]
            return [model.predict(X) for model in models]

        expected = answers()
        with threadpoolctl.threadpool_limits(2, "blas"), rf.config_context(n_threads=2):
            monkeypatch.setattr(blas_limit, "libraries", list)
            np.testing.assert_allclose(answers(), expected, atol=1e-6)

    def test_a_blas_with_a_limit_for_each_thread(self):
        """In a new interpreter, whose pool has no threads yet."""
        result = python(
            """
import math, threading, rkhs_fast as rf
from rkhs_fast._runtime import blas_limit, threads
class Library(threading.local):
    internal_api, num_threads = "mkl", 8
    def set_num_threads(self, count):
        self.num_threads = count
library, barrier, seen = Library(), threading.Barrier(2), []
blas_limit.libraries, blas_limit.max_threads = lambda: [library], lambda: math.inf
with blas_limit.serial_blas(), rf.config_context(n_threads=2):
    threads.run(lambda _: seen.append((barrier.wait(200), library.num_threads)), range(2))
print(sorted(seen), library.num_threads)
"""
        )
        assert result.stdout == "[(0, 1), (1, 1)] 8\n", result.stderr

    @pytest.mark.parametrize("in_main", [True, False])
    @pytest.mark.parametrize("scope", [object, threading.local], ids=["process", "thread"])
    def test_a_large_eigendecomposition_gets_blas_threads(self, monkeypatch, scope, in_main):
        class Library(scope):
            internal_api, num_threads = "blis" if scope is object else "mkl", 8

            def set_num_threads(self, count):
                self.num_threads = count

        def seen(order, users_limit):
            library.set_num_threads(users_limit)
            with rf.config_context(n_threads=3), blas_limit.serial_blas(), blas_limit.serial_blas():
                counts = dense.eigh(np.empty((order, order)))[0], library.num_threads
            return *counts, library.num_threads

        library, cases = Library(), ([1001, 1001, 1000], [8, 2, 8])
        monkeypatch.setattr(blas_limit, "libraries", lambda: [library])
        monkeypatch.setattr(blas_limit, "max_threads", lambda: math.inf)
        monkeypatch.setattr(blas, "syevd", lambda _: library.num_threads)
        with ThreadPoolExecutor(1) as other:
            found = list((map if in_main else other.map)(seen, *cases))
            assert found == [(3, 1, 8), (2, 1, 2), (1, 1, 8)]
            with blas_limit.serial_blas():  # a second thread is working
                assert other.submit(seen, 1001, 1 if scope is object else 8).result()[0] == 1

    def test_the_installed_blas_is_threaded_for_a_large_eigendecomposition(self, monkeypatch):
        monkeypatch.setattr(blas, "syevd", lambda _: counts())

        def counts():
            return [library.num_threads for library in blas_limit.libraries()]

        with threadpoolctl.threadpool_limits(2, "blas"), rf.config_context(n_threads=2):
            outside = counts()
            with blas_limit.serial_blas():
                assert dense.eigh(np.empty((1001, 1001)))[0] == outside

    def test_blas_limits_survive_an_interrupt(self):
        def interrupt(state):
            assert set(blas_threads()) <= {1}
            raise KeyboardInterrupt

        with threadpoolctl.threadpool_limits(2, "blas"):
            before = blas_threads()
            with pytest.raises(KeyboardInterrupt):
                rf.fit_exact([[0]], [1], rf.Gaussian(), reg=1, callback=interrupt)
            assert blas_threads() == before

    def test_calls_work_while_the_interpreter_shuts_down(self):
        """So does a thread that outlives the main one: executors then take no more work."""
        result = python(
            """
import atexit, numpy as np, rkhs_fast as rf
@atexit.register
def late():
    X = np.random.default_rng(0).normal(size=(2000, 2))
    with rf.config_context(n_threads=2):
        print(rf.gram(rf.Gaussian(), X, X).trace())
        print(rf.fit_exact(X[:250], X[:250, 0], rf.Gaussian(), reg="auto").n_units > 0)
"""
        )
        assert result.stdout.split() == ["2000.0", "True"], result.stderr

    def test_a_custom_kernel_is_called_from_the_callers_thread_alone(self, rng):
        callers = set()

        def function(A, B):
            callers.add(threading.get_ident())
            return np.minimum(A, B.T)

        X, kernel = rng.random((700, 1)), rf.CustomKernel(function)
        with rf.config_context(n_threads=3):
            for solver in ("cholesky", "cg"):
                rf.fit_exact(X, X, kernel, reg=1e-2, solver=solver).predict(X)
            rf.factorize(X, kernel, noise=1).variance(X)
        assert callers == {threading.get_ident()}

    def test_tasks_run_at_once(self):
        barrier, arrivals = threading.Barrier(3), []
        with rf.config_context(n_threads=3):
            threads.run(lambda _: arrivals.append(barrier.wait(200)), range(3))
        assert sorted(arrivals) == [0, 1, 2]

    def test_a_helpers_error_reaches_the_caller(self):
        barrier, caller = threading.Barrier(2), threading.get_ident()

        def task(_):
            barrier.wait(200)
            if threading.get_ident() != caller:
                raise ZeroDivisionError

        with rf.config_context(n_threads=2), pytest.raises(ZeroDivisionError):
            threads.run(task, range(2))

    def test_a_failure_ends_the_tasks_that_wait_for_it(self):
        started = []

        def task(index):
            started.append(index)
            raise ZeroDivisionError

        with rf.config_context(n_threads=3), pytest.raises(ZeroDivisionError):
            threads.run(task, range(9), needs=range)
        assert started == [0]
