"""Object-based checkpoints, parent modules and exports."""

import json

import numpy as np
import pytest
import sonnet as snt
import tensorflow as tf
from stored_models import PATHS, Holder, X, every_kind, tf1_style
from support import assert_close, both_modes, keras, python, same_objects, v1

from templates import TemplateError, get_variable, make_template, once, template


def save(path, **objects):
    return tf.train.Checkpoint(**objects).save(str(path / "state"))


def test_keys(tmp_path):
    model = template(every_kind)
    model(X)
    keys = {key.partition("/.ATTRIBUTES")[0] for key, _ in tf.train.list_variables(save(tmp_path, m=model))}
    assert list(model.named_variables) == PATHS
    expected = {"m/" + path.replace("/", ".S") for path in PATHS[:-1]} | {"m/inner/Variable"}
    assert keys == expected | {"save_counter", "_CHECKPOINTABLE_OBJECT_GRAPH"}


@both_modes
@pytest.mark.parametrize("built", [True, False])
def test_restore(tmp_path, mode, built):
    saved, model = template(every_kind), template(every_kind)
    expected = saved(X)
    if built:
        mode(model)(X)
    status = tf.train.Checkpoint(m=model).restore(save(tmp_path, m=saved))
    assert_close(mode(model)(X), expected)
    status.assert_consumed()


@both_modes
def test_restore_methods_and_captured_layers(tmp_path, mode):
    saved, holder = Holder(), Holder()
    expected = saved.forward(X)
    status = tf.train.Checkpoint(m=holder).restore(save(tmp_path, m=saved))
    assert_close(mode(holder.forward)(X), expected)
    status.assert_consumed()


def test_manager_and_another_process(tmp_path):
    model = template(every_kind)
    expected = model(X)
    tf.train.CheckpointManager(tf.train.Checkpoint(m=model), str(tmp_path), 1).save()
    printed = python(
        "-c",
        "import sys, tensorflow as tf; from stored_models import *\n"
        "for _ in range(3): keras.layers.Dense(1), template(every_kind)(X)\n"
        "model = template(every_kind)\n"
        "status = tf.train.Checkpoint(m=model).restore(tf.train.latest_checkpoint(sys.argv[1]))\n"
        "print(tf.function(model)(X).numpy().tolist()); status.assert_consumed()",
        tmp_path,
    )
    assert_close(np.array(json.loads(printed)), expected)


@both_modes
def test_the_first_calls_updates_to_restored_state_are_kept(tmp_path, mode):
    saved = template("count")(lambda: tf.Variable(0, trainable=False).assign_add(1) + 0)
    model = saved.clone()
    saved(), saved()
    tf.train.Checkpoint(m=model).restore(save(tmp_path, m=saved))
    assert [int(mode(model)()), int(model())] == [3, 4]


@both_modes
@pytest.mark.parametrize("inside", [True, False], ids=["once", "outside"])
def test_optimizer_slots(tmp_path, mode, inside):
    def trainer():
        def loss():
            return tf.reduce_sum((get_variable("w", [3]) - 5) ** 2)

        model, outside = template(loss), keras.optimizers.Adam(0.1)

        def step():
            with tf.GradientTape() as tape:
                value = model()
            optimizer = once(lambda: keras.optimizers.Adam(0.1)) if inside else outside
            optimizer.apply_gradients(zip(tape.gradient(value, model.variables), model.variables))
            return value

        step = template(step) if inside else step
        return step, tf.train.Checkpoint(**{"step": step} if inside else {"model": model, "optimizer": outside})

    (step, checkpoint), (resumed, restored) = trainer(), trainer()
    step(), step()
    status = restored.restore(checkpoint.save(str(tmp_path / "state")))
    assert_close([mode(resumed)() for _ in range(3)], [step() for _ in range(3)])
    status.assert_consumed()


def numbered_scope(x):
    with v1.variable_scope(None, default_name="dense"):
        return x * get_variable("w", [3])


NUMBERED = [
    lambda x: keras.layers.Dense(3)(x),
    lambda x: x * tf.Variable(lambda: tf.random.normal([3])),
    lambda x: x * tf.Variable(lambda: tf.random.normal([3]), name="w"),
    lambda x: make_template("inner", snt.Linear(3))(x),
    numbered_scope,
]


@pytest.mark.parametrize("part", NUMBERED)
@pytest.mark.parametrize("built", [True, False])
@pytest.mark.parametrize("saved_training", [True, False])
@pytest.mark.parametrize("way", ["checkpoint", "load"])
def test_automatic_numbers_never_misplace_weights(tmp_path, part, built, saved_training, way):
    def body(x, training):
        if training:
            x = part(x)
        return part(x)

    saved, model = template(body), template(body)
    saved(X, saved_training)
    if built:
        model(X, not saved_training)
    with pytest.raises(TemplateError, match="a name of its own"):
        if way == "load":
            model.load(saved.named_variables, strict=False)
        else:
            tf.train.Checkpoint(m=model).restore(save(tmp_path, m=saved)).expect_partial()
        model(X, not saved_training)


def test_named_variables_restore_whichever_call_makes_them(tmp_path):
    saved = template(allow_new=True)(lambda name: tf.Variable(lambda: tf.random.normal([]), name=name))
    model, expected = saved.clone(), [saved("a"), saved("b")]
    status = tf.train.Checkpoint(m=model).restore(save(tmp_path, m=saved))
    assert_close([model("b"), model("a")][::-1], expected)
    status.assert_consumed()


