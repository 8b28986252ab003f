"""Private TensorFlow and Keras API that a release could move without an import failing.

The rest fails on import, or in the tests of the feature that uses it.
"""

import inspect
import sys

import pytest
import tensorflow as tf
from private_names import offences
from support import KERAS_3, keras, python, v1

from templates import template
from templates._compat.keras import keras_files
from templates._compat.roles import Role
from templates._compat.tf import tf_graphs, tf_tracing
from templates._engine.tf1.scopes import Scope
from templates._frames.stack import follow


def roles_under(run):
    """The roles of the frames between here and the variables that `run` makes."""
    top, found = sys._getframe(), set()

    def note(next_creator, **options):
        found.update(mark.role for mark in follow(sys._getframe(), top)[2])
        return next_creator(**options)

    def probe(*inputs):
        found.update(mark.role for mark in follow(sys._getframe(), top)[2])
        return inputs[0] if inputs else tf.constant(True)

    with tf.variable_creator_scope(note):
        run(probe)
    return found


def converted(body):
    return lambda probe: tf.function(body)(probe, tf.constant(True))


def while_statement(probe, flag):
    while not flag:
        probe()


def for_over_range(probe, flag):
    for _ in tf.range(1):
        probe()


def for_over_tensor(probe, flag):
    for _ in tf.zeros(1):
        probe()


def for_over_dataset(probe, flag):
    for _ in tf.data.Dataset.range(1):
        probe()


def if_statement(probe, flag):
    if flag:
        probe()


def global_generator(_):
    tf.random.set_global_generator(None)
    tf.random.get_global_generator()


ROLES = [
    (Role.LOOP, lambda probe: tf.while_loop(lambda i: i < 1, lambda i: [probe(i) + 1], [0])),
    (Role.LOOP, lambda probe: tf.map_fn(probe, tf.ones(1))),
    (Role.BRANCH, lambda probe: tf.cond(tf.constant(True), probe, probe)),
    (Role.BRANCH, lambda probe: tf.switch_case(tf.constant(0), [probe])),
    (Role.BRANCH, lambda probe: tf.case([(tf.constant(True), probe)], probe)),
    (Role.BRANCH, converted(if_statement)),
    *(
        (Role.CONVERTED_LOOP, converted(body))
        for body in (while_statement, for_over_range, for_over_tensor, for_over_dataset)
    ),
    (Role.FUNCTION, lambda probe: tf.function(probe)()),
    (Role.FUNCTION, lambda probe: tf.function(probe).get_concrete_function()),
    (Role.TRACE, lambda probe: tf.function(probe)()),
    (Role.RECOMPUTATION, lambda probe: tf.recompute_grad(probe)(tf.ones(1))),
    (Role.BOOKKEEPING, global_generator),
]
if KERAS_3:
    ROLES.append((Role.LAYER_CALL, lambda probe: keras.layers.Lambda(probe, (1,))(tf.ones([1, 1]))))
else:
    ROLES += [
        (Role.LAYER_CALL, lambda _: keras.Sequential([keras.layers.Dense(1)])(tf.ones([1, 1]))),
        (Role.ADD_WEIGHT, lambda _: keras.layers.Dense(1).build([1])),
        (Role.BOOKKEEPING, lambda _: keras.Sequential()),
        (Role.RNN_STATE, lambda _: keras.layers.GRU(1, stateful=True)(tf.ones([1, 1, 1]))),
    ]


@pytest.mark.parametrize("role, run", ROLES)
def test_frames_are_recognised(role, run):
    assert role in roles_under(run)


def test_our_scope_takes_tensorflows_arguments():
    ours, theirs = (inspect.signature(cls.get_variable).parameters.values() for cls in (Scope, v1.VariableScope))
    assert [(one.name, one.default) for one in ours] == [(one.name, one.default) for one in theirs]


def test_the_creator_of_tf_function_is_left_out():
    counts = []

    @tf.function
    def trace():
        graph = tf_graphs.default_graph()
        counts.extend([len(tf_graphs.creators_of(graph)), len(tf_graphs.lasting_creators(graph))])

    with tf.variable_creator_scope(lambda next_creator, **options: next_creator(**options)):
        trace()
    assert counts == [2, 1]


def test_converted_code_leads_to_its_source():
    conversion = tf_tracing.conversion_of(tf.autograph.to_graph(if_statement).__code__)
    assert conversion.code is if_statement.__code__
    assert (if_statement.__code__.co_firstlineno + 2, 8) in conversion.origins.values()


def test_tapes_and_accumulators_show():
    x = tf.constant(1.0)
    assert tf_graphs.nothing_records()
    for recorder in (tf.GradientTape(), tf.autodiff.ForwardAccumulator(x, x)):
        with recorder:
            assert not tf_graphs.nothing_records()


def test_layer_calls_are_seen_also_after_clear_session():
    model = template("model")(lambda: keras.layers.ActivityRegularization(l1=1.0)(tf.ones([1, 1])))
    for _ in range(2):
        model()
        assert len(model.losses) == 1
        keras.backend.clear_session()


@pytest.mark.skipif(not KERAS_3, reason="Keras 2 has no KerasSaveable")
def test_a_keras_3_that_would_not_save_templates_is_refused(monkeypatch):
    monkeypatch.delitem(sys.modules, "keras.src.saving.keras_saveable")
    with pytest.raises(ImportError, match=r"keras>=3\.3\.3"):
        keras_files._saveable_base()


@pytest.mark.parametrize(
    "line",
    [
        "variable._handle_name",
        "getattr(layer, '_losses')",
        "vars(layer)['_trainable']",
        "from tensorflow.python.framework import ops",
        "class Ours(tf.Module):\n    def _trackable_children(self): ...",
    ],
)
def test_lint_finds_private_names_in_any_folder_but_compat(tmp_path, line):
    for folder in ("_compat", "_engine/deeper"):
        (tmp_path / folder).mkdir(parents=True)
        (tmp_path / folder / "module.py").write_text(line)
    (found,) = offences(tmp_path)
    assert "deeper" in found


def test_nested_templates_before_tensorflow_has_started():
    program = "from templates import template; print(template('outer')(lambda: template('inner')(lambda: 5)())())"
    assert python("-c", program).split()[-1] == "5"
