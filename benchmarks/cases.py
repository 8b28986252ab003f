"""The rows that time one feature each."""

import collections
import tempfile
from collections.abc import Callable
from typing import Any

import numpy as np
import sonnet as snt
import tensorflow as tf
import tf_keras
from tf_keras.src.legacy_tf_layers.variable_scope_shim import track_tf1_style_variables

from templates import as_layer, get_variable, make_template, once, template, wrap_cell

from .compiled_cases import lstm
from .rows import THEIRS, Cases, Peer, on
from .timing import Work

v1, keras = tf.compat.v1, tf.keras
X = tf.ones([8, 32])
ZEROS = tf.zeros_initializer()
CASES = Cases()
case = CASES.add


def by_name(get: Callable[..., Any], count: int) -> Work:
    names = [f"w{index}" for index in range(count)]

    def body() -> None:
        for name in names:
            get(name, [2], initializer=ZEROS)

    return body


def their_template(count: int) -> Work:
    return v1.make_template("theirs", by_name(v1.get_variable, count))


@case("{:,} `v1.get_variable`", 2, 200, 20_000)
def _(count: int) -> list[Any]:
    ours = make_template("ours", by_name(v1.get_variable, count))
    return [ours, Peer(THEIRS, their_template(count), "2x" if count == 2 else "2.5x")]


@case("200 `templates.get_variable`")
def _() -> list[Any]:
    return [make_template("ours", by_name(get_variable, 200)), Peer(THEIRS, their_template(200), "8x")]


@case("200 replayed `tf.Variable`")
def _() -> list[Any]:
    def body() -> None:
        for _ in range(200):
            tf.Variable(lambda: tf.zeros([2]))

    return [template(body), Peer(THEIRS, their_template(200), "2x")]


@case("{:,} `variable_scope`s with a variable each", 10, 200)
def _(count: int) -> list[Any]:
    def body() -> None:
        for _ in range(count):
            with v1.variable_scope(None, default_name="layer"):
                v1.get_variable("w", [2])

    return [make_template("ours", body), Peer(THEIRS, v1.make_template("theirs", body))]


def family(make: Callable[..., Any], count: int) -> Work:
    children = [make(f"child{index}", by_name(v1.get_variable, 1)) for index in range(count)]
    return make("parent", lambda: [child() for child in children])


@case("a parent of 200 children")
def _() -> list[Any]:
    return [family(make_template, 200), Peer(THEIRS, family(v1.make_template, 200), "15x")]


@case("a parent of 2,000 children")
def _() -> list[Any]:
    parents = [family(make_template, 200) for _ in range(10)]
    return [family(make_template, 2000), Peer("ten of 200", lambda: [parent() for parent in parents], "1x")]


@case("a parent that makes 20 children on each call")
def _() -> list[Any]:
    def parent(make: Callable[..., Any]) -> Work:
        return make("parent", lambda: [make("child", by_name(v1.get_variable, 1))() for _ in range(20)])

    return [parent(make_template), Peer(THEIRS, parent(v1.make_template))]


def dense(x: tf.Tensor, get: Callable[..., Any] = get_variable) -> tf.Tensor:
    return tf.matmul(x, get("w", [32, 32])) + get("b", [32])


def ready_dense() -> Callable[[tf.Tensor], tf.Tensor]:
    w, b = tf.Variable(tf.ones([32, 32])), tf.Variable(tf.ones([32]))
    return lambda x: tf.matmul(x, w) + b


@case("small dense layer")
def _() -> list[Any]:
    class Shim(tf_keras.layers.Layer):
        @track_tf1_style_variables
        def call(self, x: tf.Tensor) -> tf.Tensor:
            return dense(x, v1.get_variable)

    return [
        on(template(dense), X),
        Peer("a closure", on(ready_dense(), X), "0.87x"),
        Peer("Sonnet", on(snt.Linear(32), X), "0.87x"),
        Peer(THEIRS, on(v1.make_template("theirs", dense, get=v1.get_variable), X)),
        Peer("`track_tf1_style_variables`", on(Shim(), X)),
    ]


@case("the same as a method")
def _() -> list[Any]:
    class Model:
        @template
        def forward(self, x: tf.Tensor) -> tf.Tensor:
            return dense(x)

    model, theirs = Model(), v1.make_template("theirs", dense, get=v1.get_variable)
    return [lambda: model.forward(X), Peer(THEIRS, on(theirs, X))]


@case("the same with its gradients")
def _() -> list[Any]:
    def gradients(model: Callable[..., Any]) -> Any:
        with tf.GradientTape() as tape:
            y = model(X)
        return tape.gradient(y, tape.watched_variables())

    return [on(gradients, template(dense)), Peer("a closure", on(gradients, ready_dense()))]


def at_depth(depth: int, work: Work) -> object:
    return at_depth(depth - 1, work) if depth else work()


@case("20 `v1.get_variable`, called from 200 frames deep")
def _() -> list[Any]:
    ours = make_template("ours", by_name(v1.get_variable, 20))
    return [on(at_depth, 200, ours), Peer(THEIRS, on(at_depth, 200, their_template(20)))]


