"""The functions of TensorFlow and Keras that matter to a variable made under them. They have no hook, only a name."""

import enum
from types import FrameType
from typing import Any

import tensorflow as tf

from .libraries import KERAS_PACKAGES


class Role(enum.Enum):
    """What a library's frame means for the variables made under it."""

    LOOP = enum.auto()  # `tf.while_loop`, and all that is built on it.
    CONVERTED_LOOP = enum.auto()  # A `for` or `while` statement that AutoGraph made a graph loop.
    BRANCH = enum.auto()  # `tf.cond` and its kin.
    MAPPING = enum.auto()  # `tf.nest.map_structure`.
    FUNCTION = enum.auto()  # A call of a `tf.function`.
    TRACE = enum.auto()  # One trace of a function or a branch.
    RECOMPUTATION = enum.auto()  # `tf.recompute_grad`.
    CUSTOM_GRADIENT = enum.auto()  # The function under `tf.custom_gradient`.
    BOOKKEEPING = enum.auto()  # Makes state of the process or of Keras, which is no part of a model.
    LAYER_CALL = enum.auto()  # May run a layer's `call` twice.
    ADD_WEIGHT = enum.auto()  # Keras 2's, which has the regularizer.
    RNN_STATE = enum.auto()  # Keras 2 makes this state trainable, and then keeps it out of its weights.


# The roles that may run the code under them more than once. No other matters to a variable that goes by name.
REPEATING = (Role.LOOP, Role.CONVERTED_LOOP, Role.FUNCTION, Role.RECOMPUTATION, Role.CUSTOM_GRADIENT, Role.LAYER_CALL)

# Each role, the last parts of its modules' names in all versions, and its functions.
_TENSORFLOW = [
    (Role.LOOP, "while_loop control_flow_ops", "while_loop"),
    (Role.BRANCH, "cond control_flow_ops control_flow_switch_case", "cond _indexed_case_helper"),
    (Role.BRANCH, "control_flow conditional_expressions logical", "_tf_if_stmt _tf_if_exp _tf_lazy_and _tf_lazy_or"),
    (Role.BRANCH, "smart_cond", "smart_cond"),
    (Role.CUSTOM_GRADIENT, "custom_gradient", "_eager_mode_decorator _graph_mode_decorator"),
    (Role.FUNCTION, "polymorphic_function def_function", "__call__ _get_concrete_function_garbage_collected"),
    (Role.MAPPING, "util.nest", "map_structure"),
    (Role.TRACE, "func_graph", "func_graph_from_py_func"),
    (Role.RECOMPUTATION, "custom_gradient", "inner"),
    (Role.BOOKKEEPING, "stateful_random_ops", "get_global_generator"),
]
_KERAS = [
    (Role.LAYER_CALL, "layer", "__call__"),
    (Role.LAYER_CALL, "engine.sequential", "call"),
    (Role.ADD_WEIGHT, "base_layer base_layer_v1", "add_weight"),
    (Role.RNN_STATE, "base_rnn base_conv_rnn", "reset_states"),
    (Role.BOOKKEEPING, "seed_generator", "global_seed_generator"),
    (Role.BOOKKEEPING, "training", "_init_batch_counters _configure_steps_per_execution"),
]


def arm_of(frame: FrameType, callee: FrameType | None) -> int | None:
    """Which of its functions a branch is running. None where the other mode may have no such branch."""
    outer = frame.f_back
    while outer and (module := outer.f_globals.get("__name__", "")).startswith(("tensorflow.", *KERAS_PACKAGES)):
        is_layers = "self" in outer.f_code.co_varnames[:1] and not module.startswith("tensorflow.")
        if is_layers or ".autograph.operators." in module:
            return None
        outer = outer.f_back
    name, own, inner = frame.f_code.co_name, frame.f_locals, callee.f_locals if callee else {}
    if name == "smart_cond":  # Without a constant it calls `cond`.
        return None if own["pred_value"] is None else int(not own["pred_value"])
    if name == "_indexed_case_helper":
        return len(inner["branch_graphs"]) if "branch_graphs" in inner else int(own["branch_index"])
    if name == "cond" and "pred_constant_value" in inner:
        return int(not inner["pred_constant_value"])
    return int("true_graph" in inner or "context_f" in own) if name == "cond" else None


def keys_being_mapped(frame: FrameType) -> list[tuple[Any, ...]]:
    """The keys and indices that lead to each item of a `map_structure`."""
    return list(tf.__internal__.nest.yield_flat_paths(frame.f_locals["structure"][0]))


def role_of_frame(frame: FrameType) -> Role | None:
    return role_of(str(frame.f_globals.get("__name__")), frame.f_code.co_name)


def role_of(module: str, function: str) -> Role | None:
    is_tensorflows = module.startswith("tensorflow.python.")
    if (
        is_tensorflows
        and function.startswith(("_tf_", "_known_len_tf_"))
        and function.endswith(("for_stmt", "while_stmt"))
    ):
        return Role.CONVERTED_LOOP
    table = _TENSORFLOW if is_tensorflows else _KERAS if module.partition(".")[0] in KERAS_PACKAGES else []
    for role, modules, functions in table:
        if function in functions.split() and module.endswith(tuple(f".{end}" for end in modules.split())):
            return role
    return None
