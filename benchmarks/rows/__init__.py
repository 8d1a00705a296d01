"""The work that has a target, by topic. `peers.py` and the asv suites both run these rows."""

from . import backend, core, exact, guarantees, losses, units

GROUPS = {
    "core": core.ROWS,
    "exact": exact.ROWS,
    "units": units.ROWS,
    "losses": losses.ROWS,
    "guarantees": guarantees.ROWS,
    "backend": backend.ROWS,
}
ROWS = {name: row for rows in GROUPS.values() for name, row in rows.items()}
