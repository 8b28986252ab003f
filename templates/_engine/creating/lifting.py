"""Computes a symbolic initial value outside its trace, by running its ops again.

The value must be the one that an eager call would give. So the ops that change a variable earlier in the trace are
run too, each on a copy of it: the variable itself changes only when the graph runs.
"""

import inspect
from collections.abc import Iterator
from types import FrameType
from typing import Any

import numpy as np
import tensorflow as tf

from ..._compat.tf import tf_graphs, tf_ops
from ..._errors import PACKAGE
from ..call import Call

_INPUTS = ("Placeholder", "PlaceholderWithDefault", "Merge")
_STATIC = ("Const", "Shape", "Size", "Rank")
_V1_CONTROL_FLOW_ENTRIES = ("Enter", "RefEnter", "Switch", "RefSwitch")
STATE_READS = ("ReadVariableOp", "ResourceGather", "RngReadAndSkip", "AssignAddVariableOp", "AssignSubVariableOp")


class DependsOnInputs(Exception):
    """The value cannot be computed, since the trace's inputs have none yet."""


def is_symbolic(value: Any) -> bool:
    return isinstance(value, tf.Tensor) and not isinstance(value, tf_graphs.EagerTensor)


class _Lifter:
    """Runs one call's ops again, each only once: two variables may share a random draw."""

    def __init__(self) -> None:
        self._salt = 0  # Changes the seeds of stateless random ops.
        self._outputs: dict[tf.Operation, list[Any]] = {}
        self._copies: dict[tuple[tf.Operation, int], tf.Variable] = {}  # A variable as an op has left it.

    def compute(self, value: tf.Tensor, home: tf.Graph | None) -> Any:
        def is_ready(op: tf.Operation) -> bool:
            return op in self._outputs or (op.graph is home and not tf_graphs.in_v1_control_flow(op))

        pending = [value.op] if is_symbolic(value) else []
        while pending:
            op = pending[-1]
            if is_ready(op):
                pending.pop()
            elif len(op.outputs) == 1 and (known := _static_value(op.outputs[0])) is not None:
                self._outputs[op] = [tf.constant(known, op.outputs[0].dtype)]
            else:
                state = {} if home else _state_of(op)
                needed = [source.op for source in _sources(op) if is_symbolic(source)]
                needed += [writer for _, writer in state.values() if writer is not None]
                pending += (missing := [other for other in needed if not is_ready(other)])
                if not missing:
                    inputs = [self._result(source) for source in _sources(op)]
                    for index, (variable, writer) in state.items():
                        inputs[index] = self._handle_for(op, index, variable, writer)
                    self._outputs[op] = _run(op, inputs, self._salt)
        return self._result(value)

    def start_over(self, salt: int, fed: list[tuple[Any, int]]) -> None:
        """Forgets what is random or comes from the fed tensors, which get these values."""
        given = {tensor.op: [tf.constant(value, tensor.dtype)] for tensor, value in fed if is_symbolic(tensor)}
        stale = set(given)
        for op in self._outputs:  # Each comes after its sources.
            sources = () if op in given or op.type in _STATIC else _sources(op)
            if tf_ops.is_random(op.type) or any(is_symbolic(source) and source.op in stale for source in sources):
                stale.add(op)
        self._salt, self._outputs = salt, given | {op: each for op, each in self._outputs.items() if op not in stale}

    def _result(self, tensor: tf.Tensor) -> Any:
        is_lifted = is_symbolic(tensor) and tensor.op in self._outputs
        return self._outputs[tensor.op][tensor.value_index] if is_lifted else tensor

    def _handle_for(self, op: tf.Operation, index: int, variable: tf.Tensor, writer: tf.Operation | None) -> tf.Tensor:
        current = variable if writer is None else self._copies[writer, id(variable)].handle
        if not tf_ops.writes(op, op.inputs[index]):
            return current
        value = tf.raw_ops.ReadVariableOp(resource=current, dtype=tf_ops.variable_dtype(variable))
        with tf_graphs.creators([]):
            return self._copies.setdefault((op, id(variable)), tf.Variable(value)).handle


def lift(call: Call, value: Any, dtype: tf.DType | None) -> Any:
    if not any(tf.is_tensor(leaf) for leaf in tf.nest.flatten(value)):
        return value
    value = value if is_symbolic(value) else tf.convert_to_tensor(value, dtype)
    with tf.init_scope():
        return call.part(_Lifter).compute(value, call.store.graph)


def lift_for_each(value: tf.Tensor, feeds: list[list[tuple[Any, int]]]) -> list[tf.Tensor]:
    """Computes a value once for each set of inputs, each time with other random numbers."""
    lifter, values = _Lifter(), []
    with tf.init_scope():
        for salt, fed in enumerate(feeds):
            lifter.start_over(salt, fed)
            values.append(lifter.compute(value, None))
    return values


def salted(seed: tf.Tensor, salt: int) -> tf.Tensor:
    """Another seed for each salt, and far from those that a user would count up to."""
    array = seed.numpy()
    return tf.constant(array + np.array(salt * 1_000_003).astype(array.dtype))


