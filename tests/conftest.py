import os
import runpy
from pathlib import Path

import hypothesis
import numpy as np
import pytest

from rkhs_fast._native import tiles

hypothesis.settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, max_examples=40
)
hypothesis.settings.load_profile("seeded")


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture(scope="session")
def dataset():
    """``dataset(name)`` gives X, y, X_test, y_test on the standard split."""
    if not os.environ.get("RKHS_FAST_DATA"):
        pytest.skip("RKHS_FAST_DATA does not name a folder of data sets")
    return runpy.run_path(str(Path(__file__).parents[1] / "benchmarks" / "datasets.py"))["load"]


@pytest.fixture(params=tiles.available())
def simd(request):
    """Run the test once under each instruction set that this CPU has."""
    before = tiles.selected()
    tiles.select(request.param)
    yield request.param
    tiles.select(before)
