"""The rule by which each column of a table becomes features, and how the rules are learned.

A rule is a dict, because files and pickles hold it. It has some of these keys:

- "kind": "number", "date", "duration" or "category"; "digits" for text that may be a number or a
  code, and so is read as both; or "ignored".
- "labels": what each of the column's features is. The column's own value has "".
- "median": what stands in for a missing value. "gaps": whether a feature marks such cells.
- "zone", "range": for dates, the zone whose clocks are read, and the days to which they are
clipped.
- "words", "range": for numbers in text, the other texts that the fit met, and the numbers' ends.
- "levels", "table": a category's levels, and a row of features for each. A last row serves any
other.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeAlias

import numpy as np
from sklearn.preprocessing import OneHotEncoder, OrdinalEncoder

from .._linalg.statistics import quantiles
from .._native.types import Array
from .._runtime.arrays import distinct_rows
from .reading import MISSING_WORDS, Column, Table, as_float
from .target_means import TargetMeans

Rule: TypeAlias = dict[str, Any]

DAY = 86400
#: Day 0 was a Thursday, and the week starts on a Monday.
WEEKDAY_SHIFT = 3
#: Without targets, this many of the most common levels get an indicator each.
_MAX_INDICATORS = 32
#: With targets, a level gets one if it has this share of the rows.
_MIN_INDICATED_SHARE = 0.1
#: Text may be a measurement if its words are fewer than this share of its numbers.
_MAX_STRAY_SHARE = 0.1
_ISO_DATE = re.compile(r"\d{4}-\d\d-\d\d")
#: A column names its rows if it has a level of its own for more than this share of them.
_MIN_ID_SHARE = 0.9
#: It is free text if it has one for more than this share, and they average so many words.
_MIN_TEXT_SHARE = 0.5
_MIN_TEXT_WORDS = 3


def learn_rules(
    table: Table, y: Array | None, weight: Array | None, groups: Array | None
) -> tuple[list[Rule], Array]:
    """Each column's rule, and the features to train on. y is a matrix."""
    m = table.shape[0]
    p = np.full(m, 1 / m) if weight is None else weight / weight.sum()
    columns = list(map(_with_dates, table.columns))
    levels, coded = zip(*(_coded(column, p) for column in columns), strict=True)
    X, means = np.column_stack(coded), None
    # A copy of a row may repeat its id, so ids are counted among distinct rows.
    distinct = X[p > 0][distinct_rows((X if y is None else np.column_stack([X, y]))[p > 0])[0]]
    are_ids = list(map(_names_rows, columns, levels, distinct.T))
    rules = [_rule_for_values(c, p, is_id) for c, is_id in zip(columns, are_ids, strict=True)]
    values = [
        _from_values(rule, column) if "median" in rule else np.zeros((m, 0))
        for rule, column in zip(rules, columns, strict=True)
    ]
    categories = [at for at, c in enumerate(columns) if c.is_text and not are_ids[at]]
    if y is not None and categories:
        measured = [own[:, :1] for at, own in enumerate(values) if at not in categories]
        numbers = np.hstack([np.zeros((m, 0)), *measured])
        means = TargetMeans(numbers, X[:, categories], y, weight, groups)
    for at in categories:
        own, trained = _rule_for_levels(
            columns[at], levels[at], coded[at].astype(np.intp), p, means
        )
        if own["labels"]:
            kind, labels = "digits" if values[at].size else "category", rules[at]["labels"]
            rules[at] |= own | {"kind": kind, "labels": labels + own["labels"]}
            values[at] = np.hstack([values[at], trained])
    return rules, np.hstack(values)


def apply_rules(rules: list[Rule], table: Table, coder: Callable[[int, Array], Array]) -> Array:
    """The features of new rows. `coder` gives the codes of one column's texts."""
    features = [np.zeros((table.shape[0], 0))]
    for place, (rule, column) in enumerate(zip(rules, table.columns, strict=True)):
        if "median" in rule:
            features.append(_from_values(rule, column))
        if "levels" in rule:
            features.append(rule["table"][coder(place, _level_names(rule, column))])
    return np.hstack(features)


def level_coder(levels: list[str]) -> Callable[[Array], Array]:
    """A function that gives each text's place among the levels, or -1."""
    encoder = OrdinalEncoder(handle_unknown="use_encoded_value", unknown_value=-1, dtype=np.intp)
    encoder.set_output(transform="default").fit(np.array(levels, object)[:, None])
    return lambda texts: encoder.transform(texts[:, None])[:, 0] if len(texts) else np.zeros(0, int)


def _level_names(rule: Rule, column: Column) -> Array:
    """The column's texts, spelt as in the fit. So 7, "7.0" and "007" are one level."""
    texts = column.texts()
    levels, spellings = set(rule["levels"]), defaultdict[float, list[str]](list)
    strangers = set(texts) - levels if column.is_text else set(texts)
    for level in levels if strangers else ():
        if (number := as_float(level)) == number:
            spellings[number].append(level)
    spelt = {}
    for text in strangers:
        if len(alike := spellings.get(as_float(text), [])) == 1:
            spelt[text] = alike[0]
        elif alike and not column.is_text:
            raise column.error(
                f"has the levels {sorted(alike)[:2]}, which are one number; pass it as text"
            )
    return np.array([spelt.get(text, text) for text in texts], object) if spelt else texts


def _with_dates(column: Column) -> Column:
    """Text that is all ISO 8601 dates, as CSV files and Dask give them, becomes dates."""
    if column.kind == "text" and all(not t or _ISO_DATE.match(t) for t in column.values):
        with suppress(ValueError):
            return column.dates()
    return column


