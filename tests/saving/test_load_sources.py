"""`Template.load` from templates and files, with `rename`, and inside a graph."""

import tracemalloc

import numpy as np
import pytest
import safetensors.numpy
import tensorflow as tf
from stored_models import PATHS, X, every_kind
from support import KERAS_3, assert_close, both_modes, keras, v1

from templates import TemplateError, as_layer, get_variable, make_template, template
from templates._saving.origins import origin_check

built_or_not = pytest.mark.parametrize("built", [True, False], ids=["built", "unbuilt"])


def scalars(*names, built=False, value=0.0, name="model"):
    model = make_template(name, lambda: [get_variable(name, initializer=value) + 0 for name in names])
    if built:
        model()
    return model


def block():
    return get_variable("w", [], initializer="zeros")


def saver_file(folder, build, **options):
    with tf.Graph().as_default(), v1.Session() as session:
        build()
        session.run(v1.global_variables_initializer())
        return v1.train.Saver(**options).save(session, f"{folder}/model.ckpt")


def tf1_file(folder, values, **options):
    return saver_file(folder, lambda: [v1.get_variable(k, initializer=v) for k, v in values.items()], **options)


def write(kind, model, folder):
    arrays = {path: np.asarray(variable.numpy()) for path, variable in model.named_variables.items()}
    if kind == "template":
        return model
    if kind == "manager":
        tf.train.CheckpointManager(tf.train.Checkpoint(step=tf.Variable(1), m=model), str(folder), 2).save()
        return folder
    if kind == "root":
        return tf.train.Checkpoint(model).write(f"{folder}/state")
    path = f"{folder}/w.{kind}"
    np.savez(path, **arrays) if kind == "npz" else safetensors.numpy.save_file(arrays, path)
    return path


@built_or_not
@pytest.mark.parametrize("kind", ["template", "manager", "root", "npz", "safetensors"])
def test_sources(tmp_path, built, kind):
    saved, model = template(every_kind), template(every_kind)
    expected = saved(X)
    if built:
        model(X)
    report = model.load(write(kind, saved, tmp_path))
    saved.variables[0].assign(tf.zeros([3, 3]))
    assert_close(model(X), expected)
    assert (report.loaded, report.unused) == (PATHS, [])


@pytest.mark.parametrize("scheme", ["file", "ram"])
@pytest.mark.parametrize("kind", ["manager", "npz", "safetensors"])
def test_uris(tmp_path, scheme, kind):
    path = str(write(kind, scalars("a", built=True, value=2.0), tmp_path))
    if scheme == "ram":
        tf.io.gfile.makedirs(f"ram://{tmp_path.name}")
        for file in tmp_path.iterdir():
            tf.io.gfile.copy(str(file), f"ram://{tmp_path.name}/{file.name}")
    model = scalars("a")
    model.load(f"file://{path}" if scheme == "file" else path.replace(f"{tmp_path.parent}/", "ram://"))
    assert_close(model(), [2])


@pytest.mark.parametrize("by_folder", [True, False])
def test_a_single_file_checkpoint(tmp_path, by_folder):
    path, model = tf1_file(tmp_path, {"model/a": 7.0}, write_version=1), scalars("a")
    model.load(tmp_path if by_folder else path)
    assert_close(model(), [7])


@pytest.mark.parametrize("name", ["checkpoint", "w.npz", "w.safetensors", "w.h5"])
@pytest.mark.parametrize("content", [b"", b"nonsense", b"\xff\xfe"])
def test_damaged_files(tmp_path, name, content):
    tf1_file(tmp_path, {"a": 1.0})
    (tmp_path / name).write_bytes(content)
    with pytest.raises(TemplateError, match="damaged"):
        scalars("a").load(tmp_path if name == "checkpoint" else tmp_path / name)


def test_an_unbuilt_source():
    with pytest.raises(TemplateError, match="no values to load yet"):
        scalars("a").load(scalars("a"))


def test_a_template_in_a_v1_graph():
    with tf.Graph().as_default(), v1.Session() as session:
        online, target = scalars("a", built=True, value=2.0), scalars("a", built=True)
        session.run(v1.global_variables_initializer())
        target.load(online)
        assert session.run(target()) == [2]


@built_or_not
def test_the_prefix_picks_an_object(tmp_path, built):
    one, two, other = (scalars(n, built=True, value=v) for n, v in [("a", 1.0), ("a", 2.0), ("a", [3.0])])
    path = tf.train.Checkpoint(one=one, more=tf.train.Checkpoint(two=two), other=other).write(f"{tmp_path}/state")
    model = scalars("a", built=built)
    with pytest.raises(TemplateError, match=r"several objects.*\n  'one'\n  'more/two'\n"):
        model.load(path)
        model()
    model.load(path, prefix="more/two")
    by_shape = scalars("a", built=built, value=[0.0])
    by_shape.load(path)
    assert_close([model(), by_shape()], [2, 3])


