"""A short way for a TF1 layer to get its weights eagerly. Such a layer is constructed and built on every call.

Its own `add_weight` enters the scope that it is in already, a name scope and an `init_scope`, and looks up
a default initializer. That is a third of the layer's time, and none of it changes which variable it gets.
"""

import functools
from collections.abc import Callable
from types import FrameType
from typing import Any

import tensorflow as tf

from ..tf1.v1_stores import graph_store
from .keras_layers import package_of

_AUTO, _NONE = tf.VariableSynchronization.AUTO, tf.VariableAggregation.NONE


@functools.lru_cache(maxsize=256)
def _has_plain_add_weight(cls: type) -> bool:
    return str(getattr(getattr(cls, "add_weight", None), "__module__", "")).endswith(".legacy_tf_layers.base")


@functools.cache
def _default_initializer(keras: Any) -> Any:
    return keras.initializers.get("glorot_uniform")


def shorten_build(layer: Any, exists: Callable[[str], bool]) -> bool:
    """For a layer that is about to be called. `exists(name)` says whether the current scope has that variable."""
    cls: Any = type(layer)
    if layer.built or not _has_plain_add_weight(cls) or layer._keras_style:
        return False
    vars(layer)["add_weight"] = functools.partial(_add_weight, layer, exists)
    return True


def restore_build(layer: Any) -> None:
    vars(layer).pop("add_weight", None)


def _add_weight(layer: Any, exists: Callable[[str], bool], /, *args: Any, **kwargs: Any) -> Any:
    variable = _add_plain_weight(layer, exists, *args, **kwargs) if len(args) < 3 else None
    return type(layer).add_weight(layer, *args, **kwargs) if variable is None else variable


def _add_plain_weight(
    layer: Any,
    exists: Callable[[str], bool],
    name: Any = None,
    shape: Any = None,
    *,
    dtype: Any = None,
    initializer: Any = None,
    regularizer: Any = None,
    trainable: Any = None,
    synchronization: Any = _AUTO,
    aggregation: Any = _NONE,
    experimental_autocast: bool = True,
    **others: Any,
) -> Any:
    """None, with nothing done, if the request needs more than `get_variable`."""
    scope, policy = tf.compat.v1.get_variable_scope(), layer._dtype_policy
    is_unusual = (
        layer.built or shape is None or scope.partitioner or any(other is not None for other in others.values())
    )
    is_cast = policy.variable_dtype is None or policy.compute_dtype != policy.variable_dtype
    if is_unusual or is_cast or scope is not layer._current_scope or not tf.executing_eagerly():
        return None
    if trainable is None and synchronization is not _AUTO:
        return None
    dtype = tf.as_dtype(dtype or policy.variable_dtype)
    initializer = scope.initializer if initializer is None else initializer
    # One instance would give equal values to all new variables.
    if initializer is None and dtype.is_floating and scope.custom_getter is None and exists(name):
        initializer = _default_initializer(package_of(layer))
    if not callable(initializer) or isinstance(initializer, type):
        return None
    trainable, store = (trainable is None or trainable) and layer.trainable, graph_store()
    variable = scope.get_variable(
        store, name, shape, dtype, initializer, trainable=trainable, use_resource=True,
        synchronization=synchronization, aggregation=aggregation,
    )  # fmt: skip
    if isinstance(variable, tf.Variable):
        layer._track_trackable(variable, name, overwrite=True)
    weights = layer._trainable_weights if trainable else layer._non_trainable_weights
    weights.extend(getattr(variable, "_variable_list", [variable]))
    if regularizer:
        layer._handle_weight_regularization(name, variable, regularizer)
        if hasattr(store := graph_store(), "add_regularizer"):
            store.add_regularizer(variable, regularizer)
    return variable


def is_slim_updating_statistics(frame: FrameType | None) -> bool:
    """Whether slim's batch normalization asks for a variable in training mode, other than through a layer."""
    while frame and frame.f_code.co_name not in ("build", "run"):
        if str(frame.f_globals.get("__name__")).startswith("tf_slim.") and frame.f_code.co_name.endswith("batch_norm"):
            return frame.f_locals["is_training"] is not False
        frame = frame.f_back
    return False
