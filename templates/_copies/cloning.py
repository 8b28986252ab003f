"""`Template.clone`: what becomes of the templates and layers that the function captures."""

from __future__ import annotations

import weakref
from typing import Any

from .._compat.tf import tf_tracing
from .._engine.call import Call
from .._engine.ownership import caches
from .._engine.ownership.children import store_for
from .._errors import refusal
from .._state.store import Store
from .captures import Captures, layers_with_weights
from .stand_ins import StandIns, stand_ins_of

# A clone and all its stand-ins, by the stores of their originals.
_Twins = weakref.WeakKeyDictionary[Store, Any]


def clone(template: Any, share: bool | None) -> Any:
    store: Store = template._store
    if not (share is None or isinstance(share, bool)):
        raise refusal(store.name, f"share must be True or False; got {share!r}.")
    twin = fresh_twin(template, template.func)
    if isinstance(earlier := stand_ins_of(twin._store), Cloned):
        # A clone that is made inside a template gets its store back, and has this call's function.
        earlier.follow(template.func, store, twin)
    elif not twin._store.built:
        plugin = Cloned(template.func, share, stand_ins_of(store), weakref.WeakKeyDictionary({store: twin}))
        plugin.refuse_known_sharing(store)
        plugin.own.add(twin._store)
        twin._store.attach(plugin)
    return twin


def fresh_twin(template: Any, function: Any) -> Any:
    """An unbuilt template with the same options. Inside a template it goes by its place."""
    store: Store = template._store
    fresh = store_for(Store(store.name, store.allow_new, store.custom_getter))
    return template._like(tf_tracing.with_own_traces(function), fresh)


class Cloned(StandIns):
    """Gives a clone unbuilt twins of the templates that it captures, as it first calls them.

    Without `share` it does so too, and refuses if one turns out to have variables. So a refusal builds no original.
    """

    noun = "clone"
    or_share = ", or share it with clone(share=True)."

    def __init__(self, function: Any, share: bool | None, earlier: StandIns | None, twins: _Twins) -> None:
        super().__init__(function)
        self._share, self.shares = share, bool(share)
        self._earlier = earlier  # The original's own stand-ins, if it is a copy or a clone itself.
        self._twins = twins

    def follow(self, function: Any, original: Store, twin: Any) -> None:
        """Goes on with a new function, whose closure may have other objects."""
        self._twins[original] = twin
        if function != self.function:
            self.function, self.captures = function, Captures(function)
            for store, template in self.captures.templates.items():
                if store is not original and store in self._twins:
                    self._twins[store] = template._like(template.func, self._twins[store]._store)

    def replacement(self, original: Any) -> Any:
        """The twin of what the original would call."""
        called = self._earlier.replacement(original) if self._earlier else original
        if called._store in self.own or (self.shares and called._store not in self._twins):
            return called
        if (twin := self._twins.get(called._store)) is None:
            twin = self._twins.setdefault(called._store, unbuilt_stand_in(called))
            plugin = self
            if theirs := stand_ins_of(called._store):
                plugin = Cloned(called.func, self._share, theirs, self._twins)
                plugin.own = self.own
            twin._store.attach(plugin)
            self.own.add(twin._store)
        return twin

    def own_function(self, function: Any, call: Call) -> Any:
        """With `share=True` it shares the original's traces."""
        if self.shares:
            return self._earlier and self._earlier.own_function(function, call)
        return super().own_function(function, call)

    def refuse_known_sharing(self, original: Store) -> None:
        """Refuses at once what the original's own calls have shown. The clone's calls show the rest."""
        if self.shares:
            return
        self._refuse_caches(original)
        for store in original.tree():
            keepers = [entry.keeper() for entry in store.members.copy().values() if entry.keeper]
            for layer in (*keepers, *layers_with_weights([entry.value for entry in store.objects])):
                if id(layer) in self.captures.layers:
                    raise refusal(original.name, self.shared_layer(layer))
        children = [child for child in list(original.tree())[1:] if not child.is_inner and any(child.variables())]
        if self._share is None and children:
            called = self.captures.templates.values()
            captured = {(self._earlier.replacement(item) if self._earlier else item)._store for item in called}
            if shared := [child for child in children if child in captured]:
                raise refusal(original.name, _undecided(shared[0].name))

    def _refuse_caches(self, store: Store) -> None:
        for entry, cached in caches.cached_in(store):
            if cached in self.captures:
                raise caches.sharing_refusal(store, entry, "clone")

    def succeeded(self, call: Call) -> None:
        """Without `share`, refuses if a captured template has turned out to have variables."""
        if call.is_first and not (self.shares or call.parent) and any(caches.cached_in(call.store)):
            self.captures = Captures(self.function)
            self._refuse_caches(call.store)
        if self._share is None and not (call.parent and self in call.parent.plugins):
            for twin in list(self._twins.values()):
                if twin._store is not call.store and any(twin._store.variables()):
                    raise call.refuse(_undecided(twin.name))
        super().succeeded(call)


def unbuilt_stand_in(template: Any) -> Any:
    """A twin that belongs to no running call. It keeps `unique_name_`, since that is a part of its paths."""
    store: Store = template._store
    fresh = Store(store.name, store.allow_new, store.custom_getter, store.unique_name)
    return template._like(tf_tracing.with_own_traces(template.func), fresh)


def _undecided(child: str) -> str:
    return (
        f"a clone would share the variables of the template {child!r}, which its function captures. Write "
        f"clone(share=False) to give the clone its own {child!r}, or clone(share=True) to share it."
    )
