"""Makes the host, which is the Keras layer that calls a template, train, list and freeze its variables."""

import functools
import weakref
from typing import Any

import tensorflow as tf

from .._compat.keras import keras_hosts, keras_layers, keras_state
from .._engine.call import KERAS_PLUGINS, LAYER_HOOKS, Call, Plugin
from .._engine.checks import backend_refusal
from .._errors import refusal
from .._state.entries import VariableEntry
from .._state.paths import is_seed
from .._state.store import Store
from . import freezing


def host_of(call: Call) -> Any:
    """The layer that makes this call itself, and not through another template. None if there is none."""
    return None if call.parent and call.parent.layer is call.layer else call.layer


class Hosted:
    """What a template's hosts have of it."""

    def __init__(self) -> None:
        self.has_host = False  # Whether one has called it.
        self.supports_jit = True  # Whether all the layers that it has called do.
        self.hosts_own: set[VariableEntry] = set()  # Variables that a host's own sublayers keep and save.
        self._is_frozen_inline = False  # Whether a host has frozen it that its parent makes anew on each call.

    def note_call(self, call: Call, host: Any) -> None:
        """A host that was frozen before it knew of the template passes that on now."""
        is_inline = bool(call.parent and not call.parent.store.is_frozen and not call.parent.is_outside(host))
        if not host.trainable and _link_of(host, call.store) is None:
            freezing.freeze_for(call)
        elif host.trainable and is_inline and self._is_frozen_inline:
            freezing.set_trainable(call.store, True)
        self._is_frozen_inline = is_inline and not host.trainable


class _Wrapped:
    """Keras 3's own variable around one of ours. All hosts share it, or a model would update the variable twice."""

    _last_set: tuple[bool, int] | None = None

    def __init__(self, wrapper: Any) -> None:
        self._wrapper = wrapper

    @staticmethod
    def of(entry: VariableEntry, path: str, host: Any) -> Any:
        if entry.is_kept and entry.weight and entry.weight.wrapper is not None:
            return entry.weight.wrapper
        if "templates_wrapped" not in (own := vars(entry.value)):
            with keras_state.outside_shape_inference():
                own.setdefault("templates_wrapped", _Wrapped(keras_hosts.wrapper_for(host, entry.value, path)))
        return own["templates_wrapped"].updated(entry)

    def updated(self, entry: VariableEntry) -> Any:
        keras_hosts.update_wrapper(self._wrapper, settings := entry.settings)
        # Only after a change, since the user may have set this one weight's flag.
        if self._last_set != (settings.trainable, entry.freezings):
            self._wrapper.trainable, self._last_set = settings.trainable, (settings.trainable, entry.freezings)
        return self._wrapper


class _Hosting(Plugin):
    """Lends the host the template's variables after each call."""

    def start(self, call: Call) -> None:
        if call.layer is not None and keras_state.is_in_stateless_call():
            raise call.refuse(_STATELESS)
        if (host := host_of(call)) is not None:
            call.store.part(Hosted).note_call(call, host)

    def returned(self, call: Call, template: Any, result: Any) -> None:
        host = host_of(call)
        if host is None and call.is_first and keras_layers.is_layer(call.instance):
            host = call.instance
        if host is not None:
            call.store.part(Hosted).has_host = True
            lend(host, template)


def _check_layer(call: Call, layer: Any) -> None:
    """Refuses a layer whose variables no template could see, and notes one that XLA cannot compile."""
    if not getattr(layer, "supports_jit", True):
        call.store.part(Hosted).supports_jit = False
    if not layer.built and keras_state.is_in_stateless_call() and not call.is_outside(layer):
        raise call.refuse(
            f"a {type(layer).__name__} builds under keras.StatelessScope, where it would use fresh random weights "
            "on each call. Call it outside that scope, and use with_values(...) to run with other weights."
        )


_STATELESS = "Keras's stateless_call and StatelessScope cannot replace its variables. Use with_values(...) instead."
KERAS_PLUGINS.append(_Hosting)
LAYER_HOOKS.append(_check_layer)


