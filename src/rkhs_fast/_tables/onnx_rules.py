"""The ONNX nodes that apply a table's rules, as `rules.apply_rules` does.

A column comes as text or as float64 numbers, with one cell in each row. Dates and durations are
numbers of seconds. A missing cell is NaN, or in text the empty string.
"""

from typing import Any, NamedTuple

import numpy as np

from .._model.onnx_graph import Graph
from .._runtime.arrays import FLOAT64
from .reading import FLAGS, MISSING_WORDS, OFFSET_STEP, as_float, zone_offsets
from .rules import DAY, WEEKDAY_SHIFT, Rule

#: A graph knows its zone's changes of clock until this many days after the last date of the fit.
_ZONE_DAYS = 20_000
#: onnxruntime makes these texts of the missing cells in an array of objects.
_MISSING_OBJECTS = "None", "nan", "<NA>"


class Input(NamedTuple):
    #: The column's label, for errors.
    name: Any
    #: The name of its value in the graph.
    value: str
    is_text: bool


def features_of(graph: Graph, rule: Rule, column: Input) -> list[str]:
    """The matrices that hold one column's features."""
    found = _from_values(graph, rule, column) if "median" in rule else []
    if "levels" in rule:
        places = (_places_of_texts if column.is_text else _places_of_numbers)(graph, rule, column)
        found.append(graph("Gather", rule["table"], graph.reshaped(places, -1), axis=0))
    return found


def filled(graph: Graph, values: str, medians: Any) -> str:
    return graph("Where", graph("Equal", values, values), values, medians)


def _from_values(graph: Graph, rule: Rule, column: Input) -> list[str]:
    values = column.value
    if column.is_text:
        if rule["kind"] in ("date", "duration"):
            raise ValueError(
                f"the column {column.name!r} holds {rule['kind']}s, which ONNX takes as seconds "
                "and not as text; declare its input as a DoubleTensorType"
            )
        spelt = dict.fromkeys([*MISSING_WORDS, *rule.get("words", ())], "NaN")
        spelt |= {text: str(number) for text, number in FLAGS.items()}
        places = _looked_up(graph, values, {text: at for at, text in enumerate(spelt)}, -1)
        others = graph("Gather", graph.constant([*spelt.values()], object), places)
        values = graph("Where", graph("Less", places, graph.constant(0, np.int64)), values, others)
        values = graph.cast(values, FLOAT64)
    missing = graph.cast(graph("Not", graph("Equal", values, values)), FLOAT64)
    if rule.get("zone"):
        values = graph("Add", values, _offsets(graph, rule, values))
    found = [values := filled(graph, values, rule["median"])]
    if rule["kind"] == "digits":
        found = [graph("Min", graph("Max", values, rule["range"][0]), rule["range"][1])]
    if rule["kind"] == "date":
        (first, last), time = rule["range"], _remainder(graph, values, DAY)
        day = graph("Add", graph("Div", graph("Sub", values, time), DAY), WEEKDAY_SHIFT)
        clipped = graph("Min", graph("Max", graph("Div", values, DAY), first), last)
        found = [clipped, _remainder(graph, day, 7)]
        found += [graph("Div", time, DAY)] if "time of day" in rule["labels"] else []
    return found + [missing] * rule["gaps"]


def _remainder(graph: Graph, values: str, divisor: float) -> str:
    """Python's remainder, which unlike ONNX's is never negative."""
    rest = graph("Mod", values, divisor, fmod=1)
    return graph("Where", graph("Less", rest, 0), graph("Add", rest, divisor), rest)


def _offsets(graph: Graph, rule: Rule, instants: str) -> str:
    """`zone_offsets`, as a sum over the changes of clock before each instant."""
    first, last = np.floor(rule["range"])
    days = DAY * np.arange(min(first - 1, 0), last + _ZONE_DAYS)
    daily = zone_offsets(days, rule["zone"])
    changing = days[np.flatnonzero(np.diff(daily)), None] + np.r_[: DAY + 1 : OFFSET_STEP]
    times = np.append(days[0], changing)
    jumps = np.diff(zone_offsets(times, rule["zone"]), prepend=0)
    times[0], kept = -np.inf, np.append(0, 1 + np.flatnonzero(jumps[1:]))
    passed = graph.cast(graph("GreaterOrEqual", instants, times[None, kept]), FLOAT64)
    return graph("MatMul", passed, jumps[kept, None])


def _places_of_texts(graph: Graph, rule: Rule, column: Input) -> str:
    places = {level: place for place, level in enumerate(rule["levels"])}
    gaps = dict.fromkeys(_MISSING_OBJECTS, places[""]) if "" in places else {}
    return _looked_up(graph, column.value, gaps | places, len(places))


def _places_of_numbers(graph: Graph, rule: Rule, column: Input) -> str:
    levels = rule["levels"]  # a missing cell is looked up as infinity
    numbers = np.array([*(as_float(level or "inf") for level in levels), np.nan])
    if not np.isfinite(numbers).any():
        raise ValueError(
            f"the column {column.name!r} holds text; declare its input as a StringTensorType"
        )
    # A number that is no level matches none of them, and then the last place scores highest.
    matches = graph("Equal", filled(graph, column.value, np.inf), numbers)
    scores = graph("Add", graph.cast(matches, FLOAT64), np.append(np.zeros(len(levels)), 0.5))
    return graph("ArgMax", scores, axis=1)


def _looked_up(graph: Graph, texts: str, table: dict[str, int], default: int) -> str:
    entries = {"keys_strings": list(table), "values_int64s": list(table.values())}
    return graph("LabelEncoder", texts, domain="ai.onnx.ml", default_int64=default, **entries)
