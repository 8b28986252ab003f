"""`Template.load`."""

import gc
import itertools
import pathlib
import shutil
import weakref

import numpy as np
import pytest
import tensorflow as tf
from stored_models import PATHS, X, every_kind, tf1_style
from support import assert_close, both_modes, keras, traced, v1

from templates import TemplateError, get_variable, make_template, template, wrap_cell

built_or_not = pytest.mark.parametrize("built", [True, False], ids=["built", "unbuilt"])


def small(built):
    model = template("model")(lambda: get_variable("kernel", [2]) + get_variable("bias", [2]))
    if built:
        model()
    return model


ONES = np.ones(2, np.float32)


@both_modes
@built_or_not
@pytest.mark.parametrize("key", ["{}", "every_kind/{}", "every_kind/{}:0"])
def test_npz(tmp_path, mode, built, key):
    saved, model = template(every_kind), template(every_kind)
    expected = saved(X)
    np.savez(tmp_path / "w.npz", **{key.format(path): value.numpy() for path, value in saved.named_variables.items()})
    if built:
        model(X)
    with np.load(tmp_path / "w.npz") as arrays:
        report = model.load(arrays)
    assert_close(mode(model)(X), expected)
    assert report.loaded == PATHS


def test_initializers_do_not_run_and_the_source_is_let_go():
    def fail(shape, dtype):
        raise AssertionError

    # TensorFlow could use the memory of an aligned array without copying it.
    memory = np.ones(32, np.float32)
    model = template("model")(lambda: get_variable("w", [2], initializer=fail))
    array = memory[-memory.ctypes.data % 64 // 4 :][:2]
    model.load({"w": array})
    array += 1
    source = weakref.ref(array)
    del array
    gc.collect()
    assert_close(model(), ONES)
    assert source() is None and not model._store.waiting.offers


@pytest.fixture(scope="module")
def tf1(tmp_path_factory):
    """A checkpoint as TF1 training leaves it, in a folder that was moved since; and the model's output."""
    folder, x = tmp_path_factory.mktemp("tf1") / "run", X.numpy()
    with tf.Graph().as_default(), v1.Session() as session:
        y = v1.make_template("model", tf1_style, make=v1.make_template)(tf.constant(x))
        v1.make_template("other", tf1_style, make=v1.make_template)(tf.constant(x))
        step = v1.train.AdamOptimizer().minimize(tf.reduce_sum(y), v1.train.get_or_create_global_step())
        session.run(v1.global_variables_initializer())
        saver = v1.train.Saver()
        for number in (9, 10):
            session.run(step)
            saver.save(session, str(folder / "model.ckpt"), number)
        expected = session.run(y)
    return folder.rename(folder.with_name("moved [1]")), expected


@built_or_not
@pytest.mark.parametrize("name", ["", "model.ckpt-10", "model.ckpt-10.index"])
@pytest.mark.parametrize("kind", [str, pathlib.Path])
def test_tf1_checkpoint(tf1, built, name, kind):
    model = make_template("model", tf1_style, make=make_template)
    if built:
        model(X)
    model.load(kind(tf1[0] / name))
    assert_close(model(X), tf1[1])


@built_or_not
def test_prefix(tf1, built):
    model = make_template("renamed", tf1_style, make=make_template)
    if built:
        model(X)
    with pytest.raises(TemplateError, match=r"modle \(near match: model\)"):
        model.load(tf1[0], prefix="modle")
    model.load(tf1[0], prefix="model/")
    assert_close(model(X), tf1[1])


@built_or_not
def test_in_a_v1_graph(tf1, built):
    x = X.numpy()
    with tf.Graph().as_default(), v1.Session() as session:
        model = make_template("model", tf1_style, make=make_template)
        if not built:
            model.load(tf1[0])
        y = model(tf.constant(x))
        session.run(v1.global_variables_initializer())
        if built:
            model.load(tf1[0])
        actual = session.run(y)
    assert_close(actual, tf1[1])


@built_or_not
@pytest.mark.parametrize("damage", ["index", "cut", "flip", "no data"])
def test_a_damaged_checkpoint(tf1, tmp_path, built, damage):
    folder = shutil.copytree(tf1[0], tmp_path / "copy")
    data = folder / "model.ckpt-10.data-00000-of-00001"
    if damage == "no data":
        data.unlink()
    elif damage == "index":
        (folder / "model.ckpt-10.index").write_bytes(b"not an index")
    else:
        data.write_bytes(data.read_bytes()[:20] if damage == "cut" else data.read_bytes()[::-1])
    model = make_template("model", tf1_style, make=make_template)
    before = model(X) if built else None
    with pytest.raises(TemplateError, match="damaged"):
        model.load(folder)
    if built:
        assert_close(model(X), before)


@built_or_not
@pytest.mark.parametrize(
    "source, message",
    [
        ({"kernel": ONES, "biass": ONES}, r"bias \(near match: biass\)"),
        ({"kernel": ONES, "bias": ONES, "kernels": ONES}, r"not in the template:\n  kernels \(near match: kernel\)"),
        ({"kernel": ONES, "bias": np.ones(3, np.float32)}, r"bias: saved as float32 \(3,\).*float32 \(2,\)"),
        ({"kernel": ONES, "bias": np.ones(2)}, "bias: saved as float64"),
        ({}, "nothing"),
        ("no/such/file", "no checkpoint at"),
        (3, "takes a mapping"),
    ],
)
def test_refusals_change_nothing(built, source, message):
    model = small(built)
    before = [variable.numpy() for variable in model.variables]
    with pytest.raises(TemplateError, match=message):
        model.load(source)
        model()
    assert_close(model.variables, before)


@built_or_not
def test_not_strict(built):
    model = template("model")(lambda: [get_variable(name, [2]) for name in "abc"])
    if built:
        model()
    report = model.load({"a": ONES, "b": np.ones(3, np.float32), "z": ONES}, strict=False)
    assert_close(model()[0], ONES)
    assert (report.loaded, report.mismatched, report.missing, report.unused) == (["a"], ["b"], ["c"], ["z"])


@built_or_not
def test_partitions_take_their_slices(built):
    model = template("m")(
        lambda: tf.convert_to_tensor(v1.get_variable("w", [5], partitioner=v1.fixed_size_partitioner(2)))
    )
    if built:
        model()
    model.load({"w": np.arange(5, dtype=np.float32)})
    assert_close(model(), np.arange(5))


def test_a_child_that_is_built_already():
    child = small(built=True)
    parent = template("parent")(lambda: child())
    parent.load({"model/kernel": ONES, "model/bias": ONES})
    assert_close(parent(), 2 * ONES)


def test_the_later_of_load_and_restore_wins(tmp_path):
    saved = small(built=True)
    path = tf.train.Checkpoint(m=saved).save(str(tmp_path / "state"))
    loaded, restored = small(built=False), small(built=False)
    tf.train.Checkpoint(m=loaded).restore(path)
    for model in (loaded, restored):
        model.load({"kernel": ONES, "bias": ONES})
    tf.train.Checkpoint(m=restored).restore(path)
    assert_close([loaded(), loaded(), restored()], [2 * ONES, 2 * ONES, saved()])


def scalars(*names):
    return template("model")(lambda: [get_variable(name, [], initializer="zeros") for name in names])


def name_based(folder, **values):
    with tf.Graph().as_default(), v1.Session() as session:
        variables = {name: v1.Variable(value) for name, value in values.items()}
        session.run(v1.global_variables_initializer())
        return v1.train.Saver(variables).save(session, str(folder / "model.ckpt"))


@both_modes
def test_a_cell_that_was_built_before_it_was_wrapped(mode):
    def wrapped():
        cell = keras.layers.GRUCell(3)
        cell(X, [X])
        return wrap_cell(cell)

    saved, model = wrapped(), wrapped()
    model.load(saved.named_variables)
    assert_close(mode(model)(X, [X]), saved(X, [X]))


@both_modes
def test_a_variable_made_in_the_scope_before_the_first_call(mode):
    def read():
        with v1.variable_scope(v1.get_variable_scope(), reuse=True):
            return get_variable("w", []) + 0

    model = make_template("model", read, create_scope_now_=True)
    with v1.variable_scope(model.variable_scope):
        v1.get_variable("w", [])
    model.load({"w": 5.0})
    assert_close(mode(model)(), 5)


@both_modes
@pytest.mark.parametrize("in_a_layer", [True, False])
@pytest.mark.parametrize("way", ["load", "restore"])
def test_what_a_failed_first_call_left_built(tmp_path, mode, in_a_layer, way):
    layer, kept = keras.layers.Dense(1, use_bias=False), []

    @template
    def model(fail):
        if not (in_a_layer or kept):
            kept.append(tf.Variable([[0.0]], name="w"))
        y = layer(tf.ones([1, 1])) if in_a_layer else kept[0] + 0
        if fail:
            raise KeyError
        return y

    with pytest.raises(KeyError):
        model(True)
    saved = {"dense/kernel" if in_a_layer else "w": tf.Variable([[5.0]])}
    if way == "load":
        model.load(saved)
    else:
        tf.train.Checkpoint(m=model).read(
            tf.train.Checkpoint(m=tf.train.Checkpoint(**saved)).write(str(tmp_path / "state"))
        )
    assert_close(mode(model)(False), 5)


def test_a_retry_with_inputs_that_fit():
    model = template("model")(lambda size: get_variable("w", [size]))
    model.load({"w": ONES})
    with pytest.raises(TemplateError, match="saved as"):
        model(3)
    assert_close(model(2), ONES)


@both_modes
@pytest.mark.parametrize("wrong", [{}, {"b": ONES}, {"b": 1.0, "unknown": 1.0}])
@pytest.mark.parametrize("then", ["load", "restore"])
def test_a_refusal_leaves_a_built_child_as_it_was(tmp_path, mode, wrong, then):
    child = scalars("a")
    child()
    parent = template("parent")(lambda: child()[0] + get_variable("b", []))
    parent.load({"model/a": 1.0, **wrong})
    for _ in range(2):
        with pytest.raises(TemplateError, match="none was loaded"):
            mode(parent)()
        assert_close(child(), [0])
    if then == "load":
        parent.load({"model/a": 2.0, "b": 3.0})
    else:
        saved = tf.train.Checkpoint(model=tf.train.Checkpoint(a=tf.Variable(2.0)), b=tf.Variable(3.0))
        tf.train.Checkpoint(m=parent).read(tf.train.Checkpoint(m=saved).write(str(tmp_path / "state")))
    assert_close(mode(parent)(), 5)


STEPS = {
    "load the parent": lambda parent, child, restore: parent.load({"model/a": 1.0, "c": 1.0}, strict=False),
    "load the parent again": lambda parent, child, restore: parent.load({"model/b": 2.0, "c": 2.0}, strict=False),
    "load the child": lambda parent, child, restore: child.load({"a": 3.0}, strict=False),
    "restore the child": lambda parent, child, restore: restore(child, b=tf.Variable(4.0)),
    "restore the parent": lambda parent, child, restore: restore(parent, model=tf.train.Checkpoint(a=tf.Variable(5.0))),
}


@both_modes
@pytest.mark.parametrize("child_is_built", [True, False])
def test_waiting_values_act_as_they_would_on_built_templates(tmp_path, mode, child_is_built):
    files = (str(tmp_path / str(number)) for number in itertools.count())

    def restore(model, /, **members):
        path = tf.train.Checkpoint(m=tf.train.Checkpoint(**members)).write(next(files))
        tf.train.Checkpoint(m=model).read(path).expect_partial()

    def after(steps, built):
        child = scalars("a", "b")
        parent = template("parent")(lambda: tf.stack([*child(), get_variable("c", [], initializer="zeros")]))
        if built or child_is_built:
            parent() if built else child()
        for step in steps:
            STEPS[step](parent, child, restore)
        return mode(parent)().numpy().tolist()

    for steps in itertools.permutations(STEPS, 3):
        assert after(steps, built=False) == after(steps, built=True), steps


@built_or_not
def test_a_checkpoint_serves_what_a_child_makes_later(tmp_path, built):
    child = template("child", allow_new=True)(lambda name: get_variable(name, []))
    parent = template("parent")(lambda name: child(name))
    child("a")
    if built:
        parent("a")
    parent.load(name_based(tmp_path, **{"child/a": 1.0, "child/b": 2.0}))
    parent.load({"child/a": 3.0})
    assert_close([parent("a"), parent("b")], [3, 2])


def test_checkpoints_loaded_in_turn_do_not_pile_up(tmp_path):
    model, path = scalars("a"), name_based(tmp_path, a=1.0, step=0)
    model()
    for _ in range(3):
        model.load(path)
    assert len(model._store.waiting.offers) == 1


@pytest.mark.parametrize("initialized", [True, False])
def test_a_built_child_in_a_v1_graph(initialized):
    with tf.Graph().as_default(), v1.Session() as session:
        child = scalars("a")
        child()
        if initialized:
            session.run(v1.global_variables_initializer())
        parent = template("parent")(lambda: child()[0] + get_variable("b", []))
        parent.load({"model/a": 1.0, "b": 2.0})
        total = parent()
        session.run(v1.variables_initializer(parent.variables[initialized:]))
        assert session.run(total) == 3


@both_modes
@pytest.mark.parametrize("name", ["child", ""])
def test_a_child_that_makes_more_when_it_is_called_again(mode, name):
    def parent():
        child = template(name, allow_new=True)(lambda name: get_variable(name, []))
        return template("parent")(lambda: child("a") + child("b"))

    saved, model = parent(), parent()
    expected = saved()
    model.load(saved.named_variables)
    assert_close(mode(model)(), expected)
    assert not any(store.waiting.offers for store in model._store.tree())


def test_a_child_that_is_listed_under_another_path_than_it_was_first_called_by():
    def parent():
        shared = template("shared")(lambda: get_variable("w", []))
        middle = template("middle")(lambda uses: shared() if uses else 0.0)
        return template("parent")(lambda: middle(False) + shared() + middle(True))

    eager, built = parent(), parent()
    for model in (eager, built):
        model.load({"middle/shared/w": 2.0})
    with pytest.raises(TemplateError, match="Call it again"):
        eager()
    assert_close([eager(), traced(built)()], [4, 4])


@both_modes
def test_automatic_numbers_in_a_child_without_a_name(mode):
    def parent():
        child = template("")(lambda training: [tf.Variable(1.0) if training else 0.0, tf.Variable(2.0)])
        return template("parent")(lambda training: child(training)[1] + 0)

    saved, model = parent(), parent()
    saved(True)
    model.load(saved.named_variables, strict=False)
    with pytest.raises(TemplateError, match="a name of its own"):
        mode(model)(False)


def test_the_next_load_takes_the_place_of_a_refused_one():
    model = scalars("a", "b")
    model.load({"a": 1.0, "misspelt": 1.0})
    with pytest.raises(TemplateError, match="none was loaded"):
        model()
    report = model.load({"b": 2.0}, strict=False)
    assert_close(model(), [0, 2])
    assert report.missing == ["a"]
