"""Keeps `with_outputs` fast on a compiled template, with graphs that return the outputs too."""

from typing import Any

import tensorflow as tf

from .._compat.tf import tf_graphs
from .._compat.tf.tf_tracing import PassesThrough
from .._compile import tracing
from .._engine.run import run
from .._keras.losses import KeepsLosses
from .outputs import pick
from .recorder import Recorder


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


class _WithoutGraphs(set[tuple[str, ...]]):
    """For one template: the sets of patterns whose outputs no graph can return."""


def call_in_a_graph(template: Any, patterns: tuple[str, ...], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """`(result, outputs)`, or None if the function must run: a tape could take no gradient to a graph's output."""
    refused = template._store.part(_WithoutGraphs)
    if patterns in refused or not (tf_graphs.nothing_records() and template._can_run_graphs()):
        return None
    try:
        return template._run_variant(patterns, _body_with_outputs, *template._fitted(args, kwargs))
    except _NotTensors:
        refused.add(patterns)
        return None
