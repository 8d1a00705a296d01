"""Runs the Python blocks of the README and the manual, and the examples in docstrings."""

import ast
import doctest
import importlib.util
import pkgutil
import re
import textwrap
from pathlib import Path

import matplotlib.pyplot as plt
import pytest

import rkhs_fast

ROOT = Path(__file__).parents[2]
BLOCK = re.compile(r"^( *)```python *\n(.*?)^\1```", re.MULTILINE | re.DOTALL)


#: What the test extra may lack, and the words by which a module's name or a block shows the need.
OPTIONAL = {"torch": "torch", "jax": "jax", "onnx": r"onnx"}


def has(text):
    return all(importlib.util.find_spec(m) for m, word in OPTIONAL.items() if re.search(word, text))


def python_blocks(page):
    """Each block, padded so that a traceback gives the page's line numbers."""
    text = page.read_text(encoding="utf-8")
    return [
        "\n" * text.count("\n", 0, match.start(2)) + textwrap.dedent(match[2])
        for match in BLOCK.finditer(text)
    ]


def docstring_examples(module):
    if not module.__file__.endswith(".py"):
        return doctest.DocTestFinder().find(module)
    # From the source, because doctest's finder passes over a class with a public __module__.
    parser = doctest.DocTestParser()
    return [
        parser.get_doctest(
            ast.get_docstring(node) or "",
            vars(module),
            f"{module.__name__}.{getattr(node, 'name', '__doc__')}",
            module.__file__,
            getattr(node, "lineno", 0),
        )
        for node in ast.walk(ast.parse(Path(module.__file__).read_bytes()))
        if isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef)
    ]


PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
MODULES = [rkhs_fast] + [
    importlib.import_module(found.name)
    for found in pkgutil.walk_packages(rkhs_fast.__path__, "rkhs_fast.")
    if has(found.name)
]
DOCTESTS = [test for module in MODULES for test in docstring_examples(module) if test.examples]


@pytest.fixture(autouse=True)
def scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    plt.switch_backend("agg")
    yield
    plt.close("all")


def test_the_examples_are_found():
    assert len(python_blocks(ROOT / "docs" / "saving.md")) >= 2
    names = {test.name for test in DOCTESTS}
    assert {"KernelModel", "get_include"} <= {name.rpartition(".")[2] for name in names}


@pytest.mark.parametrize("page", list(filter(python_blocks, PAGES)), ids=lambda page: page.name)
def test_page(page):
    namespace = {"__name__": "__main__"}
    for block in filter(has, python_blocks(page)):
        exec(compile(block, str(page), "exec"), namespace)


@pytest.mark.parametrize("example", DOCTESTS, ids=lambda example: example.name)
def test_docstring(example):
    report = []
    runner = doctest.DocTestRunner(verbose=False, optionflags=doctest.ELLIPSIS)
    assert runner.run(example, out=report.append).failed == 0, "".join(report)
