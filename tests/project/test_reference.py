"""Every public function and method documents its parameters and its result, as numpydoc does."""

import dataclasses
import inspect

import pytest
import released
from numpydoc.docscrape import NumpyDocString


def public_callables():
    """The library's own functions, classes and methods, each under its first public name."""
    found = {}
    for name, value in released.public_names():
        if name.endswith("PairwiseKernel") or not callable(value):
            continue
        found.setdefault(value, name)
        for member in [*released.public(value), "__call__"] if inspect.isclass(value) else ():
            method = getattr(value, member, None)
            method = inspect.unwrap(getattr(method, "__func__", method))
            if inspect.isfunction(method) and method.__module__.startswith("rkhs_fast"):
                found.setdefault(method, f"{name}.{member}")
    return {name: value for value, name in found.items()}


CALLABLES = public_callables()


def documented(doc, *sections):
    entries = [entry.name for section in sections for entry in doc[section]]
    return {name.strip(" *\\") for entry in entries for name in entry.split(",")}


def faults(value):
    doc = NumpyDocString(inspect.getdoc(value) or "")
    if not "".join(doc["Summary"]):
        yield "it has no summary"
    if inspect.isclass(value) and (
        issubclass(value, Exception) or value in released.NO_CONSTRUCTOR
    ):
        return
    signature = inspect.signature(value)
    taken, named = set(signature.parameters) - {"self", "cls"}, documented(doc, "Parameters")
    yield from (f"it takes no {name}" for name in sorted(named - taken))
    if dataclasses.is_dataclass(value):  # a record of results describes its fields as attributes
        for base in value.__mro__:
            named |= documented(NumpyDocString(base.__doc__ or ""), "Attributes")
    yield from (f"{name} is not among its Parameters" for name in sorted(taken - named))
    returns = not inspect.isclass(value) and signature.return_annotation is not None
    if returns and not (doc["Returns"] or doc["Yields"]):
        yield "it has no Returns"


@pytest.mark.parametrize("name", CALLABLES)
def test_parameters_and_returns(name):
    assert list(faults(CALLABLES[name])) == []


def test_a_docstring_without_them_is_caught():
    def function(x):
        """Does something."""

    assert list(faults(function)) == ["x is not among its Parameters", "it has no Returns"]
