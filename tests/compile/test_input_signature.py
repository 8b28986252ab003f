"""After `build(tf.TensorSpec(...))`, one graph of a compiled template serves all inputs that fit."""

import enum

import numpy as np
import pytest
import tensorflow as tf
from support import assert_close, keras

from templates import get_variable, template
from templates._compile import graphs

ROWS = tf.TensorSpec([None, 4])
Mode = enum.Enum("Mode", "ONE TWO")


def compiled(function, *args, **kwargs):
    """A template that has been built, and the static shapes of its first argument in each trace since."""
    shapes = []

    @template(compile=True)
    def model(x, *more, **named):
        shapes.append(str(x.shape))
        return function(x, *more, **named)

    model.build(*args, **kwargs)
    shapes.clear()
    return model, shapes


def rows(count, width=4, dtype=np.float32):
    return np.arange(count * width, dtype=dtype).reshape(count, width)


def dense(x):
    return tf.matmul(x, get_variable("w", [x.shape[-1], 2]))


def listed(x):
    return tf.reshape(x, [-1, *x.get_shape().as_list()[1:]]) * x.shape.as_list()[-1]


def unpacked(x):
    _, width = x.shape
    return x / width


def prepared(x):
    sizes = [tf.shape(x)[axis] if size is None else size for axis, size in enumerate(x.shape.as_list())]
    return x + tf.ones(sizes)


@pytest.mark.parametrize("function", [dense, listed, unpacked, prepared, lambda x: keras.layers.Dense(2)(x)])
def test_one_graph_serves_all_sizes(function, caplog):
    model, shapes = compiled(function, ROWS)
    inputs = [rows(3), rows(0), tf.constant(rows(5)), rows(1)]
    results = [model(x) for x in inputs] + [model(x=rows(7))]
    assert shapes == ["(None, 4)"] * 2  # One by position, and one by name.
    assert "needs a graph" not in caplog.text
    assert_close(results[:-1], [model.with_values({})(tf.constant(x)) for x in inputs])


child = template("child", compile=True)(lambda x: x + 1)


def unpacked_and_used(x):
    count, _ = x.shape
    return tf.ones([9])[:count]


def after_set_shape(x):
    y = tf.identity(x)
    y.set_shape([None, 4])
    return x * (y.shape[:1][0] or 7)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x + 1 if x.shape[0] == 1 else x,
        lambda x: tf.ones([9])[: (2 * x).get_shape().as_list()[0]],
        lambda x: x + float(x.shape == (1, 4)),
        lambda x: x * (x.shape.num_elements() or 1),
        unpacked_and_used,
        after_set_shape,
        lambda x: x * (child(child(x)).shape[0] or 7),
    ],
)
def test_a_function_that_reads_the_size_gets_the_real_one(function, caplog):
    model, _ = compiled(function, ROWS)
    for count in (2, 1, 2):
        assert_close(model(rows(count)), function(tf.constant(rows(count))))
    assert caplog.text.count("tf.shape(x)") == 1


def test_other_arguments_and_several_builds():
    def function(x, scale=1, by_count=False, mask=None):
        return x * scale * (x.shape[0] + 0 if by_count else 1) * (1.0 if mask is None else mask)

    model, shapes = compiled(function, ROWS, mask=tf.TensorSpec([None, 1]))
    model.build(x=tf.TensorSpec([None, None, 2]))
    cube = np.ones([2, 3, 2], np.float32)
    for args, options, traces in [
        (lambda n: (rows(n),), lambda n: {}, 1),
        (lambda n: (rows(n), 2), lambda n: {}, 1),
        (lambda n: (rows(n),), lambda n: {"mask": rows(n, 1)}, 1),
        (lambda n: (cube[:n, :n],), lambda n: {}, 1),
        (lambda n: (rows(n, 3),), lambda n: {}, 2),
        (lambda n: (rows(n), 1, True), lambda n: {}, 3),
    ]:
        shapes.clear()
        for n in (1, 2):
            assert_close(model(*args(n), **options(n)), function(*args(n), **options(n)))
        assert len(shapes) == traces


