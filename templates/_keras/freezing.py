"""`Template.trainable`, and what a frozen layer means for weights that outlive it."""

import functools
import sys
import weakref
from collections.abc import Hashable, Iterable, Sequence
from typing import Any

import tensorflow as tf

from .._children import Inner
from .._compat.keras import keras_hosts, keras_layers, v1_layers
from .._engine.call import LAYER_HOOKS, Call, Phase, Plugin, running
from .._errors import refusal
from .._state.entries import VariableEntry
from .._state.paths import is_seed
from .._state.store import Store
from .._state.tf1_collections import withhold


def set_trainable(store: Store, trainable: bool) -> None:
    """As on a Keras layer, this overwrites the flag of everything under the template."""
    family = store.tree()
    reached = weakref.WeakSet(family)
    for member in family:
        set_own_flag(member, trainable)
        member.part(_Frozen, member).note_reached(reached)
        for plugin in member.plugins:
            if isinstance(plugin, _Pending):
                member.detach(plugin)
    for layer in _layers(family):
        layer.trainable = trainable
    if trainable:
        for member in family:
            member.published.put_back()
    else:
        withhold([member.published for member in family])


def set_by_user(store: Store, function: Any, trainable: bool) -> None:
    """A cell or layer that a parent makes on each call has its weights in that parent, beyond the child's flag."""
    if (
        store.is_inner
        and store.part(Inner, store.name).is_a_layer
        and all(is_seed(path) for path, _ in store.variables())
    ):
        if running.call and keras_layers.is_layer(function):
            function.trainable = trainable
        elif not trainable:
            raise _weights_are_the_parents(store)
    set_trainable(store, trainable)


def _weights_are_the_parents(store: Store) -> Exception:
    return refusal(
        store.name,
        "its parent makes its cell or layer on each call, and so has the weights. To freeze them, keep this template "
        "with once, as in once(lambda: wrap_cell(GRUCell(4), 'cell')).",
    )


def set_own_flag(store: Store, trainable: bool) -> None:
    store.set_frozen(not trainable)
    (store.detach if trainable else store.attach)(store.part(_Frozen, store))


def _kept_layers(store: Store) -> list[Any]:
    """The Keras layers that keep some of the template's own variables."""
    keepers = [entry.keeper() for entry in store.members.copy().values() if entry.keeper]
    return [layer for entry in store.objects for layer in entry.layers] + list(filter(keras_layers.is_layer, keepers))


def frozen_parts(store: Store) -> frozenset[Any]:
    """The stores and layers under a template that are frozen."""
    family = store.tree()
    return frozenset(
        [*(m for m in family if m.is_frozen), *(layer for layer in _layers(family) if not layer.trainable)]
    )


def freeze_only(store: Store, parts: frozenset[Any]) -> None:
    """Puts back what `frozen_parts` gave."""
    for member in (family := store.tree()):
        set_own_flag(member, member not in parts)
    for layer in _layers(family):
        layer.trainable = layer not in parts


def _layers(family: Iterable[Store]) -> list[Any]:
    return _with_sublayers([layer for member in family for layer in _kept_layers(member)])


def _with_sublayers(outer: Sequence[Any]) -> list[Any]:
    """Each layer comes before those in it."""
    for layer in (layers := list(outer)):
        inner = filter(keras_layers.is_layer, keras_layers.sublayers(layer))
        layers += [part for part in inner if not isinstance(part, keras_hosts.LiveWeights)]
    return layers


def describe(store: Store) -> dict[str, Any]:
    """For a Keras configuration: the frozen templates, and the flags of the layers in each `once` object."""
    stores = store.tree()
    flags = {
        folder + entry.path: [layer.trainable for layer in _with_sublayers(entry.layers)]
        for member, folder in stores.items()
        for entry in member.objects
    }
    frozen = [folder[:-1] for member, folder in stores.items() if member.is_frozen]
    return {"frozen": frozen, "trainable_layers": flags}


def apply(store: Store, described: dict[str, Any]) -> None:
    """Gives a template that has not been called what `describe` gave for another."""
    frozen, flags = described.get("frozen", []), described.get("trainable_layers", {})
    if "" in frozen:
        set_own_flag(store, False)
    if frozen or flags:
        store.attach(_Pending(store, frozen, flags))


