"""The current graph, and this thread's state in it."""

import contextlib
import re
import threading
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf
from tensorflow.python import pywrap_tfe
from tensorflow.python.eager import context
from tensorflow.python.framework import ops
from tensorflow.python.framework.func_graph import device_stack_has_callable
from tensorflow.python.ops import control_flow_util, variable_scope

Creator = Callable[..., Any]
FuncGraph = tf.__internal__.FuncGraph

# The public forms of these cost as much again as the work that they do.
EagerTensor = ops.EagerTensor
default_graph = ops._default_graph_stack.get_default
executing_eagerly = context.executing_eagerly
is_eager_outside_functions = ops.executing_eagerly_outside_functions
dtype_number, shape_tuple = EagerTensor._datatype_enum, EagerTensor._shape_tuple
eager_mode = context.eager_mode

# Whether no tape or forward accumulator is watching.
nothing_records = pywrap_tfe.TFE_Py_TapeSetIsEmpty

# `tf.variable_creator_scope` can neither outrank later creators nor leave one out.
OUR_PRIORITY = 1000
_FUNCTION_PRIORITY = 50
_functions_run_eagerly = tf.config.functions_run_eagerly

# The keys of the two dicts that `thread_state` gives.
CREATORS = "_variable_creator_stack"
SCOPE, SCOPE_COUNTS = "current_scope", "variable_scopes_count"


class _LastEagerGraph(threading.local):
    """Spares eager calls the lookups of `thread_state`."""

    graph: tf.Graph | None = None
    state: tuple[dict[str, Any], dict[str, Any], bool]


_last = _LastEagerGraph()


def thread_state() -> tuple[dict[str, Any], dict[str, Any], bool]:
    """Where this thread keeps its creators and its variable scopes, and whether it executes eagerly."""
    graph = default_graph()
    if graph is _last.graph and (context._context or context.context())._thread_local_data.is_eager:
        return _last.state
    creators_of(graph)  # Makes the list.
    state = vars(graph._thread_local), vars(variable_scope.get_variable_scope_store()), executing_eagerly()
    if state[2] and not graph.building_function:
        _last.graph, _last.state = graph, state
    return state


def variables_graph() -> tf.Graph | None:
    """The v1 graph in which a variable would be made here, or None if it would be eager."""
    if is_eager_outside_functions():
        return None
    with tf.init_scope():
        return default_graph()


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


def in_xla(graph: tf.Graph) -> bool:
    return control_flow_util.GraphOrParentsInXlaContext(graph)


def root_name_scope() -> Any:
    """`tf.name_scope` can only go deeper, and the v1 form does nothing eagerly."""
    return ops.name_scope(None, skip_on_eager=False) if executing_eagerly() else default_graph().name_scope(None)


def op_name(text: str) -> str:
    return re.sub(r"^[^A-Za-z0-9.]+|[^A-Za-z0-9_.\-/]", "", text.replace(" ", "_"))


def in_v1_control_flow(op: tf.Operation) -> bool:
    return op._control_flow_context is not None


def plain_eager_device() -> str | None:
    """The device scope, "" for none; None in a trace, under a strategy or if functions run eagerly."""
    eager = (context._context or context.context())._thread_local_data
    strategies = vars(default_graph()._thread_local).get("_distribution_strategy_stack")
    is_plain = eager.is_eager and not (strategies or _functions_run_eagerly())
    return eager.device_name if is_plain else None


def is_plain_trace() -> bool:
    """Whether a function is being traced, with nothing in force that a call of another graph would escape."""
    graph = default_graph()
    return (
        graph.building_function
        and not executing_eagerly()
        and is_eager_outside_functions()
        and not (graph._distribution_strategy_stack or graph._gradient_override_map or len(graph._colocation_stack))
        and not device_stack_has_callable(graph._device_function_stack)
        # Forward mode fails on the call of a graph that has sparse gradients.
        and not pywrap_tfe.TFE_Py_PackJVPs([])[0]
    )


def call_in_trace(function: Any, tensors: list[Any]) -> Any:
    """Adds a call of a concrete function to the current graph, without checking the arguments again."""
    return function._call_flat(tensors, function.captured_inputs)


def array_to_tensor(array: Any, dtype: tf.DType | None = None) -> Any:
    """What `tf.constant` does eagerly, in a fifth of the time. Without the copy they might share memory."""
    eager = context.context()
    eager.ensure_initialized()
    return EagerTensor(array.copy(), eager.device_name, None if dtype is None else dtype.as_datatype_enum)
