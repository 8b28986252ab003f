"""With an untested TensorFlow, the first call finds out whether our hooks still work."""

import concurrent.futures
import contextlib
import functools
import gc
import random
import sys
import types

import numpy as np
import probes
import pytest
import tensorflow as tf
from support import KERAS_3, TF_VERSION, keras, python, v1

from templates import TemplateError, _self_check, template
from templates._compat import upstream_names, versions
from templates._compat.roles import Role
from templates._compat.tf import tf_graphs, tf_tracing
from templates._frames import sites

KERAS_2 = not KERAS_3
HAS_FILES = "Keras's files" in probes.PROBES
LOOPS, BRANCHES, INNER = "AutoGraph's loops", "tf.cond and other branches", "a tf.function inside a template"
HOSTING, MODELS, NAMES = "a template in a Keras layer", "Keras's models inside a template", "Keras's names and classes"
SAVED_MODELS = "Keras's SavedModels"

# What we lose, the end of the upstream module's name, the name to change there, the probe, and whether it applies.
BREAKAGES = [
    (Role.LOOP, "while_loop control_flow_ops", "while_loop", "tf.while_loop", True),
    (Role.CONVERTED_LOOP, "control_flow", "_tf_while_stmt", LOOPS, True),
    (Role.CONVERTED_LOOP, "dataset_autograph", "_tf_ag_dataset_for_stmt", LOOPS, TF_VERSION >= (2, 15)),
    (Role.BRANCH, "cond control_flow_ops", "cond", BRANCHES, True),
    (Role.BRANCH, "control_flow_switch_case control_flow_ops", "_indexed_case_helper", BRANCHES, True),
    (Role.FUNCTION, "polymorphic_function def_function", "__call__", INNER, True),
    (Role.FUNCTION, "polymorphic_function def_function", "_get_concrete_function_garbage_collected", INNER, True),
    (Role.MAPPING, "util.nest", "map_structure", "tf.nest.map_structure", True),
    (Role.TRACE, "func_graph", "func_graph_from_py_func", INNER, True),
    (Role.RECOMPUTATION, "custom_gradient", "inner", "tf.recompute_grad", True),
    (Role.BRANCH, "smart_cond", "smart_cond", BRANCHES, True),
    (Role.CUSTOM_GRADIENT, "custom_gradient", "_eager_mode_decorator", "tf.custom_gradient", True),
    (Role.CUSTOM_GRADIENT, "custom_gradient", "_graph_mode_decorator", "tf.custom_gradient", True),
    ("local", "cond_v2", "true_graph", BRANCHES, True),
    ("local", "cond_v2", "branch_graphs", BRANCHES, True),
    ("local", "cond control_flow_ops", "pred_constant_value", BRANCHES, True),
    ("frame", "concrete_function eager.function", "_call_flat", "watching a first call's ops", True),
    ("frame", "module.module", "_flatten_module", "freezing", True),
    ("frame", "engine.base_layer", "_get_trainable_state", "freezing", KERAS_2),
    ("local", "engine.base_layer", "collected_losses", "freezing", KERAS_2),
    ("frame", "layers.rnn.rnn", "build", "a cell in a Keras model", KERAS_3),
    ("frame", "state_ops", "scatter_update", "writes to a variable", True),
    (Role.BOOKKEEPING, "stateful_random_ops", "get_global_generator", "the global random generator", True),
    (Role.BOOKKEEPING, "seed_generator", "global_seed_generator", "Keras's global seed", KERAS_3),
    (Role.BOOKKEEPING, "engine.training", "_init_batch_counters", MODELS, KERAS_2),
    (Role.LAYER_CALL, "layers.layer", "__call__", MODELS, KERAS_3),
    (Role.LAYER_CALL, "engine.sequential", "call", MODELS, KERAS_2),
    (Role.ADD_WEIGHT, "base_layer", "add_weight", "Keras's weights and losses", KERAS_2),
    (Role.ADD_WEIGHT, "base_layer_v1", "add_weight", "Keras's weights and losses", KERAS_2),
    (Role.RNN_STATE, "base_rnn", "reset_states", "Keras's stateful RNNs", KERAS_2),
    ("frame", "polymorphic_function def_function", "_initialize", "creating variables in a trace", True),
    ("frame", "structured_function", "wrapper_helper", "AutoGraph's conversion", True),
    ("frame", "impl.api", "_call_unconverted", "AutoGraph's conversion", True),
    ("frame", "checkpoint.checkpoint", "save", "checkpoints", True),
    ("frame", "variables core", "_deferred_initialize", MODELS, KERAS_3),
    ("frame", "saving_lib", "_load_state", "Keras's files", HAS_FILES),
    ("frame", "saving_lib", "_is_keras_trackable", "Keras's files", HAS_FILES and KERAS_2),
    ("frame", "models.model engine.training", "to_json", "Keras's configurations", True),
    ("frame", "saved_model.load", "_add_object_graph_edges", SAVED_MODELS, KERAS_2),
    ("frame", "saved_model.load", "_revive_layer_or_model_from_config", SAVED_MODELS, KERAS_2),
    ("frame", "training_util", "get_global_step", "the global step", True),
    ("frame", "control_flow_ops", "_pfor_impl", "the outputs of Keras's layers", True),
    ("frame", "backend tensorflow.rnn", "rnn", "the outputs of a cell in a Keras RNN", True),
    ("local", "saving_lib", "config_dict", "Keras's files", HAS_FILES and KERAS_2),
    ("local", "checkpoint.restore", "checkpoint_position", "checkpoints", True),
    ("local", "variable_scope", "variable_scope_object", "variable scopes", True),
    ("local", "utils.naming", "unique_name", NAMES, KERAS_3),
    ("local", "backend", "proposed_name", NAMES, KERAS_2),
    ("text", "name_scope core", "name_scope_stack", HOSTING, KERAS_3),
    ("text", "utils.naming", "object_name_uids", NAMES, KERAS_3),
    ("text", "layers.layer", "current_call_ctx", HOSTING, KERAS_3),
    ("text", "pyct.loader", "__autograph_generated_file", "AutoGraph's conversion", True),
]


