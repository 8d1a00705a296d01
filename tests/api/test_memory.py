"""What will not fit is refused before it is allocated, and nothing leaks."""

import gc
import os
import sys
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import reference
from calls import (
    CALLS,
    CHOSEN,
    GIVEN,
    MOVING,
    each,
    linux_only,
    memory_available,
    python,
    threads_in_use,
)
from numpy.testing import assert_allclose

import rkhs_fast as rf
from rkhs_fast._runtime import cgroups

pytestmark = linux_only


@pytest.fixture
def write(tmp_path, monkeypatch):
    """Writes the files of an imaginary machine with 8192e6 bytes free."""

    def read_text(path, *arguments, real=Path.read_text, **options):
        for folder in Path("/proc"), Path("/sys/fs/cgroup"):
            if path.is_relative_to(folder):
                path = tmp_path / path.relative_to(folder.parent)
        return real(path, *arguments, **options)

    monkeypatch.setattr(Path, "read_text", read_text)

    def write(files):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")
        cgroups.cpu_quota.cache_clear()

    write({"proc/meminfo": "MemTotal: 9000000 kB\nMemAvailable: 8000000 kB"})
    yield write
    cgroups.cpu_quota.cache_clear()


class TestCpuQuota:
    @pytest.fixture(autouse=True)
    def eight_cpus(self, monkeypatch):
        monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(8)))
        monkeypatch.delenv("OMP_NUM_THREADS", raising=False)

    @pytest.mark.parametrize(("quota", "count"), [("max", 8), (5, 1), (200, 2), (250, 3), (900, 8)])
    def test_the_tightest_of_nested_control_groups(self, write, quota, count):
        write({"proc/self/cgroup": "0::/pod/job", "cgroup/pod/cpu.max": f"{quota} 100"})
        write({"cgroup/pod/job/cpu.max": "max 100", "cgroup/cpu.max": "1200 100"})
        assert threads_in_use() == count
        with rf.config_context(n_threads=5):
            assert threads_in_use() == 5

    @pytest.mark.parametrize(("quota", "count"), [(-1, 8), (150, 3)])
    def test_old_control_groups(self, write, quota, count):
        write({"proc/self/cgroup": "4:cpuset:/b\n3:cpu,cpuacct:/docker/a\n0::/"})
        write({"cgroup/cpu/cpu.cfs_quota_us": quota, "cgroup/cpu/cpu.cfs_period_us": 50})
        assert threads_in_use() == count

    def test_the_files_are_read_once(self, write, tmp_path):
        write({"proc/self/cgroup": "0::/", "cgroup/cpu.max": "300 100"})
        assert threads_in_use() == 3
        (tmp_path / "cgroup/cpu.max").unlink()
        assert threads_in_use() == 3


class TestAvailable:
    def test_without_a_container(self, write):
        assert memory_available() == 8.19e9

    def test_the_tightest_of_nested_control_groups(self, write):
        write({"proc/self/cgroup": "0::/pod/job"})
        for group, limit in [("", 5000), ("pod", 3000), ("pod/job", "max")]:
            files = {"max": limit, "current": 1000, "stat": "anon 800\ninactive_file 200"}
            write({f"cgroup/{group}/memory.{name}": text for name, text in files.items()})
        assert memory_available() == 2200

    def test_old_control_groups_mounted_at_the_containers_own(self, write):
        write({"proc/self/cgroup": "3:cpu,cpuacct:/docker/a\n2:memory:/docker/a"})
        files = {"limit_in_bytes": 900, "usage_in_bytes": 500, "stat": "total_inactive_file 50"}
        write({f"cgroup/memory/memory.{name}": text for name, text in files.items()})
        assert memory_available() == 450

    @pytest.mark.parametrize(
        ("member", "limit", "used", "prefix"),
        [
            ("0::/", "memory.max", "memory.current", ""),
            (
                "2:memory:/",
                "memory/memory.limit_in_bytes",
                "memory/memory.usage_in_bytes",
                "total_",
            ),
        ],
    )
    def test_cached_files_are_room(self, write, member, limit, used, prefix):
        stat = f"{prefix}active_file 3780000000\n{prefix}inactive_file 10000000"
        files = {limit: 4_000_000_000, used: 3_990_000_000, used.split(".")[0] + ".stat": stat}
        write({"proc/self/cgroup": member} | {f"cgroup/{k}": v for k, v in files.items()})
        assert memory_available() == 3.8e9
        assert rf.gram(rf.Gaussian(), np.zeros((3000, 1))).nbytes == 72e6

    def test_a_control_group_without_statistics(self, write):
        write({"proc/self/cgroup": "0::/", "cgroup/memory.max": 900, "cgroup/memory.current": 500})
        assert memory_available() == 400

    def test_refusal_gives_the_need_and_the_alternative(self, write):
        with pytest.raises(MemoryError, match=r"needs 80000000000 bytes.*8\.19 GB.*matvec"):
            rf.gram(rf.Gaussian(), np.zeros((100_000, 1)))


