"""Makes `tf.function`s of a template. Keras's masks and losses go into and out of their graphs as tensors."""

from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from .._compat.keras import keras_calls
from .._compat.tf.tf_tracing import unconverted
from .._engine.run import run
from .._keras.losses import KeepsLosses, LatestLosses, replace_latest
from .._state.store import HasStore, Store
from . import nests

# Calls a template with arguments and keyword arguments, in a trace.
Body = Callable[[tuple[Any, ...], dict[str, Any]], Any]


def body_of(template: HasStore) -> Body:
    return lambda args, kwargs: outputs_of(template._store, run(template, template._func, args, kwargs, KeepsLosses()))


def outputs_of(store: Store, result: Any) -> tuple[Any, ...]:
    """What a graph returns: the result, and if there are any, its masks and the losses that layers added."""
    masks, losses = masks_of(result), store.part(LatestLosses, store.name).terms()
    return (result, masks, losses) if masks or losses else (result,)


def result_of(store: Store, outputs: tuple[Any, ...]) -> Any:
    """Undoes `outputs_of` after a run."""
    if store.plugins:
        replace_latest(store, tuple(outputs[2]) if len(outputs) > 1 else ())
    return outputs[0] if len(outputs) == 1 else with_masks(outputs[0], outputs[1])


def masks_of(nest: Any) -> dict[int, Any]:
    """By the position of their tensors."""
    masks = map(keras_calls.mask_of, tf.nest.flatten(nest))
    return {position: mask for position, mask in enumerate(masks) if mask is not None}


def with_masks(nest: Any, masks: dict[int, Any]) -> Any:
    leaves = tf.nest.flatten(nest)
    for position, mask in masks.items():
        keras_calls.with_mask(leaves[position], mask)
    return nest


def function_of(body: Body, uses_xla: bool) -> Any:
    """A `tf.function` that takes the masks of the template's arguments, and then those arguments."""

    @unconverted
    def compiled(masks_: dict[int, Any], *args: Any, **kwargs: Any) -> Any:
        return body(*with_masks((args, kwargs), masks_))

    return tf.function(compiled, jit_compile=uses_xla or None)


def concrete_function_of(body: Body, arguments: Any, specs: Sequence[tf.TensorSpec], uses_xla: bool = False) -> Any:
    """A graph for plain arguments like these, which takes their tensors as a flat list."""
    # The graph must not keep this call's tensors alive.
    frame = nests.with_inputs(arguments, specs)

    @unconverted
    def compiled(*inputs: Any) -> Any:
        return body(*nests.with_inputs(frame, inputs))

    return tf.function(compiled, jit_compile=uses_xla or None).get_concrete_function(*specs)