class _Link:
    """What one host has of a template. Keras does not look into an object of this class."""

    def __init__(self, store: Store, host: Any) -> None:
        self.store, self._host = store, weakref.ref(host)
        self._is_keras_3 = keras_layers.is_keras_3(host)
        self._is_lent: dict[VariableEntry, bool] = {}

    def _entries(self) -> dict[str, VariableEntry]:
        named = self.store.named()
        if new := {path: entry for path, entry in named.items() if entry not in self._is_lent}:
            own = set(map(id, keras_layers.variables_of(self._host(), without=keras_hosts.LiveWeights)))
            self.store.part(Hosted).hosts_own |= {entry for entry in new.values() if id(entry.value) in own}
            self._is_lent |= {e: id(e.value) not in own and self._can_lend(path, e) for path, e in new.items()}
        return {path: entry for path, entry in named.items() if self._is_lent[entry]}

    def _can_lend(self, path: str, entry: VariableEntry) -> bool:
        """The template saves all of its variables itself, so Keras needs only those that it trains or counts."""
        if not self._is_keras_3 or keras_hosts.can_wrap(entry.value):
            return True
        if entry.value.trainable and entry.value.dtype.is_floating:
            raise refusal(
                self.store.name,
                f"Keras cannot train {path!r} (from {entry.where}), since its shape {entry.value.shape} is not fully "
                "known. Give it a fixed shape, or pass trainable=False.",
            )
        return False

    def weights(self, trainable: bool) -> list[Any]:
        entries = self._entries()
        if not self._is_keras_3:
            return [entry.value for entry in entries.values() if entry.settings.trainable == trainable]
        # In Keras 3 a frozen weight keeps its place in the order, and has a flag of its own.
        wanted = ((path, entry) for path, entry in entries.items() if entry.value.trainable == trainable)
        return [_Wrapped.of(entry, path, self._host()) for path, entry in wanted if not is_seed(path)]

    def seeds(self) -> list[Any]:
        """Keras 3 has random state among a layer's variables, but not among its weights."""
        entries = self._entries() if self._is_keras_3 else {}
        return [_Wrapped.of(entry, path, self._host()) for path, entry in entries.items() if is_seed(path)]

    def penalties(self) -> list[tuple[Any, tf.Variable]]:
        pairs = [(entry.settings.regularizer, entry.value) for entry in self._entries().values()]
        return [(regularizer, variable) for regularizer, variable in pairs if regularizer]

    def supports_jit(self) -> bool | None:
        """None while the template has not shown its layers."""
        return all(store.part(Hosted).supports_jit for store in self.store.tree()) if self.store.built else None

    def is_trainable(self) -> bool:
        return not self.store.is_frozen

    def set_trainable(self, trainable: bool) -> None:
        freezing.set_trainable(self.store, trainable)

    def frozen_parts(self) -> frozenset[Any]:
        return freezing.frozen_parts(self.store)

    def freeze_only(self, parts: frozenset[Any]) -> None:
        freezing.freeze_only(self.store, parts)


def _links_of(host: Any) -> list[Any]:
    return [layer.link for layer in keras_layers.sublayers(host) if isinstance(layer, keras_hosts.LiveWeights)]


def _link_of(host: Any, store: Store) -> _Link | None:
    return next((link for link in _links_of(host) if link.store is store), None)


def lend(host: Any, template: Any) -> None:
    """Gives a host the sublayer that has the template's variables, unless it has that."""
    store: Store = template._store
    with store.lock:
        if _link_of(host, store) is None:
            if backend := keras_layers.other_backend_of(host):
                raise backend_refusal(store.name, backend)
            name = f"{keras_layers.valid_name(store.name)}_variables_{len(_links_of(host))}".removesuffix("_0")
            with keras_state.outside_shape_inference(), tf.init_scope():
                layer = _weights_layer_class(keras_layers.package_of(host))(_Link(store, host), name)
            keras_hosts.add_sublayer(host, layer, template)


@functools.cache
def _weights_layer_class(keras: Any) -> Any:
    class TemplateVariables(keras_hosts.LiveWeights, keras.layers.Layer):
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
