"""Sphinx's settings. The API pages document the installed package."""

from importlib import metadata

project = "rkhs_fast"
author = "the rkhs_fast developers"
copyright = f"2026, {author}"
release = version = metadata.version("rkhs_fast")

extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
exclude_patterns = ["_build"]

myst_enable_extensions = ["dollarmath"]
myst_heading_anchors = 3

autodoc_default_options = {"members": True}
autodoc_mock_imports = ["torch"]  # a mock of JAX would not take our primitives' rules
autodoc_member_order = "bysource"
autodoc_typehints = "none"  # the docstrings give shapes, which say more
napoleon_google_docstring = False
napoleon_use_ivar = True  # a dataclass's field would otherwise be described twice
default_role = "literal"


def _from_sklearn(app, what, name, member, skip, options):
    """Skip the methods that scikit-learn adds, whose docstrings link into its own manual."""
    return skip or str(getattr(member, "__module__", "")).startswith("sklearn.")


def setup(app):
    app.connect("autodoc-skip-member", _from_sklearn)
