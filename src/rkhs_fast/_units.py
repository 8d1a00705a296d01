"""The former names of two modules, which pickles of version 0.1 hold."""

import sys

from ._weights import basis, spectrum

sys.modules[f"{__name__}.basis"] = basis
sys.modules[f"{__name__}.spectrum"] = spectrum
