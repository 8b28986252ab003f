"""`AUTO_REUSE` gives a new variable on each eager call. In a template it gives the same one."""

import tensorflow as tf

from templates import template


def weight() -> tf.Variable:
    with tf.compat.v1.variable_scope("layer", reuse=tf.compat.v1.AUTO_REUSE):
        return tf.compat.v1.get_variable("w", [3])


shared_weight = template(weight)

print("plain function shares:", weight() is weight())
print("template shares:", shared_weight() is shared_weight())
