"""One variable for each name, also for a name that a `tf.function` first sees on a later trace.

Without the template, the second name fails: "tried to create variables on non-first call".
"""

import numpy as np
import tensorflow as tf

from templates import template


@template(allow_new=True)
def variable(array: np.ndarray, name: str) -> tf.Variable:
    return tf.Variable(array, name=name)


@tf.function
def increment(name: str) -> tf.Tensor:
    return variable(np.zeros(2, np.float32), name).assign_add([1.0, 1.0])


for name in ("a", "b", "a"):
    increment(name)

for name, value in variable.named_variables.items():
    print(name, isinstance(value, tf.Variable), value.numpy())
