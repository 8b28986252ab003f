"""`Template.trainable` and frozen layers. The oracle is the same model in plain Keras."""

import copy
import pickle

import numpy as np
import pytest
import tensorflow as tf
from support import KERAS_3, TF_VERSION, assert_close, both_modes, both_orders, keras, needs_v1_layers, same_objects, v1

from templates import TemplateError, as_layer, get_variable, make_template, once, template

layers = keras.layers
X = tf.constant([[1.0, 2.0, 3.0], [0.0, -1.0, 2.0], [4.0, 1.0, 0.5]])
keras_3_only = pytest.mark.skipif(not KERAS_3, reason="Keras 2 has no LoRA, quantizing or StatelessScope")


def dense(units=3, **options):
    return layers.Dense(units, kernel_initializer=keras.initializers.Constant(0.3), kernel_regularizer="l2", **options)


def trunk(x, training=False):
    return layers.BatchNormalization()(dense()(x), training=training)


@keras.utils.register_keras_serializable("freezing")
def tuned(x, training=False):
    return dense(1, name="head")(make_template("trunk", trunk)(x, training=training))


def plain_trunk():
    return keras.Sequential([keras.Input([3]), dense(), layers.BatchNormalization()])


def with_once(x, training=False):
    return dense(1, name="head")(once(plain_trunk, "trunk")(x, training=training))


def values(variables):
    return [variable.numpy() for variable in variables]


def step(model, x=X):
    with tf.GradientTape() as tape:
        loss = tf.reduce_mean((model(x, training=True) - x[:, :1]) ** 2) + sum(model.losses)
    variables = model.trainable_variables
    for variable, gradient in zip(variables, tape.gradient(loss, variables), strict=True):
        variable.assign_sub(0.01 * gradient)
    return loss


@pytest.mark.parametrize("options, mode", [({}, None), ({}, tf.function), ({"compile": True}, None)])
@pytest.mark.parametrize("is_kept", [False, True])
def test_training_matches_keras_through_freezing_and_unfreezing(options, mode, is_kept):
    base = plain_trunk()
    body = (lambda x, training: dense(1)(once(lambda: base, "trunk")(x, training=training))) if is_kept else tuned
    ours, theirs = template("net", **options)(body), keras.Sequential([plain_trunk(), dense(1)])
    ours(X, training=False), theirs(X)
    part = base if is_kept else ours.children["trunk"]
    for ours_part, their_part, trainable in [
        (part, theirs.layers[0], False),
        (part, theirs.layers[0], True),
        (ours, theirs, False),
        (ours, theirs, True),
    ]:
        ours_part.trainable = their_part.trainable = trainable
        assert len(ours.trainable_variables) == len(theirs.trainable_variables)
        assert len(ours.non_trainable_variables) == len(theirs.non_trainable_variables)
        assert_close((mode(lambda: step(ours)) if mode else lambda: step(ours))(), step(theirs))
        assert_close(ours(X, training=False), theirs(X))


@both_orders
def test_frozen_before_the_first_call(first, then):
    model = template(lambda x: tuned(x, True) + with_once(x, True) + get_variable("b", []))
    model.trainable = False
    first(model)(X)
    before = values(model.variables)
    then(model)(X)
    assert_close(model.variables, before)
    assert model.trainable_variables == model.children["trunk"].trainable_variables == []
    assert_close(before[4:6], [np.zeros(3), np.ones(3)])
    model.trainable = True
    with tf.GradientTape() as tape:
        y = then(model)(X)
    assert [gradient is not None for gradient in tape.gradient(y, model.trainable_variables)] == [True] * 13


@needs_v1_layers
def test_v1_layers_in_a_template_that_starts_frozen():
    model = template(lambda x: v1.layers.batch_normalization(v1.layers.dense(x, 2), training=True))
    model.trainable = False
    model(X)
    model.trainable = True
    assert_close(model.non_trainable_variables, [np.zeros(2), np.ones(2)])


