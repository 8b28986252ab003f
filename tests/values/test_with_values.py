"""`with_values`."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import sonnet as snt
import tensorflow as tf
from stored_models import X, every_kind
from support import assert_close, both_modes, keras, same_objects, v1
from tensorflow.python.distribute.sharded_variable import ShardedVariable
from twins import ROWS, kinds, model_and_twin

from templates import TemplateError, get_variable, once, template


def cube():
    model = template("cube")(lambda: get_variable("w", initializer=1.0, regularizer=tf.square) ** 3)
    model()
    return model


@both_modes
@pytest.mark.parametrize("options", [{}, {"compile": True}])
@pytest.mark.parametrize("convert", [tf.identity, tf.Variable, np.array])
def test_reaches_every_kind_and_leaves_the_template_alone(mode, options, convert):
    child = template("child", **options)(every_kind)
    model = template("model", **options)(lambda x: child(x))
    before = model(X)
    values = {path: convert(variable + 1) for path, variable in model.named_variables.items() if "head" not in path}
    changed = mode(model.with_values(values))(X)
    assert_close(model(X), before)
    model.load(values, strict=False)
    assert_close(changed, model(X), tolerance=1e-4)  # A graph may round otherwise.


@both_modes
def test_gradients_of_any_order(mode):
    model, w = cube(), tf.constant(2.0)
    with tf.GradientTape() as outer:
        outer.watch(w)
        with tf.GradientTape() as inner:
            inner.watch(w)
            y = mode(model.with_values({"w": w}))()
        slope = inner.gradient(y, w)
    assert_close([y, slope, outer.gradient(slope, w)], [8, 12, 12])


def test_threads():
    model = cube()
    with ThreadPoolExecutor(8) as pool:
        results = pool.map(lambda w: [model.with_values({"w": float(w)})(), model()], range(200))
    assert_close(list(results), [[w**3, 1] for w in range(200)])


@pytest.mark.parametrize(
    "values, message",
    [
        ({"ww": 1.0}, r"ww \(near match: w\)"),
        ({"w": tf.ones(2)}, r"float32 \(\).*float32 \(2,\)"),
        ({"w": tf.ones([], tf.float64)}, "float64"),
    ],
)
def test_bad_values(values, message):
    with pytest.raises(TemplateError, match=message):
        cube().with_values(values)


def test_unbuilt():
    with pytest.raises(TemplateError, match="first"):
        cube().clone().with_values({})


def captured_layer():
    layer = snt.Linear(3)
    return lambda x: layer(x)


def captured_function():
    inner = tf.function(lambda x: x * get_variable("w", []))
    return lambda x: inner(x)


def child_in_a_captured_function():
    inner = tf.function(template("child")(lambda x: x * tf.Variable(2.0)))
    return lambda x: inner(x)


def cached_by_the_function():
    cache = []

    def body(x):
        if not cache:
            cache.append(tf.Variable(2.0))
        return x * cache[0]

    return body


def read_here_and_in_a_trace():
    def body(x):
        w = once(lambda: tf.Variable(2.0), "w")
        return x * w + once(lambda: tf.function(lambda: 1 * w), "traced")()

    return body


def partitioned():
    return lambda x: tf.convert_to_tensor(v1.get_variable("w", [4], partitioner=v1.fixed_size_partitioner(2)))


@both_modes
@pytest.mark.parametrize("make", [captured_layer, cached_by_the_function, partitioned])
def test_whoever_holds_the_variable(mode, make):
    model = template("model")(make())
    model(X)
    values = {path: variable + 1 for path, variable in model.named_variables.items()}
    changed = mode(model.with_values(values))(X)
    model.load(values)
    assert_close(changed, model(X))


@both_modes
@pytest.mark.parametrize("make", [captured_function, child_in_a_captured_function, read_here_and_in_a_trace])
def test_an_older_trace_is_never_ignored(mode, make):
    model = template("model")(make())
    before = model(X)
    with pytest.raises(TemplateError, match=r"tf\.function around the"):
        mode(model.with_values({path: variable + 1 for path, variable in model.named_variables.items()}))(X)
    assert_close([model(X), mode(model.apply)({}, X)[0]], [before, before])


@both_modes
def test_a_saved_model_is_an_older_trace(mode, tmp_path):
    module = tf.Module()
    module.w = tf.Variable(2.0, name="w")
    module.scale = tf.function(lambda x: x * module.w, input_signature=[tf.TensorSpec(None)])
    tf.saved_model.save(module, str(tmp_path))
    model = template("model")(lambda x: once(lambda: tf.saved_model.load(str(tmp_path)), "saved").scale(x))
    model(X)
    with pytest.raises(TemplateError, match=r"tf\.function around the"):
        mode(model.with_values(dict.fromkeys(model.named_variables, 3.0)))(X)


def test_a_function_made_on_each_call_is_no_obstacle():
    model = template("model")(lambda x: tf.vectorized_map(lambda row: row * tf.Variable(2.0, name="w"), x))
    model(X)
    assert_close([model.with_values({"w": 3.0})(X), model(X)], [3 * X, 2 * X])


def test_none_is_no_value():
    model = template("model")(lambda: tf.Variable(2.0, name="a") * tf.Variable(3.0, name="b"))
    model()
    with pytest.raises(TemplateError, match="got None for 'b'"):
        model.with_values({"a": 5.0, "b": None})
    assert_close(model.with_values({"a": 5.0})(), 15.0)


def test_keras_inputs_need_a_template_around_it():
    inner = template("inner")(lambda x: x * tf.Variable(2.0, name="w"))
    inner(X)
    x, replaced = keras.Input(X.shape[1:]), inner.with_values({"w": 3.0})
    with pytest.raises(TemplateError, match="Call it in another template"):
        replaced(x)
    outer = template("outer")(lambda x: replaced(x))
    assert_close(keras.Model(x, outer(x))(X), 3 * X)


@both_modes
@pytest.mark.parametrize("options", [{"embeddings_regularizer": "l2"}, {"dtype": "mixed_float16"}])
def test_weights_that_keras_regularizes_or_casts(mode, options):
    dense = {key.replace("embeddings", "kernel"): value for key, value in options.items()}

    @template
    def model():
        embedded = keras.layers.Embedding(2, 1, **options)(tf.constant([1]))
        return tf.cast(keras.layers.Dense(1, **dense)(embedded), tf.float32)

    def result_and_gradients():
        values = {"embedding/embeddings": tf.constant([[0.0], [2.0]]), "dense/kernel": tf.constant([[3.0]])}
        with tf.GradientTape() as tape:
            tape.watch(values)
            result = model.with_values(values)()
        return result, tape.gradient(result, list(values.values()))

    model()
    assert_close(mode(result_and_gradients)(), [tf.constant(each) for each in ([[6.0]], [[0.0], [3.0]], [[2.0]])])


@both_modes
@kinds
def test_low_rank_adapters_against_plain_keras(mode, kind):
    model, twin = model_and_twin(kind)
    path, weight = next(iter(model.select(trainable=True).items()))
    change = tf.Variable(tf.random.stateless_normal(weight.shape, [1, 2]) / 10)
    twin.trainable_variables[0].assign(weight + change)

    def step(call, variable):
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(tf.sin(call()))
        return loss, tape.gradient(loss, variable)

    before = weight.numpy()
    ours = mode(step)(lambda: model.with_values({path: weight + change})(ROWS, True), change)
    assert_close(ours, step(lambda: twin(ROWS, True), twin.trainable_variables[0]), 1e-4)
    assert_close(weight, before)
    assert_close(model.non_trainable_variables, twin.state)  # Statistics and dropout move on.


@both_modes
@pytest.mark.parametrize("keep", [lambda make: make(), once])
def test_losses_are_those_of_the_values(mode, keep):
    model = template(lambda x: keep(lambda: keras.layers.Dense(1, name="d", kernel_regularizer="l2"))(x))
    model(tf.ones([1, 2]))

    def penalty(kernel):
        with tf.GradientTape() as tape:
            tape.watch(kernel)
            losses = model.with_values({"d/kernel": kernel}).losses
        return losses, tape.gradient(losses, kernel)

    assert_close(mode(penalty)(tf.constant([[1.0], [2.0]])), [0.05, np.array([[0.02], [0.04]])])


def test_a_kept_layer_under_mixed_precision_and_with_outputs():
    child = template("child")(lambda x: once(lambda: keras.layers.Dense(1, dtype="mixed_bfloat16"), "d")(x))
    model = template(lambda x: child(x))
    model(tf.ones([1, 3]))
    result, outputs = model.with_values({"child/d/kernel": tf.ones([3, 1])}).with_outputs()(tf.ones([1, 3]))
    assert result.dtype == tf.bfloat16
    assert_close([result[0, 0], outputs["child/d"][0][0, 0]], [3, 3])


def counter():
    model = template("model")(
        lambda: tf.Variable(0.0, trainable=False, name="n").assign_add(tf.Variable(1.0, name="w"))
    )
    model.build()
    return model


@both_modes
@pytest.mark.parametrize("options", [{}, {"compile": True}])
def test_writes(mode, options):
    model, other = template("model", **options)(counter().func), tf.Variable(10.0, trainable=False)
    model.build()
    assert_close(mode(lambda: 1 * model.with_values({"n": other, "w": 2.0})())(), 12)
    assert_close([other, model.named_variables["n"]], [12, 0])
    with pytest.raises(TemplateError, match=r"writes 'n'.*apply"):
        mode(model.with_values({"n": 5.0}))()


def test_a_write_under_vectorized_map_is_refused():
    model = counter()
    with pytest.raises(TemplateError, match=r"vectorized_map.*apply"):
        tf.vectorized_map(lambda w: model.with_values({"w": w})(), tf.ones(3))
    assert_close(model.named_variables["n"], 0)


def test_variables_may_change_places():
    model = template(lambda: tf.Variable(2.0, name="a") - tf.Variable(3.0, name="b"))
    model()
    a, b = model.variables
    assert_close([model.with_values({"a": b, "b": a})(), model.with_values(model.select())()], [1, -1])
    assert type(a) is type(tf.Variable(0.0))


@both_modes
@pytest.mark.parametrize("outside", [True, False])
def test_distributed_variables(mode, outside):
    strategy = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])
    with strategy.scope():
        child = template("child")(lambda: tf.gather(w := once(lambda: tf.Variable([1.0, 2.0]), "w"), 1) + (w * 1)[1])
        child()
        model = template(lambda: strategy.run(child))
        model()
    if outside:
        result = mode(model.with_values({"child/w": [3.0, 4.0]}))()
    else:
        result = mode(lambda: strategy.run(child.with_values({"w": [3.0, 4.0]})))()
    assert_close(strategy.experimental_local_results(result), [8, 8])


@both_modes
def test_a_sharded_variable(mode):
    def in_two(create, **options):
        return ShardedVariable([create(**{**options, "initial_value": [1.0], "shape": None}) for _ in range(2)])

    model = template(lambda: tf.nn.embedding_lookup(w := tf.Variable([1.0, 1.0], name="w"), [1, 0]) + w)
    with tf.variable_creator_scope(in_two):
        model()
    assert_close(
        [mode(model.with_values({"w": [2.0, 3.0]}))(), mode(model.apply)({})[0]], [np.full(2, 5), np.full(2, 2)]
    )


@pytest.mark.parametrize("use_resource", [True, False])
def test_in_a_v1_graph(use_resource):
    with tf.Graph().as_default(), v1.Session() as session:
        model = template(lambda x: x * v1.get_variable("w", initializer=2.0, use_resource=use_resource))
        results = [model(1.0), model.with_values({"w": 3.0})(1.0)]
        session.run(v1.global_variables_initializer())
        assert_close(session.run(results), [2, 3])


def test_select():
    model = template(lambda x: keras.layers.BatchNormalization(name="n")(keras.layers.Dense(1, name="d")(x)))
    with pytest.raises(TemplateError, match="no variables to select yet"):
        model.select()
    model(X)
    assert list(model.select()) == list(model.named_variables)
    assert list(model.select("n/*a", "d/bias")) == ["d/bias", "n/gamma", "n/beta"]
    assert list(model.select("n/*", trainable=False)) == ["n/moving_mean", "n/moving_variance"]
    assert same_objects(model.select(trainable=True).values(), model.trainable_variables)
    with pytest.raises(TemplateError, match=r"(?s)'kernel'\) matches no variable.*d/kernel"):
        model.select("d/*", "kernel")
    model.trainable = False
    assert model.select(trainable=True) == {}


def test_summary_does_not_count_a_value():
    base = template("base")(lambda x: keras.layers.Dense(4, name="d")(x))
    base(X)
    model = template(lambda x: base.with_values({"d/kernel": base.variables[0] * get_variable("s", [])})(x))
    assert "not owned" not in model.summary(X)


@both_modes
def test_a_value_that_is_passed_to_a_custom_gradient(mode):
    rounded = tf.custom_gradient(lambda x: (tf.round(x), lambda upstream: upstream))
    model, w = template(lambda: 2 * rounded(tf.Variable(1.0, name="w"))), tf.constant(2.2)
    model()

    def with_gradient():
        with tf.GradientTape() as tape:
            tape.watch(w)
            result = model.with_values({"w": w})()
        return result, tape.gradient(result, w)

    assert_close(mode(with_gradient)(), [4, 2])
