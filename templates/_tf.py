"""Every import of private TensorFlow API, each with the reason that public API will not do.

`tests/test_private_api.py` fails when a release moves one.
"""

from __future__ import annotations

import contextlib
import enum
import functools
import operator
import re
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from types import CodeType, FrameType
from typing import Any, NamedTuple, TypeVar

import numpy as np
import tensorflow as tf
from tensorflow.python import pywrap_tfe
from tensorflow.python.autograph.core import ag_ctx, converter
from tensorflow.python.autograph.impl import api as autograph
from tensorflow.python.eager import context, core, execute
from tensorflow.python.framework import ops
from tensorflow.python.ops import control_flow_util, resource_variable_ops, variable_scope
from tensorflow.python.trackable import base as trackable

Creator = Callable[..., Any]
T = TypeVar("T")

# A public `custom_getter` costs six times as much as a scope of our own, and is not told
# `reuse` eagerly.
VariableScope = variable_scope.VariableScope
VariableStore = variable_scope._VariableStore
thread_scopes = variable_scope.get_variable_scope_store
graph_variables = variable_scope._get_default_variable_store
compose_getters = variable_scope._maybe_wrap_custom_getter
# What TF1 keeps in the collection of regularization losses.
LazyTensor = variable_scope._LazyEvalTensor

# Checkpoint keys such as "a/b/w" cannot be attribute names.
Trackable = trackable.Trackable

# The public forms of these cost as much again as the work that they do.
EagerTensor = ops.EagerTensor
default_graph = ops._default_graph_stack.get_default
executing_eagerly = context.executing_eagerly
is_eager_outside_functions = ops.executing_eagerly_outside_functions
dtype_number, shape_tuple = EagerTensor._datatype_enum, EagerTensor._shape_tuple

# Whether no tape or forward accumulator is watching.
nothing_records = pywrap_tfe.TFE_Py_TapeSetIsEmpty

FuncGraph = tf.__internal__.FuncGraph
_Function = tf.__internal__.function.Function

# `tf.variable_creator_scope` can neither outrank later creators nor leave one out.
OUR_PRIORITY = 1000
_FUNCTION_PRIORITY = 50
_functions_run_eagerly = tf.config.functions_run_eagerly


class _LastEagerGraph(threading.local):
    graph: tf.Graph | None = None
    state: tuple[Any, Any, bool]


_last = _LastEagerGraph()


def thread_state() -> tuple[Any, Any, bool]:
    """Where this thread keeps its creators and its variable scopes, and whether it executes eagerly."""
    graph = default_graph()
    if graph is _last.graph and (context._context or context.context())._thread_local_data.is_eager:
        return _last.state
    creators_of(graph)  # Makes the list.
    state = graph._thread_local, thread_scopes(), executing_eagerly()
    if state[2] and not graph.building_function:
        _last.graph, _last.state = graph, state
    return state


def enclosing_graphs() -> list[tf.Graph]:
    """The current graph, and those that it is being traced in."""
    graphs = [default_graph()]
    while isinstance(graphs[-1], FuncGraph):
        graphs.append(graphs[-1].outer_graph)
    return graphs


def creators_of(graph: tf.Graph) -> list[tuple[int, Creator]]:
    return graph._variable_creator_stack


@contextlib.contextmanager
def creators(stack: list[tuple[int, Creator]]) -> Iterator[None]:
    graph = default_graph()
    before = creators_of(graph)
    try:
        graph._thread_local._variable_creator_stack = stack
        yield
    finally:
        graph._thread_local._variable_creator_stack = before


def lasting_creators(graph: tf.Graph) -> list[tuple[int, Creator]]:
    """The creators of users and strategies, without those that decide on sharing."""
    return [
        (priority, creator)
        for priority, creator in creators_of(graph)
        if priority not in (OUR_PRIORITY, _FUNCTION_PRIORITY)
        and not getattr(creator, "__module__", "").endswith(".shared_variable_creator")
    ]


def can_initialize_from_inputs(graph: tf.Graph) -> bool:
    """Whether this is the first trace of a `tf.function` that is being called, outside loops and XLA."""
    frame: FrameType | None = sys._getframe(1)
    while frame and not (frame.f_code.co_name == "_call" or _role_of_frame(frame) is Role.FUNCTION):
        callee, frame = frame, frame.f_back
    is_first_trace = frame is not None and (frame.f_code.co_name, callee.f_code.co_name) == ("_call", "_initialize")
    return is_first_trace and not (in_xla(graph) or getattr(graph, "is_control_flow_graph", False))


