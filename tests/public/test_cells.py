"""`wrap_cell`."""

import numpy as np
import pytest
import sonnet as snt
import tensorflow as tf
from support import KERAS_3, TF_VERSION, assert_close, both_orders, keras, needs_v1_layers, v1

from templates import TemplateError, get_variable, make_template, once, template, wrap_cell

INPUTS = np.random.default_rng(0).normal(size=(2, 5, 3)).astype("float32")


@keras.utils.register_keras_serializable("tests")
def step(x, state):
    state = tf.tanh(tf.concat([x, state], 1) @ get_variable("w", [7, 4], regularizer=keras.regularizers.L2()))
    return state, state


CELLS = {
    "function": (lambda: wrap_cell(step, state_size=4), 1),
    "gru": (lambda: wrap_cell(keras.layers.GRUCell(4)), 3),
    "lstm": (lambda: wrap_cell(keras.layers.LSTMCell(4)), 3),
    "stacked": (lambda: wrap_cell(keras.layers.StackedRNNCells([keras.layers.LSTMCell(4) for _ in range(2)])), 6),
    "sonnet": (lambda: wrap_cell(snt.LSTM(4)), 3),
    "v1": (lambda: wrap_cell(v1.nn.rnn_cell.MultiRNNCell([v1.nn.rnn_cell.LSTMCell(4) for _ in range(2)])), 4),
}
every_cell = pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[needs_v1_layers] * (name == "v1")) for name in CELLS]
)


def unrolled(cell):
    state = cell.get_initial_state(batch_size=2)
    for time in range(5):
        output, state = cell(tf.constant(INPUTS[:, time]), state)
    return output


def looped(cell):
    def body(time, _, state):
        output, new = cell(tf.constant(INPUTS)[:, time], state)
        return time + 1, output, tf.nest.pack_sequence_as(state, tf.nest.flatten(new))

    start = (0, tf.zeros([2, cell.output_size]), cell.zero_state(2, tf.float32))
    return tf.while_loop(lambda time, *_: time < 5, body, start)[1]


def dynamic(cell):
    return v1.nn.dynamic_rnn(cell, tf.constant(INPUTS), dtype=tf.float32)[0][:, -1]


@every_cell
@both_orders
@pytest.mark.parametrize("loop", [looped, dynamic])
def test_one_set_of_weights_that_gradients_reach(name, first, then, loop):
    cell = CELLS[name][0]()
    results = []
    for call in (first(lambda: loop(cell)), then(lambda: loop(cell)), lambda: unrolled(cell)):
        with tf.GradientTape() as tape:
            output = call()
        results.append([output, tape.gradient(output, cell.trainable_variables)])
    assert len(cell.trainable_variables) == CELLS[name][1]
    assert_close(results[:2], [results[2]] * 2)


@every_cell
def test_dynamic_rnn_in_a_v1_graph(name):
    snt.Module()  # Sonnet refuses a v1 graph if that is where its first module is made.
    with tf.Graph().as_default(), v1.Session() as session:
        cell = CELLS[name][0]()
        outputs = [dynamic(cell), unrolled(cell)]
        session.run(v1.global_variables_initializer())
        outputs = session.run(outputs)
    assert_close(*outputs)


@pytest.mark.parametrize("name", ["gru", "stacked", "sonnet"])
def test_a_built_cell_has_the_same_variables_under_the_same_paths(name):
    first = CELLS[name][0]()
    unrolled(first)
    second = wrap_cell(first.func)
    assert {path: id(value) for path, value in second.named_variables.items()} == {
        path: id(value) for path, value in first.named_variables.items()
    }


def test_a_built_cells_regularizers():
    built = keras.layers.GRUCell(4, kernel_regularizer=keras.regularizers.L2())
    built(tf.ones([1, 3]), [tf.ones([1, 4])])
    assert_close(wrap_cell(built).losses, built.losses)


def test_sizes():
    assert list(wrap_cell(keras.layers.LSTMCell(4)).state_size) == [4, 4]
    assert wrap_cell(snt.LSTM(4)).state_size == snt.LSTMState(4, 4)
    assert wrap_cell(step, state_size=4, output_size=2).output_size == 2
    with pytest.raises(AttributeError, match=r"Pass state_size=\.\.\."):
        wrap_cell(step).get_initial_state(batch_size=1)


