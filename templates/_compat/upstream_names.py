"""The names that we recognize in TensorFlow's and Keras's frames. No import fails if a release changes one of them."""

import sys
from collections.abc import Iterator
from types import CodeType
from typing import Any

import tensorflow as tf

# By the ends of a module's names in all versions: the `function()`s, `local=`s and `'string'`s that it must have.
_ALWAYS = {
    "while_loop": "while_loop()",
    "control_flow": "_tf_while_stmt() _tf_if_stmt()",
    "dataset_autograph": "_tf_ag_dataset_for_stmt()",
    "cond": "cond() pred_constant_value=",
    "cond_v2": "true_graph= branch_graphs=",
    "control_flow_switch_case": "_indexed_case_helper()",
    "smart_cond": "smart_cond()",
    "polymorphic_function": "__call__() _get_concrete_function_garbage_collected() _initialize()",
    "concrete_function": "_call_flat()",
    "util.nest": "map_structure() structure=",
    "func_graph": "func_graph_from_py_func() func_graph=",
    "custom_gradient": "inner() _eager_mode_decorator() _graph_mode_decorator() current_var_scope= "
    "inner_recompute_grad() f= args= kwargs=",
    "framework.ops": "_op_to_colocate_with()",
    "resource_variable_ops": "variable_accessed() _strided_slice_assign() _dense_var_to_tensor()",
    "eager.tape": "watch_variable()",
    "distribute.values": "_get_as_operand() _update()",
    "control_flow_ops": "_pfor_impl()",
    "structured_function": "wrapper_helper()",
    "impl.api": "_call_unconverted()",
    "pyct.loader": "'__autograph_generated_file'",
    "module.module": "_flatten_module()",
    "state_ops": "scatter_update()",
    "stateful_random_ops": "get_global_generator()",
    "variable_scope": "variable_scope_object=",
    "training_util": "get_global_step()",
    "checkpoint_utils": "init_from_checkpoint_fn=",
    "checkpoint.checkpoint": "save()",
    "checkpoint.restore": "checkpoint_position=",
    "saved_model.load": "_add_object_graph_edges() _restore_checkpoint()",
    "saving_lib": "_load_state()",
    "models.model engine.training": "to_json()",
    "backend tensorflow.rnn": "rnn()",
}
_KERAS_3 = {
    "layers.layer": "__call__() call_context= outputs= 'current_call_ctx'",
    "layers.rnn.rnn": "build()",
    "variables core": "_deferred_initialize() 'uninitialized_variables'",
    "seed_generator": "global_seed_generator()",
    "utils.naming": "unique_name= 'object_name_uids'",
    "name_scope core": "'name_scope_stack'",
    "saving_lib": "_walk_saveable()",
}
_KERAS_2 = {
    "engine.base_layer": "add_weight() _get_trainable_state() collected_losses= call_context= outputs=",
    "engine.sequential": "call()",
    "engine.training": "_init_batch_counters()",
    "base_rnn": "reset_states()",
    "backend": "proposed_name=",
    "saving_lib": "_is_keras_trackable() config_dict=",
    "saved_model.load": "_revive_layer_or_model_from_config()",
}


def needed() -> list[tuple[str, str]]:
    return [*_ALWAYS.items(), *(_KERAS_3 if hasattr(tf.keras, "ops") else _KERAS_2).items()]


def code_of(module: Any) -> CodeType:
    return module.__loader__.get_code(module.__name__)


def _names_in(code: CodeType) -> Iterator[str]:
    yield from (f"{code.co_name}()", *(f"{name}=" for name in code.co_varnames + code.co_cellvars))
    for constant in code.co_consts:
        yield from _names_in(constant) if isinstance(constant, CodeType) else [repr(constant)]


def missing() -> list[str]:
    """The names that the installed releases lack."""
    upstream = [name for name in sys.modules.copy() if name.startswith(("tensorflow.python.", "keras.", "tf_keras."))]
    lost = []
    for ends, names in needed():
        modules = (sys.modules[name] for name in upstream if name.endswith(tuple(f".{end}" for end in ends.split())))
        found = {name for module in modules for name in _names_in(code_of(module))}
        lost += [f"{name.rstrip('=')} in {ends.split()[0]}" for name in names.split() if name not in found]
    return lost
