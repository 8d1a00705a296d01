"""Other people's losses and frameworks, at 40000 rows and 1024 centres of 8 features; start-up."""

import os
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from functools import partial

import numpy as np

import rkhs_fast as rf

from ..inputs import size, synthetic
from ..measure import Race
from .base import Row, agreement, at_least, slowdown, speedup

SCALES = np.full(8, 2.0)
KERNEL = rf.Gaussian(SCALES)


def _poisson(f, y):
    mean = np.exp(f)
    return mean - y * f, mean - y, mean


@dataclass
class Custom(Row):
    """Poisson's loss as a Python function, against the built-in one."""

    call: str

    def setup(self):
        m = {"objective": 40000, "exact": 1024, "units": 8000}[self.call]
        self.X, y, self.Z, self.w = synthetic(size(m, 200), size(1024, 16), 8)
        self.y = np.random.default_rng(0).poisson(np.exp(y))
        self.losses = rf.losses.CustomLoss(_poisson), "poisson"
        self.objectives = {
            loss: rf.UnitObjective(self.X, self.y, KERNEL, reg=1e-4, loss=loss)
            for loss in self.losses
        }

    def value(self, loss):
        if self.call == "objective":
            return self.objectives[loss].value_and_grad(self.w, self.Z).value
        options = {"reg": 1e-4, "loss": loss, "intercept": True}
        if self.call == "exact":
            return rf.fit_exact(self.X, self.y, KERNEL, **options).info.objective
        options |= {"centers": self.Z, "callback": lambda state: state.n_iter == 3}
        return rf.fit_units(self.X, self.y, KERNEL, **options).info.objective

    def ours(self):
        return self.value(self.losses[0])

    def figures(self):
        race = Race(*(partial(self.value, loss) for loss in self.losses))
        yield agreement(*race.results, 1e-2 if self.call == "units" else 1e-10)
        yield slowdown("the built-in loss", *race.seconds(), 1.5)


@dataclass
class _Framework(Row):
    """The gradients of a product's sum of squares in X, Z, W and each length scale."""

    dtype: str

    def setup(self):
        X, _, Z, w = synthetic(size(40000, 200), size(1024, 32), 8)
        self.arrays = [a.astype(self.dtype) for a in (X, Z, w, KERNEL.parameters)]
        self.prepare()

    def figures(self):
        race = Race(self.ours, self.theirs)
        ours, theirs = (np.concatenate([np.ravel(g) for g in side]) for side in race.results)
        tolerance = 1e-9 if self.dtype == "float64" else 1e-2
        yield agreement(ours, theirs, tolerance * abs(theirs).max())
        yield speedup(self.peer, *race.seconds(), at_least(self.least))


def _written_out(exp, X, Z, w, logs):
    """The quickest plain form: one matrix product gives the exponents."""
    X, Z = X * exp(-logs), Z * exp(-logs)
    return exp(X @ Z.T - (X * X).sum(1)[:, None] / 2 - (Z * Z).sum(1) / 2) @ w


class Torch(_Framework):
    needs, peer, least = "torch", "eager PyTorch", 10

    def prepare(self):
        import torch

        from rkhs_fast.torch import matvec

        tensors = [torch.tensor(array, requires_grad=True) for array in self.arrays]

        def gradients(product):
            return torch.autograd.grad(product(*tensors).square().sum(), tensors)

        self._ours = partial(gradients, partial(matvec, KERNEL))
        self.theirs = partial(gradients, partial(self.product, torch.exp))
        self._ours(), self.theirs()  # which import and compile

    product = staticmethod(_written_out)

    def ours(self):
        return self._ours()


class Keops(Torch):
    needs, peer, least = "pykeops", "pykeops", 5

    def product(self, exp, X, Z, w, logs):
        os.environ.update(PYKEOPS_VERBOSE="0", KEOPS_VERBOSE="0")
        from pykeops.torch import LazyTensor

        x, z = LazyTensor((X * exp(-logs))[:, None]), LazyTensor((Z * exp(-logs))[None])
        return (-x.sqdist(z) / 2).exp() @ w


class Jax(_Framework):
    needs, peer, least = "jax", "jitted JAX", 4

    def prepare(self):
        import jax

        from rkhs_fast.jax import matvec

        jax.config.update("jax_enable_x64", True)
        arrays = jax.device_put(self.arrays)

        def gradients(product):
            compiled = jax.jit(jax.grad(lambda arrays: (product(*arrays) ** 2).sum()))
            return lambda: jax.block_until_ready(compiled(arrays))

        self._ours = gradients(partial(matvec, KERNEL))
        self.theirs = gradients(partial(_written_out, jax.numpy.exp))
        self._ours(), self.theirs()  # which compile

    def ours(self):
        return self._ours()


class StartUp(Row):
    """A new interpreter that loads a model and predicts one row."""

    def setup(self):
        _, _, Z, w = synthetic(1, 1024, 8)
        self.folder = tempfile.TemporaryDirectory()
        rf.KernelModel(KERNEL, Z, w).save(os.path.join(self.folder.name, "model.npz"))

    def python(self, code):
        subprocess.run([sys.executable, "-c", code], cwd=self.folder.name, check=True)

    def ours(self):
        self.python("import rkhs_fast as rf; rf.load('model.npz').predict([[0.0] * 8])")

    def figures(self):
        race = Race(self.ours, partial(self.python, "import numpy"))
        yield slowdown("import numpy", *race.seconds(), 3)


ROWS = {
    **{f"custom-{call}": Custom(call) for call in ("objective", "exact", "units")},
    **{
        f"{name}-{bits}": row(f"float{bits}")
        for name, row in (("torch", Torch), ("jax", Jax), ("torch-keops", Keops))
        for bits in (64, 32)
    },
    "start-up": StartUp(),
}
