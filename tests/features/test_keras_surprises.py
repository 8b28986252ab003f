"""Templates on `keras.Input`, cells in models, and Keras's less common variables. The oracle is plain Keras."""

import gc
import os

import numpy as np
import pytest
import tensorflow as tf
from support import KERAS_3, TF_VERSION, assert_close, keras, python

from templates import TemplateError, as_layer, get_variable, make_template, template, wrap_cell
from templates._compat import keras_state
from templates._engine.run import WATCHER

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


@pytest.mark.parametrize("options", [{}, {"compile": True}])
@pytest.mark.parametrize("body", [lambda x: ones()(x), lambda x: x @ get_variable("w", [3, 1], initializer="ones")])
def test_siamese_towers(body, options):
    models = []
    for tower in (template("tower", **options)(body), ones()):
        a, b = keras.Input([3]), keras.Input([3])
        models.append(keras.Model([a, b], tower(a) + tower(b)))
    assert [(model.count_params(), sum(bool(layer.weights) for layer in model.layers)) for model in models] == [
        (3, 1)
    ] * 2
    assert_close(*(fitted(model, [X, 2 * X], X[:, :1]) for model in models))


@pytest.mark.parametrize(
    "call",
    [
        lambda net, a: net({"x": a}, 2),
        lambda net, a: net(inputs={"x": a}, units=2),
        lambda net, a: net({"x": a}, 2, False),
    ],
)
def test_the_ways_to_pass_an_input(call):
    net = template(lambda inputs, units, training=False: ones(units)(inputs["x"]))
    model = keras.Model(a := keras.Input([3]), call(net, a))
    assert_close(model(X), np.tile([[6.0], [1.0]], 2))
    assert len(model.trainable_weights) == 1


def test_inputs_and_numbers_in_any_order():
    mix = template(lambda a, k, b, by=1.0: ones()(a + k * b) * by)
    model = keras.Model([a := keras.Input([3]), b := keras.Input([3])], mix(a, 2.0, b, by=3.0))
    assert_close(model([X, X]), np.array([[54.0], [9.0]]))


def test_a_parent_and_its_child_in_one_model():
    child = template(lambda x: ones(kernel_regularizer="l2")(x))
    models = []
    for inner in (child, ones(kernel_regularizer="l2")):
        outer = template(lambda x: child(x)) if inner is child else keras.Sequential([inner])
        models.append(keras.Model(a := keras.Input([3]), outer(a) + inner(a)))
    assert [(model.count_params(), len(model.losses)) for model in models] == [(3, 1)] * 2
    assert_close(*(fitted(model, X, X[:, :1]) for model in models))


@pytest.mark.skipif(KERAS_3, reason="Keras 3 does not convert a layer's call with AutoGraph")
def test_an_if_on_a_tensor():
    @template
    def magnitude(x):
        if tf.reduce_sum(x) < 0:
            x = -x
        return x

    assert_close(keras.Model(a := keras.Input([3]), magnitude(a))(-X), X)


def test_a_cell_on_inputs():
    unrolled, x, h = cell(), keras.Input([3]), keras.Input([4])
    assert keras.Model([x, h], unrolled(x, unrolled(x, h)[1])[0]).count_params() == 28


def test_an_input_that_is_no_argument():
    a = keras.Input([3])
    with pytest.raises(TemplateError, match="to the template as an argument"):
        template(lambda: ones()(a))()


def test_an_input_that_can_only_be_named():
    with pytest.raises(TemplateError, match="needs its first input by position"):
        template(lambda *, x: x)(x=keras.Input([3]))


def test_an_argument_that_keras_would_drop():
    with pytest.raises(TemplateError, match="passes training only to a function with such a parameter"):
        template(lambda x, **options: x)(keras.Input([3]), training=True)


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


# Less common variables


@keras_3_only
def test_float8():
    def make():
        return ones(2, dtype="float8_from_float32")

    ours, theirs = (
        keras.Sequential([keras.Input([3]), each]) for each in (as_layer(template(lambda x: make()(x))), make())
    )
    assert_close(fitted(ours, X, X[:, :2]), fitted(theirs, X, X[:, :2]))
    assert_close(ours.get_weights(), theirs.get_weights())


