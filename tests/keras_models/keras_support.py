"""What the tests of Keras models share."""

import pytest
import tensorflow as tf
from support import KERAS_3, TF_VERSION, keras

layers = keras.layers
X = tf.constant([[1.0, 2.0, 3.0], [0.0, -1.0, 2.0]])
SEQUENCES = tf.reshape(tf.range(30.0) / 30, [2, 5, 3])
keras_3_only = pytest.mark.skipif(not KERAS_3, reason="Keras 2 has no float8, StatelessScope or other backends")
keras_2_only = pytest.mark.skipif(KERAS_3, reason="Keras 3 itself refuses this")
needs_keras_files = pytest.mark.skipif(TF_VERSION < (2, 13), reason="Keras before 2.13 has no .weights.h5 format")


def fitted(model, x, y):
    model.compile(keras.optimizers.SGD(0.01), "mse")
    return model.fit(x, y, epochs=3, verbose=0, shuffle=False).history["loss"]


def ones(units=1, **options):
    return layers.Dense(units, use_bias=False, kernel_initializer="ones", **options)