@case("20 `v1.get_variable`, 20 frames inside the template")
def _() -> list[Any]:
    body = on(at_depth, 20, by_name(v1.get_variable, 20))
    return [make_template("ours", body), Peer(THEIRS, v1.make_template("theirs", body))]


@case("a Keras layer from `once`")
def _() -> list[Any]:
    ours = template("ours")(lambda x: once(lambda: keras.layers.Dense(32))(x))
    return [on(ours, X), Peer("the layer", on(keras.layers.Dense(32), X), "0.91x")]


@case("an inline Keras layer")
def _() -> list[Any]:
    ours = template("ours")(lambda x: keras.layers.Dense(32)(x))
    return [
        on(ours, X),
        Peer("a new layer", lambda: keras.layers.Dense(32)(X)),
        Peer("a built layer", on(keras.layers.Dense(32), X)),
    ]


@case("an inline Keras layer beside a million items")
def _() -> list[Any]:
    class Agent:
        def __init__(self, size: int) -> None:
            self.replay = collections.deque([index] for index in range(size))

        @template
        def value(self, x: tf.Tensor) -> tf.Tensor:
            self.layer = keras.layers.Dense(32)
            return self.layer(x)

    return [on(Agent(10**6).value, X), Peer("the same beside none", on(Agent(0).value, X), "1x")]


@case("`as_layer` of the dense layer")
def _() -> list[Any]:
    return [on(as_layer(template(dense)), X), Peer("`keras.layers.Dense`", on(keras.layers.Dense(32), X))]


@case("`wrap_cell` of a Keras GRU cell")
def _() -> list[Any]:
    return [on(wrap_cell(keras.layers.GRUCell(32)), X, [X]), Peer("the cell", on(keras.layers.GRUCell(32), X, [X]))]


def ten_layers(x: tf.Tensor) -> tf.Tensor:
    for _ in range(10):
        x = keras.layers.Dense(32)(x)
    return x


for mode, is_compiled in {"eager, with Sonnet imported": False, "`compile=True`": True}.items():

    @case(f"`with_outputs` of ten inline Keras layers, {mode}")
    def _(is_compiled: bool = is_compiled) -> list[Any]:
        model = template(compile=is_compiled)(ten_layers)
        return [on(model.with_outputs(), X), Peer("a plain call", on(model, X))]


class HandWritten(tf.Module):
    def __init__(self) -> None:
        super().__init__()
        self.weights = {"w": tf.Variable(tf.random.normal([64, 128], stddev=0.1)), "b": tf.Variable(tf.zeros(128))}

    def __call__(self, x: tf.Tensor, state: Any) -> Any:
        return lstm(x, state, lambda name, _: self.weights[name])


@case("traced training step through a 50-step RNN loop")
def _() -> list[Any]:
    def trainer(cell: Any) -> Work:
        @tf.function
        def step() -> None:
            with tf.GradientTape() as tape:
                _, (y, _) = tf.while_loop(lambda i, _: i < 50, lambda i, state: (i + 1, cell(X, state)), (0, (X, X)))
            for variable, gradient in zip(cell.trainable_variables, tape.gradient(y, cell.trainable_variables)):
                variable.assign_sub(1e-6 * gradient)

        return step

    return [trainer(template(lstm)), Peer("a `tf.Module`", trainer(HandWritten()), "1x")]


def first_call(make: Callable[..., Any], count: int, in_trace: bool) -> None:
    model = make("model", by_name(v1.get_variable, count))
    if in_trace:
        tf.function(lambda: model()).get_concrete_function()
    else:
        model()


for mode, in_trace in (("eager", False), ("traced", True)):

    @case(f"first call, {mode}, 1,000 variables")
    def _(in_trace: bool = in_trace) -> list[Any]:
        theirs = on(first_call, v1.make_template, 1000, in_trace)
        return [on(first_call, make_template, 1000, in_trace), Peer(THEIRS, theirs, "1x")]


@case("first call, traced, 10,000 variables")
def _() -> list[Any]:
    ten = Peer("ten of 1,000", lambda: [first_call(make_template, 1000, True) for _ in range(10)], "1x")
    return [on(first_call, make_template, 10_000, True), ten]


@case("`load` of 200 arrays")
def _() -> list[Any]:
    ours, theirs = make_template("ours", by_name(get_variable, 200)), their_template(200)
    ours(), theirs()
    arrays = {path: np.ones(2, np.float32) for path in ours.named_variables}
    pairs = list(zip(theirs.variables, arrays.values()))  # type: ignore[attr-defined]
    return [
        on(ours.load, arrays),
        Peer("a loop of `assign`", lambda: [variable.assign(array) for variable, array in pairs]),
    ]


@case("checkpoint of 200 variables, written and read")
def _() -> list[Any]:
    def round_trip(model: Work) -> Work:
        model()
        checkpoint, folder = tf.train.Checkpoint(model=model), tempfile.TemporaryDirectory()
        return lambda: checkpoint.read(checkpoint.write(f"{folder.name}/state"))

    return [
        round_trip(make_template("ours", by_name(v1.get_variable, 200))),
        Peer(THEIRS, round_trip(their_template(200))),
    ]