@keras_3_only
def test_stateless_scope():
    def inside(x):
        with keras.StatelessScope():
            return ones()(x)

    with pytest.raises(TemplateError, match="builds under keras"):
        template(inside)(X)
    with keras.StatelessScope(), pytest.raises(TemplateError, match="StatelessScope cannot replace"):
        template(lambda x: ones()(x))(X)
    assert keras_state.watch_layers(WATCHER) is None  # No layer counts as running after the refusal.


@keras_3_only
@pytest.mark.parametrize("body", ["tf.keras.layers.Dense(2)(x)", "x * tf.keras.Variable(2.0, name='gain')"])
def test_another_backend(monkeypatch, body):
    """Without jax the import is refused. One environment has it, and there the call is."""
    monkeypatch.setitem(os.environ, "KERAS_BACKEND", "jax")
    program = f"""
try:
    import tensorflow as tf, templates
    templates.template(lambda x: {body})(tf.ones([1, 3]).numpy())
except (ImportError, ValueError) as error:
    print(error)
"""
    assert "Set KERAS_BACKEND=tensorflow" in python("-c", program)


def remembering(x):
    tf.Variable("hello", trainable=False, name="text")
    tf.Variable(tf.zeros([0]), shape=[None], trainable=False, name="seen")
    return x * get_variable("w", [])


@needs_keras_files
def test_strings_and_unknown_dimensions_are_saved(tmp_path):
    nets = [make_template("net", remembering) for _ in range(2)]
    first, second = (keras.Sequential([keras.Input([3]), as_layer(net)]) for net in nets)
    nets[0].load({"text": "bye\0", "seen": [1.0, 2.0], "w": 3.0})
    first.save_weights(str(tmp_path / "m.weights.h5"))
    second.load_weights(str(tmp_path / "m.weights.h5"))
    assert [np.asarray(variable.numpy(), object).tolist() for variable in nets[1].variables] == [b"bye\0", [1, 2], 3]
    assert len(second.trainable_weights) == 1


@pytest.mark.skipif(not KERAS_3, reason="Keras 2 has no variables of its own, which need a known shape")
def test_a_trainable_variable_of_unknown_shape():
    layer = as_layer(template(lambda x: x * tf.Variable([1.0], shape=[None])))
    with pytest.raises(TemplateError, match="Give it a fixed shape, or pass trainable=False"):
        layer(X), layer.weights


@keras_2_only
def test_add_weight_in_a_decorated_call():
    class Scale(layers.Layer):
        @template
        def call(self, x):
            w, b = (
                self.add_weight(name=name, initializer="ones", regularizer=keras.regularizers.L2(1.0)) for name in "wb"
            )
            return x * w + b

    layer = Scale()
    assert [(layer(X), float(sum(layer.losses)), len(layer.weights))[1:] for _ in range(3)] == [(2.0, 2)] * 3


@needs_keras_files
def test_a_model_that_is_loaded_and_frozen_in_the_body(tmp_path):
    def backbone():
        return keras.Model(a := keras.Input([3]), ones(name="d")(a))

    @template
    def features(x):
        net = backbone()
        net.load_weights(file)
        net.trainable = False
        return net(x)

    backbone().save_weights(file := str(tmp_path / "net.weights.h5"))
    assert_close(features(X), np.array([[6.0], [1.0]]))
    assert features.trainable_variables == []
    # Keras 3 puts the message in an error of its own.
    with pytest.raises(ValueError, match=r"once\(function\)"):
        features(X)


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
def test_a_mask_goes_with_scores_that_are_reshaped_to_a_fixed_length(batch):
    scores = as_layer(template("scores")(lambda h, mask=None: tf.reshape(tf.reduce_sum(h, -1), [-1, 3])))
    inputs = keras.Input([3], batch_size=batch, dtype="int32")
    model = keras.Sequential([inputs, layers.Embedding(4, 5, mask_zero=True), scores, layers.Softmax()])
    assert_close(model(np.int32([[1, 1, 0]] * 3)), np.float32([[0.5, 0.5, 0]] * 3))
