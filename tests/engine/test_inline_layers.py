"""Layers built inside a template behave as the same layers built once outside it."""

import gc
import weakref

import numpy as np
import pytest
import sonnet as snt
import tensorflow as tf
from support import KERAS_3, assert_close, both_modes, both_orders, eagerly, keras, same_objects, traced

from templates import TemplateError, once, template

layers, L2 = keras.layers, keras.regularizers.L2
random = np.random.default_rng(0)
FLAT, SEQUENCE, IMAGE = (
    tf.constant(random.normal(size=shape), tf.float32) for shape in [(4, 3), (4, 5, 3), (4, 6, 6, 2)]
)
IDS = tf.constant([[0, 1, 2], [2, 3, 1]])
TABLE = random.normal(size=(4, 3)).astype("float32")


def functional():
    inputs = keras.Input([3])
    shared = layers.Dense(3)
    return keras.Model(inputs, layers.BatchNormalization()(shared(shared(inputs))) + layers.Dense(3)(inputs))


def partly_frozen():
    base = keras.Sequential(
        [keras.Input([3]), layers.Dense(3, kernel_regularizer=L2(0.1)), layers.BatchNormalization()]
    )
    base.trainable = False
    return keras.Sequential([base, layers.Dense(2)])


class Block(layers.Layer):
    def __init__(self):
        super().__init__()
        self.parts = [layers.Dense(3), layers.BatchNormalization(), layers.Dense(3, kernel_regularizer=L2(0.1))]

    def call(self, x, training=None):
        x = self.parts[2](self.parts[1](self.parts[0](x), training=training))
        self.add_loss(0.1 * tf.reduce_sum(x**2))
        return x


class SelfAttention(layers.MultiHeadAttention):
    def __call__(self, x, **options):
        return super().__call__(x, x, **options)


CASES = {
    "dense": (lambda: layers.Dense(2, "tanh"), FLAT),
    "einsum": (lambda: layers.EinsumDense("ab,bc->ac", 2, bias_axes="c"), FLAT),
    "conv1d": (lambda: layers.Conv1D(2, 2), SEQUENCE),
    "conv2d": (lambda: layers.Conv2D(2, 2), IMAGE),
    "transposed": (lambda: layers.Conv2DTranspose(2, 2), IMAGE),
    "separable": (lambda: layers.SeparableConv2D(2, 2), IMAGE),
    "depthwise": (lambda: layers.DepthwiseConv2D(2), IMAGE),
    "prelu": (layers.PReLU, FLAT),
    "batch_norm": (lambda: layers.BatchNormalization(momentum=0.5), FLAT),
    "layer_norm": (layers.LayerNormalization, FLAT),
    "normalization": (
        lambda: keras.Sequential([layers.Normalization(mean=[1.0] * 3, variance=[4.0] * 3), layers.Dense(2)]),
        FLAT,
    ),
    "embedding": (lambda: layers.Embedding(4, 3), IDS),
    "pretrained": (lambda: layers.Embedding(4, 3, weights=[TABLE]), IDS),
    "attention": (lambda: SelfAttention(2, 2), SEQUENCE),
    "simple_rnn": (lambda: layers.SimpleRNN(2), SEQUENCE),
    "gru": (lambda: layers.GRU(2), SEQUENCE),
    "lstm": (lambda: layers.LSTM(2, return_sequences=True), SEQUENCE),
    "stateful": (lambda: layers.GRU(2, stateful=True), SEQUENCE),
    "stacked": (lambda: layers.RNN([layers.GRUCell(2), layers.GRUCell(2)]), SEQUENCE),
    "bidirectional": (lambda: layers.Bidirectional(layers.GRU(2)), SEQUENCE),
    "conv_lstm": (lambda: layers.ConvLSTM1D(2, 2), IMAGE),
    "time_distributed": (lambda: layers.TimeDistributed(layers.Dense(2)), SEQUENCE),
    "sequential": (
        lambda: keras.Sequential([layers.Dense(3), keras.Sequential([layers.Dense(3), layers.Dense(3)])]),
        FLAT,
    ),
    "functional": (functional, FLAT),
    "subclass": (Block, FLAT),
    "constraint": (lambda: layers.Dense(2, kernel_constraint=keras.constraints.MaxNorm(0.1)), FLAT),
    "regularizers": (lambda: layers.Dense(2, kernel_regularizer=L2(0.1), activity_regularizer=L2(0.1)), FLAT),
    "activity": (lambda: keras.Sequential([layers.Dense(2), layers.ActivityRegularization(0.1)]), FLAT),
    "frozen": (lambda: keras.Sequential([layers.Dense(3, trainable=False), layers.Dense(2)]), FLAT),
    "frozen_later": (partly_frozen, FLAT),
    "mixed": (lambda: layers.Dense(2, dtype=keras.mixed_precision.Policy("mixed_bfloat16")), FLAT),
}
if KERAS_3:
    CASES |= {
        "group_norm": (lambda: layers.GroupNormalization(1), FLAT),
        "spectral_norm": (lambda: layers.SpectralNormalization(layers.Dense(2)), FLAT),
        "dropout": (lambda: keras.Sequential([layers.Dense(3), layers.Dropout(0.5, seed=1)]), FLAT),
        "noise": (lambda: keras.Sequential([layers.Dense(3), layers.GaussianNoise(0.5, seed=1)]), FLAT),
        "recurrent_dropout": (lambda: layers.GRU(2, dropout=0.3, recurrent_dropout=0.3, seed=1), SEQUENCE),
    }


