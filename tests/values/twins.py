"""Templates of each kind, with the same layers outside any template as their oracle."""

import pytest
import sonnet as snt
import tensorflow as tf
from support import KERAS_3, keras

from templates import once, template

layers = keras.layers
ROWS = tf.random.stateless_normal([4, 3], [0, 1])
kinds = pytest.mark.parametrize("kind", ["inline", "kept", "pretrained", "sonnet", "recurrent"])


def with_xla(function):
    return lambda *args: tf.function(lambda: function(*args), jit_compile=True)()


def parts(kind):
    if kind == "sonnet":
        return [snt.Linear(3)]
    if kind == "recurrent":
        return [layers.Reshape([3, 1]), layers.GRU(2)]
    # Keras 2's dropout has no state.
    stack = [layers.Dense(3), layers.BatchNormalization(momentum=0.5), layers.Dropout(0.3 * KERAS_3, seed=1)]
    return [keras.Sequential([keras.Input([3]), *stack])] if kind == "pretrained" else stack


def chain(stack, x, training):
    for layer in stack:
        x = layer(x) if isinstance(layer, snt.Module) else layer(x, training=training)
    return x


class Twin:
    def __init__(self, kind):
        self.stack = parts(kind)
        self(ROWS, False)
        self.trainable_variables = [variable for layer in self.stack for variable in layer.trainable_variables]
        self.trainable_variables.sort(key=lambda variable: kind == "sonnet" and -len(variable.shape))
        trainable = set(map(id, self.trainable_variables))
        self.state = [each for layer in self.stack for each in layer.variables if id(each) not in trainable]

    def __call__(self, x, training):
        return chain(self.stack, x, training)


def model_and_twin(kind, **options):
    def model(x, training):
        return chain(parts(kind) if kind == "inline" else once(lambda: parts(kind), "parts"), x, training)

    model, twin = template(**options)(model), Twin(kind)
    model(ROWS, False)
    for theirs, ours in zip(twin.trainable_variables, model.trainable_variables, strict=True):
        theirs.assign(ours)
    # The same state, in the template's order.
    is_seed = [not variable.dtype.is_floating for variable in model.non_trainable_variables]
    floats = iter(each for each in twin.state if tf.as_dtype(each.dtype).is_floating)
    seeds = iter(each for each in twin.state if not tf.as_dtype(each.dtype).is_floating)
    twin.state = [next(seeds if flag else floats, None) for flag in is_seed]
    for index, ours in enumerate(model.non_trainable_variables):
        if twin.state[index] is None:  # A cell's seed, which nothing uses.
            twin.state[index] = tf.Variable(ours)
        twin.state[index].assign(ours)
    return model, twin
