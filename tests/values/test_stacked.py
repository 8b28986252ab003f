"""`stacked` and `ensemble`, against a Python loop with a scope for each block."""

import copy
import itertools
import pickle

import numpy as np
import pytest
import tensorflow as tf
from support import KERAS_3, assert_close, both_modes, eagerly, keras, traced
from twins import ROWS, with_xla

from templates import (
    TemplateError,
    as_layer,
    ensemble,
    expose,
    get_variable,
    make_template,
    once,
    scope,
    stacked,
    template,
)

layers = keras.layers
N = 3


class Norm(keras.regularizers.Regularizer):
    """It is no sum over slices."""

    def __call__(self, weight):
        return tf.norm(weight) / 10


def shift(x):
    return x + tf.Variable(tf.random.normal([3]), name="shift")


def block(x, gain, training=False, index=0):
    options = {"kernel_regularizer": Norm(), "activity_regularizer": "l2"}
    hidden = layers.Dense(3, "tanh", name="up", **options)(x)
    hidden = layers.BatchNormalization(momentum=0.5, name="norm")(hidden, training=training)
    hidden = layers.Dropout(0.25 * KERAS_3, name="drop")(hidden, training=training)  # Keras 2's has no state.
    w = get_variable("w", [3], regularizer=lambda w: tf.reduce_max(w))
    return make_template("child", shift)(x + hidden * w * gain) / tf.cast(index + 1, x.dtype)


def with_captures(repeat):
    """The blocks get an argument, and capture a tensor and a variable."""

    def model(x, training=False):
        shared = get_variable("shared", [3])
        context = tf.tanh(shared * x)
        return repeat(lambda x, gain, index: block(x * shared + context, gain, training, index))(x, 2 * shared)

    return model


def looped(function, is_ensemble=False):
    def loop(x, *args):
        results = []
        for i in range(N):
            with scope(f"block_{i}"):
                results.append(function(results[-1] if results and not is_ensemble else x, *args, i))
        return tf.stack(results) if is_ensemble else results[-1]

    return loop


FORMS = {
    "stacked": lambda function: stacked(function, N, "block"),
    "recomputed": lambda function: stacked(function, N, "block", recompute=True),
    "ensemble": lambda function: ensemble(function, N, "block"),
}
forms = pytest.mark.parametrize("form", FORMS)


def oracle_of(model, form):
    oracle = template(with_captures(lambda function: looped(function, form == "ensemble")))
    oracle(ROWS)
    ours = model.named_variables
    for path, variable in oracle.named_variables.items():
        variable.assign(ours[path] if path in ours else ours["block" + path[7:]][int(path[6])])
    return oracle


def restacked(values):
    stacks = {"block" + path[7:]: path[7:] for path in values if path.startswith("block_0")}
    return {"shared": values["shared"]} | {
        path: tf.stack([values[f"block_{i}{rest}"] for i in range(N)]) for path, rest in stacks.items()
    }


def step(model):
    with tf.GradientTape() as tape:
        result = model(ROWS, training=True)
        penalty = tf.add_n(model.losses)
        loss = tf.reduce_sum(tf.sin(result)) + penalty
    return result, penalty, tape.gradient(loss, model.select(trainable=True))


def assert_like_the_loop(model, form, mode):
    oracle = oracle_of(model, form)
    *actual, gradients = mode(step)(model)
    *expected, their_gradients = (mode if mode is with_xla else eagerly)(step)(oracle)  # XLA draws otherwise.
    assert_close([actual, gradients], [expected, restacked(their_gradients)], 1e-3)
    assert_close(model.named_variables, restacked(oracle.named_variables), 1e-4)


@pytest.mark.parametrize("form, mode", [*itertools.product(FORMS, [eagerly, traced]), ("recomputed", with_xla)])
def test_equals_the_python_loop(form, mode):
    model = template(with_captures(FORMS[form]))
    mode(model)(ROWS)
    assert_like_the_loop(model, form, mode)


def test_an_ensemble_under_xla():
    members = ensemble(lambda x: tf.nn.l2_loss(shift(x)), 2)
    members(ROWS)

    def gradient():
        with tf.GradientTape() as tape:
            result = members(ROWS)
        return tape.gradient(result, members.variables)

    assert_close(with_xla(gradient)(), gradient())