@functools.lru_cache(maxsize=1)
def functions(modules_imported):
    return [item for item in gc.get_objects() if type(item) is types.FunctionType]


def renamed(code, kind, old):
    """The code with another name for a function, a local or a string, also in the functions that it defines."""

    def swap(items):
        return tuple(old.upper() if isinstance(item, str) and item == old else item for item in items)

    constants = tuple(renamed(item, kind, old) if type(item) is types.CodeType else item for item in code.co_consts)
    if kind == "local":
        changes = {field: swap(getattr(code, field)) for field in ("co_varnames", "co_cellvars", "co_freevars")}
    else:
        changes = {"co_consts": swap(constants)} if kind == "text" else {"co_name": swap([code.co_name])[0]}
    return code.replace(**{"co_consts": constants, **changes})


def rename(monkeypatch, kind, modules, old):
    ends, count = tuple(f".{end}" for end in modules.split()), 0
    for function in functions(len(sys.modules)):
        module = str(function.__globals__.get("__name__"))
        is_upstream = module.startswith(("tensorflow.", "keras.", "tf_keras.")) and module.endswith(ends)
        if is_upstream and (code := renamed(function.__code__, kind, old)) != function.__code__:
            monkeypatch.setattr(function, "__code__", code)
            count += 1
    assert count
    sites.known.clear()


@pytest.fixture
def use(monkeypatch):
    """Makes TensorFlow seem newer. Gives a function that chooses the programs for a new check."""
    if TF_VERSION < (2, 16):
        pytest.skip("TensorFlow before 2.16 has other module names, and cannot meet an untested Keras")
    monkeypatch.setattr(tf, "__version__", "2.99.0")
    monkeypatch.setattr(_self_check, "check", _self_check.Check())
    return lambda table: monkeypatch.setattr(_self_check, "PROGRAMS", table)


def first_call():
    return template("model")(lambda: tf.Variable(2.0) + 1.0)()


@pytest.mark.parametrize(
    "kind, modules, old, name", [pytest.param(*row[:4], id=f"{row[1]}-{row[2]}") for row in BREAKAGES if row[4]]
)
def test_each_name_matters(monkeypatch, kind, modules, old, name):
    assert passes(name)
    if old == "__autograph_generated_file":
        monkeypatch.setattr(tf_tracing.autograph._TRANSPILER._cache, "_cache", {})  # So that it converts again.
    rename(monkeypatch, kind, modules, old)
    assert not passes(name, may_raise=True)


def passes(name, may_raise=False):
    """A broken hook may leave state behind, so a probe has a thread and a graph of its own."""

    def run():
        with tf.Graph().as_default(), tf_graphs.eager_mode():
            return probes.PROBES[name]()

    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        future = pool.submit(run)
    return not (may_raise and future.exception()) and future.result()


@pytest.mark.parametrize("name", sorted(probes.PROBES.keys() - {row[3] for row in BREAKAGES if row[4]}))
def test_the_other_probes(name):
    assert passes(name)