def trainer(model, x):
    optimizer = keras.optimizers.SGD(0.1)

    def step():
        with tf.GradientTape() as tape:
            y = tf.cast(model(x, training=True), tf.float32)
            loss = tf.reduce_mean(tf.sin(y + 1)) + sum(tf.cast(term, tf.float32) for term in model.losses)
        gradients = tape.gradient(loss, model.trainable_variables)
        optimizer.apply_gradients(zip(gradients, model.trainable_variables))
        return y, loss, [tf.convert_to_tensor(gradient) for gradient in gradients]

    return step


def seeded(make):
    """Gives each weight a value that depends on its shape and its turn alone."""

    def creator(next_creator, initial_value, **options):
        value = tf.convert_to_tensor(initial_value() if callable(initial_value) else initial_value, options["dtype"])
        if value.dtype.is_floating and len(np.unique(tf.cast(value, tf.float32))) > 1:
            value = tf.constant(draws.normal(size=value.shape) / 2, value.dtype)
        return next_creator(initial_value=value, **options)

    draws = np.random.default_rng(1)
    with tf.variable_creator_scope(creator):
        make()


@pytest.mark.parametrize("wrap", [eagerly, tf.function], ids=["eager", "traced"])
@pytest.mark.parametrize("kept", [False, True], ids=["inline", "once"])
@pytest.mark.parametrize("name", CASES)
def test_trains_like_a_layer_built_once(name, kept, wrap):
    make, x = CASES[name]
    model = template("model")(lambda x, training=False: (once(make) if kept else make())(x, training=training))
    built = []
    seeded(lambda: model(x))
    seeded(lambda: built.append(make()) or built[0](x))
    steps = [wrap(trainer(one, x)) for one in (model, built[0])]
    for _ in range(3):
        assert_close(steps[0](), steps[1](), 1e-4)
    assert_close(model(x), built[0](x), 1e-4)


@pytest.mark.parametrize("name", CASES)
def test_a_traced_first_call_has_the_same_paths_and_values(name):
    make, x = CASES[name]
    first, other = (template("model")(lambda x: make()(x)) for _ in range(2))
    first(x), other.build(x)
    assert list(other.named_variables) == list(first.named_variables)
    other.load(first.named_variables)
    assert_close(other(x), first(x))


@both_modes
@pytest.mark.parametrize(
    "make",
    [lambda: snt.nets.MLP([3, 2]), lambda: snt.LayerNorm(-1, True, True), lambda: snt.BatchNorm(True, True, 0.5)],
)
def test_sonnet(mode, make):
    def apply(module, x):
        return module(x, is_training=True) if isinstance(module, snt.BatchNorm) else module(x)

    model, module = template("model")(lambda x: apply(make(), x)), make()
    seeded(lambda: model(FLAT))
    seeded(lambda: apply(module, FLAT))
    for scale in (2, 3):
        assert_close(mode(model)(scale * FLAT), apply(module, scale * FLAT))
    assert_close(*(sorted(float(tf.reduce_sum(v)) for v in one.variables) for one in (model, module)))


@pytest.mark.parametrize(
    "wrap", [eagerly, tf.function, lambda f: lambda x: next(iter(tf.data.Dataset.from_tensors(x).map(f)))]
)
@pytest.mark.parametrize(
    "make",
    [lambda: layers.Dropout(0.5), lambda: layers.RandomRotation(0.4), lambda: layers.RandomTranslation(0.3, 0.3)],
)
def test_random_state_advances(wrap, make):
    call = wrap(template("model")(lambda x: make()(x, training=True)))
    assert len({call(IMAGE).numpy().tobytes() for _ in range(3)}) == 3


