"""asv: time and memory of the main calls as the rows m, the units n and the features d grow.

`stated` holds the complexity that `exponents.py` compares the results with: for each size that
is swept, its exponents in time and in added memory.
"""

import io
import warnings
from functools import cache

import numpy as np

import rkhs_fast as rf
from rkhs_fast.sklearn import KernelClassifier, KernelRegressor

from .inputs import require, size, synthetic
from .measure import resident

REG = 1e-4
_TINY = (100, 20, 8)
_inputs = cache(synthetic)  # asv calls `setup` again before every sample


def _shapes(m, n=None, features=(64, 512)):
    """Shapes (m, n, d). m and n each grow tenfold to the size given; d grows at a tenth of m."""
    shares = size(np.geomspace(0.1, 1, 4), (0.1, 1))
    m, most = size(m, 200), size(n, 20) if n else 1
    shapes = [(round(share * m), most, 8) for share in shares]
    shapes += [(m, round(share * most), 8) for share in shares if n]
    shapes += [(m // 10, most, d) for d in size(features, features[:1])]
    return [list(dict.fromkeys(shapes))]


class _Sweep:
    param_names, timeout = ["m, n, d"], 300
    rounds, min_run_count, repeat = 1, 1, (1, 10, 0.3)

    def setup(self, shape):
        self.X, self.y, self.Z, self.w = _inputs(*shape)
        self.kernel = rf.Gaussian.from_gamma(1 / shape[2])

    def time_call(self, shape):
        self.call()

    def peakmem_call(self, shape):
        self.call()

    def track_added_memory(self, shape):
        """The peak, less the interpreter, the inputs and the code that a first call loads."""
        self.setup(_TINY)
        self.call()
        self.setup(shape)
        return resident(self.call)[1].extra

    track_added_memory.unit = "bytes"


class Gram(_Sweep):
    params, stated = _shapes(40000, 2000), {"m": (1, 1), "n": (1, 1)}

    def call(self):
        return rf.gram(self.kernel, self.X, self.Z)


class Matvec(_Sweep):
    params, stated = _shapes(100000, 2000), {"m": (1, 1), "n": (1, 1)}

    def call(self):
        return rf.matvec(self.kernel, self.X, self.Z, self.w)


class Predict(Matvec):
    def setup(self, shape):
        super().setup(shape)
        self.model = rf.KernelModel(self.kernel, self.Z, self.w)

    def call(self):
        return self.model.predict(self.X)


class Gradient(_Sweep):
    params, stated = _shapes(100000, 2000), {"m": (1, 0), "n": (1, 1)}

    def setup(self, shape):
        super().setup(shape)
        self.objective = rf.UnitObjective(self.X, self.y, self.kernel, reg=REG)

    def call(self):
        return self.objective.value_and_grad(self.w, self.Z)


class NestedMatvec(Matvec):
    params = _shapes(40000, 2000)

    def setup(self, shape):
        super().setup(shape)
        self.kernel = 2 * self.kernel + rf.Matern(3.0) * rf.Periodic().on([0])


class NestedVjp(NestedMatvec):
    def call(self):
        return rf.matvec_vjp(self.kernel, self.X, self.Z, self.w, self.y)


class CustomLossGradient(Gradient):
    def setup(self, shape):
        super().setup(shape)
        loss = rf.losses.CustomLoss(lambda f, y: (np.cosh(f - y), np.sinh(f - y), np.cosh(f - y)))
        self.objective = rf.UnitObjective(self.X, self.y, self.kernel, reg=REG, loss=loss)


class Torch(Matvec):
    """Forward and backward."""

    def setup(self, shape):
        require("torch")
        import torch

        from rkhs_fast.torch import matvec

        super().setup(shape)
        tensors = [torch.tensor(a, requires_grad=True) for a in (self.X, self.Z, self.w)]
        self.call = lambda: matvec(self.kernel, *tensors).sum().backward()


class Jax(Matvec):
    """Forward and backward, in float32."""

    def setup(self, shape):
        require("jax")
        import jax

        from rkhs_fast.jax import matvec

        super().setup(shape)
        arrays = jax.device_put([self.X, self.Z, self.w])
        gradients = jax.jit(jax.grad(lambda arrays: matvec(self.kernel, *arrays).sum()))
        self.call = lambda: jax.block_until_ready(gradients(arrays))
        self.call()  # which compiles


class SaveAndLoad(Predict):
    """An exact model of m rows."""

    params, stated = _shapes(500000, features=(64,)), {"m": (1, 1)}

    def call(self):
        rf.KernelModel(self.kernel, self.X, self.y).save(file := io.BytesIO())
        return rf.load(io.BytesIO(file.getvalue()))


class Onnx(SaveAndLoad):
    def setup(self, shape):
        require("onnx")
        super().setup(shape)

    def call(self):
        return rf.KernelModel(self.kernel, self.X, self.y).to_onnx()


class Cholesky(_Sweep):
    params, stated = _shapes(8000), {"m": (3, 2)}

    def call(self):
        return rf.fit_exact(self.X, self.y, self.kernel, reg=REG, solver="cholesky")


class ConjugateGradients(_Sweep):
    """Memory is m times the preconditioner's rank, which itself grows with m."""

    params, stated = _shapes(15000), {"m": (2, 2)}

    def call(self):
        return rf.fit_exact(self.X, self.y, self.kernel, reg=REG, solver="cg", tol=1e-6)


class Hinge(_Sweep):
    params, stated = _shapes(20000), {"m": (2, 2)}

    def call(self):
        signs = np.where(self.y > 0, 1.0, -1.0)
        return rf.fit_exact(self.X, signs, self.kernel, reg=REG, loss="hinge", intercept=True)


class Path(_Sweep):
    params, stated = _shapes(2500), {"m": (3, 2)}

    def call(self):
        return rf.reg_path(self.X, self.y, self.kernel, np.logspace(-8, -1, 30))


class Likelihood(_Sweep):
    params, stated = _shapes(5000), {"m": (3, 2)}

    def factorize(self):
        d = self.X.shape[1]
        return rf.factorize(self.X, 1.0 * rf.Matern(np.full(d, d**0.5), nu=2.5), noise=0.05)

    def call(self):
        return self.factorize().log_likelihood_and_grad(self.y)


class Extension(Likelihood):
    """One more row."""

    params, stated = _shapes(5000), {"m": (2, 1)}

    def setup(self, shape):
        super().setup(shape)
        self.factor = self.factorize()

    def call(self):
        return self.factor.extended(self.Z)


class Variance(Extension):
    """Of 2000 rows."""

    def call(self):
        return self.factor.variance(np.repeat(self.Z, size(2000, 20), axis=0))


class Variational(_Sweep):
    """Five iterations of a Gaussian process with n units."""

    params, stated = _shapes(40000, 300, (32,)), {"m": (1, 0), "n": (2, 2)}

    def call(self):
        with warnings.catch_warnings(action="ignore", category=rf.ConvergenceWarning):
            return rf.fit_gp(self.X, self.y, n_units=len(self.Z), max_iter=5)


class FixedCenters(_Sweep):
    params, stated = _shapes(200000, 1000, (64,)), {"m": (1, 0), "n": (2, 2)}

    def call(self):
        return rf.fit_units(
            self.X, self.y, self.kernel, reg=REG, centers=self.Z, move_centers=False
        )


class MovingCenters(_Sweep):
    """Ten iterations."""

    params, stated = _shapes(40000, 400), {"m": (1, 0), "n": (2, 2)}

    def call(self):
        with warnings.catch_warnings(action="ignore", category=rf.ConvergenceWarning):
            return rf.fit_units(self.X, self.y, self.kernel, reg=REG, centers=self.Z, max_iter=10)


class LearnedMatrix(_Sweep):
    """Ten iterations. J'J has (n d)^2 entries."""

    params, stated = _shapes(40000, 200, (32,)), {"m": (1, 0), "n": (3, 2)}

    def call(self):
        options = {"centers": self.Z, "learn_scale": "matrix", "max_iter": 10}
        with warnings.catch_warnings(action="ignore", category=rf.ConvergenceWarning):
            return rf.fit_units(self.X, self.y, self.kernel, reg=REG, **options)


class Poisson(_Sweep):
    params, stated = _shapes(40000, 500), {"m": (1, 0), "n": (2, 2)}

    def call(self):
        options = {"centers": self.Z, "move_centers": False, "loss": "poisson"}
        return rf.fit_units(self.X, np.exp(self.y).round(), self.kernel, reg=REG, **options)


class Tune(_Sweep):
    """Its sample is capped, so the bounds hold only up to the cap."""

    params, stated = _shapes(20000, features=(32,)), {"m": (1, 1)}

    def call(self):
        return rf.tune(self.X, self.y)


class Regressor(_Sweep):
    """With no arguments: the search, and then an exact fit."""

    params, stated = _shapes(5000, features=(32,)), {"m": (3, 2)}

    def call(self):
        return KernelRegressor().fit(self.X, self.y)


class Classifier(Regressor):
    def call(self):
        return KernelClassifier().fit(self.X, self.y > 0).predict_proba(self.X)


class Certify(Predict):
    """One product with K. Memory is m times the rank of a factor, which grows with m."""

    params, stated = _shapes(30000), {"m": (2, 2)}

    def call(self):
        return rf.certify(self.model, self.X, self.y, reg=REG, effort="low")
