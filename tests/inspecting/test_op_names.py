"""The names of a layer's ops in a graph."""

import pytest
import tensorflow as tf
from support import keras, v1

from templates import once, scope, template

layers = keras.layers
X = tf.ones([1, 2])


def ops_of(model, *args):
    return tf.function(lambda x: model(x, *args)).get_concrete_function(X).graph.get_operations()


def scopes_of(ops, op_type):
    """Without the outermost one."""
    return [op.name.partition("/")[2].rpartition("/")[0] for op in ops if op.type == op_type]


@pytest.mark.parametrize("is_built", [False, True])
def test_names_follow_the_paths_on_each_trace(is_built):
    captured = [layers.Dense(2), layers.Dense(2)][1]
    child = template("child")(lambda x: layers.Dense(2)(x))

    @template
    def model(x, skip):
        for i in range(2):
            if i != skip:
                x = layers.Activation("tanh")(layers.Dense(2)(x))
        with scope("block"):
            twice = keras.Sequential([layers.Dense(2), layers.Activation("tanh")])
            x = twice(twice(once(lambda: layers.Dense(2), "kept")(x)))
        return captured(child(x))

    if is_built:
        model(X, None)
    first, second = ops_of(model, None), ops_of(model, None)
    # A first call has the ops of initializers too.
    assert [op.name for op in second] == [op.name for op in (first if is_built else ops_of(model, None))]
    paths = ["dense", "dense_1", "block/kept", *["block/sequential/dense"] * 2, "child/dense", "dense_2"]
    assert scopes_of(first, "MatMul") == scopes_of(second, "MatMul") == paths
    assert {f"{path}/kernel" for path in paths} <= set(model.named_variables)
    activations = ["activation", "activation_1", *["block/sequential/activation"] * 2]
    assert scopes_of(first, "Tanh") == activations
    skipping = ops_of(model, 0)
    assert [scopes_of(skipping, kind)[0] for kind in ("MatMul", "Tanh")] == ["dense_1", "activation_1"]


def test_a_child_has_its_path_on_each_of_its_calls():
    one, other = (template("child")(lambda x: tf.tanh(x)) for _ in range(2))
    other(X)
    model = template("model")(lambda x: other(one(one(x))))
    assert scopes_of(ops_of(model), "Tanh") == ["child", "child", "child_1"]


def test_a_layer_has_its_own_name_again_outside():
    layer = layers.Dense(2, name="own")
    model = template("model")(lambda x: once(lambda: layer, "other")(x))
    assert scopes_of(ops_of(model), "MatMul") == ["other"]
    assert [op.name[:3] for op in ops_of(layer) if op.type == "MatMul"] == ["own"]


def test_variables_of_a_v1_graph_keep_their_names():
    with tf.Graph().as_default():
        layer = layers.Dense(2, name="own")
        template("model")(lambda x: once(lambda: layer, "other")(x))(tf.ones([1, 2]))
        assert [variable.name for variable in v1.global_variables() if "other" in variable.name] == []