def test_compiled():
    model = template(compile=True)(with_captures(FORMS["stacked"]))
    model(ROWS)
    assert_like_the_loop(model, "stacked", eagerly)


def test_a_trace_does_not_grow():
    def size(n):
        function = tf.function(stacked(shift, n)).get_concrete_function(tf.TensorSpec([None, 3]))
        return [op.type for op in function.graph.get_operations()]

    assert size(2) == size(50) and sum(kind.endswith("While") for kind in size(2)) == 1


@both_modes
def test_each_slice_starts_as_a_block_would(mode):
    def function(x, index):
        layers.Dense(200, name="d", kernel_initializer=keras.initializers.HeNormal(seed=1))(x)
        w = get_variable("w", [200, 200])
        tf.Variable(lambda: np.random.randn(4), name="numpy")
        tf.Variable(lambda: tf.fill([2], index), name="index", trainable=False)
        tf.Variable(lambda: 2 * w[0, :2], name="derived")
        tf.Variable([1.0, 2.0], name="constant")
        return layers.Dense(200, name="e")(make_template("child", lambda: shift(0.0)[0])() + x)

    blocks = stacked(function, N)
    mode(blocks)(tf.ones([1, 200]))
    values = {path: variable.numpy() for path, variable in blocks.named_variables.items()}
    for path in ("d/kernel", "e/kernel", "w", "numpy", "child/shift"):
        assert len(np.unique(values[path].reshape(N, -1)[:, 0])) == N, path
    for path, variance in {"d/kernel": 2 / 200, "e/kernel": 1 / 200, "w": 1 / 200}.items():
        np.testing.assert_allclose(values[path].var((1, 2)), [variance] * N, rtol=0.05)
    assert values["index"].tolist() == [[i, i] for i in range(N)] and values["constant"].tolist() == [[1, 2]] * N
    assert_close(values["derived"], 2 * values["w"][:, 0, :2])
    assert len(values) == 10


@both_modes
@pytest.mark.parametrize("drop", [lambda x: layers.Dropout(0.5)(x, training=True), lambda x: tf.nn.dropout(x, 0.5)])
def test_masks_differ_and_are_recomputed(mode, drop):
    blocks = stacked(lambda x: x + drop(get_variable("w", [64], initializer="ones")), 2, recompute=True)

    def once_more():
        with tf.GradientTape() as tape:
            y = blocks(tf.zeros([64]))
        return y, tape.gradient(y, blocks.named_variables["w"])

    function = tf.function(once_more) if mode is traced else once_more
    (y, masks), (_, later) = function(), function()
    assert_close(y, masks[0] + masks[1])
    assert not (np.array_equal(masks[0], masks[1]) or np.array_equal(masks, later))


@both_modes
def test_members_have_their_own_masks(mode):
    masks = mode(ensemble(lambda: layers.Dropout(0.5)(tf.ones([64]), training=True), 2))()
    assert not np.array_equal(masks[0], masks[1])


@both_modes
@forms
def test_a_generator_in_each_block(mode, form):
    blocks = FORMS[form](lambda x: x + tf.random.Generator.from_seed(1).uniform([3]))
    first, second = mode(blocks)(ROWS), mode(blocks)(ROWS)
    assert not np.allclose(first, second) and len(np.unique(blocks.variables[0], axis=0)) == N


@both_modes
@pytest.mark.parametrize("form", ["stacked", "ensemble"])
def test_what_it_captures_is_shared(mode, form):
    dense, child, calls = layers.Dense(3, name="dense"), template("child")(shift), tf.Variable(0)
    blocks = FORMS[form](lambda x: (calls.assign_add(1), child(dense(x)))[1])
    result = mode(blocks)(ROWS)
    assert {path: each.shape for path, each in blocks.named_variables.items()} == {
        "dense/kernel": (3, 3), "dense/bias": (3,), "child/shift": (3,)
    }  # fmt: skip
    once_over = template(lambda x: child(dense(x)))
    assert_close(
        result, once_over(once_over(once_over(ROWS))) if form == "stacked" else tf.stack([once_over(ROWS)] * N)
    )
    assert int(calls) == N


