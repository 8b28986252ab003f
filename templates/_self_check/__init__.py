"""With a TensorFlow or Keras newer than those tested, checks before the first call that our hooks still work."""

import contextlib
import threading
import warnings
from collections.abc import Iterator

import tensorflow as tf

from .._compat import versions
from .._compat.tf import tf_graphs
from .._engine.call import BEFORE_FIRST_CALLS
from .._errors import TemplateError


class Check:
    """One run of the probes. It has a thread of its own, which is outside the caller's trace, tape and scopes."""

    def __init__(self) -> None:
        self._thread = threading.Thread(target=self._run, name="templates self-check")
        self._starting, self._done = threading.Lock(), threading.Event()
        self._broken: dict[str, Exception | None] = {}  # Each probe that failed, with its error if it raised one.

    def require(self) -> None:
        """Waits for the result, and raises if a probe failed."""
        if threading.current_thread() is self._thread:
            return
        with self._starting:
            if self._thread.ident is None:
                self._thread.start()
        self._done.wait()
        if self._broken:
            cause = next(filter(None, self._broken.values()), None)
            raise TemplateError(versions.incompatibility(f"its check failed for {'; '.join(self._broken)}")) from cause

    def _run(self) -> None:
        try:
            from .probes import PROBES

            with _plain_eager_execution():
                for name, probe in PROBES.items():
                    try:
                        if not probe():
                            self._broken[name] = None
                    except Exception as error:
                        self._broken[name] = error
        except Exception as error:
            self._broken["eager execution"] = error
        finally:
            self._done.set()


@contextlib.contextmanager
def _plain_eager_execution() -> Iterator[None]:
    """Sets aside the state that all threads share, and puts it back afterwards."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(warnings.catch_warnings())
        warnings.simplefilter("ignore")
        thread = threading.get_ident()
        tf.get_logger().addFilter(is_anothers := lambda record: record.thread != thread)
        stack.callback(tf.get_logger().removeFilter, is_anothers)
        # Collections and Keras 2's name counters belong to the default graph, also eagerly.
        stack.enter_context(tf.Graph().as_default())
        stack.enter_context(tf_graphs.eager_mode())
        stack.callback(tf.config.run_functions_eagerly, tf.config.functions_run_eagerly())
        tf.config.run_functions_eagerly(False)
        # Keras 2 changes a class's bases as it makes a layer, to suit either eager execution or a v1 graph.
        classes = [tf.keras.layers.Layer]
        for cls in classes:
            classes += cls.__subclasses__()
            stack.callback(_restore_bases, cls, cls.__bases__)
        yield


def _restore_bases(cls: type, bases: tuple[type, ...]) -> None:
    if cls.__bases__ != bases:
        cls.__bases__ = bases


def _check_if_untested() -> None:
    if versions.untested():
        check.require()


check = Check()
BEFORE_FIRST_CALLS.append(_check_if_untested)
