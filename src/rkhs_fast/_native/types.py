"""Names for the types that every layer passes around."""

from typing import Any, TypeAlias

from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]

#: A validated matrix with one point per row: an array of any real dtype and strides, or a
#: canonical CSR array. Take its length from ``shape``, and convert it a block at a time.
Points: TypeAlias = Any

#: A built-in kernel as the native code knows it: kind, offset and power.
Profile: TypeAlias = tuple[str, float, float]
