"""A template's children as templates, and its members as a parent `tf.Module` finds them."""

import enum
import functools
from collections.abc import Callable, Iterator, Sequence
from types import CellType, FunctionType, ModuleType
from typing import Any

import tensorflow as tf

from ._compat.tf import tf_checkpoints, tf_tracing
from ._errors import refusal
from ._frames.owners import has_folder
from ._state.entries import VariableEntry
from ._state.store import ChildEntry, Store

Make = Callable[[Callable[..., Any], Store], Any]  # Makes a template of a function and a store.
_SETTINGS = (int, float, str, bytes, type(None), type, ModuleType, enum.Enum, tf.DType, tf.TensorShape)
_MOST_ITEMS = 64  # Of a list or dict among the settings, which each call copies.


class Inner:
    """For a child that its parent makes anew on each call, and that has no lasting `Template` of its own."""

    def __init__(self, name: str) -> None:
        self._refuse = functools.partial(_refuse_call, name)
        self._function: Callable[..., Any] = self._refuse
        self._template: Any = None
        self.is_a_layer = False  # Whether its function is a Keras layer or cell, or a Sonnet module.

    def note_function(self, function: Callable[..., Any]) -> None:
        """Keeps the latest, unless that would keep the tensors or objects of one of the parent's calls."""
        if function is not self._function:
            self.is_a_layer = has_folder(function)
            try:
                self._function = _detached(function, 6)
            except ValueError:  # Also for a name that has not been bound yet.
                self._function = self._refuse

    def template(self, store: Store, make: Make) -> Any:
        self._template = self._template or make(self._function, store)
        vars(self._template)["_func"] = self._function
        return self._template


def _detached(value: Any, depth: int) -> Any:
    """A function or a setting as it is now, since a loop may rebind what it closes over. `ValueError` for all else."""
    if isinstance(value, _SETTINGS) or tf_tracing.is_autographs_state(value):
        return value
    if type(value) is FunctionType and ("<" not in value.__qualname__ or not (value.__closure__ or value.__defaults__)):
        return value
    if depth and type(value) is FunctionType:
        cells = tuple(CellType(_detached(cell.cell_contents, depth - 1)) for cell in value.__closure__ or ())
        copy = FunctionType(value.__code__, value.__globals__, None, _detached(value.__defaults__, depth), cells)
        copy.__kwdefaults__, copy.__dict__ = value.__kwdefaults__, value.__dict__
        return copy
    if depth and type(value) is functools.partial:
        arguments, keywords = _detached(value.args, depth), _detached(value.keywords, depth)
        return functools.partial(_detached(value.func, depth - 1), *arguments, **keywords)
    if depth and hasattr(type(value), "with_function"):  # That of `stacked`.
        return value.with_function(_detached(value.func, depth - 1))
    if depth and type(value) is dict and len(value) <= _MOST_ITEMS:
        return {key: _detached(item, depth - 1) for key, item in value.items()}
    if depth and type(value) in (tuple, list) and len(value) <= _MOST_ITEMS:
        return type(value)(_detached(item, depth - 1) for item in value)
    raise ValueError


def _refuse_call(name: str, /, *args: Any, **kwargs: Any) -> Any:
    raise refusal(
        name,
        "its parent makes it anew on each call, with a function that is gone when that call ends. To call it from "
        "outside, make it outside the parent, or pass it as arguments the objects that its function refers to.",
    )


def _template_of(child: Store, make: Make) -> Any:
    return (not child.is_inner and child.template()) or child.part(Inner, child.name).template(child, make)


def children_of(store: Store, make: Make) -> dict[str, Any]:
    (_, *below), found = store.tree().items(), dict[str, Any]()
    for child, folder in below:
        # A child without a name has its parent's folder.
        found.setdefault(folder if folder[:-1] in found else folder[:-1], _template_of(child, make))
    return found


class ModuleView(Sequence[Any]):
    """A template's variables and children, in a form in which a parent `tf.Module` finds them."""

    def __init__(self, store: Store, make: Make) -> None:
        self._store, self._make = store, make

    def __iter__(self) -> Iterator[Any]:
        self._store.catch_up()
        # A module goes by each variable's own flag, which freezing leaves alone so that gradients still reach it.
        only_trainable = tf_checkpoints.is_listing_trainable()
        for entry in self._store.members.copy().values():
            if isinstance(entry, VariableEntry) and (not only_trainable or entry.settings.trainable):
                yield entry.value
            elif isinstance(entry, ChildEntry) and (child := entry.store()):
                if entry.template() is None:
                    yield ModuleView(child, self._make)  # Its variables come in their place among the parent's.
                yield _template_of(child, self._make)

    def __getitem__(self, index: Any) -> Any:
        return list(iter(self))[index]

    def __len__(self) -> int:
        return sum(1 for _ in iter(self))