def test_a_first_call_that_took_another_objects_value_is_refused(tmp_path):
    small, large = scalars("a", built=True, value=1.0), scalars("a", "b", built=True, value=2.0)
    path, model = tf.train.Checkpoint(a=small, b=large).write(f"{tmp_path}/state"), scalars("a", "b")
    model.load(path)
    with pytest.raises(TemplateError, match="prefix='b'"):
        model()
    model.load(path, prefix="b")
    assert_close(model(), [2, 2])


@built_or_not
def test_a_shared_child_in_a_checkpoint(tmp_path, built):
    def parent(value):
        shared = scalars("w", value=value, name="shared")
        middle = make_template("middle", lambda: shared())
        return make_template("parent", lambda: middle() + shared())

    saved, model = parent(2.0), parent(0.0)
    saved(), built and model()
    report = model.load(tf.train.Checkpoint(m=saved).write(f"{tmp_path}/state"), prefix="m")
    assert_close(model(), [2, 2])
    assert not report.unused


@pytest.mark.parametrize("key", ["{}", "net/{}"])
@pytest.mark.parametrize("order", [1, -1])
def test_a_child_named_like_its_parent(key, order):
    steps = [block, lambda: make_template("net", block)()]
    model = make_template("net", lambda: [step() for step in steps[::order]][::order])
    model.load({key.format("w"): 1.0, key.format("net/w"): 2.0})
    assert_close(model(), [1, 2])


@both_modes
@built_or_not
def test_templates_of_one_name(tmp_path, mode, built):
    name = f"layer{mode.__name__}{built}"
    path = tf1_file(tmp_path, {f"{name}/w": 1.0, f"{name}_1/w": 2.0})
    for expected in (1, 2):
        model = scalars("w", name=name)
        built and mode(model)()
        model.load(path)
        assert_close(mode(model)(), [expected])
    with pytest.raises(TemplateError, match="several templates of this name"):
        (model := scalars("w", name=name, built=built)).load(path)
        mode(model)()


@built_or_not
@pytest.mark.parametrize("options", [{}, {"strict": False}, {"prefix": "posterior"}])
def test_a_sibling_is_found_under_its_tf1_name(tmp_path, built, options):
    def pair(make, a, b):
        transition = make("transition", lambda: v1.get_variable("w", initializer=a))
        transition()
        return make("posterior", lambda: transition() + v1.get_variable("w", initializer=b))

    path, model = saver_file(tmp_path, lambda: pair(v1.make_template, 2.0, 3.0)()), pair(make_template, 0.0, 0.0)
    built and model()
    model.load(path, **options)
    assert_close(model(), 5)


@built_or_not
def test_a_siblings_path_is_not_taken_for_a_tf1_name(tmp_path, built):
    name = f"sibling{built}"
    _, second = (scalars("w", name=name, built=True) for _ in range(2))
    model = make_template("parent", lambda: second())
    built and model()
    model.load(tf1_file(tmp_path, {f"{name}/w": 1.0, f"{name}_1/w": 2.0}))
    assert_close(model(), [2])


def shadows(key):
    return key.removesuffix("/EMA") if key.endswith("/EMA") else None


@built_or_not
@pytest.mark.parametrize(
    "source, options",
    [
        ({"x/w": 2.0, "y/w": 1.0}, {"rename": {"x": "y", "y": "x"}}),
        ({"old/w": 1.0, "old/v": 2.0, "junk": object()}, {"rename": {"old": "x", "old/v": "y/w", "junk": None}}),
        ({"model/a/w": 1.0, "model/y/w": 2.0}, {"rename": {"a": "x"}}),
        ({"model/a/w": 1.0, "model/y/w": 2.0}, {"rename": {"model/a": "x"}}),
        ({"p/a/w": 1.0, "p/y/w": 2.0}, {"rename": {"a/": "x/"}, "prefix": "p"}),
        ({"x.w": 1.0, "y.w": 2.0}, {"rename": lambda key: key.replace(".", "/")}),
        ({"model/x/w": 0.0, "model/x/w/EMA": 1.0, "model/y/w/EMA": 2.0}, {"rename": shadows}),
        ({"p/x/w": 0.0, "p/x/w/EMA": 1.0, "p/y/w/EMA": 2.0}, {"rename": shadows, "prefix": "p"}),
    ],
)
def test_rename(built, source, options):
    model = scalars("x/w", "y/w", built=built)
    model.load(source, **options)
    assert_close(model(), [1, 2])


@built_or_not
@pytest.mark.parametrize(
    "source, options, message",
    [
        ({"a": 1.0, "b": 2.0}, {"rename": lambda key: "a"}, "to several keys"),
        ({"a": 1.0, "b": 2.0}, {"rename": {"b": "a"}}, "not in the template:\n  a"),
        ({"a": 1.0}, {"rename": {"typo": "a"}}, "that the source lacks"),
        ({"a": 1.0}, {"rename": lambda key: 3}, "must give a path"),
        ({"a": 1.0}, {"rename": "a"}, "rename takes"),
        ({"a": np.float64(5)}, {"strict": False}, "saved as float64"),
        ({"b": 1.0}, {"strict": False}, "none was loaded"),
        ({}, {"strict": False}, "none was loaded"),
    ],
)
def test_refusals(built, source, options, message):
    model = scalars("a", built=built)
    with pytest.raises(TemplateError, match=message):
        model.load(source, **options)
        model()
    assert_close(model.variables, [0] * built)


