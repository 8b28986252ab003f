"""The short way to set a variable eagerly."""

from typing import Any

import tensorflow as tf
from tensorflow.python.ops.resource_variable_ops import ResourceVariable

from .tf_graphs import EagerTensor


def assign_checked(variable: tf.Variable, value: Any) -> None:
    """For a value that is known to fit. Checking that again is most of the cost of `assign`."""
    if type(variable) is ResourceVariable and type(value) is EagerTensor:
        tf.raw_ops.AssignVariableOp(resource=variable.handle, value=value)
    else:
        type(variable).assign(variable, value)
