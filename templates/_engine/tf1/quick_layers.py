"""Has the TF1 layers of a later eager call take the short way to their weights."""

from typing import Any

from ..._compat.keras import v1_layers
from ..call import LAYER_HOOKS, Call, Mode, Phase, running


def _exists(name: str) -> bool:
    call = running.call
    return call is not None and call.mode is Mode.RECORD and call.scope.prefix + name in call.store.by_name


def _shorten(call: Call, layer: Any) -> None:
    if not (call.is_first or call.graph) and v1_layers.shorten_build(layer, _exists):
        call.at_end(Phase.UNHOOK, v1_layers.restore_build, layer)


LAYER_HOOKS.append(_shorten)
