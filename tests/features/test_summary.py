"""`summary` and `repr`."""

import tensorflow as tf

from templates import get_variable, template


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
