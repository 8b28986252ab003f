"""`Template.with_values`: calls a template with other values in place of its variables."""

import contextlib
import gc
import sys
from collections.abc import Iterator, Mapping
from typing import Any

import tensorflow as tf

from .._compat.keras import tensor_weights
from .._compat.roles import Role
from .._engine.call import Call, Plugin
from .._engine.checks import repeated_by
from .._engine.first_values.writes import Writes
from .._errors import listing, refusal
from .._frames.heap_walk import Reach
from .._frames.stack import follow
from .._state.entries import VariableEntry, spec_of
from .._state.store import HasStore, Store


class Values(Plugin):
    """Hands out the given values during one call, also in the templates that it calls."""

    is_inherited = needs_python = True

    def __init__(self, values: dict[int, Any]) -> None:
        self._values = values  # By the id of the variable.
        self._outermost: Call | None = None
        self.used: set[int] = set()

    def start(self, call: Call) -> None:
        self._outermost = self._outermost or call

    def hand_out(self, call: Call, entry: VariableEntry, value: Any) -> Any:
        if id(entry.value) not in self._values or not self._outermost:
            return value
        self.used.add(id(entry.value))
        stack = follow(sys._getframe(1), self._outermost.frame)
        if stack.marks and (repeater := repeated_by(stack)):
            raise call.refuse(
                f"with_values cannot replace {entry.path!r} under {repeater}: the gradient would be computed later, "
                "with the template's own variable. Leave that out of the function for this use."
            )
        for mark in stack.marks:
            if mark.role is Role.FUNCTION and self._outermost.is_outside(mark.frame.f_locals["self"]):
                raise call.refuse(
                    f"with_values cannot replace {entry.path!r}: a tf.function inside the template would keep the "
                    "replacement for good. Put tf.function around the template instead."
                )
        value = self._values[id(entry.value)]
        if tensor_weights.is_for_a_tf1_cell(stack.methods):
            return tensor_weights.as_variable(value, entry.value)
        if stack.marks and stack.marks[0].role is Role.ADD_WEIGHT:
            return tensor_weights.for_add_weight(stack.marks[0].frame, value, entry.value)
        return value


class Replacements:
    """The checked values for one template, for any number of calls."""

    def __init__(self, template: HasStore, mapping: Mapping[str, Any]) -> None:
        self._template, store = template, template._store
        if not store.built:
            raise refusal(store.name, "it has no variables to replace yet. Call it or build(...) it first.")
        named = store.named()
        if unknown := [path for path in mapping if path not in named]:
            raise refusal(
                store.name, f"with_values takes the paths of named_variables, not:\n{listing(unknown, near=named)}"
            )
        self.mapping, self._entries = dict(mapping), {path: named[path] for path in mapping}
        self._values = {id(e.value): _checked(store, path, e, mapping[path]) for path, e in self._entries.items()}
        unseen = (child for member in store.tree() for child, entry in member.live_children() if entry.is_unseen)
        for _, entry in (pair for child in unseen for pair in child.variables()):
            if id(entry.value) in self._values:
                raise _cannot_replace(store, entry.path, entry)

    @contextlib.contextmanager
    def for_one_call(self) -> Iterator[Values]:
        store = self._template._store
        for path, entry in self._entries.items():
            if _is_traced_in(entry):
                raise _cannot_replace(store, path, entry)
        plugin, around = Values(self._values), Reach([self._template._func])
        yield plugin
        for path, entry in self._entries.items():
            # The function did not ask for it. That is fine, unless it has it some other way.
            if id(entry.value) not in plugin.used and entry.value in around:
                raise _cannot_replace(store, path, entry)


def _checked(store: Store, path: str, entry: VariableEntry, value: Any) -> Any:
    if entry.is_kept or entry.part_of or _is_traced_in(entry):
        raise _cannot_replace(store, path, entry)
    if (writes := entry.check_of(Writes)) and writes.has_starting_value:
        raise refusal(
            store.name,
            f"with_values cannot replace {path!r} (from {entry.where}): each call assigns it a starting value. "
            "Pass that value to the variable's constructor instead.",
        )
    if value is None:
        raise refusal(store.name, f"with_values got None for {path!r}. Leave a path out to use the variable itself.")
    wanted = spec_of(entry.value)
    if not tf.is_tensor(value):
        value = tf.convert_to_tensor(value, dtype_hint=wanted.dtype)
    if not wanted.fits(value):
        raise refusal(
            store.name,
            f"{path!r} is {wanted.text()} (from {entry.where}), but with_values got {spec_of(value).text()} for it. "
            "Pass a value like the variable.",
        )
    return value


def _is_traced_in(entry: VariableEntry) -> bool:
    if entry.traced_in:
        # A `tf.function` that was made for one call is garbage by now, and its graph with it.
        gc.collect()
    return bool(entry.traced_in)


def _cannot_replace(store: Store, path: str, entry: VariableEntry) -> Exception:
    return refusal(
        store.name,
        f"with_values cannot replace {path!r} (from {entry.where}): the function does not ask for it on each call, "
        "as a captured or once(...) object, an inner tf.function, another thread or a partitioned variable holds it. "
        "Make it, or the layer that has it, in the template's body.",
    )