def test_every_kind_of_parent_sees_it():
    child = template(trunk)
    parent, module = template(lambda x: dense(1)(child(x))), tf.Module()
    module.parent = parent
    host = keras.Sequential([keras.Input([3]), as_layer(parent)])
    order = values(host.weights)
    for trainable, count in [(False, 2), (True, 6)]:
        child.trainable = trainable
        assert [len(each.trainable_variables) for each in (parent, module, host)] == [count] * 3
        assert len(module.variables) == len(host.weights) == 8
    assert_close(host.weights, order)


def test_a_frozen_as_layer_inside_a_template():
    frozen = as_layer(template(trunk))
    frozen.trainable = False
    model = template(lambda x, training: dense(1)(frozen(x, training=training)))
    step(model)
    assert len(model.trainable_variables) == 2
    assert_close(model.variables[4], np.zeros(3))
    frozen.trainable = True
    assert len(model.trainable_variables) == 6


def test_fit_leaves_a_frozen_child_alone():
    net = template(tuned)
    ours = keras.Sequential([keras.Input([3]), as_layer(net)])
    theirs = keras.Sequential([plain_trunk(), dense(1)])
    for trainable in (False, True):
        net.children["trunk"].trainable = theirs.layers[0].trainable = trainable
        for model in (ours, theirs):
            model.compile(keras.optimizers.SGD(0.01), "mse")
        histories = [model.fit(X, X[:, :1], epochs=2, verbose=0, shuffle=False).history for model in (ours, theirs)]
        assert_close(*histories)
        assert_close(ours(X), theirs(X))


@pytest.mark.skipif(KERAS_3, reason="Keras 3 does not keep the flags that a model was compiled with")
def test_keras_2_fits_with_the_flags_it_was_compiled_with():
    net = template(tuned)
    model = keras.Sequential([keras.Input([3]), as_layer(net)])
    net.children["trunk"].trainable = False
    model.compile("sgd", "mse")
    model.trainable = False
    before = values(net.variables)
    model.fit(X, X[:, :1], verbose=0)
    assert [not np.allclose(old, new) for old, new in zip(before, net.variables)] == [False] * 6 + [True] * 2
    assert not net.trainable


@pytest.mark.skipif(TF_VERSION < (2, 13), reason="Keras before 2.13 has no .keras format")
def test_a_keras_file_keeps_the_flags(tmp_path):
    net = template(tuned)
    model = keras.Sequential([keras.Input([3]), as_layer(net)])
    net.children["trunk"].trainable = False
    model.save(tmp_path / "m.keras")
    assert len(keras.models.load_model(tmp_path / "m.keras").trainable_weights) == 2


@keras.utils.register_keras_serializable("freezing")
def with_frozen_base(x):
    def base():
        model = plain_trunk()
        model.trainable = False
        return model

    return dense(1)(once(base)(x))


@pytest.mark.skipif(TF_VERSION < (2, 13), reason="Keras before 2.13 has no .keras format")
def test_a_keras_file_keeps_the_flags_of_a_once_model(tmp_path):
    model = keras.Sequential([keras.Input([3]), as_layer(net := template(with_frozen_base))])
    net.trainable = True
    model.save(tmp_path / "m.keras")
    assert len(keras.models.load_model(tmp_path / "m.keras").trainable_weights) == len(model.trainable_weights) == 6


def test_a_template_and_its_layer_have_one_flag():
    net = template(trunk)
    model = keras.Model(a := keras.Input([3]), net(a))
    model.layers[1].trainable = False
    assert not net.trainable and not as_layer(net).trainable
    net.trainable = True
    assert model.layers[1].trainable and len(model.trainable_weights) == 4


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda item: pickle.loads(pickle.dumps(item))])
def test_a_copy_keeps_the_flags(duplicate):
    model = template(tuned)
    model(X)
    model.children["trunk"].trainable = False
    twin = duplicate(model)
    twin(X, training=True)
    assert_close(twin.variables, model.variables)
    assert len(twin.trainable_variables) == 2
    twin.trainable = True
    assert (len(twin.trainable_variables), len(model.trainable_variables)) == (6, 2)


