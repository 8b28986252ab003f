"""Keeps `with_outputs` fast on a compiled template, with graphs that return the outputs too."""

import functools
from typing import Any

import tensorflow as tf

from .._compat.keras import keras_state
from .._compat.tf import tf_graphs
from .._compat.tf.tf_tracing import PassesThrough
from .._compile import tracing
from .._engine.call import running
from .._engine.run import WATCHER, run
from .._keras.freezing import graph_key
from .._keras.losses import KeepsLosses
from .outputs import pick
from .recorder import Recorder

_MOST_PATTERN_SETS = 16  # Further ones run the function.


class _NotTensors(PassesThrough):
    """An output is an object that a graph would convert, or cannot return."""


def _body_with_outputs(patterns: tuple[str, ...], template: Any) -> tracing.Body:
    def body(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        result = run(template, template.func, args, kwargs, KeepsLosses(), recorder := Recorder())
        outputs = pick(recorder.root, patterns)
        if not all(isinstance(leaf, tf.Tensor) or leaf is None for leaf in tf.nest.flatten(outputs)):
            raise _NotTensors("with_outputs runs the function instead")
        return tracing.outputs_of(template._store, (result, outputs))

    return body


class _HasGraphs(dict[tuple[str, ...], bool]):
    """For one template: whether a graph can return the outputs of each set of patterns."""


def call_in_a_graph(template: Any, patterns: tuple[str, ...], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """`(result, outputs)`, or None if the function must run: a tape could take no gradient to a graph's output."""
    store, device = template._store, tf_graphs.plain_eager_device()
    if device is None or not (hasattr(template, "_uses_xla") and tf_graphs.nothing_records()):
        return None
    if running.call or keras_state.watch_layers(WATCHER) is not None:
        return None
    has_graphs = store.part(_HasGraphs)
    if not has_graphs.setdefault(patterns, len(has_graphs) < _MOST_PATTERN_SETS):
        return None
    args, kwargs = template._fitted(args, kwargs)
    if not store.built:
        template.build(*args, **kwargs)
    graphs = template._graphs_for(patterns, functools.partial(_body_with_outputs, patterns))
    try:
        outputs = graphs.call((graph_key(store), ()), device, args, kwargs)
    except _NotTensors:
        outputs, has_graphs[patterns] = None, False
    return outputs and tracing.result_of(store, outputs)
