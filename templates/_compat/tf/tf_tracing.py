"""AutoGraph and `tf.function`: what they convert, and what they are tracing."""

import functools
import inspect
import operator
import re
import sys
from collections.abc import Callable
from types import CodeType, FrameType
from typing import Any, NamedTuple, TypeVar

import numpy as np
import tensorflow as tf
from tensorflow.python.autograph.core import ag_ctx, converter, function_wrappers
from tensorflow.python.autograph.impl import api as autograph

from ..libraries import is_placeholder_class
from ..roles import Role, role_of_frame
from .tf_graphs import FuncGraph, in_xla

T = TypeVar("T")
smart_cond = tf.__internal__.smart_cond.smart_cond
_Function = tf.__internal__.function.Function

_PASSING_ON = re.compile(rf"{__name__.partition('.')[0]}\._|(tf_)?keras\..*traceback_utils")
AUTOGRAPH_PACKAGE = "tensorflow.python.autograph."
# AutoGraph holds it while it parses a function and adds to its cache.
conversion_lock = autograph._TRANSPILER._cache_lock


class Conversion(NamedTuple):
    """The code that AutoGraph converted, and the line and column behind each generated line."""

    code: CodeType
    origins: dict[int, tuple[int, int]]


def conversion_of(generated: CodeType) -> Conversion | None:
    """A frame does not lead to its function's `ag_source_map`, so ask AutoGraph's cache."""
    if "__autograph_generated_file" not in generated.co_filename:
        return None
    with conversion_lock:
        for code, variants in autograph._TRANSPILER._cache._cache.items():
            for factory in variants.values():
                if factory.module.__file__ == generated.co_filename:
                    origins = factory.source_map.items()
                    return Conversion(code, {at.lineno: (old.loc.lineno, old.loc.col_offset) for at, old in origins})
    return None


def converted_codes() -> list[CodeType]:
    with conversion_lock:
        return [code for code in autograph._TRANSPILER._cache._cache if isinstance(code, CodeType)]


def forget_conversion(code: CodeType) -> None:
    with conversion_lock:
        autograph._TRANSPILER._cache._cache.pop(code, None)


def as_traced(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Any]:
    """The last arguments of a concrete function. TensorFlow 2.10 takes only its own note for an arbitrary object."""
    if not hasattr(function, "_structured_signature_check_arg_type"):
        return args, kwargs
    specs, keywords = function.structured_input_signature
    notes = tf.nest.flatten((specs[len(specs) - len(args) :], keywords))
    pairs = zip(notes, tf.nest.flatten((args, kwargs)), strict=True)
    leaves = [note if type(note).__name__ == "UnknownArgument" else leaf for note, leaf in pairs]
    return tf.nest.pack_sequence_as((args, kwargs), leaves)


def is_thrown_away(graph: Any) -> bool:
    """Whether a graph only makes variables or finds shapes: one of `trace_once`, or of Keras's."""
    return type(graph) is _Rehearsal or "scratch_graph" in getattr(graph, "name", "")


class _Rehearsal(FuncGraph):
    """The graph of `trace_once`."""


def is_autographs_state(item: object) -> bool:
    """Converted code closes over this, which has the options of its conversion."""
    return type(item) is function_wrappers.FunctionScope


def with_own_traces(function: Any) -> Any:
    """A `tf.function` again, without the graphs in which another template's variables may be."""
    if type(function) is functools.partial:
        inner = with_own_traces(function.func)
        return function if inner is function.func else functools.partial(inner, *function.args, **function.keywords)
    # Not a subclass, such as a function from a SavedModel, which has only its graphs.
    return function._clone(function.python_function) if type(function) is _Function else function


def unconverted(function: T) -> T:
    """Hides a function from AutoGraph. `do_not_convert` would wrap it, and hide its callees too."""
    vars(function)["autograph_info__"] = None
    return function


def caller_wants_autograph(caller: FrameType) -> bool:
    """Whether `caller` would have converted a plain function in a template's place.

    `Dataset.map`, converted lambdas and Keras 2's layers convert without saying so in the public status.
    """
    while caller.f_back and _PASSING_ON.match(str(caller.f_globals.get("__name__"))):
        caller = caller.f_back
    status = ag_ctx.control_status_ctx().status
    if caller.f_code.co_name == "wrapper_helper":
        return status is not ag_ctx.Status.DISABLED or caller.f_locals["ag_ctx"].status is not ag_ctx.Status.DISABLED
    is_keras_2 = str(caller.f_globals.get("__name__")).endswith((".engine.base_layer", ".engine.base_layer_v1"))
    if is_keras_2 or caller.f_code.co_name == "_call_unconverted":
        return status is not ag_ctx.Status.DISABLED
    return status is ag_ctx.Status.ENABLED


