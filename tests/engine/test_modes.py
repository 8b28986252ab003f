"""One table of models through one table of contexts, against explicit variables (rule 7)."""

import numpy as np
import pytest
import sonnet as snt
import tensorflow as tf
from support import assert_close, keras, same_objects, v1

from templates import get_variable, make_template, once, template

W = np.arange(9, dtype=np.float32).reshape(3, 3) / 10
B = np.array([0.5, -0.5, 0.1], np.float32)
X = np.arange(6, dtype=np.float32).reshape(2, 3) / 5


def explicit(x, w, b):
    return tf.tanh(x @ w + b)


def variables_from_arrays(x):
    return explicit(x, tf.Variable(W), tf.Variable(B))


def variables_from_tensors(x):
    return explicit(x, tf.Variable(tf.constant(W) * tf.ones([3, 3])), tf.Variable(tf.zeros(tf.shape(x)[-1:]) + B))


def variables_from_callables(x):
    w = tf.Variable(lambda: tf.constant(W), name="w")
    return explicit(x, w, tf.Variable(lambda: tf.constant(B), name="w"))


def v1_names(x):
    with v1.variable_scope(None, default_name="layer"):
        w = v1.get_variable("w", [3, 3], initializer=v1.constant_initializer(W), use_resource=True)
    with v1.variable_scope(None, default_name="layer"):
        return explicit(x, w, v1.get_variable("w", initializer=B, use_resource=True))


def our_names(x):
    return explicit(
        x, get_variable("w", [3, 3], initializer=tf.constant_initializer(W)), get_variable("b", initializer=B)
    )


def dense():
    constant = tf.constant_initializer
    return keras.layers.Dense(
        3,
        "tanh",
        kernel_initializer=lambda shape, dtype: constant(W)(shape),
        bias_initializer=lambda shape, dtype: constant(B)(shape),
    )


def inline_keras(x):
    return dense()(x)


def keras_once(x):
    return once(dense)(x)


def inline_sonnet(x):
    return tf.tanh(snt.Linear(3, w_init=lambda *_: tf.constant(W), b_init=lambda *_: tf.constant(B))(x))


def child_made_anew(x):
    return make_template("inner", variables_from_callables)(x)


def captured_keras():
    layer = dense()
    return template("model")(lambda x: layer(x))


def nested():
    inner = template("inner")(our_names)
    return template("outer")(lambda x: inner(x))


def method():
    class Model:
        @template
        def forward(self, x):
            return variables_from_arrays(x)

    return Model().forward


FUNCTIONS = [
    variables_from_arrays,
    variables_from_tensors,
    variables_from_callables,
    v1_names,
    our_names,
    inline_keras,
    keras_once,
    inline_sonnet,
    child_made_anew,
]
MODELS = {function.__name__: lambda function=function: template(function) for function in FUNCTIONS}
MODELS |= {make.__name__: make for make in (captured_keras, nested, method)}


def eager(model, x):
    return model(x)


def function(model, x):
    return tf.function(model)(x)


def function_without_autograph(model, x):
    return tf.function(model, autograph=False)(x)


def later_trace(model, x):
    @tf.function
    def maybe(x, call):
        return model(x) if call else x

    maybe(x, False)
    return maybe(x, True)


def xla(model, x):
    return tf.function(lambda x: model(x), jit_compile=True)(x)


def eager_loop(model, x):
    return tf.while_loop(lambda i, _: i < 3, lambda i, _: (i + 1, model(x)), (0, x))[1]


def traced_loop(model, x):
    return tf.function(lambda x: eager_loop(model, x))(x)


def eager_cond(model, x):
    return tf.cond(tf.reduce_sum(x) > 0, lambda: model(x), lambda: x)


def traced_cond(model, x):
    return tf.function(lambda x: eager_cond(model, x))(x)


def vectorized(model, x):
    return tf.vectorized_map(model, x[None])[0]


def other_scopes(model, x):
    with v1.variable_scope("elsewhere", reuse=True), tf.name_scope("here"):
        return model(x)


def dataset(model, x):
    return next(iter(tf.data.Dataset.from_tensors(x).map(model)))


CONTEXTS = [
    eager,
    function,
    function_without_autograph,
    later_trace,
    xla,
    eager_loop,
    traced_loop,
    eager_cond,
    traced_cond,
    vectorized,
    other_scopes,
    dataset,
]


def check(model, context):
    x = tf.constant(X)
    with tf.GradientTape() as tape:
        y = context(model, x)
    w, b = (tf.Variable(variable.numpy()) for variable in model.trainable_variables)
    with tf.GradientTape() as reference:
        expected = explicit(x, w, b)
    assert_close(y, expected)
    if context is not dataset:
        assert_close(tape.gradient(y, model.trainable_variables), reference.gradient(expected, [w, b]))


@pytest.mark.parametrize("context", CONTEXTS)
@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("context_first", [True, False], ids=["context_first", "eager_first"])
def test_every_context_has_the_same_variables(name, context, context_first, caplog, recwarn):
    model = MODELS[name]()
    check(model, context if context_first else eager)
    variables = model.variables
    assert_close(variables, [W, B])
    for variable in variables:
        variable.assign(variable * -2)
    check(model, eager if context_first else context)
    assert same_objects(model.variables, variables)
    assert "AutoGraph could not" not in caplog.text
    assert [warning for warning in recwarn if "/templates/_" in warning.filename] == []


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("wrap", [lambda f: f, tf.function], ids=["eager", "traced"])
def test_first_call_in_a_replica(name, wrap):
    strategy = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])
    with strategy.scope():
        model = MODELS[name]()
    for _ in range(2):
        results = wrap(lambda: strategy.run(model, [tf.constant(X)]))()
        assert_close(strategy.experimental_local_results(results), [explicit(X, W, B)] * 2)
    assert [len(strategy.experimental_local_results(variable)) for variable in model.variables] == [2, 2]


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("context", [eager, function, eager_loop, eager_cond])
@pytest.mark.parametrize("new_control_flow", [True, False])
def test_v1_graph(name, context, new_control_flow):
    (v1.enable_control_flow_v2 if new_control_flow else v1.disable_control_flow_v2)()
    try:
        with tf.Graph().as_default(), v1.Session() as session:
            model, x = MODELS[name](), v1.placeholder(tf.float32, [2, 3])
            outputs = [context(model, x), model(x)]
            gradients = [tf.gradients(y, model.trainable_variables) for y in outputs]
            assert same_objects(model.variables, v1.global_variables())
            session.run(v1.global_variables_initializer())
            outputs, gradients = session.run([outputs, gradients], {x: X})
    finally:
        v1.enable_control_flow_v2()
    assert_close(outputs, [explicit(X, W, B)] * 2)
    assert_close(*gradients)


@pytest.mark.parametrize(
    "name", ["variables_from_arrays", "variables_from_callables", "v1_names", "our_names", "method"]
)
@pytest.mark.parametrize("built", [True, False])
def test_a_trace_has_no_op_that_the_explicit_model_lacks(name, built):
    def op_types(model):
        graph = tf.function(lambda x: model(x)).get_concrete_function(tf.TensorSpec([2, 3])).graph
        return sorted(op.type for op in graph.get_operations())

    model, w, b = MODELS[name](), tf.Variable(W), tf.Variable(B)
    if built:
        model(X)
    assert op_types(model) == op_types(lambda x: explicit(x, w, b))