def test_an_array_keeps_its_dtype_if_the_function_can_take_it():
    model, shapes = compiled(lambda x: x + 1, ROWS)
    for count in (1, 2):
        result = model(rows(count, dtype=np.float64) + 1e-12)
        assert result.dtype == tf.float64 and 1 < float(result[0, 0]) < 1.001
    assert len(shapes) == 1


def test_else_it_is_converted_as_by_an_input_signature():
    model, shapes = compiled(dense, ROWS)
    for dtype in (np.float64, np.int64):
        assert_close(model(rows(2, dtype=dtype)), model(rows(2)))
        traces = len(shapes)
        assert_close(model(rows(3, dtype=dtype)), model(rows(3)))
        assert len(shapes) == traces
    with pytest.raises((TypeError, ValueError), match="float64"):
        model(tf.ones([2, 4], tf.float64))


def test_arguments_that_are_not_plain():
    model, shapes = compiled(
        lambda x, mode, total: total.assign_add(tf.reduce_sum(x) * mode.value),
        ROWS,
        Mode.ONE,
        (total := tf.Variable(0.0)),
    )
    assert [float(model(rows(count), Mode.TWO, total)) for count in (1, 2)] == [12, 68]
    assert len(shapes) == 1
    model, shapes = compiled(lambda x, mode: x * (x.shape[0] or 7), ROWS, Mode.ONE)
    assert [float(model(rows(count), Mode.ONE)[0, 1]) for count in (1, 2)] == [1, 2]
    model, shapes = compiled(tf.reduce_sum, tf.RaggedTensorSpec([None, None]))
    assert [float(model(tf.ragged.constant([[1.0]] * count))) for count in (1, 2)] == [1, 2]
    assert len(shapes) == 1


def test_a_size_that_a_custom_gradient_reads():
    @tf.custom_gradient
    def spread(x):
        return tf.identity(x), lambda upstream: upstream / (x.shape[0] or 1)

    model, _ = compiled(lambda x: spread(x), ROWS)
    with tf.GradientTape() as tape:
        tape.watch(x := tf.ones([2, 4]))
        y = model(x)
    assert_close(tape.gradient(y, x), np.full([2, 4], 0.5))


def test_a_size_that_is_compared_with_a_shape():
    model, _ = compiled(lambda x: x * (2.0 if x.shape.is_compatible_with([1, 4]) else 1.0), ROWS)
    assert [float(model(tf.ones([size, 4]))[0, 0]) for size in (1, 3)] == [2, 1]


def test_an_array_that_is_refilled_between_calls():
    model, memory = template(compile=True)(lambda x: tf.identity(x)), np.zeros(80, np.float32)
    start = -memory.ctypes.data % 64 // 4  # TensorFlow shares only memory that is aligned.
    result = model(buffer := memory[start : start + 16])
    buffer[:] = 1
    assert not result.numpy().any()


def test_calls_past_the_limit_are_like_those_before(monkeypatch):
    monkeypatch.setattr(graphs, "MOST_GRAPHS", 1)

    @template(compile=True)
    def model(x, by):
        return keras.layers.Masking()(x @ get_variable("w", [4, 4], initializer="ones") * by)

    model.build(ROWS, 1.0)
    results = [model(np.ones([2, 4]), by) for by in (1.0, 2.0)]
    assert [float(result[0, 0]) for result in results] == [4, 8]
    assert [getattr(result, "_keras_mask", None) for result in results] == [None, None]


def test_an_array_is_converted_also_where_no_graph_runs():
    model = template("model", compile=True)(lambda x: x @ get_variable("w", [4, 1], initializer="ones"))
    model.build(ROWS)
    rows = np.ones([2, 4])
    with tf.GradientTape():
        taped = model.with_outputs()(rows)[0]
    assert_close([taped, model.with_values({"w": tf.ones([4, 1])})(rows), model(rows)], [np.full([2, 1], 4)] * 3)
    assert "float32" in model.summary(rows)


def test_a_summary_of_an_array_leaves_the_losses():
    model = template("model", compile=True)(
        lambda x: keras.layers.ActivityRegularization(l1=1.0)(tf.cast(x, "float32"))
    )
    model.build(ROWS)
    model(np.ones([1, 4]))
    model.summary(np.ones([1, 4]))
    assert_close(model.losses, [4])
