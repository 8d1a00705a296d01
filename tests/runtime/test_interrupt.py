"""Ctrl-C stops any call soon, and leaves the library usable."""

import inspect
import signal
import subprocess
import sys
import time
import traceback

import numpy as np
import pytest
import threadpoolctl
from calls import each, python

import rkhs_fast as rf

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")


def test_a_signal_stops_calls_that_would_take_hours():
    code = """
import signal, numpy as np, rkhs_fast as rf
signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job inherits none
X, kernel = np.random.default_rng(0).normal(size=(2_000_000, 2)), rf.Exponential()
model = rf.KernelModel(kernel, X, X[:, 0])
with rf.config_context(n_threads=2):
    for call in (model.rkhs_norm, lambda: model.predict(X), lambda: model.predict_gradient(X)):
        try:
            print("started", flush=True)
            call()
        except KeyboardInterrupt:
            print(rf.gram(kernel, X[:2000], X[:2000]).trace(), flush=True)
"""
    with subprocess.Popen([sys.executable, "-c", code], stdout=subprocess.PIPE, text=True) as child:
        try:
            for _ in range(3):
                assert child.stdout.readline() == "started\n"
                time.sleep(0.3)
                child.send_signal(signal.SIGINT)
                assert child.stdout.readline() == "2000.0\n"
            assert child.wait(200) == 0
        finally:
            child.kill()


@pytest.mark.parametrize("caught", [False, True])
def test_only_a_normal_exit_waits_for_an_abandoned_call(caught):
    code = f"""
import os, signal, time
from rkhs_fast._runtime import threads
signal.signal(signal.SIGINT, signal.default_int_handler)
def long_call():
    os.kill(os.getpid(), signal.SIGINT)
    time.sleep({0.5 if caught else 1000})
    print("finished")
try:
    threads.interruptibly(long_call)
except {"KeyboardInterrupt" if caught else "()"}:
    pass
"""
    result = python(code)
    expected = (0, "finished\n") if caught else (-signal.SIGINT, "")
    assert (result.returncode, result.stdout) == expected


def count_calls(function, stop_at=np.inf):
    """How many of the library's functions start. Ctrl-C arrives as number `stop_at` does."""
    count = 0

    def trace(frame, event, argument):
        nonlocal count
        count += frame.f_globals.get("__name__", "").startswith("rkhs_fast")
        # Python ignores an error in a generator that it is closing.
        if count >= stop_at and not frame.f_code.co_flags & inspect.CO_GENERATOR:
            raise KeyboardInterrupt

    before = sys.gettrace()
    sys.settrace(trace)
    try:
        function()
    finally:
        sys.settrace(before)
    return count


@each()
def test_an_interrupt_is_never_swallowed_and_leaves_no_trace(call):
    case = call.case(m=8, n=2)
    with threadpoolctl.threadpool_limits(2, "blas"):
        limits, expected = threadpoolctl.threadpool_info(), call.numbers(case)
        total = count_calls(lambda: call(case))
        for share in (0.2, 0.5, 0.8):
            with pytest.raises(KeyboardInterrupt):
                count_calls(lambda: call(case), int(share * total))
        assert threadpoolctl.threadpool_info() == limits
    np.testing.assert_array_equal(call.numbers(case), expected)


def test_an_interrupt_at_any_step_leaves_blas_as_it_was():
    def fit():
        rf.fit_exact([[0]], [1], rf.Gaussian(), reg=1)

    with threadpoolctl.threadpool_limits(2, "blas"):
        fit()
        libraries = threadpoolctl.ThreadpoolController().lib_controllers
        limits = [library.num_threads for library in libraries]
        for step in range(1, count_calls(fit)):
            with pytest.raises(KeyboardInterrupt):
                count_calls(fit, step)
            assert [library.num_threads for library in libraries] == limits


def longest_deafness(function, seconds):
    """The most CPU time for which no signal is handled, and where, within the first `seconds`."""
    start = last = time.process_time()
    worst = (0.0, "")

    def listen(_, frame):
        nonlocal last, worst
        if (deaf := time.process_time() - last) > worst[0]:
            worst = deaf, "".join(traceback.format_stack(frame, 3))
        last = time.process_time()
        if last - start > seconds:
            signal.setitimer(signal.ITIMER_REAL, 0)
            raise KeyboardInterrupt

    before = signal.signal(signal.SIGALRM, listen)
    signal.setitimer(signal.ITIMER_REAL, 0.02, 0.02)
    try:
        with rf.config_context(n_threads=1, max_memory=2e9):
            function()
    except KeyboardInterrupt:
        pass
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, before)
    return worst


SHAPES = {
    "tall": {"m": 2_000_000, "d": 8, "n": 300},
    "square": {"m": 8000, "d": 8, "n": 4000},
    "wide": {"m": 5000, "d": 2000, "n": 2000},
}


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@each()
@pytest.mark.parametrize("shape", SHAPES)
def test_no_call_is_deaf_for_a_second(call, shape):
    case = call.case(**SHAPES[shape]) | {"reg": 1e-6, "intercept": True}
    case["kernel"] = rf.Gaussian(np.sqrt(SHAPES[shape]["d"]) / 2)
    try:
        deaf, where = longest_deafness(lambda: call(case), seconds=3)
    except MemoryError as error:
        pytest.skip(str(error))
    assert deaf < 1, where
