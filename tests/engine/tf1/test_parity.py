"""TensorFlow's own template, in a v1 graph, is the oracle."""

import numpy as np
import pytest
import tensorflow as tf
from support import assert_close, both_modes, both_orders, needs_v1_layers, v1

import templates
from templates import TemplateError, make_template


def weight(shape=(2,), **options):
    return v1.get_variable("w", shape, **options)


def numbering(make):
    made = [make("s", weight) for _ in range(3)]
    with v1.variable_scope("outer"):
        made[2]()
    return made, [made[0](), made[1](), made[0](), made[2]()]


def bound_keywords(make):
    made = make("s", weight, shape=[3], trainable=False)
    return [made], [made(), made()]


def empty_name(make):
    made = make("", weight)
    with v1.variable_scope("outer"):
        return [made], [made(), made()]


def scope_now(make):
    with v1.variable_scope("made_here"):
        early, late = make("s", weight, True), make("s", weight)
    assert early.variable_scope.name.endswith("made_here/s")
    with v1.variable_scope("called_here"):
        return [early, late], [early(), late()]


def unique_name(make):
    made = make("s", weight, unique_name_="exact")
    return [made], [made(), made()]


def getters(make):
    def suffix(text):
        return lambda getter, name, *args, **kwargs: getter(name + text, *args, **kwargs)

    made = make("s", weight, custom_getter_=suffix("_own"))
    with v1.variable_scope("outer", custom_getter=suffix("_outer")):
        first = made()
    return [made], [first, made()]


def getter_that_casts(make):
    made = make(
        "s", weight, custom_getter_=lambda getter, *args, **kwargs: tf.cast(getter(*args, **kwargs), tf.float16)
    )
    return [made], [made(), made()]


def inherited_defaults(make):
    made = make("s", lambda: weight([4]))
    defaults = {"initializer": v1.constant_initializer(3), "regularizer": tf.reduce_sum, "dtype": tf.float64}
    with v1.variable_scope("outer", partitioner=v1.fixed_size_partitioner(2), **defaults):
        first = made()
    return [made], [first, made()]


def settings_changed_in_the_body(make):
    def body():
        with v1.variable_scope("part"):
            return change(v1.get_variable_scope())

    def change(scope):
        first = v1.get_variable("first", [])
        scope.set_dtype(tf.float64)
        second = v1.get_variable("second", [])
        scope.set_custom_getter(lambda getter, name, **options: getter(f"{name}_x", **options))
        return first, second, v1.get_variable("first", [])

    made = make("s", body)
    return [made], [*made(), *made(), *made()]


def local_and_collections(make):
    def body():
        return [v1.get_local_variable("count", []), weight(collections=["mine", v1.GraphKeys.GLOBAL_VARIABLES])]

    made = make("s", body)
    return [made], [*made(), *made()]


def partitioned(make):
    def body():
        whole = weight([5, 2], partitioner=v1.fixed_size_partitioner(2))
        with v1.variable_scope(v1.get_variable_scope(), reuse=True):
            return whole, v1.get_variable("w")

    made = make("s", body)
    return [made], [*made(), *made()]


def nested(make):
    def body():
        with v1.variable_scope("part"):
            found = [make("inner", weight)(), make("inner", weight)()]
        with v1.variable_scope(None, default_name="part"):
            found.append(weight())
        with v1.variable_scope("part/inner", reuse=True):
            return [*found, weight()]

    made = [make("s", body), make("s", body)]
    return made, [*made[0](), *made[1](), *made[0]()]


def scope_entered_again(make):
    made = make("s", weight)
    first = made()
    with v1.variable_scope(made.variable_scope, reuse=True):
        return [made], [first, weight(), made()]


def shared_through_reuse(make):
    made = [make("s", weight), make("s", weight)]
    with v1.variable_scope("outer"):
        first = made[0]()
    with v1.variable_scope("outer", reuse=True):
        return made, [first, made[1]()]


def v1_variables_and_metrics(make):
    made = make("s", lambda: v1.metrics.mean(tf.ones(2))[1] * tf.identity(weight()))
    return [made], [made()]


def v1_layers(make):
    def body():
        x = v1.layers.dense(v1.layers.dense(tf.ones([2, 3]), 3, kernel_regularizer=tf.reduce_sum), 2)
        return v1.layers.batch_normalization(x, training=False)

    made = make("s", body)
    return [made], [made(), made()]


SCENARIOS = [
    numbering,
    bound_keywords,
    empty_name,
    scope_now,
    unique_name,
    getters,
    getter_that_casts,
    inherited_defaults,
    settings_changed_in_the_body,
    local_and_collections,
    partitioned,
    nested,
    scope_entered_again,
    shared_through_reuse,
    v1_variables_and_metrics,
    pytest.param(v1_layers, marks=needs_v1_layers),
]
LISTS = [
    "variables",
    "trainable_variables",
    "non_trainable_variables",
    "global_variables",
    "local_variables",
    "weights",
]


def describe(item):
    name = None if isinstance(item, tf.Tensor) else item.name
    return name, item.shape.as_list(), item.dtype.base_dtype


