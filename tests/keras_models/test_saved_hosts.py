"""SavedModels and checkpoints of layers that call templates. The oracle is plain Keras."""

import gc

import pytest
import tensorflow as tf
from keras_support import X, fitted, layers
from support import KERAS_3, assert_close, keras

from templates import as_layer, get_variable, make_template, template


@keras.utils.register_keras_serializable("surprises")
def nested(x):
    return layers.Dense(2, kernel_regularizer="l2")(make_template("child", lambda x: x * get_variable("w", [3]))(x))


@pytest.mark.skipif(KERAS_3, reason="Keras 3 cannot load a SavedModel")
def test_keras_2_loads_a_saved_model(tmp_path):
    model = keras.Sequential([keras.Input([3]), as_layer(template(nested))])
    fitted(model, X, X[:, :2])
    model.save(str(tmp_path / "saved"))
    loaded = keras.models.load_model(str(tmp_path / "saved"))
    assert_close(loaded(X), model(X))
    assert_close(fitted(loaded, X, X[:, :2]), fitted(model, X, X[:, :2]))


@pytest.mark.skipif(KERAS_3, reason="Keras 3 cannot load a SavedModel")
def test_a_saved_models_values_are_not_logged_as_lost(tmp_path, caplog):
    keras.Sequential([keras.Input([3]), as_layer(template(nested))]).save(str(tmp_path / "saved"), save_traces=False)
    keras.models.load_model(str(tmp_path / "saved"))
    gc.collect()
    assert "could not be found" not in caplog.text


@pytest.mark.parametrize("is_called", [False, True])
def test_a_checkpoint_of_a_layer_has_the_template_that_it_captures(is_called, tmp_path):
    def make():
        net = template(lambda x: x * get_variable("w", [3]))
        return type("Host", (layers.Layer,), {"call": lambda self, x: net(x)})()

    saved, restored = make(), make()
    saved(X), is_called and restored(X)
    status = tf.train.Checkpoint(m=restored).read(tf.train.Checkpoint(m=saved).write(str(tmp_path / "c")))
    if not is_called:
        restored(X)
    assert_close(restored(X), saved(X))
    status.assert_consumed()