def in_xla(graph: tf.Graph) -> bool:
    return control_flow_util.GraphOrParentsInXlaContext(graph)


def root_name_scope() -> Any:
    """`tf.name_scope` can only go deeper, and the v1 form does nothing eagerly."""
    return ops.name_scope(None, skip_on_eager=False) if executing_eagerly() else default_graph().name_scope(None)


def op_name(text: str) -> str:
    return re.sub(r"^[^A-Za-z0-9.]+|[^A-Za-z0-9_.\-/]", "", text.replace(" ", "_"))


def in_v1_control_flow(op: tf.Operation) -> bool:
    return op._control_flow_context is not None


def per_run_variable(value: tf.Tensor, name: str, trainable: bool) -> tf.Variable:
    """A variable that each run of the graph makes anew. Public ones outlive the run."""
    handle = resource_variable_ops._variable_handle_from_shape_and_dtype(
        value.shape, value.dtype, context.anonymous_name(), name, graph_mode=True
    )
    with tf.control_dependencies([tf.raw_ops.AssignVariableOp(resource=handle, value=value)]):
        ready = tf.identity(handle)
    return resource_variable_ops.BaseResourceVariable(
        trainable=trainable, shape=value.shape, dtype=value.dtype, handle=ready, handle_name=name, unique_id=ready.name
    )


# A restore skips a variable that a later restore has set. `load` takes its turn by the same clock.
next_moment = ops.uid


def restored_at(variable: tf.Variable) -> int:
    variable._maybe_initialize_trackable()
    return variable._update_uid


def mark_restored(variable: tf.Variable, moment: int) -> None:
    variable._maybe_initialize_trackable()
    variable._update_uid = moment


def set_initializer(variable: tf.Variable, assignment: Any) -> None:
    """As `tf.compat.v1.train.init_from_checkpoint` does, which takes only files."""
    variable._initializer_op = assignment.op


def plain_eager_device() -> str | None:
    """The device scope, "" for none; None in a trace, under a strategy or if functions run eagerly."""
    eager = (context._context or context.context())._thread_local_data
    strategies = vars(default_graph()._thread_local).get("_distribution_strategy_stack")
    is_plain = eager.is_eager and not (strategies or _functions_run_eagerly())
    return eager.device_name if is_plain else None


def direct_call(function: Any, dtypes: list[tf.DType], uses_xla: bool) -> Callable[[list[Any]], Any] | None:
    """Runs a concrete function as one op, without the argument checks that are most of its cost."""
    if function.graph.deferred_external_captures:
        return None
    name, captures, eager = function.name, list(function.captured_inputs), context.context()
    options = eager.function_call_options
    attributes: tuple[Any, ...]
    attributes = ("executor_type", options.executor_type or "", "config_proto", options.config_proto_serialized)
    on_one_cpu = all(device.device_type == "CPU" for device in tf.config.list_logical_devices()) and all(
        placed.device.endswith("localhost/replica:0/task:0/device:CPU:0") for placed in captures
    )
    if uses_xla or eager.device_name or not on_one_cpu:
        return lambda inputs: execute.execute(name, len(dtypes), inputs + captures, attributes, eager)
    # This op keeps the function ready between calls. It neither compiles nor chooses a device.
    attributes += ("Tout", [dtype.as_datatype_enum for dtype in dtypes], "f", name, "config", "")
    fast_path = pywrap_tfe.TFE_Py_FastPathExecute

    def call(inputs: list[Any]) -> Any:
        try:
            return fast_path(eager, "StatefulPartitionedCall", None, inputs + captures, *attributes)
        except core._NotOkStatusException as error:
            raise core._status_to_exception(error) from None

    return call


def create_eagerly(default_creator: Creator, options: dict[str, Any]) -> tf.Variable:
    """Names a variable after making it. TensorFlow builds a kernel for each new name, which is half the cost."""
    if not options["name"] or context.context().scope_name:
        return default_creator(**options)
    variable = default_creator(**{**options, "name": "Variable"})
    variable._handle_name = options["name"] + ":0"
    return variable


def amend_variable(variable: tf.Variable, trainable: bool, constraint: Any) -> None:
    """Sets what Keras decides after creation; both properties are read-only."""
    for part in (variable, *getattr(variable, "_values", ())):
        part._trainable, part._constraint = trainable, constraint