#: The calls that cannot avoid an m x m, m x n or n x n matrix.
QUADRATIC = [*GIVEN, *CHOSEN, *MOVING, "gram", "compress", "loo_error", "exact_path"]
QUADRATIC += ["factorize", "process"]


@each({name: CALLS[name] for name in QUADRATIC})
def test_refusal_comes_before_allocation(call):
    case = call.case(m=10_000, n=5000)
    tracemalloc.start()
    try:
        with (
            rf.config_context(max_memory=2e7),
            pytest.raises(MemoryError, match=r"needs \d+ bytes.* are available\. \w+"),
        ):
            call(case)
        assert tracemalloc.get_traced_memory()[1] < 2e7
    finally:
        tracemalloc.stop()


def test_a_cap_on_the_address_space():
    result = python(
        f"""
import resource, rkhs_fast as rf
from calls import CALLS
used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (used + 600_000_000,) * 2)
with rf.config_context(n_threads=2):
    for name in {QUADRATIC}:
        try:
            CALLS[name](CALLS[name].case(m=30_000, n=20_000))
        except MemoryError as error:
            print(name if "are available" in str(error) else error)
    exact = CALLS["exact-square"]
    print(exact(exact.case(m=3000)).info.converged)
"""
    )
    assert result.stdout.splitlines() == [*QUADRATIC, "True"], result.stderr


@pytest.mark.slow
def test_a_cholesky_factor_of_order_16000_on_two_threads(rng):
    """One threaded LAPACK call of this size crashes some builds of OpenBLAS."""
    X, y = reference.make_data(rng, 16_000, 8)
    with rf.config_context(n_threads=2):
        model = rf.fit_exact(X, y, rf.Gaussian(), reg=1e-4, solver="cholesky")
    assert_allclose(model.predict(X) + 1.6 * model.weights, y, atol=1e-8)


@pytest.mark.slow
@each()
def test_no_call_keeps_objects_alive(call):
    case = call.case(m=8, n=2)

    def blocks_after(rounds):
        for _ in range(rounds):
            call(case)
        gc.collect()
        (getattr(sys, "_clear_internal_caches", None) or sys._clear_type_cache)()
        return sys.getallocatedblocks()

    # Caches fill at first, but a leak grows in every round.
    assert np.diff([blocks_after(6) for _ in range(4)]).min() < 6


def test_small_calls_leak_nothing():
    """A leak of the smallest allocation in any one of the calls would take 400 kB."""
    result = python(
        """
import gc, resource, sys, numpy as np, rkhs_fast as rf
X, kernel = np.arange(6.0).reshape(3, 2), rf.Matern()
model, w = rf.KernelModel(kernel, X, X), X[:, 0].copy()
calls = [
    lambda: rf.gram(kernel, X.copy()),
    lambda: rf.matvec(kernel, X.copy(), X.copy(), w.copy()),
    lambda: model.predict(X.copy()),
    lambda: model.predict_gradient(X.copy()),
]
def measure(rounds):
    for _ in range(rounds):
        for call in calls:
            call()
    gc.collect()
    pages = int(open("/proc/self/statm").read().split()[1])
    return np.array([pages * resource.getpagesize(), sys.getallocatedblocks()])
before = measure(1000)
print(*measure(25_000) - before)
"""
    )
    assert result.returncode == 0, result.stderr
    resident, objects = map(int, result.stdout.split())
    assert resident < 200_000
    assert objects < 1000