def observe(scenario, make):
    with tf.Graph().as_default() as graph:
        made, results = scenario(make)
        keys = [v1.GraphKeys.GLOBAL_VARIABLES, v1.GraphKeys.TRAINABLE_VARIABLES, v1.GraphKeys.LOCAL_VARIABLES, "mine"]
        return {
            "results": [describe(result) for result in results],
            "scopes": [(one.name, one.variable_scope.name, one.variable_scope_name) for one in made],
            "lists": [{name: list(map(describe, getattr(one, name))) for name in LISTS} for one in made],
            "collections": {key: list(map(describe, graph.get_collection(key))) for key in keys},
            "losses": [loss.name for loss in v1.losses.get_regularization_losses()],
        }


@pytest.mark.parametrize("scenario", SCENARIOS)
def test_same_as_tensorflow_in_a_graph(scenario):
    expected = observe(scenario, v1.make_template)
    if scenario is empty_name:
        # TensorFlow lists by name, and so takes in all of the enclosing scope; here that is only `w`.
        assert expected["results"][0][0] == "outer//w:0"
    assert observe(scenario, make_template) == expected


@both_modes
@pytest.mark.parametrize(
    "scenario", [item for item in SCENARIOS if item not in (shared_through_reuse, v1_variables_and_metrics)]
)
def test_same_sharing_eagerly_and_traced(scenario, mode):
    expected = observe(scenario, v1.make_template)
    seen = {}

    def run():
        seen["made"], results = scenario(make_template)
        seen["results"] = [describe(result) for result in results]

    # A root scope of its own, since eager numbering goes on for the whole process.
    with v1.variable_scope(None, default_name="test") as root:
        mode(run)()

    def relative(described):
        return [(name and name.removeprefix(root.name + "/"), *rest) for name, *rest in described]

    assert relative(seen["results"]) == expected["results"]
    assert [relative(map(describe, one.variables)) for one in seen["made"]] == [
        one["variables"] for one in expected["lists"]
    ]


def test_a_unique_name_cannot_be_used_twice():
    first = make_template("s", weight, unique_name_="only")
    first()
    with pytest.raises(TemplateError, match="unique_name_='only'"):
        make_template("s", weight, unique_name_="only")()
    del first
    assert make_template("s", weight, unique_name_="only")().name == "only/w:0"
    with tf.Graph().as_default(), pytest.raises(TemplateError, match="already exists"):
        for _ in range(2):
            make_template("s", weight, unique_name_="only")()


@both_orders
def test_a_getter_runs_on_every_call(first, then):
    averages = tf.train.ExponentialMovingAverage(0.5)

    def averaged(getter, *args, **kwargs):
        variable = getter(*args, **kwargs)
        return variable if averages.average(variable) is None else averages.average(variable) + 0

    model = make_template("s", lambda: weight([], initializer=tf.ones_initializer()) + 0, custom_getter_=averaged)
    assert float(first(model)()) == 1
    averages.apply(model.variables)
    model.variables[0].assign(3.0)
    averages.apply(model.variables)
    assert float(then(model)()) == 2


def test_eager_collections_hold_variables_while_their_template_lives():
    model = make_template("collected", lambda: weight(initializer=tf.ones_initializer(), regularizer=tf.reduce_sum))
    model()
    scope = model.variable_scope_name
    assert v1.trainable_variables(scope)[0] is v1.global_variables(scope)[0] is model.variables[0]
    model.variables[0].assign([2.0, 3.0])
    assert_close(tf.convert_to_tensor(v1.losses.get_regularization_losses()[-1]), 5.0)
    del model
    assert v1.trainable_variables(scope) == []


@both_orders
@pytest.mark.parametrize("create_scope_now", [True, False])
def test_tensorflows_template_inside_ours(first, then, create_scope_now):
    model = make_template("outer", lambda: v1.make_template("theirs", weight, create_scope_now)() + 0)
    assert_close(first(model)(), then(model)())
    assert list(model.named_variables) == ["theirs/w"]


def test_the_scope_says_reuse_after_the_first_call():
    model = make_template("s", lambda: v1.get_variable_scope().reuse)
    assert [bool(model()), bool(model())] == [False, True]


def test_make_template_as_a_decorator():
    @make_template("s", size=3)
    def model(size):
        return weight([size])

    assert model() is model()


@both_orders
def test_losses(first, then):
    def body():
        templates.get_variable("plain", [2])
        return weight(initializer=tf.ones_initializer(), regularizer=tf.reduce_sum) + 0

    model, other = make_template("s", body), make_template("s", body)
    other()

    def call_and_read():
        model(), model()
        return model.losses

    assert_close(first(call_and_read)(), [2.0])
    model.named_variables["w"].assign([3.0, 4.0])
    assert_close(then(call_and_read)(), [7.0])
    with tf.GradientTape() as tape:
        total = tf.add_n(model.losses)
    assert_close(tape.gradient(total, model.named_variables["w"]), np.ones(2))


@needs_v1_layers
@both_orders
def test_two_v1_cells_passed_in_turn_keep_their_own(first, then):
    model = make_template("s", lambda cell: cell(tf.ones([1, 2]), tf.zeros([1, 3]))[0])
    one, two = v1.nn.rnn_cell.BasicRNNCell(3), v1.nn.rnn_cell.BasicRNNCell(3)
    assert not np.allclose(first(model)(one), then(model)(two))
