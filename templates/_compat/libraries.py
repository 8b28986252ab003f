"""Tells the code and the classes of TensorFlow, Keras and Sonnet from a user's, without importing any of them."""

KERAS_PACKAGES = ("keras", "tf_keras")


def is_placeholder_class(cls: type) -> bool:
    """Whether it is the class of `keras.Input` and of what layers make from one."""
    return any(base.__name__ == "KerasTensor" for base in cls.__mro__)
