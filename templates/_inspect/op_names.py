"""Names the ops of a layer after its path, in place of the name that Keras has counted up."""

from typing import Any

from .._compat.keras import keras_state
from .._compat.tf import tf_graphs
from .._engine.call import LAYER_HOOKS, Call
from .enclosures import situation_of
from .layer_paths import Blocks, template_in


def _name_ops(call: Call, layer: Any) -> None:
    """An eager first call has no ops to name, but shows which layer has which path."""
    is_traced = not tf_graphs.executing_eagerly()
    if not (is_traced or call.is_first):
        return
    entry, template = keras_state.LayerEntry(), template_in(layer)
    name = template._store.name if template else keras_state.label(layer)[0]
    if entry.is_call and (situation := situation_of(call, entry.frame)):
        blocks = call.part(Blocks).running(call, situation)
        if not situation.enclosure and blocks and blocks[-1].owner is layer:
            name = blocks[-1].path.removeprefix(f"{blocks[-2].path}/" if blocks[1:] else call.scope.folder)
    # In a v1 graph, a variable's name in checkpoints comes from that of the ops around it.
    if is_traced and not call.store.graph and (name := tf_graphs.op_name(name).strip("/")):
        entry.name_ops(name)


LAYER_HOOKS.append(_name_ops)
