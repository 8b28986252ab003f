"""Wrapped cells and wrapper layers in Keras models. The oracle is plain Keras."""

import gc

import numpy as np
import pytest
import tensorflow as tf
from keras_support import SEQUENCES, X, fitted, layers, needs_keras_files, ones
from support import assert_close, keras

from templates import TemplateError, as_layer, get_variable, template, wrap_cell

# Cells


def step(x, h):
    h = tf.tanh(tf.concat([x, h], 1) @ get_variable("w", [x.shape[-1] + 4, 4]))
    return h, h


def cell():
    return wrap_cell(step, state_size=4)


RNNS = {
    "plain": (lambda: layers.RNN(cell()), 28),
    "stacked": (lambda: layers.RNN([cell(), cell()]), 60),
    "bidirectional": (lambda: layers.Bidirectional(layers.RNN(cell())), 56),
    "keras_cell": (lambda: layers.RNN(wrap_cell(layers.SimpleRNNCell(4))), 32),
}


@pytest.mark.parametrize("name", RNNS)
def test_a_built_model_has_the_cells_weights(name):
    first, second = (keras.Sequential([keras.Input([5, 3]), RNNS[name][0]()]) for _ in range(2))
    assert first.count_params() == RNNS[name][1]
    second.set_weights(first.get_weights())
    assert_close(second(SEQUENCES), first(SEQUENCES))
    clone = keras.models.clone_model(first)
    assert not np.allclose(clone(SEQUENCES), first(SEQUENCES))
    clone.set_weights(first.get_weights())
    assert_close(clone(SEQUENCES), first(SEQUENCES))


def test_a_cell_on_integers_and_one_that_is_built():
    def lookup(ids, h):
        return tf.gather(get_variable("table", [7, 4]), ids[:, 0]), h

    built = cell()
    built(X, tf.zeros([2, 4]))
    on_ids = keras.Sequential([keras.Input([5, 1], dtype="int32"), layers.RNN(wrap_cell(lookup, state_size=4))])
    assert on_ids.count_params() == keras.Sequential([keras.Input([5, 3]), layers.RNN(built)]).count_params() == 28


def test_each_direction_gets_its_own_captured_template():
    inner = template(step)
    model = keras.Sequential([keras.Input([5, 3])])
    model.add(layers.Bidirectional(layers.RNN(wrap_cell(lambda x, h: inner(x, h), state_size=4))))
    assert model.count_params() == 56


@needs_keras_files
def test_an_unregistered_function_is_copied_but_not_saved(tmp_path):
    model = keras.Sequential([keras.Input([5, 3]), layers.RNN(cell())])
    for save in (lambda: model.save(tmp_path / "m.keras"), model.to_json):
        with pytest.raises(TemplateError, match="is registered"):
            save()
    config = layers.RNN(cell()).get_config()
    keras.backend.clear_session(), gc.collect()
    with pytest.raises(Exception, match="works only while its template exists"):
        layers.RNN.from_config(config)


class Decorated(layers.Layer):
    @template
    def call(self, x):
        return layers.Dense(2)(x)


WRAPPED = {
    "stacked": lambda: layers.RNN([cell(), wrap_cell(layers.GRUCell(2))]),
    "time_distributed": lambda: layers.TimeDistributed(as_layer(template(lambda x: layers.Dense(2)(x)))),
    "decorated": lambda: layers.TimeDistributed(Decorated()),
}


@needs_keras_files
@pytest.mark.parametrize("name", WRAPPED)
@pytest.mark.parametrize("called", [(True, False), (False, True), (True, True)])
def test_weights_under_a_wrapper_are_loaded(name, called, tmp_path):
    if name == "decorated" and not called[0]:
        pytest.skip("Keras has no way to build such a layer without calling it")
    models = [keras.Sequential([keras.Input([5, 3]), WRAPPED[name]()]) for _ in range(2)]
    for model, is_called in zip(models, called):
        is_called and model(SEQUENCES)
    models[0].save_weights(str(tmp_path / "m.weights.h5"))
    models[1].load_weights(str(tmp_path / "m.weights.h5"))
    assert_close(models[1](SEQUENCES), models[0](SEQUENCES))


class KerasCell(layers.Layer):
    state_size = 4

    def build(self, shape):
        self.w = self.add_weight(name="w", shape=[7, 4])

    def call(self, x, states):
        h = tf.tanh(tf.concat([x, states[0]], 1) @ tf.convert_to_tensor(self.w))
        return h, [h]


@pytest.mark.parametrize("body", [step, lambda x, h: (ones(4, activation="tanh")(tf.concat([x, h], 1)),) * 2])
def test_mixed_precision(body):
    keras.mixed_precision.set_global_policy("mixed_bfloat16")
    try:
        cells = wrap_cell(body, state_size=4), KerasCell()
        ours, theirs = (keras.Sequential([keras.Input([5, 3]), layers.RNN(each)]) for each in cells)
        ours.set_weights(theirs.get_weights())
        assert (ours(SEQUENCES).dtype, cells[0].variables[0].dtype) == (tf.bfloat16, tf.float32)
        assert_close(*(fitted(model, SEQUENCES, tf.ones([2, 4])) for model in (ours, theirs)), tolerance=0.02)
        assert_close(ours.get_weights(), theirs.get_weights(), tolerance=0.002)
    finally:
        keras.mixed_precision.set_global_policy("float32")


@pytest.mark.parametrize(
    "use",
    [
        lambda cell: (
            keras.Sequential([keras.Input([5, 3]), layers.RNN(cell)]).layers[0].compute_output_shape((2, 5, 3))
        ),
        lambda cell: tf.compat.v1.nn.dynamic_rnn(cell, SEQUENCES, dtype=tf.float32)[0][:, -1].shape,
    ],
)
def test_a_wrong_default_output_size(use):
    def narrow(x, h):
        return (h := step(x, h)[0])[:, :2], h

    with pytest.raises(TemplateError, match="Pass output_size=2 to wrap_cell"):
        use(wrap_cell(narrow, state_size=4))
    assert tuple(use(wrap_cell(narrow, state_size=4, output_size=2))) == (2, 2)


def test_a_cell_on_inputs():
    unrolled, x, h = cell(), keras.Input([3]), keras.Input([4])
    assert keras.Model([x, h], unrolled(x, unrolled(x, h)[1])[0]).count_params() == 28
