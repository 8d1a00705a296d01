"""Shrink a fitted SVC to 64 units, and prove how far its decision function can have moved."""

import numpy as np
from sklearn.datasets import make_moons
from sklearn.svm import SVC

import rkhs_fast as rf
from rkhs_fast.sklearn import from_estimator

X, labels = make_moons(4000, noise=0.3, random_state=0)
X_test, labels_test = make_moons(10000, noise=0.3, random_state=1)
svc = SVC(gamma=2.0).fit(X, labels)

full = from_estimator(svc)
small = rf.compress(full, 64)
print(f"{full.n_units} support vectors become {small.n_units} units")

# |f(x) - g(x)| <= |f - g| sqrt(K(x, x)), and a Gaussian has K(x, x) = 1. The intercepts are equal.
distance = small.rkhs_distance(full)
f, f_svc = small.predict(X_test), svc.decision_function(X_test)
print(f"the decision function moves by at most {distance:.2g}, at any point")
print(f"on the test rows it moves by at most   {np.abs(f - f_svc).max():.2g}")
assert np.abs(f - f_svc).max() <= distance

predicted = svc.classes_[(f > 0).astype(int)]
print(f"labels proved to be the SVC's, without running it: {np.mean(np.abs(f) > distance):.2%}")
print(f"accuracy: {np.mean(predicted == labels_test):.4f}", end=", ")
print(f"against {svc.score(X_test, labels_test):.4f} for the SVC")

# The model remembers the SVC's problem, whose labels are -1 and +1.
proof = rf.certify(small, X, np.where(labels == svc.classes_[1], 1, -1))
print(f"its objective, {proof.objective:.5f}, is within {proof.excess:.2g} of the least possible")
