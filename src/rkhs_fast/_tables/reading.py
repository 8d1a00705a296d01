"""Reads the columns of a frame, an array or a list of rows, each by its type.

A `Column` of text holds strings, with "" for a missing cell. Every other kind holds floats, with
NaN for a missing cell. Dates and durations are in seconds.
"""

import datetime
import decimal
import numbers
import re
from collections.abc import Sequence
from typing import Any, NamedTuple
from zoneinfo import ZoneInfo

import narwhals as nw
import narwhals.stable.v2 as stable
import numpy as np

from .._native.types import Array
from .._runtime import frames
from .._runtime.arrays import as_array, check_unmasked

#: In text that otherwise holds numbers, these stand for a missing cell.
MISSING_WORDS = "", "?", "-", "NA", "N/A", "n/a", "NaN", "nan", "null", "NULL", "None", "<NA>"
#: A zone's offset changes only at a multiple of this many seconds.
OFFSET_STEP = 900
_NUMBER = re.compile(
    r"\s*[-+]?((\d+\.?\d*|\.\d+)(e[-+]?\d+)?|inf|infinity)\s*", re.ASCII | re.IGNORECASE
)
#: Dask and CSV files make these texts of booleans.
FLAGS = {"True": 1, "False": 0, "true": 1, "false": 0, "TRUE": 1, "FALSE": 0}
_KINDS: dict[Any, str] = {
    (str, bytes): "text",
    (datetime.date, np.datetime64): "date",
    (datetime.timedelta, datetime.time, np.timedelta64): "duration",
    (numbers.Real, decimal.Decimal, np.bool_): "number",
}


class Column(NamedTuple):
    #: The column's label, or its place if it has none.
    name: Any
    #: "number", "date", "duration", "text", "category", or "empty" if every cell is missing.
    kind: str
    values: Array
    #: For dates with a zone, its name. The values are then instants, and otherwise a clock's time.
    zone: str | None = None
    #: For an ordered category, its levels in their order.
    order: Sequence[str] = ()

    @property
    def is_text(self) -> bool:
        return self.kind in ("text", "category")

    def error(self, fault: str) -> ValueError:
        return ValueError(f"X's column {self.name!r} {fault}")

    def texts(self) -> Array:
        """The cells as the names of levels."""
        if self.kind in ("date", "duration"):
            raise self.error(f"holds {self.kind}s, but held categories in the fit")
        return self.values if self.is_text else _texts(self.values.tolist(), np.isnan(self.values))

    def numbers(self, *, strict: bool = True) -> Array:
        """The cells as numbers. Other text is an error if `strict`, and otherwise missing."""
        if self.kind in ("date", "duration"):
            raise self.error(f"holds {self.kind}s, but held numbers in the fit")
        if not self.is_text:
            return self.values
        found = {text: as_float(text) for text in set(self.values)}
        if strict and (words := [t for t, v in found.items() if v != v and t not in MISSING_WORDS]):
            raise self.error(f"held numbers in the fit, but now holds {min(words)!r}")
        values = np.fromiter(map(found.__getitem__, self.values), float, len(self.values))
        return _finite(self._replace(kind="number", values=values)).values

    def dates(self) -> "Column":
        """The dates of a column of ISO 8601 text."""
        parse = {"": None} | {
            t: datetime.datetime.fromisoformat(t) for t in set(self.values) - {""}
        }
        return _from_objects(self.name, [parse[text] for text in self.values])

    def seconds(self, kind: str, zone: str | None) -> Array:
        """Durations, or the times on the clocks of a zone. Text is read as ISO 8601 dates."""
        column = self
        if self.is_text and kind == "date":
            try:
                column = self.dates()
            except ValueError as error:
                raise self.error(f"held dates in the fit, but now does not: {error}") from None
        if column.kind not in (kind, "empty"):
            raise self.error(f"held {kind}s in the fit, but now holds {column.kind} values")
        if column.zone is None:
            return column.values
        if zone is None:
            raise self.error("has a time zone, but had none in the fit; remove the zone")
        return column.values + zone_offsets(column.values, zone)


class Table(NamedTuple):
    columns: list[Column]

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.columns[0].values), len(self.columns)


