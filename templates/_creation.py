"""Makes a real variable, whatever trace or loop the request came from."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Iterator
from typing import Any

import tensorflow as tf

from . import _tf
from ._call import Call
from ._store import Entry

_INPUTS = ("Placeholder", "PlaceholderWithDefault", "Merge")
_V1_CONTROL_FLOW_ENTRIES = ("Enter", "RefEnter", "Switch", "RefSwitch")


class _DependsOnInputs(Exception):
    pass


@contextlib.contextmanager
def outside_traces(*ours: tuple[int, _tf.Creator]) -> Iterator[None]:
    """Where variables last, with only the creators of users and strategies."""
    lasting = _tf.lasting_creators(_tf.default_graph())
    with tf.init_scope(), _tf.creators([*lasting, *ours]):
        yield


def create(call: Call, entry: Entry, next_creator: _tf.Creator, options: dict[str, Any]) -> tf.Variable:
    initial = options["initial_value"]
    if _tf.executing_eagerly():
        lasting = _tf.lasting_creators(graph := _tf.default_graph())
        if len(lasting) + 1 < len(_tf.creators_of(graph)):
            return _construct(options, initial)
        with _tf.creators(lasting):
            return next_creator(**options) if lasting else _tf.create_eagerly(next_creator, options)
    if callable(initial):
        # Most callables use nothing from the trace, and then they should leave nothing in it.
        with contextlib.suppress(Exception):
            return _construct(options, initial)
        with _tf.creators(_tf.lasting_creators(_tf.default_graph())):
            initial = initial()
    try:
        return _construct(options, _lift(call, initial, options.get("dtype")))
    except _DependsOnInputs:
        if _tf.can_initialize_from_inputs(_tf.default_graph()):
            return next_creator(**{**options, "initial_value": initial})
    raise _needs_inputs(call, entry)


def lift_or_refuse(call: Call, entry: Entry, value: Any) -> Any:
    try:
        return value if _tf.executing_eagerly() else _lift(call, value, entry.value.dtype)
    except _DependsOnInputs:
        raise _needs_inputs(call, entry) from None


def _needs_inputs(call: Call, entry: Entry) -> Exception:
    return call.refuse(
        f"the initial value of {entry.path or 'the variable'!r} at {entry.where} is computed from inputs that "
        "TensorFlow cannot evaluate in this trace. Call the template once eagerly first, with real inputs."
    )


def create_scratch(options: dict[str, Any]) -> tf.Variable:
    initial = options["initial_value"]
    if _tf.executing_eagerly():
        with _tf.creators([]):
            return _constructor(options)(**options)
    value = tf.convert_to_tensor(initial() if callable(initial) else initial, options.get("dtype"))
    graph = _tf.default_graph()
    if _tf.in_xla(graph):
        # XLA cannot make a variable, so this one lasts as long as the graph and is reset by each run.
        variable = _construct(options, lambda: tf.zeros(value.shape, value.dtype))
        variable.assign(value)
        graph.add_to_collection("scratch_variables", variable)
        return variable
    return _tf.per_run_variable(value, options.get("name") or "Variable", options.get("trainable") is not False)


def _constructor(options: dict[str, Any]) -> _tf.Creator:
    return tf.compat.v1.Variable if "use_resource" in options else tf.Variable


def _construct(options: dict[str, Any], initial: Any) -> tf.Variable:
    with outside_traces():
        return _constructor(options)(**{**options, "initial_value": initial})


def _lift(call: Call, value: Any, dtype: tf.DType | None) -> Any:
    """Computes a symbolic value where variables are made, by running its ops again there."""
    if not any(tf.is_tensor(leaf) for leaf in tf.nest.flatten(value)):
        return value
    value = tf.convert_to_tensor(value, dtype)
    done: dict[tf.Operation, list[Any]] = call.noted().setdefault("lifted", {})

    def is_ready(tensor: tf.Tensor) -> bool:
        if isinstance(tensor, _tf.EagerTensor):
            return True
        return tensor.op in done or (tensor.graph is call.store.graph and not _tf.in_v1_control_flow(tensor.op))

    def result(tensor: tf.Tensor) -> Any:
        is_lifted = not isinstance(tensor, _tf.EagerTensor) and tensor.op in done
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
        raise _DependsOnInputs
    return captured


def _run(op: tf.Operation, inputs: list[Any]) -> list[Any]:
    if op.type in _INPUTS + _V1_CONTROL_FLOW_ENTRIES:
        return inputs * len(op.outputs)
    function = getattr(tf.raw_ops, op.type)
    parameters = inspect.signature(function).parameters
    attributes = {name: op.get_attr(name) for name in op.node_def.attr}
    arguments = {name: value for name, value in attributes.items() if name in parameters}
    for name, value in arguments.items():
        if op.node_def.attr[name].HasField("func") and _tf.executing_eagerly():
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