def by_argument(x, flag):
    return dense(1, trainable=flag)(x)


def after_building(x, flag):
    model = keras.Sequential([keras.Input([3]), dense(1)])
    model.trainable = flag
    return model(x)


@both_modes
@pytest.mark.parametrize("body", [by_argument, after_building])
@pytest.mark.parametrize("flags", [(True, False, True), (False, True, False, True)])
def test_a_layer_that_is_frozen_in_some_calls(mode, body, flags):
    model = template(body)

    def has_gradient(flag):
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(model(X, flag)) + sum(model.losses)
        return [gradient is not None for gradient in tape.gradient(loss, model.trainable_variables)]

    for index, flag in enumerate(flags):
        assert list(map(bool, mode(has_gradient)(flag))) == [flag] * 2 * any(flags[: index + 1])


def test_an_inline_host_that_is_frozen_in_one_call():
    child = template(trunk)

    @template
    def model(x, flag):
        layer = as_layer(child)
        layer.trainable = flag
        return layer(x)

    counts = [(model(X, flag), len(model.trainable_variables))[1] for flag in (True, False, True)]
    assert counts == [4, 0, 4]


# Models from once


def checkpoint_of(model, tmp_path):
    return tf.train.Checkpoint(model=model).write(str(tmp_path / "saved"))


def around(base):
    return template("net")(lambda x: dense(1, name="head")(once(lambda: base, "base")(x)))


@both_modes
def test_a_built_model_is_listed_and_saved(mode, tmp_path):
    model, fresh = around(plain_trunk()), around(plain_trunk())
    mode(model)(X)
    assert list(model.named_variables)[:3] == ["base/dense/kernel", "base/dense/bias", "base/batch_normalization/gamma"]
    for variable in model.variables:
        variable.assign(variable + 0.5)
    status = tf.train.Checkpoint(model=fresh).read(checkpoint_of(model, tmp_path))
    assert_close(mode(fresh)(X), model(X))
    status.assert_consumed()


def test_a_source_without_the_built_model_still_fits(tmp_path):
    source = template("net")(lambda x: dense(1, name="head")(x))
    source(X)
    source.variables[1].assign([7.0])
    restored, loaded = around(plain_trunk()), around(plain_trunk())
    status = tf.train.Checkpoint(model=restored).read(checkpoint_of(source, tmp_path))
    loaded.load(source)
    restored(X), loaded(X)
    status.assert_consumed()
    assert_close([each.named_variables["head/bias"] for each in (restored, loaded)], [[7.0], [7.0]])
    with pytest.raises(TemplateError, match="base/dense/bias"):
        loaded.load({**source.named_variables, "base/dense/kernel": tf.ones([3, 3])})


def test_a_new_layer_beside_a_built_one_has_the_first_number():
    built = dense()
    built(X)

    class Pair(layers.Layer):
        def __init__(self):
            super().__init__()
            self.first, self.second = built, dense(1)

        def call(self, x):
            return self.second(self.first(x))

    model = template(lambda x: once(Pair, "pair")(x))
    model(X)
    shapes = {path: variable.shape[-1] for path, variable in model.named_variables.items() if "kernel" in path}
    assert shapes == {"pair/dense/kernel": 1, "pair/dense_1/kernel": 3}


def with_layer():
    layer = dense(2)
    model = keras.Sequential([layer])
    return layer, template("net")(lambda x: once(lambda: model, "d")(x))


@keras_3_only
@pytest.mark.parametrize("is_restored_first", [False, True])
def test_lora(is_restored_first, tmp_path):
    layer, model = with_layer()
    host = keras.Sequential([keras.Input([3]), as_layer(model)])
    layer.enable_lora(1)
    assert same_objects(model.trainable_variables, [weight.value for weight in layer.trainable_weights])
    host.compile(keras.optimizers.SGD(0.01), "mse")
    host.fit(X, X[:, :2], verbose=0)
    assert np.all(model.named_variables["d/dense/kernel"] == 0.3) and np.any(
        model.named_variables["d/dense/lora_kernel_b"] != 0
    )

    (other_layer, other), file = with_layer(), checkpoint_of(model, tmp_path)
    status = tf.train.Checkpoint(model=other).read(file) if is_restored_first else None
    other(X)
    other_layer.enable_lora(1)
    status = status or tf.train.Checkpoint(model=other).read(file)
    assert_close(other(X), model(X))
    status.assert_consumed()


