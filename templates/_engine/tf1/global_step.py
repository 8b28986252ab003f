"""The process has one global step. A template that uses it lists it, whichever code made it, and so restores it."""

from typing import Any

from ..._compat.tf import tf_graphs
from ..._compat.tf1 import v1_stores
from ..._state.entries import VariableEntry
from ..call import Call, Mode, running


def watch(call: Call) -> None:
    """For a first call. In a v1 graph a `Saver` has the step in any case."""
    if not call.store.graph:
        v1_stores.watch_global_step(tf_graphs.default_graph(), _list)


def _list(step: Any) -> None:
    call = running.call
    if call is None or not call.is_first or call.store.graph or call.mode is Mode.SCRATCH:
        return
    with call.store.lock:
        if "global_step" not in call.store.paths and all(
            entry.value is not step for _, entry in call.store.variables()
        ):
            path, where = call.store.take_path("global_step"), "the line that made the global step"
            call.store.add(VariableEntry(value=step, where=where, path=path, is_kept=True, came_with=path))
