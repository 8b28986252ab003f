"""`tf.Variable(name="var1")` and `get_variable("var1")` are two variables, with two paths."""

import tensorflow as tf

from templates import get_variable, template


@template
def both() -> tuple[tf.Variable, tf.Variable]:
    by_place = tf.Variable(1.0, name="var1")
    by_name = get_variable("var1", initializer=2.0)
    return by_place, by_name


both()
both()
print({path: float(value) for path, value in both.named_variables.items()})
