"""An LSTM cell is called under two scopes, once in a `tf.while_loop`, and has one set of weights."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from templates import make_template, wrap_cell

v1 = tf.compat.v1
UNITS, STEPS, BATCH, FEATURES = 256, 50, 32, 10


class Controller:
    """Holds its cell."""

    def __init__(self) -> None:
        self.cell = self.make_cell()
        self.step = make_template("step", self._step)

    def make_cell(self) -> Any:
        return tf.keras.layers.LSTMCell(UNITS)

    def _step(self, x: tf.Tensor, state: list[tf.Tensor]) -> Any:
        return self.cell(x, state)

    def run(self, inputs: tf.Tensor) -> tf.Tensor:
        state = [tf.zeros([BATCH, UNITS])] * 2
        with v1.variable_scope("shape_inference"):
            output_size = self.step(inputs[0], state)[0].shape[-1]

        def body(time: tf.Tensor, _: tf.Tensor, state: list[tf.Tensor]) -> Any:
            output, state = self.step(inputs[time], state)
            return time + 1, output, list(state)

        with v1.variable_scope("sequence_loop"):
            start = (0, tf.zeros([BATCH, output_size]), state)
            return tf.while_loop(lambda time, *_: time < STEPS, body, start, parallel_iterations=32, swap_memory=True)[
                1
            ]


class BuildsItsCellInTheStep(Controller):
    def _step(self, x: tf.Tensor, state: list[tf.Tensor]) -> Any:
        return self.make_cell()(x, state)


class WrapsItsCell(Controller):
    def make_cell(self) -> Any:
        return wrap_cell(super().make_cell())


def gradient_norms(controller: Controller) -> list[tf.Tensor]:
    with tf.GradientTape() as tape:
        output = controller.run(tf.random.normal([STEPS, BATCH, FEATURES]))
    return [tf.norm(gradient) for gradient in tape.gradient(output, controller.step.trainable_variables)]


def in_v1_graph(make: Callable[[], Controller]) -> Any:
    with tf.Graph().as_default(), v1.Session() as session:
        norms = gradient_norms(make())
        session.run(v1.global_variables_initializer())
        return session.run(norms)


for kind in (Controller, BuildsItsCellInTheStep, WrapsItsCell):
    results = {
        "eager": gradient_norms(kind()),
        "tf.function": tf.function(gradient_norms)(kind()),
        "v1 graph": in_v1_graph(kind),
    }
    for mode, norms in results.items():
        print(f"{kind.__name__}, {mode}: {len(norms)} weights, {sum(float(norm) > 0 for norm in norms)} with gradients")