def in_a_scope():
    with v1.variable_scope(None, "block"):
        return block()


@built_or_not
@pytest.mark.parametrize("part", [in_a_scope, lambda: make_template("block", block)()])
def test_from_two_blocks_to_three(built, part):
    source = {"block/w": 1.0, "block_1/w": 2.0}
    looped = make_template("model", lambda: [part() for _ in range(3)])
    with_head = make_template("model", lambda: [*(part() for _ in range(2)), part()])
    built and (looped(), with_head())
    looped.load(source, strict=False)
    assert_close(looped(), [1, 2, 0])
    with pytest.raises(TemplateError, match=r"numbered in the order.*rename="):
        with_head.load(source, strict=False)
        with_head()
    with_head.load(source, strict=False, rename={"block": "block", "block_1": "block_2"})
    assert_close(with_head(), [1, 0, 2])


def test_origins_are_checked_but_for_what_rename_covers(tmp_path, monkeypatch):
    calls = []
    monkeypatch.setattr(origin_check, "describe", lambda store: {"a/w": 1, "b/w": 2})
    monkeypatch.setattr(origin_check, "check", lambda store, *rest: calls.append(rest))
    saved, model = scalars("a/w", "b/w", built=True), scalars("a/w", "b/w", built=True)
    path = tf.train.Checkpoint(m=saved).write(f"{tmp_path}/state")
    model.load(path, rename={"a": "a"})
    model.load(saved)
    assert calls == [({"b/w": 2}, f"{path!r}, prefix='m'"), ({"a/w": 1, "b/w": 2}, "source")]


@keras.utils.register_keras_serializable("tests")
def dropout_in_training(x, training=False):
    x = keras.layers.Dense(2)(x)
    if training:
        x = keras.layers.Dropout(0.2)(x, training=True)
    return keras.layers.Dropout(0.2)(x, training=training)


@built_or_not
@pytest.mark.parametrize("training", [True, False])
def test_seeds_are_optional(built, training):
    saved, model = template(dropout_in_training), template(dropout_in_training)
    saved(X, training), built and model(X, not training)
    model.load(saved)
    model(X, not training)
    assert_close(model(X), saved(X))


@pytest.mark.skipif(not KERAS_3, reason="Keras 2 keeps no seed in a variable")
def test_seeds_are_optional_in_keras_files(tmp_path):
    model = keras.Sequential([keras.Input([3]), as_layer(template(dropout_in_training))])
    model(X, training=True)
    model.save(tmp_path / "m.keras")
    assert_close(keras.models.load_model(tmp_path / "m.keras")(X), model(X))


@pytest.mark.parametrize(
    "wrap", [tf.function, tf.function(jit_compile=True), template(compile=True)], ids=["function", "xla", "compiled"]
)
@pytest.mark.parametrize("source", [lambda t: t, lambda t: t.named_variables, lambda t: {"a": t.variables[0] * 1}])
def test_a_graph_assigns_on_every_run(wrap, source):
    online, target = scalars("a", built=True), scalars("a", built=True)

    @wrap
    def sync(now):
        if now:
            target.load(source(online))
        return target()

    for value, now, expected in [(1.0, False, 0), (2.0, True, 2), (3.0, True, 3), (4.0, False, 3)]:
        online.variables[0].assign(value)
        assert_close(sync(tf.constant(now)), [expected])


def test_a_graph_swaps_and_slices():
    model = scalars("a", "b", built=True)
    parts = template("m")(lambda: tf.convert_to_tensor(v1.get_variable("w", [3], partitioner=lambda **_: [2])))
    parts(), model.load({"a": 1.0, "b": 2.0})

    @tf.function
    def step(whole):
        model.load(model, rename={"a": "b", "b": "a"})
        parts.load({"w": whole})

    step(tf.range(3.0))
    assert_close([*model(), parts()], [2, 1, np.arange(3)])


def test_what_a_graph_cannot_do_on_every_run(tmp_path):
    built = scalars("a", built=True)
    path = write("npz", built, tmp_path)
    for model, source, message in [
        (scalars("a"), built, "no variables to assign to"),
        (scalars("a"), built.named_variables, "no variables to assign to"),
        (built, path, "only once"),
        (built, {"a": tf.ones(2)}, "another shape"),
    ]:
        with pytest.raises(TemplateError, match=message):
            tf.function(loader(model, source))()


def loader(model, source):
    return lambda: model.load(source) and None


def test_a_file_is_read_one_array_at_a_time(tmp_path):
    model = scalars(*"abcdefgh", built=True, value=np.zeros(250_000, np.float32))
    path = write("npz", model, tmp_path)
    tracemalloc.start()
    model.load(path)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 4_000_000
