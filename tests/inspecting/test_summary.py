"""`summary` and `repr`."""

import re

import pytest
import sonnet as snt
import tensorflow as tf
from support import assert_close, keras, v1

from templates import expose, get_variable, scope, template

layers = keras.layers


def test_table_counts_shared_variables_once():
    shared = template("shared")(lambda: get_variable("w", [100, 20]))
    middle = template("middle")(lambda: shared())
    model = template("model")(lambda: (shared(), middle(), tf.Variable(0, False, name="steps")))
    assert repr(model) == "<Template 'model': not built>"
    assert "not built" in model.summary()
    model()
    assert repr(model) == "<Template 'model': built, 2,001 parameters>"
    assert repr(model.summary()).splitlines() == [
        "Template 'model'",
        "path      shape      dtype    trainable   size",
        "--------  ---------  -------  ---------  -----",
        "shared/w  (100, 20)  float32  yes        2,000",
        "steps     ()         int32    no             1",
        "--------  ---------  -------  ---------  -----",
        "2,001 parameters: 2,000 trainable, 1 not; 8,004 bytes",
    ]


def test_names_stay_text_in_a_notebook():
    model = template("<b>")(lambda: tf.Variable(0.0, name="<i>"))
    model()
    page = model.summary()._repr_html_()
    assert "&lt;b&gt;" in page and "&lt;i&gt;</td>" in page
    assert "<b>" not in page and "<i>" not in page


def rows(summary):
    """The cells of each line of the tree, with the path's indent."""
    _, _, rule, *lines = summary.splitlines()
    spans = [found.span() for found in re.finditer("-+", rule)]
    cells = [[line[start:end].rstrip() for start, end in spans] for line in lines[: lines.index(rule)]]
    return [(path, *(cell.strip() for cell in others)) for path, *others in cells]


@pytest.mark.parametrize("compile", [False, True])
def test_tree(compile):
    pretrained, gain = layers.Dense(3, name="pretrained"), tf.Variable(1.0, name="gain")
    pretrained(tf.ones([1, 3]))
    head = template("head", compile=compile)(lambda x: layers.Dense(4)(x))

    @template(compile=compile)
    def model(x, depth):
        x = layers.Dense(4, trainable=False, name="stem")(pretrained(x)) * gain
        for i in range(depth):
            with scope(f"block_{i}"):
                x = layers.ReLU()(snt.Linear(4)(x)) + get_variable("shift", [4])
        return {"y": head(expose(head(x), "middle")), "ids": tf.argmax(x, 1)}

    summary = model.summary(tf.TensorSpec([None, 3]), depth=3)
    four = "float32 (None, 4)"
    assert rows(summary) == [
        ("model", "template", f"y: {four}", "[gain ()]", "108 + [13]", ""),
        ("", "", "ids: int64 (None,)", "", "", ""),
        ("  pretrained", "Dense", "float32 (None, 3)", "[kernel (3, 3)], [bias (3,)]", "[12]", "not owned"),
        ("  stem", "Dense", four, "kernel* (3, 4), bias* (4,)", "16", "frozen"),
        ("  block_0 ... block_2", "", "", "shift (4,)", "72", "3 alike, 24 each"),
        ("    linear", "Linear", four, "w (4, 4), b (4,)", "20", ""),
        ("    re_lu", "ReLU", four, "", "", ""),
        ("  head", "template", four, "", "20", "shared"),
        ("    dense", "Dense", four, "kernel (4, 4), bias (4,)", "20", ""),
        ("  middle", "exposed", four, "", "", ""),
        ("  head", "template", four, "", "", "shared"),
    ]
    assert summary.splitlines()[-3:] == [
        "108 parameters: 92 trainable, 16 not; 432 bytes",
        "* is not trainable",
        "[13] more are not owned: the template uses them, but does not list or save them",
    ]
    assert model.summary(keras.Input([3]), depth=3) == summary
    head.trainable = False
    assert rows(model.summary(tf.ones([1, 3]), 3))[7][-1] == "shared; frozen"


def test_it_runs_nothing_and_keeps_the_latest_losses():
    @template
    def model(x):
        tf.Variable(0, False, name="calls").assign_add(1)
        return layers.ActivityRegularization(l1=1.0)(x)

    model(tf.ones([1, 2]))
    model.summary(tf.zeros([1, 2]))
    assert_close([model.named_variables["calls"], model.losses], [1, 2.0])


def test_only_like_blocks_are_folded():
    @template
    def model(x):
        for units in (2, 2, 2, 3):
            x = layers.ReLU()(layers.Dense(units)(x))
        cell = layers.Dense(3, name="cell")
        for _ in range(5):
            x = cell(x)
        return layers.Dense(3, name="query")(x), layers.Dense(3, name="key")(x)

    assert [(row[0].strip(), *row[-2:]) for row in rows(model.summary(tf.ones([1, 2])))[2:]] == [
        ("dense ... dense_2", "18", "3 alike, 6 each"),
        ("re_lu ... re_lu_2", "", "3 alike"),
        ("dense_3", "9", ""),
        ("re_lu_3", "", ""),
        ("cell", "12", "5 calls; shared"),
        ("query", "12", ""),
        ("key", "12", ""),
    ]


def test_loops_reused_variables_and_what_the_call_does_not_run():
    step, spare = (template(name)(lambda x: x * get_variable("w", [2])) for name in ("step", "spare"))

    @template
    def model(x, all_of_it):
        for _ in range(2):
            with v1.variable_scope("tied", reuse=v1.AUTO_REUSE):
                x += get_variable("b", [2])
        for _ in tf.range(3):
            x = step(x)
        return spare(x) if all_of_it else x

    model(tf.ones(2), True)
    assert rows(model.summary(tf.ones(2), False)) == [
        ("model", "template", "float32 (2,)", "", "6", ""),
        ("  tied", "", "", "b (2,)", "2", "b is shared"),
        ("  step", "template", "float32 (2,)", "w (2,)", "2", "in a loop"),
        ("  spare", "", "", "w (2,)", "2", ""),
    ]


def test_names_in_the_tree_stay_text():
    model = template("model")(lambda x: expose({"<u>": x}, "<i>\n\x1b[0m"))
    summary = model.summary(tf.ones(1))
    assert rows(summary)[1][:3] == ("  <i>\\n\\x1b[0m", "exposed", "<u>: float32 (1,)")
    assert "&lt;i&gt;" in summary._repr_html_() and not re.search("<[iu]>", summary._repr_html_())


def test_random_seeds_are_no_parameters():
    model = template("model")(lambda x: keras.layers.Dropout(0.5)(keras.layers.Dense(2)(x), training=True))
    x = tf.ones([1, 3])
    assert all("8 parameters" in text for text in (model.summary(x), model.summary(), repr(model)))