@both_modes
def test_a_nest_with_a_keras_mask_and_an_index_by_position(mode):
    def function(state, index, scale):
        x = layers.Dense(2, name="d", kernel_initializer="identity")(state["x"])
        return {"x": x, "sum": state["sum"] + layers.GlobalAveragePooling1D()(x) * tf.cast(index, tf.float32) * scale}

    embed = layers.Embedding(2, 2, mask_zero=True)
    blocks = stacked(function, N)
    result = mode(lambda ids: blocks({"x": embed(ids), "sum": tf.zeros([1, 2])}, 2.0)["sum"])(tf.constant([[1, 0]]))
    assert_close(result, 6 * embed.embeddings[1:])


@both_modes
def test_an_ensemble_of_stacks(mode):
    members = ensemble(lambda x: stacked(shift, N, "block")(x), 2)

    def with_gradient():
        with tf.GradientTape() as tape:
            result = members(ROWS)
        return result, tape.gradient(result, members.variables[0])

    (result, gradient), (shifts,) = mode(with_gradient)(), members.variables
    assert len(np.unique(shifts)) == 2 * N * 3
    assert_close([result, gradient], [ROWS + tf.reduce_sum(shifts, 1)[:, None], np.full([2, N, 3], 4)])


def test_a_loop_in_a_block():
    blocks = stacked(lambda x: layers.SimpleRNN(1, name="rnn", return_sequences=True)(x), 2)
    assert_close(traced(blocks)(ROWS[..., None]), blocks(ROWS[..., None]))


def test_constraints_apply_to_each_slice():
    def function(x):
        unit = keras.constraints.UnitNorm(axis=0)
        return layers.Dense(3, name="d", kernel_constraint=unit)(x) * get_variable("w", [3], constraint=unit)

    blocks = stacked(function, N)
    for _ in range(2):
        blocks(ROWS)
    for variable in blocks.select("w", "d/kernel").values():
        assert_close(norms := tf.norm(variable.constraint(variable), axis=1), tf.ones_like(norms))


def test_fit():
    def trained(net):
        model = keras.Sequential([keras.Input([3]), as_layer(net)])
        yield
        model.compile(keras.optimizers.SGD(0.1), "mse")
        yield model.fit(ROWS, ROWS, epochs=2, shuffle=False, verbose=0).history["loss"]

    model = template(with_captures(FORMS["stacked"]))
    next(ours := trained(model))
    next(theirs := trained(oracle := oracle_of(model, "stacked")))
    assert_close(next(ours), next(theirs), 1e-3)
    assert_close(model.named_variables, restacked(oracle.named_variables), 1e-3)


@both_modes
def test_mixed_precision(mode):
    blocks = stacked(lambda x: layers.Dense(3, name="d", dtype="mixed_bfloat16")(x), 2, recompute=True)
    x, oracle = tf.cast(ROWS, tf.bfloat16), [layers.Dense(3, dtype="mixed_bfloat16") for _ in range(2)]

    def with_gradient(function, kernels):
        with tf.GradientTape() as tape:
            result = function(x)
        return result, tf.stack(tape.gradient(result, kernels()))

    actual = mode(with_gradient)(blocks, lambda: blocks.variables[0])
    for layer, kernel in zip(oracle, tf.unstack(blocks.variables[0]), strict=True):
        layer(x), layer.kernel.assign(kernel)
    assert_close(
        actual, with_gradient(lambda x: oracle[1](oracle[0](x)), lambda: [each.kernel for each in oracle]), 0.02
    )
    assert actual[0].dtype == tf.bfloat16 and blocks.variables[0].dtype == tf.float32


@pytest.mark.parametrize("mode, form", [(eagerly, "stacked"), (traced, "recomputed")])
def test_mirrored(mode, form):
    strategy = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])
    rows = strategy.experimental_distribute_values_from_function(lambda at: ROWS + at.replica_id_in_sync_group)

    def replica(net, x):
        with tf.GradientTape() as tape:
            result = net(x, training=True)
        return result, tape.gradient(result, net.select(trainable=True))

    model = template(with_captures(FORMS[form]))
    mode(lambda: strategy.run(model, (rows,)))()
    with strategy.scope():
        oracle = oracle_of(model, form)
    actual = strategy.experimental_local_results(mode(lambda: strategy.run(lambda x: replica(model, x), (rows,)))())
    expected = strategy.experimental_local_results(strategy.run(lambda x: replica(oracle, x), (rows,)))
    assert_close(actual, [(result, restacked(gradients)) for result, gradients in expected], 1e-3)
    assert_close(model.named_variables, restacked(oracle.named_variables), 1e-4)


