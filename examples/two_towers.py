"""Two `tf.Variable`s with one name share nothing. Two calls of one template share everything."""

import tensorflow as tf

from templates import template


@template("tower")
def tower(x: tf.Tensor) -> tf.Tensor:
    w = tf.Variable(lambda: tf.random.normal([x.shape[-1], 4]), name="w")
    return tf.tanh(x @ w)


x = tf.ones([1, 3])
net_a, net_b, independent = tower(x), tower(x), tower.clone()(x)

print("net B has net A's weights:", bool(tf.reduce_all(net_a == net_b)))
print("a clone has them:", bool(tf.reduce_all(net_a == independent)))