# Keras imports `base_layer_v1` only for a v1 graph, so the table cannot ask for it.
@pytest.mark.parametrize(
    "kind, modules, old", [row[:3] for row in BREAKAGES if row[4] and row[1] != "base_layer_v1"], ids=str
)
def test_a_changed_name_is_reported(use, monkeypatch, kind, modules, old):
    use({})
    read, ends = upstream_names.code_of, tuple(f".{end}" for end in modules.split())
    rows = [row for row in upstream_names.needed() if old in row[1]]
    monkeypatch.setattr(upstream_names, "needed", lambda: rows)
    assert not upstream_names.missing()
    monkeypatch.setattr(
        upstream_names, "code_of", lambda m: renamed(read(m), kind, old) if m.__name__.endswith(ends) else read(m)
    )
    newest = ".".join(map(str, versions.NEWEST_TESTED["TensorFlow"]))
    for _ in range(2):
        with pytest.raises(TemplateError) as caught:
            first_call()
        assert all(part in str(caught.value) for part in ("TensorFlow 2.99.0", old, f"newest tested is {newest}"))


def test_every_role_is_broken():
    assert {row[0] for row in BREAKAGES} >= set(Role)


def test_a_program_that_raises_is_reported_with_its_error(use):
    use({"first": lambda: 1 / 0, "second": lambda: True, "third": lambda: False})
    with pytest.raises(TemplateError, match=r"failed for first; third\.") as caught:
        first_call()
    assert isinstance(caught.value.__cause__, ZeroDivisionError)


def test_tested_versions_run_no_check(use, monkeypatch):
    use({"never": lambda: False})
    monkeypatch.setattr(versions, "NEWEST_TESTED", {"TensorFlow": (2, 99), "Keras": (99, 0)})
    assert float(first_call()) == 3


def test_threads_wait_for_one_check(use):
    runs = []
    use({"slow": lambda: runs.append(probes.converted_loops())})
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        errors = [future.exception() for future in [pool.submit(first_call) for _ in range(4)]]
    assert runs == [True] and all(isinstance(error, TemplateError) for error in errors)


def test_the_check_passes_wherever_the_first_call_is(use):
    """All of these contexts at once, since a whole check takes seconds."""
    policy, results = keras.mixed_precision.global_policy(), []
    layer = probes.Host(lambda x: results.append(first_call()) or x)
    with contextlib.ExitStack() as stack:
        stack.callback(keras.mixed_precision.set_global_policy, policy)
        keras.mixed_precision.set_global_policy("mixed_bfloat16")
        stack.callback(tf.config.run_functions_eagerly, False)
        tf.config.run_functions_eagerly(True)
        with tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"]).scope(), tf.GradientTape() as tape:
            tf.function(lambda: layer(tf.ones(1)), autograph=False).get_concrete_function()
        assert tf.config.functions_run_eagerly() and keras.mixed_precision.global_policy().name == "mixed_bfloat16"
    assert len(results) == len(tape.watched_variables()) == 1


def test_the_check_leaves_no_trace(use, monkeypatch):
    def observe(action):
        keras.backend.clear_session()
        keras.utils.set_random_seed(1)
        tf.random.uniform([])
        action()
        graph = v1.get_default_graph()
        return (
            [float(tf.random.uniform([])), random.random(), np.random.rand()],
            [probes.Scale().name, probes.Host().name, keras.Sequential().name, str(first_call().numpy())],
            {key: len(graph.get_collection(key)) for key in graph.get_all_collection_keys()},
        )

    module = sys.modules[tf.random.get_global_generator.__module__]
    monkeypatch.setattr(module, "global_generator", None)
    try:
        assert observe(first_call) == observe(first_call)
    finally:
        tf.random.set_seed(None)
        vars(getattr(keras.backend, "_SEED_GENERATOR", observe)).clear()
    assert module.global_generator is None


IN_TF1 = """
import sys, tensorflow as tf
tf.compat.v1.disable_v2_behavior()
tf.__version__ = "2.99.0"
store = sys.modules["tensorflow.python.ops.variable_scope"]
lazy = vars(store).pop("_LazyEvalTensor")
try:
    import templates
except ImportError as error:
    print(error)
store._LazyEvalTensor = lazy
import templates
with tf.Graph().as_default():
    bases = type(tf.keras.layers.Dense(1)).__mro__
y = templates.template("model")(lambda: templates.get_variable("w", initializer=2.0) + 1.0)()
assert tf.keras.layers.Dense.__mro__ == bases and not tf.executing_eagerly()
with tf.compat.v1.Session() as session:
    session.run(tf.compat.v1.global_variables_initializer())
    print(session.run(y), [variable.name for variable in tf.compat.v1.global_variables()])
"""


@pytest.mark.skipif(TF_VERSION < (2, 16), reason="TensorFlow before 2.16 has other module names")
def test_a_moved_name_fails_the_import_and_the_check_passes_without_eager_execution():
    """Each needs a new process, and they share one."""
    error, result = python("-c", IN_TF1).splitlines()[-2:]
    assert all(part in error for part in ("TensorFlow 2.99.0", "_LazyEvalTensor", "newest tested"))
    assert result == "3.0 ['model/w:0']"