@pytest.mark.parametrize("form", ["recomputed", "ensemble"])
def test_saved_model(form, tmp_path):
    module = tf.Module()
    module.model = template(with_captures(FORMS[form]))
    module.serve = tf.function(lambda x: module.model(x, True), input_signature=[tf.TensorSpec([None, 3])])
    tf.saved_model.save(module, str(tmp_path))
    loaded, oracle = tf.saved_model.load(str(tmp_path)), oracle_of(module.model, form)
    assert_close([loaded.serve(ROWS), loaded.serve(ROWS)], [oracle(ROWS, True), oracle(ROWS, True)], 1e-4)


def built(form="stacked"):
    model = template("model")(with_captures(FORMS[form]))
    model(ROWS)
    return model


@pytest.mark.parametrize("mode, form", [(eagerly, "stacked"), (traced, "recomputed"), (traced, "ensemble")])
def test_apply_and_with_values(mode, form):
    model = built(form)
    oracle, before = oracle_of(model, form), {path: each.numpy() for path, each in model.named_variables.items()}
    result, values = mode(model.apply)({}, ROWS, True)
    assert_close(result, oracle(ROWS, True), 1e-4)
    assert_close([before | values, model.named_variables], [restacked(oracle.named_variables), before], 1e-4)
    changed = mode(model.with_values({"block/w": before["block/w"] * 2}))(ROWS)
    model.named_variables["block/w"].assign(before["block/w"] * 2)
    assert_close(changed, model(ROWS), 1e-4)


@both_modes
def test_a_checkpoint_before_the_first_call(mode, tmp_path):
    model, fresh = built(), template("model")(with_captures(FORMS["stacked"]))
    status = tf.train.Checkpoint(model=fresh).read(tf.train.Checkpoint(model=model).write(str(tmp_path / "saved")))
    assert_close(mode(fresh)(ROWS), model(ROWS), 1e-4)
    status.assert_consumed()


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda each: pickle.loads(pickle.dumps(each))])
def test_copies(duplicate):
    blocks = stacked(block, N)
    blocks(ROWS, 1.0)
    twin, clone = duplicate(blocks), blocks.clone()
    assert_close([traced(twin)(ROWS, 1.0, True), twin.variables], [blocks(ROWS, 1.0, True), blocks.variables], 1e-4)
    twin(ROWS, 1.0), blocks(ROWS, 1.0)
    assert_close(twin.losses, blocks.losses, 1e-4)
    assert not np.allclose(clone(ROWS, 1.0), blocks(ROWS, 1.0))


@both_modes
def test_freezing_a_child(mode):
    model = template(lambda x: stacked(block, N)(x, 1.0, training=True))
    model.build(ROWS)
    model.children["block"].trainable = False
    mode(model)(ROWS)
    assert not model.trainable_variables and not np.any(model.named_variables["block/norm/moving_mean"])
    assert model.children["block"](ROWS, 1.0).shape == ROWS.shape


@both_modes
def test_with_outputs(mode):
    model = template(lambda x: stacked(lambda x: expose(shift(x), "shifted"), N, "block", recompute=True)(x))
    result, outputs = mode(model.with_outputs())(ROWS)
    expected = tf.unstack(ROWS + tf.cumsum(model.variables[0])[:, None])
    assert_close([result, outputs], [expected[-1], {"block": expected, "block/shifted": expected}])


def test_summary():
    model = template("model")(lambda x: stacked(lambda x: layers.Dense(3, name="d")(x), 32, "block")(x))
    rows = [" ".join(line.split()) for line in model.summary(tf.TensorSpec([None, 3])).splitlines()[4:-2]]
    assert rows == [
        "block template float32 (None, 3) 384 32 stacked",
        "d Dense float32 (None, 3) kernel (32, 3, 3), bias (32, 3) 384",
    ]


def assigns_a_start(x):
    layer = layers.Dense(3)
    layer.build(x.shape)
    layer.kernel.assign(tf.eye(3))
    return layer(x)


CALLS = tf.Variable(0.0, trainable=False)


