"""With `input_signature`, one graph serves all inputs that fit. The oracle is `tf.function` with the same signature."""

import copy
import enum
import pickle

import numpy as np
import pytest
import tensorflow as tf
from support import TF_VERSION, assert_close, both_modes, keras

from templates import TemplateError, as_layer, get_variable, template
from templates._compile import graphs

ROWS = tf.TensorSpec([None, 4])
Mode = enum.Enum("Mode", "ONE TWO")


def compiled(function, *specs, **options):
    """A template, and the static shape of its first tensor in each trace."""
    shapes = []

    @template(compile=True, input_signature=specs, **options)
    def model(x, *more, **named):
        shapes.append(str(tf.nest.flatten(x)[0].shape))
        return function(x, *more, **named)

    return model, shapes


def rows(count, width=4, dtype=np.float32):
    return np.arange(count * width, dtype=dtype).reshape(count, width)


@keras.utils.register_keras_serializable("tests")
def summed(x):
    return tf.matmul(x, get_variable("w", [x.shape[-1], 1], initializer="ones"))


@pytest.mark.parametrize("options", [{}, {"jit_compile": True}])
def test_one_graph_serves_all_sizes_and_all_that_converts(options):
    model, shapes = compiled(summed, ROWS, **options)
    model.build()
    inputs = [rows(3), tf.constant(rows(5)), rows(2, dtype=np.float64), rows(2, dtype=np.int64), [[1, 2, 3, 4]]]
    for x in [*inputs, tf.Variable(rows(6))]:
        assert_close([model(x), model(x=x)], [np.sum(x, 1, keepdims=True)] * 2)
    assert shapes == ["(None, 4)"] * 2  # That of `build`, and one graph.


@both_modes
def test_the_function_sees_the_specs_sizes_in_every_mode(mode):
    model = template(compile=True, input_signature=[ROWS])(lambda x: x * (x.shape[0] or 7))
    assert_close(
        [mode(model)(rows(1)), mode(lambda x: model(model(x)))(tf.ones([1, 4]))], [7 * rows(1), np.full([1, 4], 49)]
    )


def test_build_only_builds():
    def centre(x):
        return x * get_variable("w", initializer=1.0) if x.shape[0] == 1 else x * get_variable("w", initializer=1.0) * 0

    model = template(compile=True)(centre)
    model.build(ROWS)
    assert_close([model(rows(1)), model(rows(2))], [rows(1), 0 * rows(2)])


@both_modes
@pytest.mark.parametrize("x", [rows(2, 3), tf.ones([2, 4], tf.float64), tf.ones(4), "text"], ids=str)
def test_an_input_that_does_not_fit(mode, x):
    with pytest.raises(TemplateError, match="do not fit its input_signature"):
        mode(compiled(summed, ROWS)[0])(x)


def test_other_arguments_are_told_apart_as_without_one():
    model, shapes = compiled(lambda x, by=1, shift=0.0: x * by + shift, ROWS)
    model.build()
    for args, traces in [((), 1), ((2,), 1), ((2, tf.ones(1)), 1), ((2, tf.ones(4)), 1), ((2,), 0)]:
        shapes.clear()
        for count in (1, 2):
            assert_close(model(rows(count), *args), model.func(tf.constant(rows(count)), *args))
        assert shapes.count("(None, 4)") == traces


def test_arguments_that_are_not_plain():
    model, shapes = compiled(lambda x, mode, total: total.assign_add(tf.reduce_sum(x) * mode.value), ROWS)
    total = tf.Variable(0.0)
    assert [float(model(rows(count), Mode.TWO, total)) for count in (1, 2)] == [12, 68]
    assert shapes.count("(None, 4)") == 1


@both_modes
def test_nests_ragged_tensors_and_defaults(mode):
    specs = [{"a": ROWS, "b": [tf.RaggedTensorSpec([None, None])]}, tf.TensorSpec([])]

    @template(compile=True, input_signature=specs)
    def model(inputs, by=2):
        return by * (tf.reduce_sum(inputs["a"]) + tf.reduce_sum(inputs["b"][0]))

    for count, expected in [(1, 14), (2, 60)]:
        assert_close(mode(model)({"b": [tf.ragged.constant([[1.0]] * count)], "a": rows(count)}), expected)
    with pytest.raises(TemplateError, match="do not fit"):
        model({"a": rows(1)})


def test_a_method():
    class Model:
        @template(compile=True, input_signature=[ROWS])
        def forward(self, x):
            return summed(x)

    assert_close(Model().forward(rows(1, dtype=np.float64)), 6)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda t: t.clone(), lambda t: pickle.loads(pickle.dumps(t))])
def test_copies_have_it(duplicate):
    assert_close(duplicate(template(compile=True, input_signature=[ROWS])(summed))([[1, 2, 3, 4]]), 10)


@pytest.mark.skipif(TF_VERSION < (2, 13), reason="Keras before 2.13 has no .keras format")
def test_a_keras_file_has_it(tmp_path):
    layer = as_layer(template(compile=True, input_signature=[ROWS])(summed))
    keras.Sequential([keras.Input([4]), layer]).save(file := str(tmp_path / "model.keras"))
    assert_close(keras.models.load_model(file).layers[0].template([[1, 2, 3, 4]]), 10)


@pytest.mark.parametrize(
    "options, words",
    [({"input_signature": [ROWS]}, "compile=True"), ({"input_signature": ROWS, "compile": True}, "a list of specs")],
)
def test_bad_options(options, words):
    with pytest.raises(TemplateError, match=words):
        template(**options)(summed)


def test_an_array_that_is_refilled_between_calls():
    model, memory = template(compile=True)(lambda x: tf.identity(x)), np.zeros(80, np.float32)
    start = -memory.ctypes.data % 64 // 4  # TensorFlow shares only memory that is aligned.
    result = model(buffer := memory[start : start + 16])
    buffer[:] = 1
    assert not result.numpy().any()


def test_calls_past_the_limit_are_like_those_before(monkeypatch):
    monkeypatch.setattr(graphs, "MOST_GRAPHS", 1)
    model, _ = compiled(lambda x, by: keras.layers.Masking()(summed(x) * by), ROWS)
    results = [model(np.ones([2, 4]), by) for by in (1.0, 2.0)]
    assert [float(result[0, 0]) for result in results] == [4, 8]
    assert all(np.all(result._keras_mask) for result in results)


def test_an_array_is_converted_also_where_no_graph_runs():
    model, _ = compiled(summed, ROWS)
    rows = np.ones([2, 4])
    with tf.GradientTape():
        taped = model.with_outputs()(rows)[0]
    results = [taped, model.with_values({"w": tf.ones([4, 1])})(rows), model.with_outputs()(rows)[0]]
    assert_close(results, [np.full([2, 1], 4)] * 3)
    assert "float32" in model.summary(rows)


def test_a_summary_leaves_the_losses():
    model, _ = compiled(lambda x: keras.layers.ActivityRegularization(l1=1.0)(x), ROWS)
    model(np.ones([1, 4]))
    model.summary(np.ones([1, 4]))
    assert_close(model.losses, [4])
