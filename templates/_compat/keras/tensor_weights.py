"""Lets a Keras 2 layer take a tensor for a weight where `add_weight` insists on a variable."""

from types import FrameType
from typing import Any

import tensorflow as tf


def for_add_weight(add_weight: FrameType, value: Any, variable: tf.Variable) -> Any:
    """It reads the name of a regularized weight, and under mixed precision it wraps the weight."""
    layer, regularizer = add_weight.f_locals["self"], add_weight.f_locals["regularizer"]
    return value if regularizer is None and layer.compute_dtype == layer.dtype else as_variable(value, variable)


def is_for_a_tf1_cell(methods: list[FrameType]) -> bool:
    """Such a cell reads whether each variable of the cells in it is trainable."""
    return any(method.f_code.co_name == "_rnn_get_variable" for method in methods)


def as_variable(value: Any, replaced: tf.Variable) -> Any:
    return value if isinstance(value, tf.Variable) else _TensorWeight(value, replaced)


class _TensorWeight(tf.Variable):
    """Looks like a variable and reads as a tensor, to which gradients flow."""

    def __init__(self, tensor: tf.Tensor, replaced: tf.Variable) -> None:
        self._tensor, self._replaced = tensor, replaced

    name = property(lambda self: self._replaced.name)
    dtype = property(lambda self: self._tensor.dtype)
    shape = property(lambda self: self._replaced.shape)
    trainable = property(lambda self: self._replaced.trainable)
    graph = property(lambda self: self._replaced.graph)

    def __repr__(self) -> str:
        return f"<the tensor in place of {self.name!r}>"

    def value(self) -> tf.Tensor:
        return self._tensor

    read_value = value

    def sparse_read(self, indices: Any, name: str | None = None) -> tf.Tensor:
        return tf.gather(self._tensor, indices, name=name)

    def gather_nd(self, indices: Any, name: str | None = None) -> tf.Tensor:
        return tf.gather_nd(self._tensor, indices, name=name)


tf.register_tensor_conversion_function(
    _TensorWeight, lambda weight, dtype=None, **_: tf.convert_to_tensor(weight.value(), dtype)
)