@pytest.mark.parametrize("make", [lambda: layers.Dropout(0.5, seed=1), lambda: layers.RandomRotation(0.4, seed=1)])
def test_seeded_random_state_advances_in_a_dataset(make):
    model = template("model")(lambda x: make()(x, training=True))
    assert len({y.numpy().tobytes() for y in tf.data.Dataset.from_tensors(IMAGE).repeat(3).map(model)}) == 3


@both_orders
@pytest.mark.parametrize("kept", [False, True], ids=["inline", "once"])
def test_starting_values_count_once(first, then, kept):
    def make():
        return layers.Embedding(4, 3, weights=[TABLE])

    model = template("model")(lambda: (once(make) if kept else make())(tf.range(4)))
    step = tf.function(model) if first is traced else model
    assert_close(step(), TABLE)
    model.variables[0].assign(2 * TABLE)
    assert_close([step(), then(model)()], [2 * TABLE] * 2)
    loaded = model.clone()
    loaded.load(model.named_variables)
    assert_close(first(loaded)(), 2 * TABLE)


@both_modes
def test_set_weights_on_every_call_is_refused_before_anything_is_lost(mode):
    @template
    def model(x):
        layer = layers.Dense(3, use_bias=False)
        layer.build(x.shape)
        layer.set_weights([TABLE[:3]])
        return layer(x)

    mode(model)(FLAT)
    assert_close(model.variables, [TABLE[:3]])
    model.variables[0].assign(2 * TABLE[:3])
    with pytest.raises(TemplateError, match=r"'dense/kernel'.*once"):
        mode(model)(FLAT)
    assert_close(model.variables, [2 * TABLE[:3]])


def test_losses_of_a_trace_cannot_be_read_outside_it():
    model = template("model")(lambda x: layers.Dense(2, activity_regularizer=L2(0.1))(x))
    traced(model)(FLAT)
    with pytest.raises(TemplateError, match="same function"):
        _ = model.losses


def test_a_parent_has_its_childrens_losses():
    child = template("child")(lambda x: layers.ActivityRegularization(l1=1.0)(x))
    parent = template("parent")(lambda x, turns: [child(x) for _ in range(turns)])
    for turns in (2, 1, 0):
        parent(FLAT, turns)
        assert len(parent.losses) == turns


@both_modes
def test_layers_of_earlier_calls_are_freed(mode):
    made = []

    @template
    def model(x):
        layer = layers.Dense(2, kernel_regularizer=L2(0.1), activity_regularizer=L2(0.1))
        made.append(weakref.ref(layer))
        return layer(x)

    mode(model)(FLAT), mode(model)(FLAT)
    gc.collect()
    assert [reference() for reference in made] == [None, None]


def test_a_captured_layer_can_be_frozen_and_thawed():
    layer = layers.Dense(2)
    model = template("model")(lambda x: layer(x))
    model(FLAT)
    layer.trainable = False
    assert model.trainable_variables == []
    layer.trainable = True
    assert same_objects(model.trainable_variables, model.variables)


@both_orders
def test_once_by_name_and_by_place(first, then):
    @template
    def model():
        return [once(object), once(object), once(object, "named"), once(object, "named")]

    seen = []
    for mode in (first, then):
        mode(lambda: seen.append(model()))()
    assert same_objects(*seen)
    assert len(set(seen[0])) == 3


@both_modes
def test_once_keeps_a_lookup_layer_and_a_mutable_table(tmp_path, mode):
    @template
    def model(word):
        index = once(lambda: layers.StringLookup(vocabulary=["a", "b"]))(word)
        counts = once(lambda: tf.lookup.experimental.MutableHashTable(tf.int64, tf.int64, 0), "counts")
        counts.insert(index, counts.lookup(index) + 1)
        return counts.lookup(index)

    assert [int(mode(model)(tf.constant([word]))[0]) for word in "aab"] == [1, 2, 1]
    restored = model.clone()
    status = tf.train.Checkpoint(m=restored).restore(tf.train.Checkpoint(m=model).save(str(tmp_path / "state")))
    assert int(mode(restored)(tf.constant(["a"]))[0]) == 3
    status.assert_consumed()
