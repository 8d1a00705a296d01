"""`show_config`, which reports the software and hardware that the library runs on."""

import platform
from importlib.metadata import version

from .._native import tiles
from .._runtime import config, memory
from .._runtime.blas_limit import libraries


def show_config() -> None:
    """Print the versions, vector instructions, BLAS libraries, threads and memory in use.

    The environment variable ``RKHS_FAST_SIMD``, read at import, overrides the instructions.
    """
    versions = ", ".join(f"{name} {version(name)}" for name in ("rkhs_fast", "numpy", "scipy"))
    print(f"versions: {versions}, Python {platform.python_version()}")
    print(f"SIMD: {tiles.selected()} (available: {', '.join(tiles.available())})")
    if not libraries():
        print("BLAS: its threads cannot be limited from here")
    for library in libraries():
        print(f"BLAS: {library.internal_api} {library.version} ({library.filepath})")
    print(f"threads: {config.n_threads()}")
    print(f"memory: {memory.available() / 1e9:.3g} GB available")