def _coded(column: Column, p: Array) -> tuple[list[str], Array]:
    """The sorted levels that have weight or a rank, and the column as finite numbers."""
    if not column.is_text:
        return [], np.nan_to_num(column.values, nan=-np.pi)
    levels = sorted({*column.values[p > 0], *column.order})
    return levels, level_coder(levels)(column.values)


def _names_rows(column: Column, levels: list[str], codes: Array) -> bool:
    """Whether the column holds ids or free text, whose levels seldom come again."""
    if column.order or not column.is_text:
        return False
    codes = codes[codes > 0] if levels[0] == "" else codes
    # A few levels that come many times are no ids, even if each always has the same row.
    share = len(np.unique(codes)) / max(
        len(codes), min((column.values != "").sum(), _MAX_INDICATORS)
    )
    if share <= _MIN_TEXT_SHARE:
        return False
    words = float(np.mean([len(each.split()) for each in levels]))
    return share > _MIN_ID_SHARE or words >= _MIN_TEXT_WORDS


def _rule_for_values(column: Column, p: Array, is_id: bool) -> Rule:
    rule: Rule = {"kind": "ignored", "labels": []}
    if column.kind in ("date", "duration"):
        values = column.seconds(column.kind, column.zone)
    elif column.kind == "category":
        return rule
    else:
        if column.is_text and (words := _stray_words(column, is_id)) is None:
            return rule
        values = column.numbers(strict=False)
    if not (known := ~np.isnan(values) & (p > 0)).any():
        return rule
    rule = {"kind": column.kind if column.kind in ("date", "duration") else "number"}
    rule["median"] = float(quantiles(values[known, None], p[known], 0.5)[0])
    rule["gaps"] = bool((p[~known] > 0).any())
    rule["labels"] = [{"number": "", "text": "number", "date": "days"}.get(column.kind, "seconds")]
    if column.is_text:
        rule |= {"words": words, "range": [float(values[known].min()), float(values[known].max())]}
    if column.kind == "date":
        days = values[known] / DAY
        rule |= {"zone": column.zone, "range": [float(days.min()), float(days.max())]}
        rule["labels"] += ["weekday"] + ["time of day"] * bool(np.ptp(values[known] % DAY))
    rule["labels"] += ["missing"] * rule["gaps"]
    return rule


def _stray_words(column: Column, is_id: bool) -> list[str] | None:
    """The few texts that are not numbers, or None unless the column may be a measurement."""
    counts = Counter(column.values)
    numbers = {text: value for text in counts if (value := as_float(text)) == value}
    words = sorted(counts.keys() - numbers.keys() - set(MISSING_WORDS))
    if sum(counts[t] for t in words) >= _MAX_STRAY_SHARE * sum(counts[t] for t in numbers):
        return None
    if is_id and all(map(str.isdigit, numbers)):
        is_padded = any(text.startswith("0") and len(text) > 1 for text in numbers)
        if is_padded or np.ptp([*numbers.values()]) < 2 * len(numbers):  # a running number
            return None
    return words


def _from_values(rule: Rule, column: Column) -> Array:
    if rule["kind"] in ("date", "duration"):
        values = column.seconds(rule["kind"], rule.get("zone"))
    else:
        values = column.numbers(strict="words" not in rule)
        # A new code may be far from the old ones, and should not weaken the other columns' effects.
        values = values.clip(*rule["range"]) if rule["kind"] == "digits" else values
    missing = np.isnan(values)
    features = [values := np.where(missing, rule["median"], values)]
    if rule["kind"] == "date":
        # Far from every training row a kernel predicts a constant. So a later date is taken as the
        # last one, and the other columns keep their effects.
        features = [np.clip(values / DAY, *rule["range"]), (values // DAY + WEEKDAY_SHIFT) % 7]
        features += [values % DAY / DAY] * ("time of day" in rule["labels"])
    return np.column_stack(features + [missing] * rule["gaps"])


def _rule_for_levels(
    column: Column, levels: list[str], codes: Array, p: Array, means: TargetMeans | None
) -> tuple[Rule, Array]:
    """The rule, and the features of the training rows. A code of -1 is a row without weight."""
    count = len(levels)
    shares = np.bincount(codes[p > 0], p[p > 0], count)
    effects, own, names = np.zeros((count, 0)), np.zeros((len(codes), 0)), list[str]()
    if column.order:
        table, labels = _ranks(column, levels, shares)[:, None], ["rank"]
        marked = [0] * (levels[0] == "")
    else:
        if means is not None and count > 2:
            effects, own, names = means.of(codes.clip(0), count)
        table, labels = np.zeros((count, 0)), []
        least = 0 if means is None else _MIN_INDICATED_SHARE
        common = np.argsort(-shares, kind="stable")[:_MAX_INDICATORS]
        marked = [1] if count == 2 else sorted(common[shares[common] >= least].tolist())
    if marked:
        encoder = OneHotEncoder(categories=[marked], handle_unknown="ignore", sparse_output=False)
        indicators = encoder.set_output(transform="default").fit_transform(np.c_[:count])
        table = np.hstack([table, indicators])
        labels += [f"is {levels[at]}" if levels[at] else "missing" for at in marked]
    labels += names
    table = np.vstack([table, shares @ table])  # a new level is like the mean of the old
    whole = np.hstack([table, np.pad(effects, ((0, 1), (0, 0)))])
    return {"levels": levels, "table": whole, "labels": labels}, np.hstack([table[codes], own])


def _ranks(column: Column, levels: list[str], shares: Array) -> Array:
    """Each level's place in the column's order. A missing cell has the mean place."""
    places = {level: float(place) for place, level in enumerate(column.order)}
    ranks = np.array([places.get(level, np.nan) for level in levels])
    usual = np.nansum(shares * ranks) / max(shares[ranks == ranks].sum(), 1e-300)
    return np.asarray(np.nan_to_num(ranks, nan=usual))
