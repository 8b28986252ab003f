"""Makes a real variable, whatever trace or loop the request came from."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from ..._compat.tf import tf_graphs, tf_tracing, tf_variables
from ..._state.entries import Spec, VariableEntry
from ..call import Call, Mode
from .lifting import DependsOnInputs, depends_on_writes, is_symbolic, lift

_PYTHON_DTYPES = {"f": tf.float32, "i": tf.int32, "b": tf.bool, "c": tf.complex128, "U": tf.string, "S": tf.string}
# Features add to these on import. The first may change a new variable's options, and then give its shape.
BEFORE_CREATION: list[Callable[[Call, VariableEntry, dict[str, Any]], tf.TensorShape | None]] = []
# These are told of it before the function gets it.
AFTER_CREATION: list[Callable[[Call, VariableEntry], None]] = []


@contextlib.contextmanager
def outside_traces(*ours: tuple[int, tf_graphs.Creator]) -> Iterator[None]:
    """Where variables last, with only the creators of users and strategies."""
    lasting = tf_graphs.lasting_creators(tf_graphs.default_graph())
    with tf.init_scope(), tf_graphs.creators([*lasting, *ours]):
        yield


def shape_and_dtype(initial: Any, shape: Any, dtype: Any) -> tuple[Any, Any]:
    """What a request says of its variable, without running a callable or adding an op."""
    if initial is None or callable(initial):
        return shape, dtype
    if not hasattr(initial, "dtype"):
        if any(map(tf.is_tensor, tf.nest.flatten(initial)) if isinstance(initial, (list, tuple)) else ()):
            initial = tf.convert_to_tensor(initial, dtype)
        else:
            initial = np.asarray(initial)
            dtype = _PYTHON_DTYPES.get(initial.dtype.kind) if dtype is None else dtype
    return initial.shape if shape is None else shape, initial.dtype if dtype is None else dtype


def make(call: Call, entry: VariableEntry, known_shape: Any, next_creator: tf_graphs.Creator, **options: Any) -> Any:
    """Creates an entry's variable, from its saved value if one is waiting."""
    for prepare in BEFORE_CREATION:
        known_shape = prepare(call, entry, options) or known_shape
    if entry.path and entry.path in call.store.waiting:
        shape, dtype = shape_and_dtype(options["initial_value"], known_shape, options.get("dtype"))
        if shape is None and options["initial_value"] is not None:
            shape, dtype = traced_shape_and_dtype(options["initial_value"], dtype)
        if (saved := call.store.waiting.take(entry, Spec(tf.TensorShape(shape), dtype))) is not None:
            options["initial_value"] = saved
    entry.set_variable(_create(call, entry, next_creator, options), options.get("collections"))
    for tell in AFTER_CREATION:
        tell(call, entry)
    return entry.value


def traced_shape_and_dtype(initializer: Any, dtype: Any) -> tuple[tf.TensorShape | None, tf.DType | None]:
    """What a callable would give, found without computing it where that is possible."""
    try:
        with outside_traces(), tf_graphs.FuncGraph("initializer").as_default():
            value = tf.convert_to_tensor(initializer(), dtype)
    except Exception:  # It works only eagerly, or only in the caller's trace.
        value = tf.convert_to_tensor(initializer(), dtype)
    return value.shape, value.dtype


def _create(call: Call, entry: VariableEntry, next_creator: tf_graphs.Creator, options: dict[str, Any]) -> tf.Variable:
    initial = options["initial_value"]
    if tf_graphs.executing_eagerly():
        if call.graph and call.mode is Mode.KEEP:  # The factory of `once` may close over tensors of the trace.
            return _construct(options, _evaluated(call, entry, initial() if callable(initial) else initial, options))
        lasting = tf_graphs.lasting_creators(graph := tf_graphs.default_graph())
        if len(lasting) + 1 < len(tf_graphs.creators_of(graph)):
            return _construct(options, initial)
        with tf_graphs.creators(lasting):
            return next_creator(**options) if lasting else tf_variables.create_eagerly(next_creator, options)
    if callable(initial):
        # Most callables use nothing from the trace, and then they should leave nothing in it.
        with contextlib.suppress(Exception):
            return _construct(options, initial)
        with tf_graphs.creators(tf_graphs.lasting_creators(tf_graphs.default_graph())):
            initial = initial()
    try:
        return _construct(options, lift(call, initial, options.get("dtype")))
    except DependsOnInputs:
        # TensorFlow's own way knows nothing of earlier writes, and would run the later ones twice.
        if tf_tracing.can_initialize_from_inputs(tf_graphs.default_graph()) and not depends_on_writes(initial):
            return next_creator(**{**options, "initial_value": initial})
    raise _needs_inputs(call, entry)


def _evaluated(call: Call, entry: VariableEntry, value: Any, options: dict[str, Any]) -> Any:
    try:
        return lift(call, value, options.get("dtype")) if is_symbolic(value) else value
    except DependsOnInputs:
        raise _needs_inputs(call, entry) from None


def lift_or_refuse(call: Call, entry: VariableEntry, value: Any) -> Any:
    try:
        return value if tf_graphs.executing_eagerly() else lift(call, value, entry.value.dtype)
    except DependsOnInputs:
        raise _needs_inputs(call, entry) from None


def _needs_inputs(call: Call, entry: VariableEntry) -> Exception:
    return call.refuse(
        f"the initial value of {entry.path or 'the variable'!r} at {entry.where} is computed from inputs that "
        "TensorFlow cannot evaluate in this trace. Call the template once eagerly first, with real inputs. If a "
        "layer initializes itself from its first input, also keep it with once(lambda: ..., name)."
    )


def create_scratch(options: dict[str, Any]) -> tf.Variable:
    initial = options["initial_value"]
    if tf_graphs.executing_eagerly():
        with tf_graphs.creators([]):
            variable = _constructor(options)(**options)
            if tf_graphs.default_graph().building_function:  # Keras leaves the trace to make some variables.
                tf_variables.reset_on_each_run(variable, initial)
            return variable
    value = tf.convert_to_tensor(initial() if callable(initial) else initial, options.get("dtype"))
    graph = tf_graphs.default_graph()
    if tf_graphs.in_xla(graph):
        # XLA cannot make a variable, so this one lasts as long as the graph and is reset by each run.
        variable = _construct(options, lambda: tf.zeros(value.shape, value.dtype))
        variable.assign(value)
        graph.add_to_collection("scratch_variables", variable)
        return variable
    return tf_variables.per_run_variable(
        value, options.get("name") or "Variable", options.get("trainable") is not False
    )


def create_temporary(value: tf.Tensor, shape: tf.TensorShape) -> tf.Variable:
    """A variable for state that is needed until this eager call, or this run of the graph, ends."""
    options = {"initial_value": value, "trainable": False, "shape": shape}
    if not tf_graphs.executing_eagerly():
        return create_scratch(options)
    with tf_graphs.creators([]):
        return tf.Variable(**options)


def _constructor(options: dict[str, Any]) -> tf_graphs.Creator:
    return tf.compat.v1.Variable if "use_resource" in options else tf.Variable


def _construct(options: dict[str, Any], initial: Any) -> tf.Variable:
    with outside_traces():
        options = {**options, "initial_value": initial}
        if tf_graphs.executing_eagerly() and not tf_graphs.creators_of(tf_graphs.default_graph()):
            return tf_variables.create_eagerly(_constructor(options), options)
        return _constructor(options)(**options)
