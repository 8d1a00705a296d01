from importlib import metadata
from importlib.machinery import EXTENSION_SUFFIXES

import pytest


def test_the_wheel_holds_what_it_should_and_no_more():
    # A file without a hash was made by the installer.
    files = [f for f in metadata.files("rkhs_fast") if f.hash]
    package = {f.as_posix() for f in files if f.parts[0] == "rkhs_fast"}
    if not package:
        pytest.skip("an editable install has no list of the package's files")
    compiled = {name for name in package if name.endswith(tuple(EXTENSION_SUFFIXES))}
    stubs = {name.partition(".")[0] + ".pyi" for name in compiled}
    others = {name for name in package - compiled if not name.endswith(".py")}
    assert others == {"rkhs_fast/py.typed", "rkhs_fast/cython_api.pxd", *stubs}
    assert "LICENSE" in {f.name for f in files}
