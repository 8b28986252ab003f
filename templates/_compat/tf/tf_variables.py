"""Making and changing variables in ways that TensorFlow has no public call for."""

import functools
import re
import sys
import weakref
from collections.abc import Callable
from types import FrameType
from typing import Any

import tensorflow as tf
from tensorflow.python.distribute.sharded_variable import ShardedVariable
from tensorflow.python.eager import context
from tensorflow.python.framework import ops
from tensorflow.python.ops import resource_variable_ops

from .tf_graphs import Creator
from .tf_tracing import unconverted

_PARTIAL = re.compile("scatter|slice_assign")
_WRITES = {"assign": "assign", "assign_add": "update", "assign_sub": "update", "_lazy_read": "partial"}
_WRITES |= {name: "partial" for name in dir(resource_variable_ops.ResourceVariable) if _PARTIAL.search(name)}

# A restore skips a variable that a later restore has set. `load` takes its turn by the same clock.
next_moment = ops.uid


def restored_at(variable: tf.Variable) -> int:
    variable._maybe_initialize_trackable()
    return variable._update_uid


def prepare_for_tracking(variable: tf.Variable) -> None:
    """TensorFlow does this when a module first gets the variable, and fails if two threads' modules do at once."""
    variable._maybe_initialize_trackable()
    if (first := shards_of(variable)[0]) is not variable:  # A sharded variable lacks these.
        vars(variable).update(trainable=first.trainable, constraint=first.constraint)


def shards_of(variable: tf.Variable) -> list[tf.Variable]:
    """The variables that `ParameterServerStrategy` has split one into, which optimizers need; otherwise itself."""
    return variable.variables if isinstance(variable, ShardedVariable) else [variable]


def whole_of(variable: tf.Variable) -> tf.Variable:
    """The opposite of `shards_of`. A Keras 2 layer lists the shards."""
    if (whole := vars(variable).get("_sharded_container", lambda: None)()) is None:
        return variable
    prepare_for_tracking(whole)
    return whole


def mark_restored(variable: tf.Variable, moment: int) -> None:
    variable._maybe_initialize_trackable()
    variable._update_uid = moment


def set_initializer(variable: tf.Variable, assignment: Any) -> None:
    """As `tf.compat.v1.train.init_from_checkpoint` does, which takes only files."""
    variable._initializer_op = assignment.op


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


def create_eagerly(default_creator: Creator, options: dict[str, Any]) -> tf.Variable:
    """Names a variable after making it. For each new name TensorFlow builds a kernel, and keeps that for good."""
    eager, name = context.context(), options.get("name") or "Variable"
    scope, eager.scope_name = eager.scope_name, ""
    try:
        variable = default_creator(**{**options, "name": "Variable"})
    finally:
        eager.scope_name = scope
    variable._handle_name = f"{name[:-1] if name.endswith('/') else scope + name}:0"
    return variable


def intercept_writes(variable: tf.Variable, hear: Callable[[str, Any, FrameType, Callable[[], Any]], Any]) -> None:
    """Sends one variable's writes through `hear(kind, value, frame, perform)`.

    The kinds are "assign", "update" and "partial". TF1's functions, such as `scatter_update`, have written by then.
    """
    reference = weakref.ref(variable)

    def intercept(method: str, kind: str) -> None:
        def write(*args: Any, **kwargs: Any) -> Any:
            plain = getattr(type(reference()), method)  # A bound variable has another class.
            caller, perform = sys._getframe(1), functools.partial(plain, reference(), *args, **kwargs)
            if method == "_lazy_read" and not _PARTIAL.search(caller.f_code.co_name):
                return perform()
            return hear(kind, args[0] if args else kwargs.get("value"), caller, perform)

        vars(variable)[method] = unconverted(write)

    for method, kind in _WRITES.items():
        if hasattr(type(variable), method):
            intercept(method, kind)


def reset_on_each_run(variable: tf.Variable, initial: Any) -> None:
    """For a variable that is made under `tf.init_scope` while a function is traced."""
    with context.graph_mode():
        variable.assign(initial() if callable(initial) else initial)
        ops.get_default_graph().add_to_collection("scratch_variables", variable)


def amend_variable(variable: tf.Variable, trainable: bool, constraint: Any) -> None:
    """Sets what Keras decides after creation; both properties are read-only."""
    for part in (*shards_of(variable), *getattr(variable, "_values", ())):
        part._trainable, part._constraint = trainable, constraint
    prepare_for_tracking(variable)


def used_in_trace() -> list[tf.Variable]:
    """The variables from outside that the graph being traced has used so far."""
    used = tf.compat.v1.get_default_graph()._watched_variables
    return sorted((each for each in used if not getattr(each, "_in_graph_mode", False)), key=lambda each: each.name)


def set_everywhere(variable: tf.Variable, value: Any) -> Any:
    """Sets all copies of a variable so that it reads as `value`. In a replica, `assign` would set only its own."""
    if (
        type(variable) is resource_variable_ops.ResourceVariable
        and type(value) is ops.EagerTensor
        and tf.executing_eagerly()
    ):
        # The value is known to fit, and checking that again is most of the cost of `assign`.
        return tf.raw_ops.AssignVariableOp(resource=variable.handle, value=value)
    if not (isinstance(variable, tf.distribute.DistributedValues) and tf.executing_eagerly()):
        return type(variable).assign(variable, value)
    if is_summed_on_read(variable):
        value = tf.cast(tf.convert_to_tensor(value) / variable.distribute_strategy.num_replicas_in_sync, variable.dtype)
    for copy in variable._values:
        with tf.device(copy.device):
            copy.assign(value)
    return variable


def is_summed_on_read(variable: tf.Variable) -> bool:
    is_distributed = isinstance(variable, tf.distribute.DistributedValues)
    return is_distributed and (variable.synchronization, variable.aggregation) == (
        tf.VariableSynchronization.ON_READ,
        tf.VariableAggregation.SUM,
    )
