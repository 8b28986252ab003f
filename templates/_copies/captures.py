"""Finds what a function captures: the templates, layers and `tf.function`s that it refers to and does not make."""

import concurrent.futures
import itertools
import multiprocessing.pool
import threading
from collections.abc import Hashable, Sequence
from types import FunctionType
from typing import Any

import tensorflow as tf

from .._compat.keras import keras_layers
from .._compat.tf import tf_copies, tf_ops
from .._frames.heap_walk import Reach, owned_by
from .._frames.owners import kind_of
from .._state.store import HasStore, Store

_THREAD_STARTERS = (threading.Thread, concurrent.futures.Executor, multiprocessing.pool.ThreadPool)


class DecoratedMethod:
    """A decorated method. The instances of its class may have templates that are yet to be made."""


class Captures:
    """The result of one walk from a function. It stays out of the `once` objects of templates, which are their own."""

    def __init__(self, function: Any) -> None:
        self._reach = Reach([function], within=lambda _, item: type(item) is not Store)
        self.templates: dict[Store, Any] = {}
        self.layers: dict[int, Any] = {}  # By id, like the next two.
        self.traced: dict[int, Any] = {}  # The `tf.function`s.
        self.instances: dict[int, Any] = {}  # The objects that have decorated methods.
        self.variables: list[tf.Variable] = []
        self.graphs: list[Any] = []  # The concrete functions that it has other than through their `tf.function`.
        self.functions: list[FunctionType] = []
        self.has_threads = False  # Whether it can hand work to threads.
        by_class: dict[type, list[Any]] = {}
        for item in self._reach.everything():
            if issubclass(type(item), HasStore):
                self.templates.setdefault(item._store, item)
            else:
                by_class.setdefault(type(item), []).append(item)
        for cls, items in by_class.items():
            self._note(cls, items)
        self.traced.pop(id(getattr(function, "func", function)), None)

    def __contains__(self, item: object) -> bool:
        return item in self._reach

    def _note(self, cls: type, items: list[Any]) -> None:
        by_id = ((id(item), item) for item in items)
        if cls is FunctionType:
            self.functions = items
        elif issubclass(cls, tf.Variable):
            self.variables += items
        elif tf_copies.is_retraceable(items[0]):
            self.traced.update(by_id)
        elif issubclass(cls, tf.types.experimental.ConcreteFunction):
            self.graphs += [item for item in items if not any(map(_has_own_graphs, self._reach.way_to(item)))]
        elif kind_of(items[0]) == "layer":
            self.layers.update(by_id)
        classes = items if issubclass(cls, type) else [cls]
        self.has_threads |= any(issubclass(each, _THREAD_STARTERS) for each in classes)
        for member in (member for base in cls.__mro__ for member in vars(base).values()):
            if issubclass(type(member), DecoratedMethod):
                self.instances.update((id(item), item) for item in items)
            elif tf_copies.is_retraceable(member) and issubclass(cls, Hashable) and hasattr(cls, "__weakref__"):
                # Each instance has a `tf.function` of its own, which is made when it is first looked up.
                self.traced.update((id(bound), bound) for bound in (member.__get__(item, cls) for item in items))

    def child_in_a_graph(self, store: Store) -> str | None:
        """The name of a template under `store` whose variables are fixed in a captured concrete function."""
        fixed = {id(variable) for graph in self.graphs for variable in _variables_of(graph)}
        members = reversed(store.tree()) if fixed else ()
        return next((each.name for each in members if any(id(e.value) in fixed for _, e in each.variables())), None)

    def named(self, name: str) -> list[Any]:
        """The templates of one name, in an order that stays when the lines that call them change places."""
        return sorted((item for item in self.templates.values() if item.name == name), key=self.label)

    def label(self, template: Any) -> str:
        """The global's name or the key that a template is nearest under. It tells apart templates of one name."""
        way = self._reach.way_to(template)
        for holder, item in reversed(list(itertools.pairwise(way))):
            if type(holder) is FunctionType:
                pairs = [*zip(holder.__code__.co_freevars, holder.__closure__ or (), strict=True)]
                pairs += holder.__globals__.items()
            else:
                pairs = list(holder.items()) if type(holder) is dict else []
            if names := [name for name, value in pairs if value is item and isinstance(name, str)]:
                return names[0]
        return ""


def _variables_of(graph: Any) -> Sequence[tf.Variable]:
    try:
        return graph.variables
    except AssertionError:  # One has been deleted, so the graph can no longer run.
        return ()


def _has_own_graphs(item: object) -> bool:
    """A `tf.function`, or a model that Keras 2.10 has copied through a SavedModel."""
    return tf_ops.is_function(item) or (keras_layers.is_layer(item) and hasattr(item, "signatures"))


def layers_with_weights(value: Any) -> list[Any]:
    """The layers and modules in an object that have variables, or may get some."""
    layers = (item for item in owned_by(value).everything() if kind_of(item) == "layer")
    layers = (layer for layer in layers if not isinstance(layer, HasStore))
    return [each for each in layers if not keras_layers.is_layer(each) or keras_layers.is_unbuilt(each) or each.weights]