def test_clone():
    cell = wrap_cell(step, state_size=4)
    assert not np.allclose(unrolled(cell), unrolled(cell.clone()))
    with pytest.raises(TemplateError, match="Wrap a new cell"):
        wrap_cell(snt.LSTM(4)).clone()


def rnn_model(cell):
    return keras.Sequential([keras.Input([5, 3]), keras.layers.RNN(cell)])


@pytest.mark.parametrize("name", ["function", "gru", "lstm"])
def test_in_keras_rnn(name, tmp_path):
    cell = CELLS[name][0]()
    model = rnn_model(cell)
    model.compile(keras.optimizers.Adam(0.1), "mse")
    losses = model.fit(INPUTS, np.ones([2, 4]), epochs=5, verbose=0).history["loss"]
    assert losses[-1] < 0.8 * losses[0]
    assert (len(model.trainable_weights), len(cell.trainable_variables)) == (CELLS[name][1],) * 2
    assert_close(model(INPUTS), unrolled(cell))
    if TF_VERSION >= (2, 13):
        model.save(tmp_path / "model.keras")
        assert_close(keras.models.load_model(tmp_path / "model.keras")(INPUTS), model(INPUTS))


def test_training_reaches_a_step_in_keras_rnn():
    cell = wrap_cell(lambda x, state, training=False: (state + float(training),) * 2, state_size=1)
    model = rnn_model(cell)
    assert_close([model(INPUTS, training=True), model(INPUTS)], [np.full([2, 1], 5), np.zeros([2, 1])])


def test_dropout_masks_that_keras_would_not_renew_are_refused():
    with pytest.raises(TemplateError, match="dropout masks"):
        rnn_model(wrap_cell(keras.layers.GRUCell(4, dropout=0.5)))(INPUTS, training=KERAS_3)


V1_CELLS = {
    "gru": lambda: v1.nn.rnn_cell.GRUCell(4),
    "stacked": lambda: v1.nn.rnn_cell.MultiRNNCell([v1.nn.rnn_cell.LSTMCell(4), v1.nn.rnn_cell.GRUCell(4)]),
}


@needs_v1_layers
@both_orders
@pytest.mark.parametrize("wrap", [wrap_cell, lambda cell: cell], ids=["wrapped", "plain"])
@pytest.mark.parametrize("make", V1_CELLS.values(), ids=V1_CELLS)
def test_a_tf1_cell_that_is_made_on_each_call(first, then, wrap, make):
    model = template("model")(lambda x: v1.nn.dynamic_rnn(wrap(make()), x, dtype=tf.float32)[0])
    x = tf.constant(INPUTS)
    expected = first(model)(x)
    assert_close([then(model)(x), model(x)], [expected] * 2)
    zeros = {path: tf.zeros_like(variable) for path, variable in model.named_variables.items()}
    assert_close(model.with_values(zeros)(x), 0 * expected)
    model.load(zeros)
    assert_close([then(model)(x), model(x)], [0 * expected] * 2)


@needs_v1_layers
@both_orders
def test_a_tf1_layer_that_a_parent_makes_for_its_child(first, then):
    child = make_template("child", lambda layer, x: layer(x))
    model = template("model")(lambda x: child(v1.layers.Dense(2), x))
    x = tf.constant(INPUTS[0])
    assert_close(first(model)(x), then(model)(x))
    model.variables[0].assign(tf.zeros([3, 2]))
    assert_close(then(model)(x), np.zeros([5, 2]))


def test_freezing_a_cell_that_is_made_on_each_call():
    def gru(trainable=True):
        cell = wrap_cell(keras.layers.GRUCell(4), "cell")
        cell.trainable = trainable
        return cell

    def built(make):
        model = template("model")(lambda x: keras.layers.Dense(1)(keras.layers.RNN(make())(x)))
        assert_close(model(tf.constant(INPUTS)), model(tf.constant(INPUTS)))
        return model

    with pytest.raises(TemplateError, match=r"once\(lambda: wrap_cell"):
        built(gru).children["cell"].trainable = False
    (kept := built(lambda: once(gru))).children["cell"].trainable = False
    counts = [len(model.trainable_variables) for model in (built(gru), kept, built(lambda: gru(False)))]
    assert counts == [5, 2, 2]
