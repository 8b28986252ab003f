"""Keras masks through `as_layer` and compiled templates. The oracle is plain Keras."""

import contextlib

import numpy as np
import pytest
import tensorflow as tf
from keras_support import fitted, layers
from support import assert_close, both_modes, keras

from templates import TemplateError, as_layer, template


class Doubling(layers.Layer):
    def __init__(self):
        super().__init__()
        self.supports_masking = True

    def call(self, inputs, mask=None):
        return 2 * inputs


@pytest.mark.parametrize("steps", [3, None])
@pytest.mark.parametrize("make", [lambda: layers.GRU(2), layers.GlobalAveragePooling1D, Doubling])
def test_a_mask_goes_only_with_an_output_that_has_its_steps(make, steps):
    ids = np.int32([[1, 2, 0], [3, 0, 0], [1, 2, 3]])
    plain, ours = (
        keras.Sequential([keras.Input([steps], dtype="int32"), layers.Embedding(4, 5, mask_zero=True), last])
        for last in (make(), as_layer(template("last")(lambda h, mask=None: make()(h, mask=mask) + 0)))
    )
    ours.set_weights(plain.get_weights())
    targets = np.ones(plain(ids).shape, "float32")
    assert_close(fitted(ours, ids, targets), fitted(plain, ids, targets))


def test_a_mask_goes_with_a_score_for_each_step():
    scores = as_layer(template("scores")(lambda h, mask=None: tf.reduce_sum(h, -1)))
    model = keras.Sequential([layers.Embedding(4, 5, mask_zero=True), scores, layers.Softmax()])
    assert_close(model(np.int32([[1, 1, 0]])), np.float32([[0.5, 0.5, 0]]))


@pytest.mark.parametrize("steps", [4, None])
@pytest.mark.parametrize("options", [{}, {"compile": True}])
def test_a_pooled_vector_as_wide_as_the_input_is_long_has_no_mask(steps, options):
    def pool(h, mask=None):
        return layers.ActivityRegularization(l1=1.0)(layers.GlobalAveragePooling1D()(h, mask=mask))

    embed, ids = layers.Embedding(4, 4, mask_zero=True, embeddings_initializer="ones"), np.int32([[1, 2, 0, 0]])
    net = template(**options)(pool)
    model = keras.Sequential([keras.Input([steps], dtype="int32"), embed, as_layer(net), layers.Softmax()])
    assert_close([tf.function(model)(ids), model(ids)], [np.full([1, 4], 0.25)] * 2)
    assert_close([sum(model.losses), sum(net.losses)], [4, 4])


@pytest.mark.parametrize("is_functional", [False, True])
@pytest.mark.parametrize("is_inside", [False, True])
def test_a_compiled_layer_passes_masks_in_every_mode(is_inside, is_functional):
    def embed():
        return layers.Embedding(
            3, 1, mask_zero=True, embeddings_initializer=keras.initializers.Constant([[0], [2], [4]])
        )

    def average():
        return layers.GlobalAveragePooling1D()

    if is_inside:
        first, last = as_layer(template("embed", compile=True)(lambda ids: embed()(ids))), average()
    else:
        first, last = embed(), as_layer(template("average", compile=True)(lambda h: average()(h)))
    ids = tf.constant([[1, 2, 0, 0]])
    model = (
        keras.Sequential([keras.Input([4], dtype="int32"), first, last]) if is_functional else lambda x: last(first(x))
    )
    assert_close([model(ids), model(ids), tf.function(model)(ids)], [np.float32([[3]])] * 3)


@pytest.mark.parametrize("batch", [None, 3])
@pytest.mark.parametrize("told, expected", [(True, [0.5, 0.5, 0]), (False, [1 / 3] * 3), (None, None)])
def test_a_function_that_works_for_one_length_only(batch, told, expected):
    scores = as_layer(template("scores")(lambda h, mask=None: tf.reshape(tf.reduce_sum(h, -1), [-1, 3])))
    if told is not None:
        scores.supports_masking = told
    embed = layers.Embedding(4, 5, mask_zero=True, embeddings_initializer="ones")
    errors = (TemplateError, RuntimeError)  # Keras 3.3 changes the type of any error while it infers shapes.
    with pytest.raises(errors, match="supports_masking") if told is None else contextlib.nullcontext():
        model = keras.Sequential([keras.Input([3], batch_size=batch, dtype="int32"), embed, scores, layers.Softmax()])
        assert_close(model(np.int32([[1, 1, 0]] * 3)), np.float32([expected] * 3))


@pytest.mark.parametrize("options", [{}, {"compile": True}])
def test_an_output_whose_second_size_equals_the_length_by_chance(options):
    def slots(h, mask=None):
        return tf.reduce_sum(h, 1, keepdims=True) * tf.constant([[[1.0], [2.0], [6.0]]])

    embed = layers.Embedding(2, 1, mask_zero=True, embeddings_initializer="ones")
    model = keras.Sequential([embed, as_layer(template(**options)(slots)), layers.GlobalAveragePooling1D()])
    assert_close(model(np.int32([[1, 0, 0]])), 9)


@both_modes
@pytest.mark.parametrize("options", [{"compile": True}, {"jit_compile": True}])
def test_masks_pass_into_and_out_of_a_graph(mode, options):
    table = keras.initializers.Constant([[0], [2], [4]])
    embed = template(**options)(lambda ids: layers.Embedding(3, 1, mask_zero=True, embeddings_initializer=table)(ids))
    average = template(**options)(lambda h: layers.GlobalAveragePooling1D()(h))
    both = mode(lambda ids: [average(embed(ids)) for _ in range(3)])
    assert_close([both(tf.constant([[1, 2, 0, 0]])), both(tf.constant([[1, 0, 0, 0]]))], [3] * 3 + [2] * 3)
