"""Computes a symbolic initial value outside its trace, by running its ops again."""

import inspect
from typing import Any

import tensorflow as tf

from .._compat import tf_graphs
from .call import Call

_INPUTS = ("Placeholder", "PlaceholderWithDefault", "Merge")
_V1_CONTROL_FLOW_ENTRIES = ("Enter", "RefEnter", "Switch", "RefSwitch")


class DependsOnInputs(Exception):
    """The value cannot be computed, since the trace's inputs have none yet."""


class _Lifted(dict[tf.Operation, list[Any]]):
    """For one call: the outputs of each op that has been run again. Two variables may share a random draw."""


def lift(call: Call, value: Any, dtype: tf.DType | None) -> Any:
    """Computes a symbolic value where variables are made, by running its ops again there."""
    if not any(tf.is_tensor(leaf) for leaf in tf.nest.flatten(value)):
        return value
    value = tf.convert_to_tensor(value, dtype)
    done = call.part(_Lifted)

    def is_ready(tensor: tf.Tensor) -> bool:
        if isinstance(tensor, tf_graphs.EagerTensor):
            return True
        return tensor.op in done or (tensor.graph is call.store.graph and not tf_graphs.in_v1_control_flow(tensor.op))

    def result(tensor: tf.Tensor) -> Any:
        is_lifted = not isinstance(tensor, tf_graphs.EagerTensor) and tensor.op in done
        return done[tensor.op][tensor.value_index] if is_lifted else tensor

    pending = [value]
    with tf.init_scope():
        while pending:
            tensor = pending[-1]
            if is_ready(tensor):
                pending.pop()
            elif len(tensor.op.outputs) == 1 and (known := _static_value(tensor)) is not None:
                done[tensor.op] = [tf.constant(known, tensor.dtype)]
            elif missing := [source for source in _sources(tensor.op) if not is_ready(source)]:
                pending += missing
            else:
                done[tensor.op] = _run(tensor.op, [result(source) for source in _sources(tensor.op)])
    return result(value)


def _static_value(tensor: tf.Tensor) -> Any:
    op = tensor.op
    if op.type == "StridedSlice" and op.inputs[0].op.type == "Shape" and op.get_attr("shrink_axis_mask"):
        # `tf.shape(x)[-1]` is often known when the batch size is not.
        index, shape = tf.get_static_value(op.inputs[1]), op.inputs[0].op.inputs[0].shape
        return None if index is None or shape.rank is None else shape.as_list()[index[0]]
    return tf.get_static_value(tensor) if op.type in ("Const", "Shape", "Size", "Rank") else None


def _sources(op: tf.Operation) -> list[tf.Tensor]:
    if op.type not in _INPUTS:
        return list(op.inputs)[: 1 if op.type in _V1_CONTROL_FLOW_ENTRIES else None]
    captured = [outer for outer, inner in getattr(op.graph, "captures", ()) if inner.op is op]
    if not captured:
        raise DependsOnInputs
    return captured


def _run(op: tf.Operation, inputs: list[Any]) -> list[Any]:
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
    return tf.nest.flatten(function(**arguments))
