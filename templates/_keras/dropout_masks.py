"""Gives a Keras cell new dropout masks for each sequence. It keeps them until told, and only Keras's RNN tells it."""

import weakref
from typing import Any

import tensorflow as tf

from .._compat.bytecode import first_argument
from .._compat.keras import keras_layers, keras_rnns, keras_state
from .._engine.call import LAYER_HOOKS, Call
from .._frames.stack import follow

_last_states: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()  # What each cell last returned.


def _renew(call: Call, cell: Any) -> None:
    """A step goes on with a sequence if it gets the state that the step before it returned."""
    if not (keras_rnns.keeps_dropout_masks(cell) and (entry := keras_state.LayerEntry()).is_call):
        return
    around = map(first_argument, follow(entry.frame, None).methods)
    if any(keras_layers.is_layer(layer) and hasattr(layer, "return_sequences") for layer in around):
        return
    last = (reference := _last_states.get(cell)) and reference()
    if last is None or not any(tensor is last for tensor in tf.nest.flatten(entry.arguments)):
        cell.reset_dropout_mask()
        cell.reset_recurrent_dropout_mask()
    entry.on_exit(lambda output: _last_states.update({cell: output and weakref.ref(tf.nest.flatten(output[1])[0])}))


LAYER_HOOKS.append(_renew)