class Role(enum.Enum):
    """What a library's frame means for the variables made under it."""

    LOOP = enum.auto()
    CONVERTED_LOOP = enum.auto()
    BRANCH = enum.auto()
    FUNCTION = enum.auto()
    TRACE = enum.auto()
    RECOMPUTATION = enum.auto()
    # State of the process or of Keras itself, which is no part of a model.
    BOOKKEEPING = enum.auto()
    LAYER_CALL = enum.auto()
    ADD_WEIGHT = enum.auto()
    # Keras 2 makes it trainable, and then keeps it out of its weights.
    RNN_STATE = enum.auto()


# TensorFlow has no hook for entering these, so their frames are recognised by name.
_ROLES = {
    (module, function): role
    for role, modules, functions in [
        (Role.LOOP, "while_loop control_flow_ops", "while_loop"),
        (Role.BRANCH, "cond control_flow_ops control_flow_switch_case", "cond _indexed_case_helper"),
        (
            Role.BRANCH,
            "control_flow conditional_expressions logical",
            "_tf_if_stmt _tf_if_exp _tf_lazy_and _tf_lazy_or",
        ),
        (Role.FUNCTION, "polymorphic_function def_function", "__call__ _get_concrete_function_garbage_collected"),
        (Role.TRACE, "func_graph", "func_graph_from_py_func"),
        (Role.RECOMPUTATION, "custom_gradient", "inner"),
        (Role.BOOKKEEPING, "stateful_random_ops", "get_global_generator"),
    ]
    for module in modules.split()
    for function in functions.split()
}


def role_of(module: str, function: str) -> Role | None:
    if not module.startswith("tensorflow.python."):
        return None
    if function.startswith(("_tf_", "_known_len_tf_")) and function.endswith(("for_stmt", "while_stmt")):
        return Role.CONVERTED_LOOP
    return _ROLES.get((module.rpartition(".")[2], function))


def _role_of_frame(frame: FrameType) -> Role | None:
    return role_of(str(frame.f_globals.get("__name__")), frame.f_code.co_name)


class Conversion(NamedTuple):
    """The code that AutoGraph converted, and the line and column behind each generated line."""

    code: CodeType
    origins: dict[int, tuple[int, int]]


# AutoGraph holds it while it parses a function and adds to its cache.
conversion_lock = autograph._TRANSPILER._cache_lock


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

    `Dataset.map` and converted lambdas convert without saying so in the public status.
    """
    status = ag_ctx.control_status_ctx().status
    if caller.f_code.co_name == "wrapper_helper":
        return status is not ag_ctx.Status.DISABLED or caller.f_locals["ag_ctx"].status is not ag_ctx.Status.DISABLED
    if caller.f_code.co_name == "_call_unconverted":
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
        if isinstance(leaf, tf.TypeSpec):
            specs = tf.nest.flatten(leaf, expand_composites=True)
            parts = [tf.compat.v1.placeholder(spec.dtype, spec.shape) for spec in specs]
            return tf.nest.pack_sequence_as(leaf, parts, expand_composites=True)
        return tf.identity(leaf) if isinstance(leaf, (tf.Tensor, np.ndarray)) else leaf

    def replace(value: Any) -> Any:
        leaves = tf.nest.flatten(value)
        replaced = [symbolic(leaf) for leaf in leaves]
        return value if all(map(operator.is_, leaves, replaced)) else tf.nest.pack_sequence_as(value, replaced)

    with FuncGraph("build").as_default(), ag_ctx.ControlStatusCtx(status=ag_ctx.Status.ENABLED):
        function(tuple(map(replace, args)), {name: replace(value) for name, value in kwargs.items()})


def keep_intact(error: BaseException) -> None:
    """Stops AutoGraph from replacing an exception with one of another type or message."""
    vars(error).pop("ag_error_metadata", None)
    vars(error)["ag_pass_through"] = True


def is_writing_checkpoint() -> bool:
    """An object's children are listed for restoring too, and it is not told which."""
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    return any(
        frame.f_code.co_name == "save" and frame.f_globals["__name__"].endswith(".checkpoint.checkpoint")
        for frame in frames
    )


def position_being_restored() -> Any:
    """The checkpoint node that is looking up its children; `_lookup_dependency` is not told."""
    frame: FrameType | None = sys._getframe(1)
    while frame and frame.f_code.co_name == "_lookup_dependency":
        frame = frame.f_back
    return frame.f_locals.get("checkpoint_position") if frame else None
