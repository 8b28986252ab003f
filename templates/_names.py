"""Answers `get_variable` inside a template, by TF1's graph-mode rules in every mode (rule 2)."""

from __future__ import annotations

import copy
import functools
import sys
import weakref
from types import FrameType
from typing import TYPE_CHECKING, Any

import tensorflow as tf

from . import _keras, _tf
from ._call import Call
from ._creation import create_scratch
from ._owners import owners_in
from ._places import follow, has_marks, user_sites
from ._store import Entry, Store
from ._variables import check_fits, make, shape_and_dtype

if TYPE_CHECKING:
    from ._scopes import Scope

_COMPARABLE_SHAPES = (list, tuple, tf.TensorShape, int, type(None))


class Names:
    """The full names in use: a v1 graph's own table, or one for a template and those under it."""

    def __init__(self, graph: tf.Graph | None) -> None:
        self.graph = graph
        self.variables: Any = weakref.WeakValueDictionary()
        self.partitioned: Any = {}
        if graph:
            table = _tf.graph_variables()
            self.variables, self.partitioned = table._vars, table._partitioned_vars
        self.claims: weakref.WeakValueDictionary[str, Store] = weakref.WeakValueDictionary()
        self.next_numbers: dict[str, int] = {}

    def release(self, scope_name: str) -> None:
        self.claims.pop(scope_name, None)
        self.next_numbers.clear()


def replay(
    call: Call, scope: Scope, name: str, shape: Any, dtype: Any, initializer: Any, reuse: Any, frame: FrameType
) -> Any:
    """The variable, if the same request has been checked before; otherwise None."""
    entry = call.store.by_name.get(name := f"{scope.prefix}{name}")
    asked = (type(shape), shape, scope._dtype if dtype is None else dtype, type(initializer))
    if entry is None or entry.asked != asked or scope._custom_getter or call.is_scratching:
        return None
    if name in call.counts or has_marks(frame, call.frame):
        _count_name(call, name, reuse or scope._reuse, frame)
    call.counts[name] = 1
    return entry.value if call.values is None else call.substitute(entry.value)


def _count_name(call: Call, name: str, reuse: Any, frame: FrameType) -> None:
    """Notes a use of a name, and refuses a second one without reuse."""
    if has_marks(frame, call.frame):
        sites, _, marks = follow(frame, call.frame)
        call.passes(name, call.repetitions(marks, sites))
        call.note_functions(filter(None, [call.store.by_name.get(name)]), marks)
        call.check_marks(marks, repr(name), frame, is_reused=bool(reuse))
    if not reuse and call.counts.get(name):
        entry = call.store.by_name[name]
        if any(site.in_tensor_loop for site in user_sites(frame, call.frame)):
            raise call.refuse_converted_loop(repr(entry.path), frame)
        raise call.refuse(
            f"variable {entry.path or name!r} already exists: it was made at {entry.where}, and {call.where(frame)} "
            "asks for it again in the same call. Give it another name or scope, or share it under "
            "variable_scope(..., reuse=tf.compat.v1.AUTO_REUSE)."
        )
    call.counts[name] = 1


