"""Code and pickles made for the first release keep working. The interface may only grow."""

import json
import pickle
from pathlib import Path

import numpy as np
import pytest
import released
from numpy.testing import assert_allclose
from sklearn.base import clone

V1 = Path(__file__).parent / "fixtures" / "v1"
API, ATTRIBUTES, RESULTS = (
    json.loads((V1 / f"{name}.json").read_text()) for name in ("api", "attributes", "objects")
)
PICKLES = pickle.loads((V1 / "objects.pickle").read_bytes())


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


def test_names_and_signatures():
    api = released.describe()
    faults = [f"{name} is gone" for name in API if name not in api]
    for name in API.keys() & api.keys():
        old, new = API[name], api[name]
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
    now = released.attributes()
    assert [(name, a) for name, old in ATTRIBUTES.items() for a in old if a not in now[name]] == []


@pytest.mark.parametrize("name", RESULTS)
def test_pickles_open_and_give_what_they_gave(name):
    it = pickle.loads(PICKLES[name])
    assert set(ATTRIBUTES[name]) <= set(released.data_of(it))
    for expression, expected in RESULTS[name].items():
        found = released.evaluate(expression, it)
        if np.asarray(expected).dtype.kind == "f":
            assert_allclose(found, expected, 1e-7, 1e-9, err_msg=expression)
            assert np.shape(found) == np.shape(expected), expression
        else:
            assert found == expected, expression
    if hasattr(it, "get_params"):  # which needs every parameter, those added since too
        assert repr(clone(it)) == repr(it)