@pytest.mark.parametrize(
    "function, message",
    [
        (lambda x: x[:, :2], r"gets .*\(4, 3\).* returns .*\(4, 2\).*before the stack"),
        (lambda x: tf.cast(x, tf.float64), "float64.*cast"),
        (lambda x: (x, x), "must pass on what the first one gets"),
        (lambda x: None, "must return a tensor"),
        (lambda x: once(lambda: layers.Dense(3))(x), "make it without once"),
        (lambda x: x * tf.Variable(np.random.randn(3).astype("float32")), "Pass a function that draws it"),
        (lambda x: x * tf.Variable(lambda: x[0]), "computed from what the block before passes on"),
        (lambda x: x * tf.Variable(1.0, shape=tf.TensorShape(None)), "no fixed shape"),
        (assigns_a_start, "Pass it as the variable's initializer"),
        (lambda x: x + CALLS.assign_add(1.0), "leave out recompute"),
        (lambda x: x + tf.random.gamma([], 1.0), "cannot draw again"),
    ],
)
def test_what_cannot_be_stacked(function, message):
    blocks = stacked(function, N, recompute=True)
    with pytest.raises(TemplateError, match=message):
        blocks(ROWS)
    assert not blocks.variables and not CALLS


def test_wrong_arguments():
    for n in (0, 2.0, tf.constant(2)):
        with pytest.raises(TemplateError, match="integer of at least 1"):
            ensemble(shift, n)
    for function in (template(shift), layers.Dense(3)):
        with pytest.raises(TemplateError, match="Pass a plain function"):
            stacked(function, 2)
    with pytest.raises(TemplateError, match="needs a first argument"):
        stacked(lambda: 1.0, 2)()
    with tf.Graph().as_default(), pytest.raises(TemplateError, match="v1 graph"):
        stacked(shift, 2)(tf.ones(3))
    model = template(lambda n: stacked(shift, n)(ROWS))
    model(2)
    with pytest.raises(TemplateError, match="Keep n the same"):
        model(3)


@pytest.mark.parametrize("is_built, source", [(True, "template"), (False, "arrays"), (False, "checkpoint")])
def test_files_go_both_ways(is_built, source, tmp_path):
    def loaded(repeat, origin):
        model = template("model")(with_captures(repeat))
        if is_built:
            model.build(ROWS)
        if source == "checkpoint":
            origin = tf.train.Checkpoint(model=origin).write(str(tmp_path / str(id(origin))))
        report = model.load({path: v.numpy() for path, v in origin.select().items()} if source == "arrays" else origin)
        model(ROWS)
        assert not (report.missing or report.unused or report.mismatched)
        return model

    there = loaded(looped, original := built())
    back = loaded(FORMS["stacked"], there)
    assert_close([restacked(there.named_variables), back.named_variables], [original.named_variables] * 2, 0)


def test_other_spellings_and_other_counts():
    model = template(lambda x: stacked(shift, 2, "block")(x))
    model(ROWS)
    arrays = {f"h/{i}/shift": np.full(3, i, "float32") for i in range(3)}
    with pytest.raises(TemplateError, match=r"saved as float32 \(3, 3\)"):
        model.load(arrays, rename=lambda key: key.replace("h/", "block_"))
    with pytest.raises(TemplateError, match="shapes or dtypes differ"):
        model.load({"block_0/shift": np.ones(3), "block_1/shift": np.ones(2)})
    model.load(arrays, rename={"h/0": None, "h/1": "block_0", "h/2": "block_1"})
    assert model.variables[0].numpy().tolist() == [[1] * 3, [2] * 3]
    unstacked = template(looped(lambda x, _: shift(x)))
    unstacked(ROWS)
    with pytest.raises(TemplateError, match=r"(?s)Missing.*block_2/shift"):
        unstacked.load(model)
    with pytest.raises(TemplateError, match=r"(?s)not in the template.*block_3/shift"):
        unstacked.load({"block/shift": np.ones([4, 3], "float32")})
    unstacked.load({"layers/shift": np.eye(3, dtype="float32")}, rename={"layers": "block"})
    assert_close(tf.stack(unstacked.variables), np.eye(3))


@both_modes
def test_a_block_that_drops_its_mask_is_told_what_to_write(mode):
    def model(prepare):
        embedded = layers.Embedding(2, 2, mask_zero=True, embeddings_initializer="ones")(tf.constant([[1, 0]]))
        return stacked(lambda x: x + 1, 2)(prepare(embedded))

    with pytest.raises(TemplateError, match=r"Call the stack with tf.identity"):
        mode(template(model))(lambda x: x)
    assert_close(mode(template(model))(tf.identity), np.full([1, 2, 2], 3))