class NamedRequests(_tf.VariableStore):
    """Leaves defaults, getters and partitions to TensorFlow, and answers for each single variable."""

    def __init__(self, call: Call, scope: Scope, asked: Any, reuse: Any) -> None:
        super().__init__()
        self._partitioned_vars = dict(scope.names.partitioned)
        self._call, self._scope, self._asked = call, scope, asked
        self._reuse = reuse or scope._reuse

    def get_variable(self, name: str, *args: Any, **options: Any) -> Any:
        if name in self._partitioned_vars and options.get("partitioner") is None and self._reuse:
            return self._get_partitioned_variable(name, shape=options.get("shape"), dtype=options.get("dtype"))
        return super().get_variable(name, *args, **options)

    def _get_partitioned_variable(self, name: str, partitioner: Any = None, **options: Any) -> Any:
        self._asked, self._reuse = None, options.pop("reuse", None) or self._reuse
        is_new = name not in self._partitioned_vars
        whole = super()._get_partitioned_variable(
            name, partitioner, reuse=tf.compat.v1.AUTO_REUSE if is_new or partitioner else True, **options
        )
        parts = list(whole)
        if is_new:
            self._call.store.published.add_name(parts[0], self._scope.names.partitioned, name, whole)
        else:
            for index, part in enumerate(parts):
                self._get_single_variable(f"{name}/part_{index}", part.shape, part.dtype.base_dtype)
        return whole

    def _get_single_variable(
        self, name: str, shape: Any = None, dtype: Any = None, reuse: Any = None, **options: Any
    ) -> Any:
        call, store, frame = self._call, self._call.store, sys._getframe(1)
        reuse = self._reuse if reuse in (None, False) or options.get("partition_info") else reuse
        initializer = options.get("initializer")
        is_constant = not (initializer is None or callable(initializer) or isinstance(initializer, str))
        wanted = shape_and_dtype(initializer, None, None) if is_constant else (shape, dtype)
        options.update(name=name, shape=shape, dtype=dtype)
        if call.is_scratching:
            return _construct(lambda _, **settings: create_scratch(settings), options)

        entry = store.by_name.get(name)
        layer = self._outside_layer(frame) if entry is None or entry.keeper else None
        if entry and entry.keeper and layer is not None and layer is not entry.keeper() and reuse is not True:
            # A second layer from outside, with the first one's name.
            return _construct(functools.partial(make, call, Entry(None, call.where(frame)), shape), options)
        _count_name(call, name, reuse, frame)
        if entry is None:
            with store.lock:
                entry = store.by_name.get(name) or self._record(reuse, layer, options, frame)
        check_fits(call, entry, *wanted, frame)
        if entry.regularizer and options.get("regularizer"):
            # A pickle may have lost it.
            entry.regularizer = _resolve("regularizers", options["regularizer"])
        if not (is_constant or entry.keeper):
            self._remember_as_checked(entry, shape)
        return entry.value if call.values is None else call.substitute(entry.value)

    def _remember_as_checked(self, entry: Entry, shape: Any) -> None:
        """Lets `replay` answer this request from now on, if it reached here as the user made it."""
        if self._asked and self._asked[0] in _COMPARABLE_SHAPES and self._scope._custom_getter is None:
            kind, asked_shape, *others = self._asked
            if shape is None or tf.TensorShape(asked_shape) == shape:
                entry.asked = (kind, copy.copy(asked_shape), *others)

    def _outside_layer(self, frame: FrameType) -> Any:
        """The `tf.compat.v1.layers` object from outside that is asking, if one is."""
        call = self._call
        owners = owners_in(follow(frame, call.frame)[1], call.instance) if call.frame else []
        if owners and _keras.kind_of(type(owners[-1])) and call.factory_made is None:
            return owners[-1] if call.is_outside(owners[-1]) else None
        return None

    def _record(self, reuse: Any, layer: Any, options: dict[str, Any], frame: FrameType) -> Entry:
        call, store, table, name = self._call, self._call.store, self._scope.names.variables, options["name"]
        path = name.removeprefix(store.scope.prefix)
        entry = Entry(table.get(name), call.where(frame), is_kept=layer is not None or call.factory_made is not None)
        if entry.value is not None:
            if not reuse:
                raise call.refuse(
                    f"variable {name!r}, asked for at {entry.where}, already exists outside this template. Give the "
                    "template another name, or share the variable under variable_scope(..., reuse=True)."
                )
            is_childs = any(entry.value is other.value for child in store.children for _, other in child.variables())
            entry.path = "" if is_childs or not name.startswith(store.scope.prefix) else store.paths.take(path)
        elif reuse is True:
            raise call.refuse(
                f"variable {path!r}, asked for with reuse=True at {entry.where}, does not exist. "
                "Make it first, or use reuse=tf.compat.v1.AUTO_REUSE."
            )
        else:
            if options.get("trainable") is not False and not entry.is_kept:
                call.check_new(repr(path), entry.where, is_named=True)
            entry.path = store.take_path(path)
            if info := options.get("partition_info"):
                entry.part_of = (list(info.full_shape), list(info.var_offset))
            entry.keeper = None if layer is None else weakref.ref(layer)
            entry.regularizer = _resolve("regularizers", options.get("regularizer"))
            entry.maker = call
            _construct(functools.partial(self._make, entry, options), options)
            if has_marks(frame, call.frame):
                call.note_functions([entry], follow(frame, call.frame)[2])
            entry.maker = None
        if entry.path:
            store.add(entry)
        store.by_name[name] = entry
        return entry

    def _make(self, entry: Entry, options: dict[str, Any], next_creator: _tf.Creator, **settings: Any) -> Any:
        store, name = self._call.store, options["name"]
        if store.graph is None:
            settings.update(caching_device=None, use_resource=True)
        variable = make(self._call, entry, options["shape"], next_creator, **settings)
        store.published.add_name(variable, self._scope.names.variables, name, variable)
        store.published.add_variable(variable, options.get("collections"), eagerly_too=True)
        if entry.regularizer:
            store.published.add_loss(variable, name, entry.regularizer)
        return variable


def _resolve(family: str, given: Any) -> Any:
    return getattr(tf.keras, family).get(given) if isinstance(given, str) else given


def _construct(creator: _tf.Creator, options: dict[str, Any]) -> Any:
    """Has TensorFlow turn `get_variable`'s arguments into those of a variable, for `creator`."""
    options = {**options, "regularizer": None, "constraint": _resolve("constraints", options.get("constraint"))}
    options["initializer"] = _resolve("initializers", options.get("initializer"))
    others = [pair for pair in _tf.creators_of(_tf.default_graph()) if pair[0] != _tf.OUR_PRIORITY]
    with _tf.creators([*others, (_tf.OUR_PRIORITY, creator)]):
        return _tf.VariableStore()._get_single_variable(reuse=False, **options)
