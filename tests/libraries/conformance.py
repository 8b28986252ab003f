"""Compares a library's object in a template with the same object on its own."""

import dataclasses
from collections.abc import Callable

import numpy as np
import pytest
import tensorflow as tf
from support import assert_close, eagerly, traced

from templates import once, template

forms = pytest.mark.parametrize("form", ["inline", "once"])


@dataclasses.dataclass
class Case:
    make: Callable
    use: Callable  # Takes the object and whether to train, and gives tensors.
    is_random: bool = False  # Whether it draws also when it does not train.

    def as_template(self, form):
        def net(training):
            return self.use(once(self.make, "kept") if form == "once" else self.make(), training)

        return template(net)


def floats(*shape):
    return tf.constant(np.random.default_rng(shape).uniform(0.1, 0.9, shape), tf.float32)


def fill(variables, seed_of):
    for index, variable in enumerate(variables):
        shape = tuple(variable.shape)
        values = np.random.default_rng(seed_of(index, shape)).uniform(0.05, 0.4, shape)
        variable.assign(values.astype(tf.as_dtype(variable.dtype).as_numpy_dtype))


def step(run, variables):
    """One step of gradient descent. Gives the loss."""
    with tf.GradientTape() as tape:
        outputs = [tf.cast(output, tf.float32) for output in tf.nest.flatten(run(False))]
        loss = tf.add_n([tf.reduce_mean(tf.sin(output)) for output in outputs])
    for variable, gradient in zip(variables, tape.gradient(loss, list(variables)) if variables else ()):
        if gradient is not None:
            variable.assign_sub(0.1 * tf.convert_to_tensor(gradient))
    return loss


def draws_anew(run):
    later = (tf.nest.flatten(run(True))[0].numpy() for _ in range(40))
    first = next(later)
    return any(first.shape != other.shape or not np.allclose(first, other, atol=1e-3) for other in later)


def check(case, form, folder):
    plain = case.make()
    case.use(plain, False), case.use(plain, True)
    for first, then in [(eagerly, traced), (traced, eagerly)]:
        net = case.as_template(form)
        first(net)(True)
        variables = list(map(id, net.variables))
        then(net)(True)
        assert list(map(id, net.variables)) == variables
        shapes = [sorted(tuple(variable.shape) for variable in each.trainable_variables) for each in (net, plain)]
        assert shapes[0] == shapes[1]
    if plain.trainable_variables and not case.is_random:
        _check_values(case, form, folder)
    elif draws_anew(lambda training: case.use(plain, training)):
        assert draws_anew(net) and draws_anew(tf.function(net))
    else:
        assert_close(net(False), case.use(plain, False), 1e-3)


def _check_values(case, form, folder):
    plain, net = case.make(), case.as_template(form)
    case.use(plain, False), net(False)
    for each in (plain, net):  # The two list their variables in different orders.
        fill(each.trainable_variables, lambda _, shape: (1, *shape))
    for mode in (eagerly, traced):
        expected = step(lambda training: case.use(plain, training), plain.trainable_variables)
        assert_close(mode(step)(net, net.trainable_variables), expected, 1e-3)
    assert_close(net(False), case.use(plain, False), 1e-3)

    fill(net.trainable_variables, lambda index, _: index)
    net(True)
    path = tf.train.Checkpoint(net=net).write(str(folder / "state"))
    fresh = case.as_template(form)
    tf.train.Checkpoint(net=fresh).read(path).expect_partial()
    assert_close(traced(fresh)(False), net(False), 1e-3)
