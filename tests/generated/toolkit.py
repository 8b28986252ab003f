"""What every generated program imports. It is one module so that AutoGraph converts it only once."""

import functools
import typing
import zlib

import sonnet as snt
import tensorflow as tf

from templates import get_variable, scratch

v1 = tf.compat.v1
unconverted = tf.autograph.experimental.do_not_convert

PRIME = 997
STRINGS = ("a", "b", "c")
FLOATS = (0.5, 1.5, 2.5)


class Flags(typing.NamedTuple):
    """The Python arguments of a call, `p` in a program."""

    on: tuple  # Three bools, for branches and for turns of loops.
    order: tuple  # STRINGS, in any order.
    stop: int  # 1, 2 or 3.
    key: str  # For caches.
    number: float
    fail: bool = False
    layer: object = None
    template: object = None


class Failure(Exception):
    """The program's own error."""


@unconverted
def number(tag):
    """The initial value of the variable with this tag. It does not depend on what was made before."""
    return float(zlib.crc32(repr(tag).encode()) % (PRIME - 2) + 2)


@unconverted
def start(tag):
    return lambda *_, **__: tf.constant([[number(tag)]])


@unconverted
def name(tag):
    return "n" + "".join(f"x{part}" for part in tag)


@unconverted
def mix(x):
    """Keeps values small and whole, so that float32 holds them exactly."""
    return x % PRIME + 1


@unconverted
def slot(turn):
    """0, 1 or 2."""
    return STRINGS.index(turn) if isinstance(turn, str) else int(turn)


@unconverted
def table(p):
    return {key: FLOATS[slot(key)] for key in p.order}


@unconverted
def arm(t):
    return tf.reduce_sum(tf.cast(t[:2], tf.int32))


def dense(tag, name=None):
    return tf.keras.layers.Dense(1, use_bias=False, kernel_initializer=start(tag), name=name)


def linear(tag):
    return snt.Linear(1, with_bias=False, w_init=start(tag))


def scale(x, tag):
    return x * tf.Variable(start(tag))


def shared(name):
    with v1.variable_scope("shared", reuse=v1.AUTO_REUSE):
        return get_variable(name, [1, 1], initializer=start(name))


def block(tag):
    with v1.variable_scope(None, default_name="block"):
        return get_variable("w", [1, 1], initializer=start(tag))


class Net(tf.Module):
    """Makes one variable, in a method whose name might look special."""

    def __init__(self, *request):
        super().__init__()
        if request:
            self.value = _weight_or_count(*request)

    def build(self, *request):
        return _weight_or_count(*request)

    def _call(self, *request):
        return _weight_or_count(*request)


def _weight_or_count(tag, counts):
    variable = tf.Variable(start(tag), trainable=not counts)
    return variable.assign_add([[1.0]]) if counts else variable


# Temporaries. Each gives `x` back, if its variable is fresh.


def copied(x):
    return tf.Variable(x) + 0


def sliced(x):
    target = tf.Variable(tf.zeros([1, 1]))
    target[0].assign(target[0] + x[0])
    return target + 0


def scattered(x):
    return tf.Variable(tf.zeros([1, 1])).scatter_nd_add([[0]], x) + 0


def rewritten(x):
    return tf.Variable(x, name="copy").assign_add(x) - x


def measured(x):
    return tf.keras.metrics.Sum()(x) + 0


def afresh(temporary, x):
    with scratch():
        return temporary(x)


def logged(function):
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        return function(*args, **kwargs)

    return wrapper


def cached(cache, key, make):
    if key not in cache:
        cache[key] = make(key)
    return cache[key]


class Holder:
    """Has the latest layer that it was shown, beside unrelated data."""

    def __init__(self, size):
        self.data, self.parts = [([index], [index]) for index in range(size)], {"encoder": {"log": []}}

    def keep(self, layer):
        self.parts["encoder"]["layer"] = layer
        return layer