@both_modes
@pytest.mark.parametrize("built", [True, False])
def test_a_checkpoint_of_tensorflows_template(tmp_path, mode, built):
    theirs, ours = (make("m", tf1_style, make=make) for make in (v1.make_template, make_template))
    expected = theirs(X)
    if built:
        ours(X)
    status = tf.train.Checkpoint(m=ours).restore(save(tmp_path, m=theirs))
    assert_close(mode(ours)(X), expected)
    status.assert_consumed()


@pytest.mark.parametrize("way", ["checkpoint", "load"])
def test_values_that_are_waiting_are_not_dropped_from_a_new_checkpoint(tmp_path, way):
    saved, model = template(every_kind), template(every_kind)
    saved(X)
    save(tmp_path / "empty", m=model)
    if way == "load":
        model.load(saved.named_variables)
    else:
        tf.train.Checkpoint(m=model).restore(save(tmp_path, m=saved)).expect_partial()
    with pytest.raises(TemplateError, match="would lack them"):
        save(tmp_path / "new", m=model)


def test_a_template_as_the_root(tmp_path):
    saved, model = template(every_kind), template(every_kind)
    expected = saved(X)
    status = tf.train.Checkpoint(model).read(tf.train.Checkpoint(saved).write(str(tmp_path / "state")))
    assert_close(model(X), expected)
    status.assert_consumed()


def test_a_checkpoint_of_another_shape(tmp_path):
    saved = template("m")(lambda size: get_variable("w", [size]))
    model = saved.clone()
    saved(2)
    tf.train.Checkpoint(m=model).restore(save(tmp_path, m=saved)).expect_partial()
    with pytest.raises(TemplateError, match=r"'w' was saved as float32 \(2,\)"):
        model(3)


@both_modes
def test_partitioned_variables(tmp_path, mode):
    saved = template("m")(
        lambda: tf.convert_to_tensor(v1.get_variable("w", [5, 2], partitioner=v1.fixed_size_partitioner(2)))
    )
    model, expected = saved.clone(), saved()
    tf.train.Checkpoint(m=model).restore(save(tmp_path, m=saved))
    assert_close(mode(model)(), expected)


def test_in_a_v1_graph(tmp_path):
    saved = make_template("m", tf1_style, make=make_template)
    expected, x = saved(X), X.numpy()
    path = save(tmp_path, m=saved)
    with tf.Graph().as_default(), v1.Session() as session:
        model = saved.clone()
        status = tf.train.Checkpoint(m=model).restore(path)
        y = model(tf.constant(x))
        status.run_restore_ops()
        actual = session.run(y)
    assert_close(actual, expected)


def test_a_parent_module_sees_the_variables():
    parent = tf.Module()
    parent.models = [template(every_kind)]
    parent.models[0](X)
    assert same_objects(parent.variables, parent.models[0].variables)
    assert len(parent.trainable_variables) == len(PATHS) - 1


def test_a_bijector_sees_the_variables():
    tfp = pytest.importorskip(
        "tensorflow_probability", reason="TensorFlow Probability needs Keras 2, which this environment lacks"
    )
    net = template("net")(lambda x, units: (x @ get_variable("w", [1, units]), None))
    bijector = tfp.bijectors.RealNVP(num_masked=1, shift_and_log_scale_fn=net)
    bijector.forward(X)
    assert same_objects(bijector.trainable_variables, [net.named_variables["w"]])


def exportable():
    def body(x):
        table = once(lambda: tf.lookup.StaticHashTable(tf.lookup.KeyValueTensorInitializer([1], [0.5]), 0.0))
        return every_kind(x) + table.lookup(tf.constant(1))

    module = tf.Module()
    module.model = template(body)
    module.serve = tf.function(module.model, input_signature=[tf.TensorSpec([None, 3])])
    return module


@pytest.mark.parametrize("built", [True, False])
def test_saved_model_without_this_package(tmp_path, built):
    module = exportable()
    if built:
        module.model(X)
    tf.saved_model.save(module, str(tmp_path))
    printed = python(
        "-c",
        "import sys; sys.modules['templates'] = None; import tensorflow as tf\n"
        "loaded = tf.saved_model.load(sys.argv[1])\n"
        f"print(loaded.serve(tf.constant({X.numpy().tolist()})).numpy().tolist())",
        tmp_path,
    )
    assert_close(np.array(json.loads(printed)), module.model(X))


def test_tflite():
    model = template(every_kind)
    function = tf.function(model).get_concrete_function(tf.TensorSpec([2, 3]))
    interpreter = tf.lite.Interpreter(
        model_content=tf.lite.TFLiteConverter.from_concrete_functions([function], model).convert()
    )
    interpreter.allocate_tensors()
    interpreter.set_tensor(interpreter.get_input_details()[0]["index"], X)
    interpreter.invoke()
    assert_close(interpreter.get_tensor(interpreter.get_output_details()[0]["index"]), model(X), 1e-4)


def test_a_saved_model_inside_a_template(tmp_path):
    module = exportable()
    expected = module.model(X)
    tf.saved_model.save(module, str(tmp_path))
    with pytest.raises(TemplateError, match=r"once\("):
        template("m")(lambda x: tf.saved_model.load(str(tmp_path)).serve(x))(X)
    model = template("m")(lambda x: once(lambda: tf.saved_model.load(str(tmp_path)), "base").serve(x))
    assert_close([model(X), model(X)], [expected] * 2)
    assert len(model.variables) == len(PATHS)
