"""With a TensorFlow or Keras newer than those tested, checks before the first call that our hooks still work."""

import contextlib
import sys
import tempfile
import threading
from collections.abc import Iterator

import tensorflow as tf

from ._compat import upstream_names, versions
from ._compat.tf import tf_graphs
from ._decorators import template
from ._engine.call import BEFORE_FIRST_CALLS
from ._errors import TemplateError

# The package's own frames are not call sites. Under this name, the frames of this module count as a user's.
sys.modules["templates_self_check"] = sys.modules[__name__]
__name__ = "templates_self_check"


def _one() -> tf.Tensor:
    return tf.Variable(1.0) + 0.0


def loop() -> bool:
    model = template(lambda: tf.while_loop(lambda x: x < 4.0, lambda x: [x + _one() + _one()], [0.0]))
    model(), model()
    return len(model.variables) == 2


def restore() -> bool:
    saved, restored = template(_one), template(_one)
    saved(), saved.variables[0].assign(5.0)
    with tempfile.TemporaryDirectory() as folder:
        tf.train.Checkpoint(model=restored).read(tf.train.Checkpoint(model=saved).write(f"{folder}/saved"))
        return float(restored()) == 5


def keras_weights() -> bool:
    if tf.keras.backend.backend() != "tensorflow":
        return True
    options = {"use_bias": False, "kernel_initializer": "ones", "dtype": "float32"}
    model = template(lambda: tf.keras.layers.Dense(1, **options)(tf.ones([1, 1])))
    model(), model.named_variables["dense/kernel"].assign([[5.0]])
    return float(model()[0, 0]) == 5


PROGRAMS = {"a loop": loop, "a restore": restore, "Keras's weights": keras_weights}


class Check:
    """One run of the check. It has a thread of its own, which is outside the caller's trace, tape and scopes."""

    def __init__(self) -> None:
        self._thread, self._lock = threading.Thread(target=self._run), threading.Lock()
        self._broken: dict[str, Exception | None] = {}  # What failed, with its error if it raised one.

    def require(self) -> None:
        """Waits for the result, and raises if the check failed."""
        if threading.current_thread() is self._thread or not versions.untested():
            return
        with self._lock:
            if self._thread.ident is None:
                self._thread.start()
        self._thread.join()
        if self._broken:
            cause = next(filter(None, self._broken.values()), None)
            raise TemplateError(versions.incompatibility(f"its check failed for {'; '.join(self._broken)}")) from cause

    def _run(self) -> None:
        self._broken = dict.fromkeys(upstream_names.missing())
        for name, program in PROGRAMS.items():
            try:
                with _plain_eager_execution():
                    self._broken |= {} if program() else {name: None}
            except Exception as error:
                self._broken[name] = error


@contextlib.contextmanager
def _plain_eager_execution() -> Iterator[None]:
    """Collections and Keras 2's name counters belong to the default graph, also eagerly."""
    # Keras 2 changes a class's bases as it makes a layer, to suit either eager execution or a v1 graph.
    bases = tf.keras.layers.Dense.__bases__
    try:
        with tf.Graph().as_default(), tf_graphs.eager_mode():
            yield
    finally:
        tf.keras.layers.Dense.__bases__ = bases


check = Check()
BEFORE_FIRST_CALLS.append(lambda: check.require())
