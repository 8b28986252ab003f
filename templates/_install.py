"""`install`, the one thing in this package that patches TensorFlow."""

import contextlib
import sys
from types import ModuleType
from typing import Any

from ._compat.tf1.v1_exports import TENSORFLOWS, modules_with
from ._decorators import make_template


def install() -> contextlib.AbstractContextManager[None]:
    """Makes `tf.compat.v1.make_template` this package's, also for the libraries that call it.

    It takes effect at once, in all threads. As a `with` block it puts TensorFlow's back at the end, and the templates
    that were made meanwhile go on working.

    >>> with install():
    ...     scale = tf.compat.v1.make_template("scale", lambda x: x * tf.Variable(2.0, name="w"))
    >>> float(scale(3.0)), list(scale.named_variables)
    (6.0, ['w'])
    """
    return _Installation()


class _Installation:
    """Replaces `make_template` as it is made, and undoes only that as a `with` block ends."""

    def __init__(self) -> None:
        self._known = set(sys.modules)
        self._changed = modules_with(TENSORFLOWS, self._known)
        _put(make_template, self._changed)

    def __enter__(self) -> None:
        pass

    def __exit__(self, *_: object) -> None:
        if self._changed:
            # TensorFlow loads its modules again under other names, and those have copied ours.
            newer = (name for name in set(sys.modules) - self._known if name.startswith("tensorflow."))
            _put(TENSORFLOWS, self._changed + modules_with(make_template, newer))
            self._changed = []


def _put(function: Any, modules: list[ModuleType]) -> None:
    for module in modules:
        setattr(module, "make_template", function)  # noqa: B010
