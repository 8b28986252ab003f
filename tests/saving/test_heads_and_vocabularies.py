"""What a template holds besides the variables in use reaches the next file too."""

import copy
import re

import pytest
import tensorflow as tf
from support import KERAS_3, TF_VERSION, assert_close, both_modes, keras, v1

from templates import TemplateError, as_layer, get_variable, make_template, once, template

WORDS = tf.constant([["a"], ["c"]])
needs_keras_files = pytest.mark.skipif(TF_VERSION < (2, 13), reason="Keras before 2.13 has no .keras format")


def restore(new, old, folder):
    path = tf.train.Checkpoint(m=old).write(str(folder / f"state{len(list(folder.iterdir()))}"))
    return tf.train.Checkpoint(m=new).read(path)


def heads_of_variables():
    return template("net", allow_new=True)(lambda task: tf.Variable(0.0, name=task))


def heads_of_inner_templates():
    return template("net", allow_new=True)(lambda task: make_template(task, lambda: get_variable("w", []))())


def heads_of_captured_templates():
    heads = {task: template(task)(lambda: tf.Variable(0.0)) for task in "ab"}
    return template("net")(lambda task: heads[task]())


@pytest.mark.parametrize("make", [heads_of_variables, heads_of_inner_templates, heads_of_captured_templates])
def test_an_idle_head_survives_any_number_of_restores(tmp_path, make):
    model = make()
    model("a").assign(3.0), model("b").assign(7.0)
    for round in range(3):
        status = restore(later := make(), model, tmp_path).expect_partial()
        model = later
        assert float(model("a")) == 3
        if round:
            status.assert_consumed()
    assert float(model("b")) == 7
    status.assert_consumed()


@pytest.mark.parametrize("make", [heads_of_variables, heads_of_captured_templates])
def test_what_cannot_take_an_idle_head_along_is_refused(tmp_path, make):
    saved, restored, loaded, dropped = make(), make(), make(), make()
    saved("a"), saved("b").assign(7.0)
    path = tf.train.Checkpoint(m=saved).write(str(tmp_path / "both"))
    tf.train.Checkpoint(m=restored).read(path).expect_partial()
    loaded.load(path), dropped.load(path, rename={"b": None})
    restored("a"), loaded("a"), dropped("a")
    restore(make(), dropped, tmp_path).expect_partial()
    for lose in (
        lambda: copy.deepcopy(restored),
        lambda: make().load(restored),
        lambda: restore(make(), loaded, tmp_path),
    ):
        with pytest.raises(TemplateError, match="waiting for a call that uses them"):
            lose()
    loaded("b"), restored("b")
    restore(again := make(), loaded, tmp_path).expect_partial()
    assert float(again("b")) == float(copy.deepcopy(restored)("b")) == 7


def heads_by_name():
    return template("net", allow_new=True)(lambda task: get_variable(task, []))


def captured_heads_by_name():
    heads = {task: template(task)(lambda: get_variable("w", [])) for task in "ab"}
    return template("net")(lambda task: heads[task]())


@pytest.mark.parametrize("make", [heads_by_name, heads_of_inner_templates, captured_heads_by_name])
@pytest.mark.parametrize("scope", ["net", "training"])
def test_an_idle_head_of_a_tf1_checkpoint_is_told_from_optimizer_slots(tmp_path, make, scope):
    with tf.Graph().as_default(), v1.Session() as session:
        saved = make()
        heads = [saved("a"), saved("b")]
        with v1.variable_scope(scope, auxiliary_name_scope=False):
            step = v1.train.AdamOptimizer(1.0).minimize(-heads[1] * heads[0], v1.train.get_or_create_global_step())
            tf.train.ExponentialMovingAverage(0.9).apply(heads)
        session.run(v1.global_variables_initializer())
        session.run(step)
        session.run(heads[1].assign(7.0))
        path = v1.train.Saver().save(session, str(tmp_path / "old"))
    loaded = make()
    loaded.load(path)
    loaded("a")
    with pytest.raises(TemplateError, match="waiting for a call that uses them") as refused:
        restore(make(), loaded, tmp_path)
    assert not re.search("Adam|Moving|power|step", str(refused.value))
    loaded("b")
    restore(again := make(), loaded, tmp_path).expect_partial()
    assert float(again("b")) == 7


corpus = []


def adapted():
    layer = keras.layers.StringLookup()
    # Keras 2 refuses to adapt while a function is traced.
    (layer.adapt if KERAS_3 else layer.set_vocabulary)(list(corpus))
    return layer


@keras.utils.register_keras_serializable("tests")
def word_ids(x):
    return make_template("inner", lambda: once(adapted, "words")(x))()


@both_modes
@pytest.mark.parametrize("built", [True, False])
def test_an_adapted_vocabulary_in_a_checkpoint(tmp_path, mode, built):
    saved, model = template(word_ids), template(word_ids)
    corpus[:] = "abc"
    expected = saved(WORDS)
    corpus[:] = "azyx"
    if built:
        model(WORDS)
    status = restore(model, saved, tmp_path)
    assert_close(mode(model)(WORDS), expected)
    status.assert_consumed()


def test_a_vocabulary_that_cannot_be_replaced_is_refused(tmp_path):
    model = template(lambda x: word_ids(x) + tf.Variable(0, dtype=tf.int64, name="v"))
    saved = model.clone()
    corpus[:] = "abc"
    saved(WORDS)
    corpus[:] = "azyx"
    (traced := tf.function(model))(WORDS)
    path = tf.train.Checkpoint(m=saved).write(str(tmp_path / "words"))
    for source in (path, saved):
        with pytest.raises(TemplateError, match="other vocabularies"):
            model.load(source)
    with pytest.raises(TemplateError, match="Restore before the first call"):
        tf.train.Checkpoint(m=model).read(path)
    assert_close(traced(WORDS), model(WORDS))


