"""The work that has a target, by topic. `peers.py` and the asv suites both run these rows."""

from . import (
    backend,
    core,
    defaults,
    estimators,
    exact,
    gp,
    guarantees,
    interpolation,
    learned,
    local,
    losses,
    nested,
    overhead,
    tables,
    units,
)

GROUPS = {
    "core": core.ROWS,
    "nested": nested.ROWS,
    "exact": exact.ROWS,
    "gp": gp.ROWS,
    "interpolation": interpolation.ROWS,
    "units": units.ROWS,
    "local": local.ROWS,
    "tables": tables.ROWS,
    "learned": learned.ROWS,
    "losses": losses.ROWS,
    "guarantees": guarantees.ROWS,
    "backend": backend.ROWS,
    "overhead": overhead.ROWS,
    "estimators": estimators.ROWS,
    "defaults": defaults.ROWS,
}
ROWS = {name: row for rows in GROUPS.values() for name, row in rows.items()}
