"""Tells the code and the classes of TensorFlow, Keras and Sonnet from a user's, without importing any of them."""

import sys

KERAS_PACKAGES = ("keras", "tf_keras")
_LAYER_PACKAGES = {"tensorflow", *KERAS_PACKAGES, "sonnet", "tf_slim", "tensorflow_probability"}
_LIBRARIES = sys.stdlib_module_names - {"__main__"} | _LAYER_PACKAGES


def is_placeholder_class(cls: type) -> bool:
    """Whether it is the class of `keras.Input` and of what layers make from one."""
    return any(base.__name__ == "KerasTensor" for base in cls.__mro__)


def is_library(module: object) -> bool:
    """Whether a module is Python's, or that of a library whose layers take the same branches on every call."""
    return str(module).partition(".")[0] in _LIBRARIES


def is_named_by_graph(item: object) -> bool:
    """Whether it is one of Probability's bijectors or distributions, whose name has a graph's number for its scope."""
    return any(base.__module__.startswith("tensorflow_probability") for base in type(item).__mro__) and hasattr(
        item, "parameters"
    )
