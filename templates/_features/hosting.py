"""Makes the host, which is the Keras layer that calls a template, train, list and freeze its variables."""

import dataclasses
import functools
from typing import Any

import tensorflow as tf

from .._compat import keras_layers, keras_state
from .._engine.call import KERAS_PLUGINS, Call, Plugin
from .._state.entries import VariableEntry
from .._state.store import Store


def host_of(call: Call) -> Any:
    """The layer that makes this call itself, and not through another template. None if there is none."""
    return None if call.parent and call.parent.layer is call.layer else call.layer


class Hosted:
    """What a template's hosts have of it."""

    def __init__(self, store: Store) -> None:
        self.has_host = False
        self.hosts_own: set[VariableEntry] = set()  # Variables that a host's own sublayers keep and save.
        self._weights: dict[VariableEntry, keras_layers.Weight | None] = {}  # Hosts share these.

    def give_weights(self, entries: dict[str, VariableEntry], weights_layer: Any, host: Any) -> None:
        self.has_host = True
        own = set(map(id, keras_layers.variables_of(host, without=_WeightsLayer))) if entries else set()
        for path, entry in entries.items():
            if id(entry.value) in own:
                self.hosts_own.add(entry)
            else:
                known = self._weights.get(entry, entry.weight)
                self._weights[entry] = keras_layers.add_weight(weights_layer, entry.value, path, entry.settings, known)


class _Frozen(Plugin):
    """Under a frozen host, layers behave as frozen too: batch normalization keeps its statistics."""

    is_inherited = True

    def layer_called(self, call: Call, layer: Any) -> None:
        if undo := keras_layers.suspend_training(layer):
            call.at_end(undo, first=True)


class _Hosting(Plugin):
    """Gives the host the template's variables after each call."""

    def start(self, call: Call) -> None:
        if call.layer is not None and keras_state.is_in_stateless_call():
            raise call.refuse("Keras's stateless_call cannot replace its variables. Use with_values(...) instead.")
        if (host := host_of(call)) is not None and not host.trainable:
            call.part(_Frozen)

    def returned(self, call: Call, template: Any, result: Any) -> None:
        if (host := host_of(call)) is not None:
            _join(host, template)
        elif call.is_first and keras_layers.is_layer(call.instance):
            _join(call.instance, template)


KERAS_PLUGINS.append(_Hosting)


@dataclasses.dataclass
class _Link:
    """What one host has taken from a template. Keras does not look into an object of this class."""

    store: Store
    taken: set[VariableEntry] = dataclasses.field(default_factory=set)
    additions_seen: int = -1

    def take_new(self) -> dict[str, VariableEntry]:
        self.additions_seen = Store.additions
        new = {path: entry for path, entry in self.store.named().items() if entry not in self.taken}
        self.taken.update(new.values())
        return new


class _WeightsLayer:
    """Marks the layers of `_weights_layer_class`. Threads that race may each get a class from it."""

    link: _Link


def _join(host: Any, template: Any) -> None:
    store: Store = template._store
    with store.lock:
        ours: list[Any] = [layer for layer in keras_layers.sublayers(host) if isinstance(layer, _WeightsLayer)]
        layer = next((layer for layer in ours if layer.link.store is store), None)
        if layer is None or layer.link.additions_seen != Store.additions:
            with keras_state.outside_shape_inference(), tf.init_scope():
                if layer is None:
                    name = f"{keras_layers.valid_name(store.name)}_variables_{len(ours)}".removesuffix("_0")
                    layer = _weights_layer_class(keras_layers.package_of(host))(_Link(store), name)
                    keras_layers.add_sublayer(host, layer, template)
                store.part(Hosted).give_weights(layer.link.take_new(), layer, host)
                if not host.trainable:
                    layer.trainable = False


@functools.cache
def _weights_layer_class(keras: Any) -> Any:
    class TemplateVariables(keras.layers.Layer, _WeightsLayer):
        """A sublayer that has a template's variables as its weights, and is never called."""

        def __init__(self, link: _Link, name: str) -> None:
            super().__init__(name=name)
            self.link = link
            self.built = True

        # The template saves them, and can then load them before it is built.
        def save_own_variables(self, file: Any) -> None:
            pass

        def load_own_variables(self, file: Any) -> None:
            pass

    return TemplateVariables
