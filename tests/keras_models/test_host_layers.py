"""Templates inside Keras models."""

import json

import numpy as np
import pytest
import tensorflow as tf
from stored_models import DecoratedCall, DecoratedModel, HeldTemplate, HoldingModel, X, regularized
from support import KERAS_3, TF_VERSION, assert_close, keras, python

from templates import TemplateError, as_layer, get_variable, make_template, template

Y = tf.ones([2, 3])
needs_keras_files = pytest.mark.skipif(TF_VERSION < (2, 13), reason="Keras before 2.13 has no .keras format")


def around(layer):
    return keras.Sequential([keras.Input([3]), layer, keras.layers.Dense(3)])


FORMS = {
    "as_layer": (lambda: around(as_layer(template(regularized))), 6),
    "compiled": (lambda: around(as_layer(template(compile=True)(regularized))), 6),
    "decorated_call": (lambda: around(DecoratedCall()), 6),
    "attribute": (lambda: around(HeldTemplate()), 6),
    "decorated_model": (DecoratedModel, 6),
    "holding_model": (HoldingModel, 4),
}
every_form = pytest.mark.parametrize("form", FORMS)


def fitted(form, **options):
    model = FORMS[form][0]()
    model.compile(keras.optimizers.Adam(0.1), "mse", **options)
    model.fit(X, Y, verbose=0)
    return model


@every_form
@pytest.mark.parametrize("run_eagerly", [False, True])
def test_fit_trains_and_regularizes(form, run_eagerly):
    model = fitted(form, run_eagerly=run_eagerly)
    before = model.get_weights()
    model.fit(X, Y, verbose=0)
    assert len(model.trainable_weights) == len(before) == FORMS[form][1]
    assert not any(np.allclose(old, new) for old, new in zip(before, model.get_weights(), strict=True))
    (w,) = [weight for weight in model.weights if weight.name.removesuffix(":0").endswith("w")]
    expected = tf.reduce_mean((model(X) - Y) ** 2) + 0.1 * np.sum(w.numpy() ** 2)
    assert_close(model.evaluate(X, Y, verbose=0), expected)


@every_form
def test_summary(form):
    model, lines = fitted(form), []
    model.summary(print_fn=lambda line, **_: lines.append(line))
    assert model.count_params() == 12 * FORMS[form][1] // 2
    assert f"Trainable params: {model.count_params()}" in "".join(lines)


@every_form
@pytest.mark.parametrize("called", [True, False])
def test_freezing(form, called):
    model = FORMS[form][0]()
    if called:
        model(X)
    frozen = model.layers[0] if isinstance(model, keras.Sequential) else model
    frozen.trainable = False
    model(X)
    assert frozen.trainable_weights == [] and len(frozen.weights) >= 4
    frozen.trainable = True
    assert len(model.trainable_weights) == FORMS[form][1]


def test_a_frozen_layer_keeps_its_moving_statistics():
    normalize = template("normalize")(lambda x, training: keras.layers.BatchNormalization()(x, training=training))
    model = around(as_layer(normalize))
    model.layers[0].trainable = False
    model(X, training=True)
    assert_close(normalize.named_variables["batch_normalization/moving_mean"], np.zeros(3))
    model.layers[0].trainable = True
    model(X, training=True)
    assert np.any(normalize.named_variables["batch_normalization/moving_mean"].numpy())
    assert len(normalize.trainable_variables) == len(model.layers[0].trainable_weights) == 2


@needs_keras_files
def test_files_open_in_a_new_process(tmp_path):
    expected = {}
    for form in FORMS:
        model = fitted(form)
        model.save(tmp_path / f"{form}.keras")
        model.save_weights(tmp_path / f"{form}.weights.h5")
        expected[form] = [model(X).numpy()] * 2
        model.fit(X, Y, verbose=0)
        expected[form].append(model(X).numpy())
    printed = python(
        "-c",
        "import json; from test_host_layers import *\n"
        "found = {}\n"
        "for form, (make, _) in FORMS.items():\n"
        "    whole, fresh = keras.models.load_model(f'{form}.keras'), make()\n"
        "    fresh(X); fresh.load_weights(f'{form}.weights.h5')\n"
        "    found[form] = [whole(X).numpy().tolist(), fresh(X).numpy().tolist()]\n"
        "    whole.fit(X, Y, verbose=0); found[form].append(whole(X).numpy().tolist())\n"
        "print(json.dumps(found))",
        cwd=tmp_path,
    )
    for form, outputs in json.loads(printed.splitlines()[-1]).items():
        np.testing.assert_allclose(outputs, expected[form], atol=1e-5, err_msg=form)


@needs_keras_files
def test_a_shared_template_stays_shared(tmp_path):
    shared = template(regularized)
    model = keras.Sequential([keras.Input([3]), as_layer(shared), as_layer(shared)])
    model.save(tmp_path / "model.keras")
    loaded = keras.models.load_model(tmp_path / "model.keras")
    assert len(model.weights) == len(loaded.weights) == 4
    assert loaded.layers[0].template is loaded.layers[1].template is not shared
    assert_close(loaded(X), model(X))