@needs_keras_files
def test_an_adapted_vocabulary_in_a_keras_file(tmp_path):
    corpus[:] = "abc"
    model = keras.Sequential([keras.Input([1], dtype="string"), as_layer(template(word_ids))])
    model.save(tmp_path / "m.keras")
    corpus[:] = "azyx"
    assert_close(keras.models.load_model(tmp_path / "m.keras")(WORDS), model(WORDS))


tables = []


@keras.utils.register_keras_serializable("tests")
def memory(x):
    tables.append(once(lambda: tf.lookup.experimental.MutableHashTable(tf.string, tf.float32, -1.0), "table"))
    return tf.reshape(tables[-1].lookup(x), [-1, 1])


@needs_keras_files
def test_a_mutable_table_in_a_keras_file(tmp_path):
    model = keras.Sequential([keras.Input([1], dtype="string"), as_layer(template(memory))])
    tables[-1].insert(["c"], [7.0])
    model.save(tmp_path / "m.keras")
    assert_close(keras.models.load_model(tmp_path / "m.keras")(WORDS), tf.constant([[-1.0], [7.0]]))


@pytest.fixture
def saver_file(tmp_path):
    """A TF1 checkpoint, and the name of its scope. Eager scopes are numbered if their name has been used."""
    name = tmp_path.name.replace("-", "_")
    with tf.Graph().as_default(), v1.Session() as session:
        v1.get_variable(f"{name}/w", initializer=7.0), v1.get_variable(f"{name}/inner/w", initializer=2.0)
        session.run(v1.global_variables_initializer())
        return v1.train.Saver().save(session, str(tmp_path / "old")), name


@both_modes
def test_a_saver_file_before_the_first_call(saver_file, mode):
    path, name = saver_file
    model = make_template(name, lambda: get_variable("w", []) * make_template("inner", get_variable)("w", []))
    status = tf.train.Checkpoint(m=model).restore(path)
    assert float(mode(model)()) == 14
    status.assert_existing_objects_matched()


def test_a_saver_file_of_another_shape(saver_file):
    path, name = saver_file
    model = make_template(name, lambda: get_variable("w", [2]))
    tf.train.Checkpoint(m=model).restore(path)
    with pytest.raises(TemplateError, match=r"saved as float32 \(\)"):
        model()


@pytest.mark.skipif(not KERAS_3, reason="Keras 2 keeps no seed state")
@pytest.mark.parametrize("built", [True, False])
@pytest.mark.parametrize("saved_training", [True, False])
def test_seed_state_is_optional_in_a_checkpoint(tmp_path, saved_training, built):
    def body(x, training):
        if training:
            x = keras.layers.Dropout(0.5)(x, training=True)
        return keras.layers.Dense(2)(keras.layers.Dropout(0.5)(x, training=False))

    saved, model, x = template(body), template(body), tf.ones([1, 2])
    saved(x, saved_training)
    if built:
        model(x, not saved_training)
    status = restore(model, saved, tmp_path)
    model(x, not saved_training)
    status.assert_consumed()
    assert_close(model(x, False), saved(x, False))


def test_a_load_takes_the_place_of_a_refused_restore(tmp_path):
    saved, model = (template("m")(lambda size=size: get_variable("w", [size])) for size in (2, 3))
    saved()
    restore(model, saved, tmp_path).expect_partial()
    with pytest.raises(TemplateError, match="was saved as"):
        model()
    model.load({"w": tf.ones(3)})
    assert_close(model(), tf.ones(3))


def training_step(is_net_built):
    net = template("net")(lambda x: keras.layers.Dense(1, kernel_initializer="ones")(x))

    @template
    def step(x):
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(net(x) ** 2)
        weights = net.trainable_variables
        once(lambda: keras.optimizers.Adam(0.3), "adam").apply_gradients(zip(tape.gradient(loss, weights), weights))
        return loss

    if is_net_built:
        net.build(tf.ones([1, 2]))
    return step


@pytest.mark.parametrize("was_built", [False, True])
@pytest.mark.parametrize("is_step_built", [False, True])
@pytest.mark.parametrize("by_load", [False, True])
def test_slots_resume_wherever_the_net_was_first_called(tmp_path, was_built, is_step_built, by_load):
    saved, resumed, x = training_step(was_built), training_step(not was_built), tf.ones([1, 2])
    saved(x), saved(x)
    if is_step_built:
        resumed(x)
    status = resumed.load(saved) if by_load else restore(resumed, saved, tmp_path)
    assert_close([resumed(x) for _ in range(3)], [saved(x) for _ in range(3)])
    assert not status.missing if by_load else status.assert_consumed()


def test_an_optimizer_is_not_copied_without_its_state():
    step, x = training_step(False), tf.ones([1, 2])
    step(x), step(x)
    with pytest.raises(TemplateError, match=r"Adam would lose its state.*clone\(share=False\)"):
        copy.deepcopy(step)
    twin = step.clone(share=False)
    twin.load(step)
    assert_close([twin(x) for _ in range(3)], [step(x) for _ in range(3)])


@pytest.mark.parametrize("is_built", [False, True])
def test_a_tf1_optimizer_from_once_resumes(tmp_path, is_built):
    def step():
        w = get_variable("w", initializer=1.0)
        once(lambda: v1.train.AdamOptimizer(0.3), "adam").apply_gradients([(w * w, w)])
        return w + 0

    saved, resumed = template(step), template(step)
    saved(), saved()
    if is_built:
        resumed()
    status = restore(resumed, saved, tmp_path)
    assert_close([resumed() for _ in range(3)], [saved() for _ in range(3)])
    status.assert_consumed()
