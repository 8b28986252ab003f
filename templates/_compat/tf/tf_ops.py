"""Watching ops as they run, and what is known of each kind."""

import itertools
import threading
from collections.abc import Callable, Sequence
from types import FrameType
from typing import Any

import tensorflow as tf
from tensorflow.python.eager import context, execute
from tensorflow.python.framework import auto_control_deps_utils, op_callbacks

_SHAPE_ONLY = {"Shape", "ShapeN", "Size", "Rank", "ZerosLike", "OnesLike", "VariableShape"}
_SHAPE_AT = {"Fill": 0, "Reshape": 1, "BroadcastTo": 1}
_DRAWING = ("Random", "TruncatedNormal", "ParameterizedTruncatedNormal", "StatelessRandom", "StatelessTruncated")

_watching: set[Callable[..., None]] = set()
_switching = threading.Lock()


def start_watching(callback: Callable[..., None]) -> None:
    """Has this thread's ops reported, also the calls of functions."""
    with _switching:
        _watching.add(callback)
        context.context().add_op_callback(callback)
        execute.execute = execute.execute_with_callbacks


def stop_watching(callback: Callable[..., None]) -> None:
    """TensorFlow's own way would switch off function calls' reports for all threads, so only the last one takes it."""
    with _switching:
        _watching.discard(callback)
        if callback in context.context().op_callbacks:
            with context.eager_mode():
                (context.context().remove_op_callback if _watching else op_callbacks.remove_op_callback)(callback)


def value_inputs(op_type: str, inputs: Sequence[Any]) -> Sequence[Any]:
    """The inputs whose values go into an op's result. Shapes do not count."""
    if op_type in _SHAPE_ONLY or (op_type.startswith(_DRAWING) and op_type != "RandomShuffle"):
        return ()
    return [tensor for index, tensor in enumerate(inputs) if index != _SHAPE_AT.get(op_type)]


def is_random(op_type: str) -> bool:
    return op_type.startswith(_DRAWING)


def is_function_call(op_type: str) -> bool:
    return op_type.startswith("__") or op_type.endswith("PartitionedCall")


def is_function(item: object) -> bool:
    return issubclass(type(item), tf.__internal__.function.Function)


def has_traces(function: Any) -> bool:
    """Whether a trace of a `tf.function` has been completed."""
    return any(vars(function).get(name) for name in ("_concrete_variable_creation_fn", "_concrete_stateful_fn"))


def has_one_handle(variable: tf.Variable) -> bool:
    return "_handle" in vars(variable)


def graphs_being_called(frame: FrameType | None) -> list[tf.Graph]:
    """The graph of the function whose call is being reported, and those of the functions that it calls."""
    while frame and frame.f_code.co_name != "_call_flat":
        frame = frame.f_back if frame.f_globals["__name__"].startswith("tensorflow.") else None
    return _with_inner([frame.f_locals["self"].graph] if frame else [])


def graphs_called_since(graph: tf.Graph, version: int) -> list[tf.Graph]:
    """The same for the ops that a graph has gained. TensorFlow does not report those that call functions."""
    if not graph._functions:
        return []
    ops = itertools.takewhile(lambda op: op._id > version, reversed(graph.get_operations()))
    calling = (op for op in ops if is_function_call(op.type) or op.type.endswith(("If", "While", "Case")))
    attributes = (attribute for op in calling for attribute in op.node_def.attr.values())
    names = [function.name for attribute in attributes for function in (attribute.func, *attribute.list.func)]
    found = (getattr(graph._functions.get(name), "graph", None) for name in reversed(names))
    return _with_inner(list(dict.fromkeys(filter(None, found))))


def _with_inner(graphs: list[tf.Graph]) -> list[tf.Graph]:
    for graph in graphs:
        inner = (getattr(function, "graph", None) for function in graph._functions.values())
        graphs += [other for other in inner if other is not None and other not in graphs]
    return graphs


def variable_dtype(handle: tf.Tensor) -> tf.DType | None:
    """None if an eager tensor is not the handle of a variable."""
    parts: Any = getattr(handle._handle_data, "shape_and_type", [])
    return tf.as_dtype(parts[0].dtype) if len(parts) == 1 else None


def writes(op: tf.Operation, handle: tf.Tensor) -> bool:
    return handle in auto_control_deps_utils.get_read_write_resource_inputs(op)[1]


def order_of(op: tf.Operation) -> int:
    return op._id