def holds_numbers(X: Any) -> bool:
    """Whether X's type says that it converts to a matrix of numbers, some of which may be NaN."""
    if not frames.is_frame(X):
        return not isinstance(X, np.ndarray) or X.dtype.kind not in "OUSTMm"
    table = frames.as_narwhals(X, "X")  # of a Dask frame, this is its header
    return all(
        dtype.is_integer()
        or dtype.is_float()
        or (dtype == nw.Boolean and not table[name].null_count())
        for name, dtype in table.schema.items()
    )


def as_cells(X: Any, name: str = "X") -> Any:
    """A list of rows as an array, in which numbers stay numbers beside text. Else X as it is."""
    if not isinstance(X, list | tuple):
        return X
    array = as_array(X, name)
    return np.array(X, object) if array.dtype.kind in "US" else array


def read_table(X: Any, names: frames.Names = None) -> Table:
    """The columns of a frame or of a matrix. `names` label those of a matrix in any error."""
    if frames.is_frame(X):
        columns = [_from_series(each) for each in frames.as_narwhals(X, "X").iter_columns()]
    else:
        check_unmasked(X, "X")
        if (X := np.asarray(X)).ndim != 2:
            raise ValueError(f"X must be 2-D, got shape {X.shape}. Reshape your data.")
        labels = names if names and len(names) == X.shape[1] else range(X.shape[1])
        columns = list(map(_from_array, labels, X.T))
    if not columns:
        raise ValueError("X has no columns")
    return Table([_finite(column, place) for place, column in enumerate(columns)])


def missing_cells(values: Array) -> Array:
    """Which entries of a vector are None, NaN or the like."""
    if values.dtype.kind != "O":
        return np.asarray(values != values)
    # pandas' NA is neither equal nor unequal to itself.
    return np.array([v is None or str(v == v) in ("False", "<NA>") for v in values], bool)


def _finite(column: Column, place: int | None = None) -> Column:
    if column.is_text:
        return column if (column.values != "").any() else _empty(column.name, len(column.values))
    if (infinite := np.isinf(column.values)).any():
        row = int(infinite.argmax())
        cell = f"row {row}" if place is None else f"X[{row}, {place}]"
        raise column.error(
            f"must be finite, but {cell} is {'-' * int(column.values[row] < 0)}infinity"
        )
    return _empty(column.name, len(infinite)) if np.isnan(column.values).all() else column


def _empty(name: Any, m: int) -> Column:
    return Column(name, "empty", np.full(m, np.nan))


def _from_series(series: Any) -> Column:
    name, dtype = series.name, series.dtype

    def floats(numbers: Any) -> Array:
        return np.asarray(numbers.cast(nw.Float64).to_numpy(), np.float64)

    def integers(numbers: Any) -> Array:  # Arrow refuses to round a large one, and NumPy does not
        return np.asarray(numbers.to_numpy(), np.float64)

    if dtype in (nw.Categorical, nw.Enum):
        levels = []
        if hasattr(getattr(series.to_native(), "dtype", None), "pyarrow_dtype"):
            series = nw.from_native(series.to_frame().to_arrow()).get_column(str(name))
        if nw.is_ordered_categorical(series):  # only the stable interface lists Arrow's levels
            levels = (
                stable.from_native(series.to_native(), series_only=True)
                .cat.get_categories()
                .to_list()
            )
        texts = _texts(series.to_list(), series.is_null().to_numpy())
        return Column(name, "category", texts, order=[as_text(level) for level in levels])
    if dtype in (nw.Datetime, nw.Date):
        series = series.cast(nw.Datetime("us")) if dtype == nw.Date else series
        zone = getattr(dtype, "time_zone", None)
        return Column(
            name, "date", integers(series.dt.timestamp("us")) / 1e6, zone and _known(zone)
        )
    if dtype == nw.Duration:
        return Column(name, "duration", integers(series.dt.total_microseconds()) / 1e6)
    if dtype.is_float() or dtype == nw.Boolean:
        return Column(name, "number", floats(series))
    if dtype.is_integer():
        return Column(name, "number", integers(series))
    return _from_objects(name, series.to_list())


