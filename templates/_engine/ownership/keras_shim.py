"""Templates that are made under `track_tf1_style_variables`, or under another store that keeps variables by name.

Code there runs again on every call, and counts on getting the same variables under the same scope name.
"""

import weakref
from typing import Any

from ..._compat.tf1 import v1_stores
from ..._state.store import Store

_keepers: weakref.WeakKeyDictionary[Store, Any] = weakref.WeakKeyDictionary()  # Until its scope is opened.
_stores: weakref.WeakKeyDictionary[Any, dict[str, Store]] = weakref.WeakKeyDictionary()  # By keeper and scope name.
_earlier: weakref.WeakKeyDictionary[Store, Store] = weakref.WeakKeyDictionary()


def note_made(store: Store) -> None:
    if (keeper := v1_stores.keeping_store()) is not None:
        _keepers[store] = keeper


def keeper_of(store: Store, scope_name: str) -> Any:
    """What a template was made under, if it was. Asked once, as its scope is opened."""
    keeper = _keepers.pop(store, None)
    stores = _stores.setdefault(keeper, {}) if hasattr(type(keeper), "__weakref__") else {}
    if stores.setdefault(scope_name, store) is not store:
        _earlier[store] = stores[scope_name]
    return keeper


def is_pending(store: Store) -> bool:
    return store in _keepers


def earlier_store(store: Store) -> Store | None:
    """The store of the template that had this one's scope in an earlier call of the shim."""
    return _earlier.get(store)
