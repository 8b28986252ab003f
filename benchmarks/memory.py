"""Whether a process grows while a template is called over and over."""

import gc
from collections.abc import Iterator

import psutil
import tensorflow as tf

from templates import get_variable, make_template, template


def growth_in_bytes(calls: int = 100_000) -> Iterator[tuple[str, int]]:
    def body(x: tf.Tensor) -> tf.Tensor:
        return get_variable("w", [4]) * make_template("inner", lambda: tf.Variable(1.0) * x)()

    x, process = tf.ones(4), psutil.Process()
    for title, model in (("eager", template(body)), ("compiled", template(compile=True)(body))):
        sizes = []
        for count in (calls // 10, calls):
            for _ in range(count):
                model(x)
            gc.collect()
            sizes.append(process.memory_info().rss)
        yield title, sizes[1] - sizes[0]
