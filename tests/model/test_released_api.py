"""Code, pickles and files made for a release keep working. The interface may only grow."""

import io
import json
import pickle
import zipfile
from pathlib import Path

import numpy as np
import pytest
import released
from numpy.testing import assert_allclose
from sklearn.base import clone

import rkhs_fast as rf
from rkhs_fast import sklearn

FIXTURES, VERSIONS = Path(__file__).parents[1] / "fixtures", ["v1", "v2"]
API, ATTRIBUTES, RESULTS = (
    {version: json.loads((FIXTURES / version / f"{name}.json").read_text()) for version in VERSIONS}
    for name in ("api", "attributes", "objects")
)
PICKLES = {v: pickle.loads((FIXTURES / v / "objects.pickle").read_bytes()) for v in VERSIONS}
with zipfile.ZipFile(FIXTURES / "v2" / "files.zip") as packed:
    FILES = {Path(name).stem: packed.read(name) for name in packed.namelist()}


def broken_calls(before, now):
    """The ways in which a call that suited the parameters `before` fails or changes `now`."""
    old, new = (
        {name: rest for name, *rest in (p.split(" ", 2) for p in side)} for side in (before, now)
    )
    for place, (name, (kind, *default)) in enumerate(old.items()):
        if name not in new:
            yield f"{name} is gone"
            continue
        new_kind, *new_default = new[name]
        if new_kind not in (kind, "POSITIONAL_OR_KEYWORD"):
            yield f"{name} has become {new_kind}"
        elif kind.startswith("POSITIONAL") and list(new).index(name) != place:
            yield f"{name} has moved"
        if default and default != new_default:
            yield f"{name} has lost its default"
    for name, (kind, *default) in new.items():
        if name not in old and not default and not kind.startswith("VAR"):
            yield f"{name} is new and has no default"


@pytest.mark.parametrize("version", VERSIONS)
def test_names_and_signatures(version):
    before, api = API[version], released.describe()
    absent = tuple(f"rkhs_fast{suffix}." for suffix in released.ABSENT)
    # Release 0.2 had a default for this parameter on the class itself. Each instance has its own.
    gone = {name for name in before.keys() - api if not name.endswith(".max_time")}
    faults = [f"{name} is gone" for name in gone if not name.startswith(absent)]
    for name in before.keys() & api.keys():
        old, new = before[name], api[name]
        lost = set(old.get("facts", ())) - set(new.get("facts", ()))
        faults += [f"{name}: no longer true: {fact}" for fact in lost]
        if "parameters" in old and "parameters" not in new:
            faults.append(f"{name} is no longer a function")
        elif "parameters" in old:
            faults += [f"{name}: {f}" for f in broken_calls(old["parameters"], new["parameters"])]
    assert not faults, "\n".join(sorted(faults))


@pytest.mark.parametrize(
    ("function", "faults"),
    [
        (lambda a, b=1, new=0, *, other=0, c=2, **more: 0, []),
        (lambda a=0, b=1, c=2: 0, []),
        (lambda a, b=1: 0, ["c is gone"]),
        (lambda z, b=1, *, c=2: 0, ["a is gone", "z is new and has no default"]),
        (lambda a, new=0, b=1, *, c=2: 0, ["b has moved"]),
        (lambda a, *, b=1, c=2: 0, ["b has become KEYWORD_ONLY"]),
        (lambda a, /, b=1, *, c=2: 0, ["a has become POSITIONAL_ONLY"]),
        (lambda a, b=3, *, c: 0, ["b has lost its default", "c has lost its default"]),
    ],
)
def test_growth_is_told_from_breakage(function, faults):
    before = released.parameters(lambda a, b=1, *, c=2: 0)
    assert list(broken_calls(before, released.parameters(function))) == faults


def test_attributes_of_new_objects():
    now, before = released.attributes(), [item for v in VERSIONS for item in ATTRIBUTES[v].items()]
    assert [(name, a) for name, old in before for a in old if a not in now[name]] == []


def assert_as_it_was(it, version, name):
    assert set(ATTRIBUTES[version][name]) <= set(released.data_of(it))
    for expression, expected in RESULTS[version][name].items():
        found = released.evaluate(expression, it)
        if np.asarray(expected).dtype.kind == "f":
            assert_allclose(found, expected, 1e-7, 1e-9, err_msg=expression)
            assert np.shape(found) == np.shape(expected), expression
        else:
            assert found == expected, expression
    if hasattr(it, "get_params"):  # which needs every parameter, those added since too
        assert repr(clone(it)) == repr(it)


def loaded(name):
    load = rf.load if name.startswith(("KernelModel", "GaussianProcess")) else sklearn.load
    return load(io.BytesIO(FILES[name]))


@pytest.mark.parametrize(("version", "name"), [(v, name) for v in VERSIONS for name in RESULTS[v]])
def test_pickles_open_and_give_what_they_gave(version, name):
    assert_as_it_was(pickle.loads(PICKLES[version][name]), version, name)


@pytest.mark.parametrize("name", FILES)
def test_files_open_and_give_what_they_gave(name):
    assert_as_it_was(loaded(name), "v2", name)


@pytest.mark.parametrize("name", [name for name in FILES if "GaussianProcess-units" in name])
def test_processes_of_few_units_learn_a_new_region(name):
    X, far = released.X, np.array([[30.0, -30.0]])
    for gp in (loaded(name), pickle.loads(PICKLES["v2"][name])):
        target, doubt = gp.predict(far) + gp.std(far), gp.std(far)
        more = gp.updated(far, target, noise=1e-4)
        assert (np.abs(more.predict(far) - target) < 0.01 * doubt).all()
        assert (more.std(far) < 0.05 * doubt).all()
        assert (np.abs(more.predict(X) - gp.predict(X)) < gp.std(X)).all()