class _Frozen(Plugin):
    """In a frozen template, layers behave as frozen: batch normalization keeps its statistics."""

    is_inherited = True

    def __init__(self, store: Store) -> None:
        self._store = weakref.ref(store)
        self._reached: weakref.WeakSet[Store] = weakref.WeakSet([store])  # These have had their flag set.
        self._objects = len(store.objects)  # So have this many of its `once` objects.

    def note_reached(self, stores: weakref.WeakSet[Store]) -> None:
        self._reached = stores
        self._objects = len(store.objects) if (store := self._store()) else 0

    def start(self, call: Call) -> None:
        if call.store not in self._reached and call.parent and call.parent.store is self._store():
            self._reached.add(call.store)
            set_trainable(call.store, False)

    def hand_out(self, call: Call, entry: VariableEntry, value: Any) -> Any:
        is_statistic = entry.path.endswith("moving_mean") and call.store is self._store()
        if is_statistic and v1_layers.is_slim_updating_statistics(sys._getframe()):
            raise call.refuse(
                f"it is frozen, but slim's batch_norm at {entry.where} would update {entry.path!r}. "
                "Pass is_training=False to it while the template is frozen."
            )
        return value

    def layer_called(self, call: Call, layer: Any) -> None:
        def suspend() -> None:
            if undo := keras_layers.suspend_training(layer):
                call.at_end(Phase.UNHOOK, undo)

        # A layer that is frozen while it builds makes variables that can never be trained.
        if call.store is self._store() and (undo := keras_hosts.when_built(layer, suspend)):
            call.at_end(Phase.UNHOOK, undo)

    def succeeded(self, call: Call) -> None:
        if call.store is self._store():
            withhold([call.store.published])
            new, self._objects = call.store.objects[self._objects :], len(call.store.objects)
            for layer in (layer for entry in new for layer in entry.layers):
                layer.trainable = False


class _Pending(Plugin):
    """Sets the flag of each child and `once` layer as the first call reaches it."""

    is_inherited = True

    def __init__(self, store: Store, frozen: list[str], flags: dict[str, list[bool]]) -> None:
        self._frozen, self._flags, self._folders = frozen, dict(flags), weakref.WeakKeyDictionary({store: ""})

    def start(self, call: Call) -> None:
        if call.store not in self._folders and call.parent:
            folder = call.parent.store.children[id(call.store)].folder_under(self._folders[call.parent.store])
            self._folders[call.store] = folder
            set_own_flag(call.store, folder[:-1] not in self._frozen)

    def layer_called(self, call: Call, layer: Any) -> None:
        self._give_flags(call, is_last=False)

    def _give_flags(self, call: Call, is_last: bool) -> None:
        for entry in call.store.objects if self._flags else ():
            if (path := self._folders[call.store] + entry.path) not in self._flags:
                continue
            # A layer may make its sublayers as it builds.
            if is_last or all(layer.built for layer in entry.layers):
                for layer, flag in zip(_with_sublayers(entry.layers), self._flags.pop(path), strict=False):
                    layer.trainable = flag

    def succeeded(self, call: Call) -> None:
        self._give_flags(call, is_last=True)

    def returned(self, call: Call, template: Any, result: Any) -> None:
        call.store.detach(self)


def freeze_for(call: Call) -> None:
    """Freezes a template whose call has begun."""
    set_trainable(call.store, False)
    call.attach(call.store.part(_Frozen, call.store))


def _heed_flag(call: Call, layer: Any) -> None:
    if call.graph and keras_layers.has_statistics(layer) and call.is_outside(layer):
        for each in (call, *call.ancestors()):
            each.store.part(_GraphKey).watch(layer)
    if not (layer.trainable or call.store.is_frozen or call.is_outside(layer)):
        call.part(_TrainedWeights).shield(call, layer)


LAYER_HOOKS.append(_heed_flag)


class _TrainedWeights:
    """A weight stays trainable if any call has had it so. A call that freezes its layer gives it no gradient."""

    _ids: set[int] | None = None

    def shield(self, call: Call, layer: Any) -> None:
        if self._ids is None:
            entries = call.store.members.copy().values()
            self._ids = {id(entry.value) for entry in entries if isinstance(entry, VariableEntry) and entry.is_trained}
        if self._ids:
            keras_hosts.when_built(layer, functools.partial(self._shield_built, call, layer))

    def _shield_built(self, call: Call, layer: Any) -> None:
        """A fused RNN reads its cell's weights without calling the cell."""
        for part in _with_sublayers([layer]):
            if not (part.trainable or call.is_outside(part)):
                keras_hosts.replace_weights(part, self._without_gradient)

    def _without_gradient(self, variable: Any) -> Any:
        if id(variable) not in (self._ids or ()):
            return variable
        value = tf.stop_gradient(variable)
        value.assign = variable.assign  # The function may give the layer's weight a starting value.
        return value


class _GraphKey:
    """What a graph of the template depends on, besides its arguments."""

    def __init__(self) -> None:
        self._changes_seen = -1
        self._fixed: Hashable = None
        self._layers: list[weakref.ref[Any]] = []  # Those from outside whose statistics stop when they are frozen.

    def watch(self, layer: Any) -> None:
        if all(known() is not layer for known in self._layers):
            self._layers = [*self._layers, weakref.ref(layer)]

    def of(self, store: Store) -> Hashable:
        if self._changes_seen != Store.changes:
            self._changes_seen = Store.changes
            self._fixed = tuple((m.number, m.is_frozen, m.revision) for m in store.tree() if m.is_frozen or m.revision)
        if not self._layers:
            return self._fixed
        return self._fixed, *[getattr(layer(), "trainable", None) for layer in self._layers]


def graph_key(store: Store) -> Hashable:
    """Changes when the template, a child or a layer is frozen or unfrozen, or when a `once` layer changes weights."""
    return store.part(_GraphKey).of(store)
