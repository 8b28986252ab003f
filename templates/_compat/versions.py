"""Which releases of TensorFlow and Keras have been tested."""

import contextlib
import re
import sys
from collections.abc import Iterator

import tensorflow as tf

NEWEST_TESTED = {"TensorFlow": (2, 22), "Keras": (3, 16)}


def untested() -> str:
    """Names the installed releases that are newer than those tested. Empty if there are none."""
    installed = {"TensorFlow": tf.__version__, "Keras": getattr(sys.modules.get("keras"), "__version__", "0.0")}
    return " and ".join(
        f"{name} {installed[name]} (the newest tested is {major}.{minor})"
        for name, (major, minor) in NEWEST_TESTED.items()
        if tuple(map(int, re.findall(r"\d+", installed[name])[:2])) > (major, minor)
    )


def incompatibility(what_broke: str) -> str:
    return (
        f"templates does not work with {untested()}: {what_broke}. Upgrade tf-templates, or install the tested version."
    )


@contextlib.contextmanager
def explaining_moved_names() -> Iterator[None]:
    try:
        yield
    except (ImportError, AttributeError) as error:
        if not untested():
            raise
        raise ImportError(incompatibility(str(error))) from error
