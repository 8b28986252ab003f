"""Models that tests store, and open again in this process or another. The golden files name them."""

import sonnet as snt
import tensorflow as tf
from support import keras, v1

from templates import get_variable, make_template, once, scope, template

X = tf.constant([[1.0, 2.0, 3.0], [-1.0, 0.5, 0.0]])


@template
def shared(x):
    return x * get_variable("gain", [3])


def inner(x):
    return x + tf.Variable(lambda: tf.random.normal([3]))


def every_kind(x):
    with v1.variable_scope("a"), v1.variable_scope("b"):
        x = x @ v1.get_variable("w", [3, 3])
    x = x + tf.Variable(lambda: tf.random.normal([3]), name="bias")
    x = x + tf.Variable(lambda: tf.random.normal([3]), trainable=False)
    x = keras.layers.Dense(3, bias_initializer="random_normal")(x)
    x = once(lambda: keras.layers.Dense(3), "head")(x)
    x = snt.Linear(3)(x)
    return make_template("inner", inner)(x)


PATHS = [
    "a/b/w",
    "bias",
    "Variable",
    "dense/kernel",
    "dense/bias",
    "head/kernel",
    "head/bias",
    "linear/w",
    "linear/b",
    "inner/Variable",
]


@template("parent")
def parent(x, turns=1):
    x = shared(inner(x))
    return parent(x, turns - 1) if turns else x


class Holder(tf.Module):
    def __init__(self):
        super().__init__()
        self.linear = snt.Linear(3)
        self.step = make_template("step", self._step, scale=2.0)

    def _step(self, x, scale):
        return scale * inner(x)

    @template
    def forward(self, x):
        return inner(self.step(self.linear(x)))


def step(x, state):
    return (inner(x) * state,) * 2


def tf1_style(x, make):
    def child(x):
        return x * v1.get_variable("w", [3])

    with v1.variable_scope("a"), v1.variable_scope("b"):
        x = x @ v1.get_variable("w", [3, 3])
    return make("inner", child)(x + v1.get_variable("w", [3]))


@keras.utils.register_keras_serializable("tests")
def regularized(x):
    w = get_variable("w", [x.shape[-1], 3], regularizer=keras.regularizers.L2(0.1))
    return keras.layers.Dense(3)(tf.tanh(x @ w)) + tf.Variable(lambda: tf.random.normal([3]), name="bias")


@keras.utils.register_keras_serializable("tests")
class DecoratedCall(keras.layers.Layer):
    def compute_output_shape(self, input_shape):
        return (*input_shape[:-1], 3)

    @template
    def call(self, x):
        return regularized(x)


@keras.utils.register_keras_serializable("tests")
class HeldTemplate(keras.layers.Layer):
    def __init__(self, **options):
        super().__init__(**options)
        self.net = make_template("net", regularized)

    def call(self, x):
        return self.net(x)


@keras.utils.register_keras_serializable("tests")
class DecoratedModel(keras.Model):
    def __init__(self, **options):
        super().__init__(**options)
        self.own = keras.layers.Dense(3)

    def get_config(self):
        return {}

    @template
    def call(self, x):
        return regularized(self.own(x))


@keras.utils.register_keras_serializable("tests")
class HoldingModel(keras.Model):
    def __init__(self, **options):
        super().__init__(**options)
        self.net = make_template("net", regularized)

    def get_config(self):
        return {}

    def build(self, input_shape):
        self.built = True

    def call(self, x):
        return self.net(x)


@template
def looped(x, heads=("a", "b"), skipped=None):
    for index in range(3):
        if index != skipped:
            x = x + tf.Variable(lambda: tf.random.normal([3]))
    for head in heads:
        with v1.variable_scope(None, default_name="head"):
            x = x + snt.Linear(3)(X) * len(head)
    return shared(x) * tf.Variable(float(len(x.shape) + len(heads)), name="count")


def with_kept_models():
    pretrained = [keras.layers.Dense(3, kernel_initializer="ones") for _ in range(2)]
    pretrained[1](pretrained[0](X))

    def quantized():
        layer = keras.layers.Dense(3)
        layer.build((None, 3))
        layer.quantize("int8")
        return layer

    class Pair(keras.layers.Layer):
        def __init__(self):
            super().__init__()
            self.first, self.second = pretrained[0], keras.layers.Dense(3)

        def call(self, x):
            return self.second(self.first(x))

    @template
    def model(x):
        return once(Pair, "pair")(once(lambda: pretrained[1], "base")(once(quantized, "small")(x)))

    return model


@keras.utils.register_keras_serializable("stored")
def with_a_note(x):
    tf.Variable("", trainable=False, name="note")
    return make_template("trunk", lambda x: keras.layers.Dense(3)(x))(x) * tf.Variable(2.0, name="gain")


def in_loops(x, tasks=("a", "b"), skipped=None):
    """Each kind of turn that a pickle has a key for."""
    for index in range(2):
        if index != skipped:
            x = x + tf.Variable(lambda: tf.random.normal([3]))
    for task in sorted(tasks):
        x = keras.layers.Dense(3)(x) * len(task)
    for index, units in enumerate([3, 3]):
        with scope(f"block_{index}"):
            x = keras.layers.Dense(units)(x) + inner(x)
    for gain in {"low": 0.5, "high": 2.0}.values():
        x = x + gain * tf.Variable(lambda: tf.random.normal([3]), name="shift")
    for rate in [0.5, 0.25]:
        x = x + rate * make_template("child", inner)(x)
    for rate in (0.5, 0.25):
        with scope(f"rate_{rate}"):
            x = x + tf.Variable(lambda: tf.random.normal([3]), name="w")
    for _, units in zip("ab", [3, 3]):
        with v1.variable_scope(None, default_name="unit"):
            x = x @ get_variable("w", [3, units])
    return tf.add_n([tf.tanh(keras.layers.Dense(3)(x)) for _ in range(2)])


def named_rnns(x):
    steps = tf.stack([x, 2 * x], 1)
    steps = keras.layers.LSTM(3, return_sequences=True, name="encoder")(steps)
    steps = keras.Sequential([keras.layers.GRU(3, return_sequences=True)], name="middle")(steps)
    return keras.layers.LSTM(3, name="left")(steps) - once(lambda: keras.layers.SimpleRNN(3, name="right"))(steps)


def with_a_lambda(x):
    return x * get_variable("w", [3], regularizer=lambda w: tf.reduce_sum(w))


def stacked_block(x):
    return x + x @ get_variable("w", [3, 3]) + tf.Variable(lambda: tf.random.normal([3]), name="b")
