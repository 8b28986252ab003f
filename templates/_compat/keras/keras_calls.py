"""What Keras passes to layers behind the arguments' back: the calling layer's `training`, and masks."""

import sys
from typing import Any

from ..tf.tf_graphs import EagerTensor
from . import keras_state


def passed_down() -> tuple[Any, ...]:
    """The values that a layer called here would inherit from the layers that are running."""
    keras_3, keras_2 = keras_state._states(len(sys.modules))
    context = keras_3 and keras_3.get_global_attribute("current_call_ctx")
    values = [pair for pair in vars(context).items() if pair[0] != "entry_layer"] if context else []
    values += [("training", module.call_context().training) for module in keras_2]
    return tuple(part for pair in values if pair[1] is not None for part in pair)


def mask_of(tensor: Any) -> Any:
    # An eager tensor takes 3 us to say that it lacks an attribute.
    return tensor.__dict__.get("_keras_mask") if type(tensor) is EagerTensor else getattr(tensor, "_keras_mask", None)


def with_mask(tensor: Any, mask: Any) -> Any:
    if mask is not None:
        tensor._keras_mask = mask
    return tensor