@needs_keras_files
def test_registration(tmp_path):
    def body(x):
        return x * get_variable("w", [3])

    model = around(as_layer(template(body)))
    with pytest.raises(TemplateError, match="register_keras_serializable"):
        model.save(tmp_path / "model.keras")
    registered = keras.utils.register_keras_serializable("tests", "temporary")(template(body))
    model.save(tmp_path / "model.keras")
    assert_close(keras.models.load_model(tmp_path / "model.keras", safe_mode=True)(X), model(X))
    assert not registered.built
    del keras.utils.get_custom_objects()["tests>temporary"]
    with pytest.raises((TemplateError, TypeError), match="Import the module that registers it"):
        keras.models.load_model(tmp_path / "model.keras")


def test_training_and_mask_arrive():
    seen = []

    @template
    def body(x, training=False, mask=None):
        seen.append((training, mask))
        return x

    model = keras.Sequential([keras.layers.Masking(), as_layer(body)])
    model(tf.constant([[[1.0], [0.0]]]), training=True)
    assert seen[-1][0] is True
    assert seen[-1][1].numpy().tolist() == [[True, False]]


def test_shape_inference_changes_no_state():
    count = template("count")(lambda x: x + tf.Variable(0.0, trainable=False).assign_add(1.0))
    model = around(as_layer(count))
    model(keras.Input([3]))
    assert float(count.variables[0]) == 0


def test_activity_losses_reach_the_model_once():
    model = around(as_layer(template("body")(lambda x: keras.layers.ActivityRegularization(l1=1.0)(x))))
    reference = around(keras.layers.ActivityRegularization(l1=1.0))
    for _ in range(2):
        model(X), reference(X)
        assert_close(model.losses, reference.losses)


def test_constraints_are_applied():
    body = template("body")(lambda x: x * get_variable("w", [3], constraint=lambda w: tf.clip_by_value(w, 5, 6)))
    model = around(as_layer(body))
    model.compile("sgd", "mse")
    model.fit(X, Y, verbose=0)
    assert_close(body.variables[0], np.full(3, 5))


@needs_keras_files
def test_a_template_that_a_layer_calls_without_holding_it(tmp_path):
    def make():
        net = make_template("net", regularized)

        class Caller(keras.layers.Layer):
            def call(self, x):
                return net(x)

        return around(Caller())

    model, other = make(), make()
    model.save_weights(tmp_path / "model.weights.h5")
    other.load_weights(tmp_path / "model.weights.h5")
    assert len(model.trainable_weights) == 6
    assert_close(other(X), model(X))


@pytest.mark.skipif(not KERAS_3, reason="Keras 2 has no Model.export")
def test_export(tmp_path):
    model = fitted("as_layer")
    model.export(str(tmp_path))
    loaded = tf.saved_model.load(str(tmp_path))
    assert_close(loaded.serve(X), model(X))


def test_a_model_that_is_only_ever_called_inside_a_template():
    model = HoldingModel()
    outer = template("outer")(lambda x: model(x))
    outer(X), outer(X)
    assert len(model.trainable_weights) == len(outer.trainable_variables) == 4
    assert_close(model.losses, outer.losses)


def test_a_decorated_method_other_than_call():
    class Autoencoder(keras.Model):
        @template
        def encode(self, x):
            return regularized(x)

    model = Autoencoder()
    model.encode(X)
    assert sum(len(layer.trainable_weights) for layer in model.layers) == 4


@pytest.mark.skipif(not KERAS_3, reason="Keras 2 has no stateless_call")
def test_stateless_call_is_refused():
    model = FORMS["as_layer"][0]()
    with pytest.raises(TemplateError, match="with_values"):
        model.stateless_call([2 * weight for weight in model.trainable_variables], [], X)


def test_several_inputs_and_clone_model():
    inputs = [keras.Input([3]), keras.Input([3])]
    first = as_layer(template("pair")(lambda pair: pair[0] * get_variable("w", [3]) + pair[1]))
    model = keras.Model(inputs, first(inputs))
    assert_close(model([X, Y]), X * model.weights[0] + Y)
    original = FORMS["as_layer"][0]()
    clone = keras.models.clone_model(original)
    assert clone.layers[0].template.variables[0] is not original.layers[0].template.variables[0]
    clone.set_weights(original.get_weights())
    assert_close(clone(X), original(X))


@every_form
def test_fit_under_a_strategy(form):
    with tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"], tf.distribute.ReductionToOneDevice()).scope():
        model = fitted(form)
    before = model.get_weights()
    model.fit(X, Y, verbose=0)
    assert [np.allclose(old, new) for old, new in zip(before, model.get_weights())] == [False] * FORMS[form][1]