def _from_array(name: Any, values: Array) -> Column:
    if values.dtype.kind in "fiub":
        return Column(name, "number", values.astype(np.float64))
    if values.dtype.kind in "Mm":
        kind, second = "date" if values.dtype.kind == "M" else "duration", np.timedelta64(1, "s")
        return Column(
            name, kind, (values - np.datetime64(0, "s") if kind == "date" else values) / second
        )
    return _from_objects(name, values.tolist())


def _from_objects(name: Any, cells: list[Any]) -> Column:
    types = set(map(type, cells))
    if types <= {str}:
        return Column(name, "text", np.array(cells, object))
    missing = missing_cells(values := np.fromiter(cells, object, len(cells)))
    kinds = {_kind_of(each): each.__name__ for each in set(map(type, values[~missing]))}
    if None in kinds:
        raise TypeError(
            f"X's column {name!r} holds a {kinds[None]}, but in each cell the argument must be a "
            "string, a date, a duration or a real number"
        )
    if len(kinds) > 1:
        mixture = " and ".join(sorted(kinds.values()))
        raise ValueError(f"X's column {name!r} mixes {mixture}; convert it to one type")
    if (kind := next(iter(kinds), None) or "empty") == "text":
        return Column(name, kind, _texts(cells, missing))
    found, zones = np.full(len(cells), np.nan), set[str | None]()
    if kind == "date":
        rules = (getattr(value, "tzinfo", None) for value in values[~missing])
        zones = {None if each is None else getattr(each, "key", "UTC") for each in rules}
    if None in zones and len(zones) > 1:
        raise ValueError(f"X's column {name!r} mixes dates with and without a time zone")
    found[~missing] = list(map(float if kind == "number" else _as_seconds, values[~missing]))
    return Column(name, kind, found, "UTC" if len(zones) > 1 else next(iter(zones), None))


def _kind_of(cls: type) -> str | None:
    return next((kind for types, kind in _KINDS.items() if issubclass(cls, types)), None)


def _as_seconds(value: Any) -> float:
    match value:
        case np.datetime64() | np.timedelta64():
            return float(_from_array(None, np.array([value])).values[0])
        case datetime.datetime():
            return value.replace(tzinfo=value.tzinfo or datetime.UTC).timestamp()
        case datetime.date():
            return (value - datetime.date(1970, 1, 1)).total_seconds()
        case datetime.time():
            return 3600 * value.hour + 60 * value.minute + value.second + value.microsecond / 1e6
    return float(value.total_seconds())


def as_float(text: str) -> float:
    """The number that the text spells, or NaN."""
    return float(text) if _NUMBER.fullmatch(text) else float(FLAGS.get(text, np.nan))


def as_text(value: Any) -> str:
    """A level's name. It is the same for 3, 3.0 and "3", and for True and 1."""
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace")
    if isinstance(value, numbers.Real | np.bool_) and float(value).is_integer():
        return str(int(value))  # type: ignore[arg-type]
    return str(value)


def _texts(cells: list[Any], missing: Array) -> Array:
    found, present = (
        np.full(len(cells), "", object),
        np.fromiter(cells, object, len(cells))[~missing],
    )
    names = {value: as_text(value) for value in set(present)}
    found[~missing] = np.fromiter(map(names.__getitem__, present), object, len(present))
    return found


def _known(zone: str) -> str:
    """The zone, or UTC for one that only the caller's own object defines."""
    try:
        _clocks(zone)
    except (KeyError, ValueError):
        return "UTC"
    return zone


def _clocks(zone: str) -> datetime.tzinfo | None:
    if zone.removeprefix("UTC").startswith(("+", "-")):
        return datetime.datetime.strptime(zone.removeprefix("UTC"), "%z").tzinfo
    return ZoneInfo(zone)


def zone_offsets(instants: Array, zone: str) -> Array:
    """The seconds by which a zone's clocks are ahead of UTC at these instants."""
    rules = _clocks(zone)
    steps, place = np.unique(np.nan_to_num(instants) // OFFSET_STEP, return_inverse=True)
    start = datetime.datetime.fromtimestamp(0, datetime.UTC)
    moments = (start + datetime.timedelta(seconds=step * OFFSET_STEP) for step in steps)
    offsets = [moment.astimezone(rules).utcoffset() or datetime.timedelta() for moment in moments]
    return np.array([offset.total_seconds() for offset in offsets])[place]