def quantized():
    layer = dense(2)
    layer.build((None, 3))
    layer.quantize("int8")
    return layer


@keras_3_only
def test_quantizing_later_or_in_the_factory(tmp_path):
    layer, model = with_layer()
    model(X)
    layer.kernel.assign(layer.kernel * 3)
    layer.quantize("int8")
    other = template("net")(lambda x: once(lambda: keras.Sequential([quantized()]), "d")(x))
    status = tf.train.Checkpoint(model=other).read(checkpoint_of(model, tmp_path))
    assert_close(other(X), layer(X))
    status.assert_consumed()
    for each in (model, other):
        assert sorted(variable.dtype.name for variable in each.variables) == ["float32", "float32", "int8"]
        assert len(each.trainable_variables) == len(layer.trainable_weights)


@needs_v1_layers
@both_modes
def test_tf1_batch_normalization_uses_its_statistics(mode):
    model = template("model")(lambda x, training: v1.layers.batch_normalization(x, training=training))
    expected = model(X, False)
    model.trainable = False
    assert_close([mode(model)(X, True), model(X, False)], [expected] * 2)
    model.trainable = True
    assert_close(tf.reduce_mean(mode(model)(X, True), 0), np.zeros(3))


@pytest.mark.skipif(TF_VERSION >= (2, 13), reason="slim's batch_norm imports names that later versions have moved")
@both_modes
def test_slims_batch_normalization_must_be_told(mode):
    slim = pytest.importorskip("tf_slim")
    model = template("model")(lambda x, training: slim.batch_norm(x, is_training=training, updates_collections=None))
    expected = model(X, False)
    model.trainable = False
    with pytest.raises(TemplateError, match="Pass is_training=False"):
        mode(model)(X, True)
    assert_close(mode(model)(X, False), expected)


@pytest.mark.parametrize("is_frozen_first", [False, True])
def test_minimize_in_a_v1_graph_leaves_frozen_variables(is_frozen_first):
    with tf.Graph().as_default(), v1.Session() as session:
        body = make_template("body", lambda: v1.get_variable("w", initializer=1.0))
        body.trainable = not is_frozen_first
        weights = [body(), v1.get_variable("head", initializer=1.0)]
        steps = []
        for trainable in (False, True):
            if trainable != body.trainable:
                body.trainable = trainable
            steps.append(v1.train.GradientDescentOptimizer(0.25).minimize(weights[0] + weights[1]))
        session.run(v1.global_variables_initializer())
        assert [(session.run(step), session.run(weights))[1] for step in steps] == [[1, 0.75], [0.75, 0.5]]
        assert len(v1.trainable_variables()) == 2


@pytest.mark.skipif(KERAS_3, reason="Keras 3 does not load SavedModels")
@pytest.mark.parametrize("file", ["model", "model.h5"])
def test_keras_2_files_keep_a_childs_flag(tmp_path, file):
    net = template(tuned)
    model = keras.Sequential([keras.Input([3]), as_layer(net)])
    net.children["trunk"].trainable = False
    model.save(str(tmp_path / file))
    loaded = keras.models.load_model(str(tmp_path / file))
    assert_close(loaded(X), model(X))
    assert len(loaded.trainable_weights) == len(model.trainable_weights) == 2


def test_a_variable_that_is_new_while_frozen_is_listed_once():
    with tf.Graph().as_default():
        model = template("model", allow_new=True)(lambda name: v1.get_variable(name, initializer=1.0))
        model("a")
        model.trainable = False
        model("b")
        assert v1.trainable_variables() == []
        model.trainable = True
        assert [variable.name for variable in v1.trainable_variables()] == ["model/a:0", "model/b:0"]