def call_converted(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """`tf.autograph.to_graph` has no cache, and fails where `tf.function` falls back."""
    options = converter.ConversionOptions(recursive=True, user_requested=True, optional_features=None)
    with ag_ctx.ControlStatusCtx(status=ag_ctx.Status.ENABLED):
        return autograph.converted_call(function, args, kwargs, options=options)


def trace_once(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """Traces `function(args, kwargs)` into a graph that is thrown away, with AutoGraph on.

    Tensors enter as captures, not as arguments, so that initial values can be computed from them.
    """

    def symbolic(leaf: Any) -> Any:
        if is_placeholder_class(type(leaf)):
            leaf = getattr(leaf, "type_spec", None) or tf.TensorSpec(leaf.shape, leaf.dtype)
        if isinstance(leaf, tf.TypeSpec):
            specs = tf.nest.flatten(leaf, expand_composites=True)
            parts = [tf.compat.v1.placeholder(spec.dtype, spec.shape) for spec in specs]
            return tf.nest.pack_sequence_as(leaf, parts, expand_composites=True)
        return tf.identity(leaf) if isinstance(leaf, (tf.Tensor, np.ndarray)) else leaf

    def replace(value: Any) -> Any:
        leaves = tf.nest.flatten(value)
        replaced = [symbolic(leaf) for leaf in leaves]
        return value if all(map(operator.is_, leaves, replaced)) else tf.nest.pack_sequence_as(value, replaced)

    with _Rehearsal("build").as_default(), ag_ctx.ControlStatusCtx(status=ag_ctx.Status.ENABLED):
        function(tuple(map(replace, args)), {name: replace(value) for name, value in kwargs.items()})


class PassesThrough(Exception):
    """An error that AutoGraph and Keras do not replace by a copy with a longer message."""

    ag_pass_through = True
    _keras_call_info_injected = True


def keep_intact(error: BaseException) -> None:
    """Stops AutoGraph from replacing an exception with one of another type or message."""
    vars(error).pop("ag_error_metadata", None)
    vars(error)["ag_pass_through"] = True


def can_initialize_from_inputs(graph: tf.Graph) -> bool:
    """Whether this is the first trace of a `tf.function` that is being called, outside loops and XLA."""
    frame: FrameType | None = sys._getframe(1)
    inside: list[str] = []
    while frame and role_of_frame(frame) is not Role.FUNCTION:
        inside, frame = [*inside[-1:], frame.f_code.co_name], frame.f_back
    is_first_trace = frame is not None and inside == ["_initialize", "_call"]
    return is_first_trace and not (in_xla(graph) or getattr(graph, "is_control_flow_graph", False))


def _without_bound_objects(function: Callable[..., Any]) -> inspect.Signature:
    """`tf.function` treats a default as an argument. It would refuse a bound `Namespace`, and convert an array."""
    signature = inspect.signature(function)
    bound = function.keywords if isinstance(function, functools.partial) else {}
    hidden = {name for name, value in bound.items() if type(value) not in (type(None), bool, int, float, str)}
    parameters = [parameter for name, parameter in signature.parameters.items() if name not in hidden]
    if hidden and all(parameter.kind is not parameter.VAR_KEYWORD for parameter in parameters):
        parameters.append(inspect.Parameter("bound_", inspect.Parameter.VAR_KEYWORD))  # A call may override them.
    return signature.replace(parameters=parameters) if hidden else signature


def signature_for(caller: FrameType, function: Callable[..., Any]) -> inspect.Signature:
    """`getfullargspec` gives a callable object's `self` too, and TensorFlow 2.10 counts on it."""
    signature = _without_bound_objects(function)
    if caller.f_code.co_name != "getfullargspec":
        return signature
    first = inspect.Parameter("self_" if "self" in signature.parameters else "self", inspect.Parameter.POSITIONAL_ONLY)
    return signature.replace(parameters=[first, *signature.parameters.values()])
