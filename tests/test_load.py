"""`Template.load`."""

import gc
import pathlib
import shutil
import weakref

import numpy as np
import pytest
import tensorflow as tf
from stored_models import PATHS, X, every_kind, tf1_style
from support import assert_close, both_modes, v1

from templates import TemplateError, get_variable, make_template, template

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
    assert source() is None and model._store.pending is None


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


def test_an_object_based_checkpoint(tmp_path):
    model = small(built=True)
    with pytest.raises(TemplateError, match=r"tf\.train\.Checkpoint"):
        model.load(tf.train.Checkpoint(m=model).save(str(tmp_path / "state")))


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
