"""Keeps `with_outputs` fast on a compiled template, with graphs that return the outputs too."""

from typing import Any

import tensorflow as tf

from .._compat.keras import keras_state
from .._compat.tf import tf_graphs
from .._compat.tf.tf_tracing import PassesThrough
from .._compile.graphs import Graphs
from .._engine.call import running
from .._engine.run import WATCHER, run
from .._keras.freezing import graph_key
from .._keras.losses import KeepsLosses, LatestLosses, replace_latest
from .._state.store import Store
from .outputs import pick
from .recorder import Recorder, Several

_MOST_PATTERN_SETS = 16  # Further ones run the function.


class _NotTensors(PassesThrough):
    """An output is an object that a graph would convert, or cannot return."""


class _GraphsWithOutputs(Graphs):
    """A template's graphs for one set of patterns."""

    def __init__(self, template: Any, patterns: tuple[str, ...]) -> None:
        super().__init__(template, template._uses_xla)

        def body(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            result = run(template, template.func, args, kwargs, Several(KeepsLosses(), recorder := Recorder()))
            outputs = pick(recorder.root, patterns)
            if not all(isinstance(leaf, tf.Tensor) or leaf is None for leaf in tf.nest.flatten(outputs)):
                raise _NotTensors("with_outputs runs the function instead")
            return (result, outputs), *template._store.part(LatestLosses).terms()

        self._body = body


class _ByPatterns(dict[tuple[int, tuple[str, ...]], _GraphsWithOutputs | None]):
    """The graphs by the id of the template's function and the patterns. None where there can be none."""

    def __init__(self, store: Store) -> None:
        super().__init__()


def call_in_a_graph(template: Any, patterns: tuple[str, ...], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """`(result, outputs)`, or None if the function must run: a tape could take no gradient to a graph's output."""
    store, device = template._store, tf_graphs.plain_eager_device()
    if device is None or not (hasattr(template, "_uses_xla") and tf_graphs.nothing_records()):
        return None
    if running.call or keras_state.watch_layers(WATCHER) is not None:
        return None
    if not store.built:
        template.build(*args, **kwargs)
    known, key = store.part(_ByPatterns), (id(template.func), patterns)
    if key not in known and len(known) < _MOST_PATTERN_SETS:
        known[key] = _GraphsWithOutputs(template, patterns)
    try:
        returned = (graphs := known.get(key)) and graphs.call((graph_key(store), ()), device, args, kwargs)
    except _NotTensors:
        returned = known[key] = None
    if returned and store.plugins:
        replace_latest(store, tuple(returned[1:]))
    return returned and returned[0]
