"""`tf.distribute`, and the gradient wrappers that call a function again."""

import numpy as np
import pytest
import tensorflow as tf
from support import KERAS_3, assert_close, both_modes, eagerly, keras, python, v1

from templates import TemplateError, get_variable, once, template

X = np.random.default_rng(0).normal(size=(4, 3)).astype("float32")


def network(x):
    """Each kind of variable, with an all-reduce between the first two."""
    x = x * get_variable("gain", initializer=np.float32([1, 2, 3]))
    x = x - tf.stop_gradient(tf.distribute.get_replica_context().all_reduce("mean", tf.reduce_mean(x)))
    x = x + tf.Variable(lambda: tf.fill([3], 0.5), name="bias")
    x = keras.layers.Dense(3, "tanh", kernel_initializer="identity")(x)
    return once(lambda: keras.layers.Dense(3, kernel_initializer="identity"))(x)


def sgd():
    if KERAS_3 and keras.version().startswith(("3.3.", "3.4.")):
        # Their optimizers do not add up the replicas' gradients.
        return v1.train.GradientDescentOptimizer(0.1)
    return keras.optimizers.SGD(0.1)


def train_step(model, optimizer, x):
    with tf.GradientTape() as tape:
        loss = tf.reduce_sum((model(x) - 1) ** 2) / len(X)
    optimizer.apply_gradients(zip(tape.gradient(loss, model.trainable_variables), model.trainable_variables))


def trained_on_one_device():
    model, optimizer = template(network), sgd()
    for _ in range(3):
        train_step(model, optimizer, tf.constant(X))
    return [variable.numpy() for variable in model.variables]


def trained_on(strategy, wrap):
    with strategy.scope():
        model, optimizer = template(network), sgd()
    shares = np.split(X, strategy.num_replicas_in_sync)
    x = strategy.experimental_distribute_values_from_function(
        lambda at: tf.constant(shares[at.replica_id_in_sync_group])
    )
    step = wrap(lambda: strategy.run(lambda x: train_step(model, optimizer, x), [x]))
    for _ in range(3):
        step()
    assert [isinstance(variable, tf.distribute.DistributedValues) for variable in model.variables] == [True] * 6
    return [variable.numpy() for variable in model.variables]


def mirrored():
    # The default reduction keeps counters that collide between the strategies of one process.
    return tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"], tf.distribute.ReductionToOneDevice())


@pytest.mark.parametrize("wrap", [eagerly, tf.function])
def test_mirrored(wrap):
    assert_close(trained_on(mirrored(), wrap), trained_on_one_device())


@pytest.mark.parametrize("strategy", ["multi_worker", "parameter_server", "sharded"])
def test_real_processes(strategy):
    assert python("-m", "cluster", strategy).splitlines()[-1] == "matches one device"


@both_modes
def test_restoring_and_loading_under_a_strategy(tmp_path, mode):
    saved, strategy = template(network), mirrored()
    saved(X)
    saved.load(dict(zip(saved.named_variables, trained_on_one_device())))
    restored, loaded = saved.clone(), saved.clone()
    tf.train.Checkpoint(m=restored).restore(tf.train.Checkpoint(m=saved).save(str(tmp_path / "state")))
    loaded.load(saved.named_variables)
    for model in (restored, loaded):
        outputs = mode(strategy.run)(model, [tf.constant(X)])
        assert_close(strategy.experimental_local_results(outputs), [saved(X)] * 2)


@both_modes
def test_moving_statistics_and_random_state_in_replicas(mode):
    @template
    def model(x):
        return keras.layers.Dropout(0.5)(keras.layers.BatchNormalization(momentum=0.5)(x, training=True), training=True)

    strategy = mirrored()
    for _ in range(2):
        mode(strategy.run)(model, [tf.constant(X)])
    assert_close(model.named_variables["batch_normalization/moving_mean"].numpy(), 0.75 * X.mean(0))


def test_strategy_run_inside_a_template():
    strategy, child = mirrored(), template("child")(lambda: tf.Variable(2.0) + 0)
    parent = template("parent")(lambda: strategy.run(child))
    parent(), parent()
    assert list(parent.named_variables) == ["child/Variable"]
    with pytest.raises(TemplateError, match="a template of its own"):
        template("parent")(lambda: strategy.run(child.func))()


def block(x):
    return tf.tanh(keras.layers.Dense(3)(x * get_variable("gain", [3])))


def with_custom_gradient(model):
    @tf.custom_gradient
    def wrapped(x):
        def gradient(upstream, variables):
            with tf.GradientTape() as tape:
                tape.watch(x)
                y = model(x)
            for_x, *others = tape.gradient(y, [x, *variables], upstream)
            return for_x, others

        return model(x), gradient

    return wrapped


@both_modes
@pytest.mark.parametrize("built", [True, False])
@pytest.mark.parametrize("nested", [True, False])
@pytest.mark.parametrize("wrapper", [tf.recompute_grad, with_custom_gradient])
def test_gradient_wrappers(mode, built, nested, wrapper):
    model, x = template(block), tf.constant(X)
    if built:
        model(x)

    def gradients(function):
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = function(x)
        return tape.gradient(y, [x, *model.trainable_variables])

    wrapped = template("parent")(lambda x: wrapper(model)(x)) if nested else wrapper(model)
    assert_close(mode(gradients)(wrapped), gradients(model))


@both_modes
@pytest.mark.parametrize("make", [lambda: tf.Variable(1.0), lambda: get_variable("w", [])])
def test_recompute_grad_inside_a_template_is_refused(mode, make):
    model = template("model")(lambda x: tf.recompute_grad(lambda y: y * make())(x))
    with pytest.raises(TemplateError, match="a template too"):
        mode(model)(tf.constant(X))


@pytest.mark.parametrize("kind, how", [("once", "read"), ("once", "load"), ("child", "load")])
def test_a_first_call_in_a_replica_restores_all_copies_of_an_older_variable(tmp_path, kind, how):
    strategy, x = mirrored(), tf.ones([1, 1])

    def model():
        with strategy.scope():
            part = (
                template(lambda x: x * get_variable("w", [1]))
                if kind == "child"
                else keras.layers.Dense(1, None, False)
            )
            part(x)
        return template(lambda x: (part if kind == "child" else once(lambda: part, "backbone"))(x))

    saved, fresh = model(), model()
    with strategy.scope():
        saved(x)
    saved.variables[0].assign(tf.fill(saved.variables[0].shape, 5.0))
    path = tf.train.Checkpoint(m=saved).write(str(tmp_path / "state"))
    fresh.load(path) if how == "load" else tf.train.Checkpoint(m=fresh).read(path).expect_partial()
    assert_close(tf.function(lambda: strategy.run(fresh, [x]))().values, [5 * x] * 2)


@pytest.mark.parametrize("is_built", [False, True])
def test_a_variable_that_sums_on_read_is_restored_as_it_read(tmp_path, is_built):
    def counter():
        summed = {"synchronization": tf.VariableSynchronization.ON_READ, "aggregation": tf.VariableAggregation.SUM}
        return tf.Variable(0.0, name="n", trainable=False, **summed)

    with mirrored().scope():
        saved, restored, loaded = (template(counter) for _ in range(3))
        saved().assign(10.0)
        if is_built:
            restored(), loaded()
        path = tf.train.Checkpoint(m=saved).write(str(tmp_path / "state"))
        tf.train.Checkpoint(m=restored).read(path)
        loaded.load(path)
        assert [float(each().read_value()) for each in (restored, loaded)] == [10, 10]