def _state_of(op: tf.Operation) -> dict[int, tuple[tf.Tensor, tf.Operation | None]]:
    """For each input that is a variable: its eager handle, and the last op of the trace to change it before this."""
    state = {}
    for index, handle in enumerate(op.inputs):
        writer = None
        while is_symbolic(handle) and handle.dtype == tf.resource:
            writer = writer or _last_writer(handle, tf_ops.order_of(op) if handle.graph is op.graph else None)
            handle = next((outer for outer, inner in getattr(handle.graph, "captures", ()) if inner is handle), None)
        if isinstance(handle, tf_graphs.EagerTensor) and tf_ops.variable_dtype(handle):
            state[index] = (handle, writer)
    return state


def _last_writer(handle: tf.Tensor, before: int | None) -> tf.Operation | None:
    earlier = (op for op in handle.consumers() if before is None or tf_ops.order_of(op) < before)
    return max((op for op in earlier if tf_ops.writes(op, handle)), key=tf_ops.order_of, default=None)


def tensors_behind(value: Any) -> Iterator[Any]:
    """The tensors whose values go into a value, with None for an input of the trace. Eager ones end the walk."""
    pending = [leaf for leaf in tf.nest.flatten(value) if tf.is_tensor(leaf)]
    seen = set(map(id, pending))
    while pending:
        yield (tensor := pending.pop())
        if is_symbolic(tensor):
            try:
                sources = tf_ops.value_inputs(tensor.op.type, _sources(tensor.op))
            except DependsOnInputs:
                yield None
                continue
            pending += [source for source in sources if id(source) not in seen]
            seen.update(map(id, sources))


def depends_on_writes(value: Any) -> bool:
    """Whether a value changes a variable, or reads one that the trace has changed."""
    ops = {tensor.op for tensor in tensors_behind(value) if is_symbolic(tensor)}
    states = ((op, index, writer) for op in ops for index, (_, writer) in _state_of(op).items())
    return any(writer is not None or tf_ops.writes(op, op.inputs[index]) for op, index, writer in states)


def check_read_is_in_order(call: Call, handle: Any, frame: FrameType | None) -> None:
    """A callable initial value runs outside the trace, and so ahead of what the trace does to a variable."""
    where = frame
    while frame and frame is not call.frame and frame.f_globals["__name__"] != f"{PACKAGE}._engine.creating.creation":
        if frame.f_globals["__name__"] == __name__:
            return
        frame = frame.f_back
    for graph in tf_graphs.enclosing_graphs()[:-1] if frame is not call.frame else ():
        if any(outer is handle and _last_writer(inner, None) for outer, inner in graph.captures):
            call.refuse_at_end(
                f"the initial value at {call.where(where)} reads a variable that this trace has changed, so it would "
                "differ from the eager one. Pass the value itself in place of a function, or call the template once "
                "eagerly first."
            )


def _static_value(tensor: tf.Tensor) -> Any:
    op = tensor.op
    if op.type == "StridedSlice" and op.inputs[0].op.type == "Shape" and op.get_attr("shrink_axis_mask"):
        # `tf.shape(x)[-1]` is often known when the batch size is not.
        index, shape = tf.get_static_value(op.inputs[1]), op.inputs[0].op.inputs[0].shape
        return None if index is None or shape.rank is None else shape.as_list()[index[0]]
    return tf.get_static_value(tensor) if op.type in _STATIC else None


def _sources(op: tf.Operation) -> list[tf.Tensor]:
    if op.type not in _INPUTS:
        return list(op.inputs)[: 1 if op.type in _V1_CONTROL_FLOW_ENTRIES else None]
    captured = [outer for outer, inner in getattr(op.graph, "captures", ()) if inner.op is op]
    if not captured:
        raise DependsOnInputs
    return captured


def _run(op: tf.Operation, inputs: list[Any], salt: int) -> list[Any]:
    if op.type in _INPUTS + _V1_CONTROL_FLOW_ENTRIES:
        return inputs * len(op.outputs)
    function = getattr(tf.raw_ops, op.type)
    parameters = inspect.signature(function).parameters
    attributes = {name: op.get_attr(name) for name in op.node_def.attr}
    arguments = {name: value for name, value in attributes.items() if name in parameters}
    for name, value in arguments.items():
        if op.node_def.attr[name].HasField("func") and tf_graphs.executing_eagerly():
            arguments[name] = value.name
    # Inputs come first, some under other names than in the op's definition.
    for name, argument in zip(parameters, op.op_def.input_arg, strict=False):
        if argument.number_attr or argument.type_list_attr:
            count = (
                attributes[argument.number_attr] if argument.number_attr else len(attributes[argument.type_list_attr])
            )
            arguments[name], inputs = inputs[:count], inputs[count:]
        else:
            arguments[name], *inputs = inputs
    if salt and op.type.startswith("Stateless"):
        arguments |= {name: salted(arguments[name], salt) for name in ("seed", "key") if name in arguments}
    return tf.nest.flatten(function(**arguments))
