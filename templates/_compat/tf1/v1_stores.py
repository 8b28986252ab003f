"""TF1's variable store, through which its layers, `init_from_checkpoint` and the Keras shim reach variables."""

import sys
from collections.abc import Callable, Mapping, MutableMapping
from types import FrameType
from typing import Any

import tensorflow as tf
import wrapt
from tensorflow.python.ops import variable_scope
from tensorflow.python.training import checkpoint_utils

from ..tf.tf_graphs import creators, default_graph

_INIT_FROM_CHECKPOINT = checkpoint_utils.init_from_checkpoint.__code__


def keeping_store() -> Any:
    """The store of `track_tf1_style_variables`, an `EagerVariableStore` or TensorFlow's template, if one is active."""
    stores = default_graph().get_collection(variable_scope._VARSTORE_KEY)
    return stores[0] if stores and stores[0]._store_eager_variables else None


def tables_of(store: Any) -> tuple[MutableMapping[str, Any], dict[str, Any]]:
    """A store's variables by name, and its partitioned ones. The shim's has no table for those."""
    return store._vars, getattr(store, "_partitioned_vars", {})


def graph_store() -> Any:
    return variable_scope._get_default_variable_store()


class ListeningStore(variable_scope._VariableStore):
    """A TF1 layer keeps its regularizers from `get_variable`, and tells them to a store that has `add_regularizer`."""

    __slots__ = ()

    @staticmethod
    def hear(weight: Any, regularizer: Any, name: str) -> bool:
        """Takes the regularizer of a layer's weight, and says whether it did."""
        raise NotImplementedError

    def add_regularizer(self, weight: Any, regularizer: Any) -> None:
        self.hear(weight, regularizer, sys._getframe(1).f_locals["name"])

    @classmethod
    def replace(cls, store: Any) -> Callable[[], None] | None:
        """Makes the current store listen. One of another class gets a stand-in, and the undo is returned."""
        if type(store) is variable_scope._VariableStore:
            store.__class__ = cls
        if type(store) in (cls, _ListeningProxy):
            return None
        stores = default_graph().get_collection_ref(variable_scope._VARSTORE_KEY)
        stores[0] = proxy = _ListeningProxy(store)
        proxy._self_hear = cls.hear

        def undo() -> None:
            if stores and stores[0] is proxy:
                stores[0] = store

        return undo


class _ListeningProxy(wrapt.ObjectProxy):
    """Stands in for the shim's store, which would give its layer the terms that the template gives it too."""

    def add_regularizer(self, weight: Any, regularizer: Any) -> None:
        if not self._self_hear(weight, regularizer, sys._getframe(1).f_locals["name"]):
            getattr(self.__wrapped__, "add_regularizer", lambda *_: None)(weight, regularizer)


def variables_in(weight: Any) -> list[Any]:
    """The variables of a layer's weight, which may be partitioned or wrapped for mixed precision."""
    is_split = hasattr(weight, "_variable_list")
    return [getattr(part, "_variable", part) for part in (weight._variable_list if is_split else [weight])]


def drop_layers_terms(count: int) -> None:
    """Takes out the terms that a TF1 layer has just put in a trace's collection, as it does on every call."""
    terms = default_graph().get_collection_ref(tf.compat.v1.GraphKeys.REGULARIZATION_LOSSES)
    for _ in range(count):
        if terms and hasattr(terms[-1], "_unconditional_loss"):
            terms.pop()


class LazyLoss(variable_scope._LazyEvalTensor):
    """A term in the collection of losses, computed where it is read. The collection is searched by its name."""

    def __init__(self, compute: Callable[[], Any], example: Any, name: str) -> None:
        self._thunk, self._master_tensor, self._name = compute, example, name

    @property
    def name(self) -> str:
        return self._name

    def __float__(self) -> float:
        return float(self._thunk())

    def __array__(self, *args: Any, **options: Any) -> Any:
        return self._thunk().numpy().__array__(*args, **options)


def intercept_init_from_checkpoint(graph: tf.Graph, instead: Callable[[Any, Any], None]) -> Callable[[], None]:
    """Sends the arguments of this thread's `init_from_checkpoint` in a graph to `instead`. Returns the undo."""
    before = graph._distribution_strategy_stack
    watched = graph._distribution_strategy_stack = _WatchedStrategies(before, instead)

    def undo() -> None:
        if graph._distribution_strategy_stack is watched:
            before[:] = watched
            graph._distribution_strategy_stack = before

    return undo


class _WatchedStrategies(list[Any]):
    """The stack of strategies. Looking at it is all that `init_from_checkpoint` does before it assigns."""

    def __init__(self, strategies: list[Any], instead: Callable[[Any, Any], None]) -> None:
        super().__init__(strategies)
        self._instead = instead

    def __getitem__(self, index: Any) -> Any:
        frame: FrameType | None = sys._getframe(2).f_back
        if frame and frame.f_code is _INIT_FROM_CHECKPOINT:
            restore = frame.f_locals["init_from_checkpoint_fn"]
            cells = dict(zip(restore.__code__.co_freevars, restore.__closure__, strict=True))
            # TensorFlow goes on with an empty map.
            assignments, cells["assignment_map"].cell_contents = cells["assignment_map"].cell_contents, {}
            if assignments:
                try:
                    self._instead(cells["ckpt_dir_or_file"].cell_contents, assignments)
                except (AttributeError, IndexError) as error:  # TensorFlow would take these for an empty stack.
                    raise RuntimeError(f"init_from_checkpoint failed: {error}") from error
        return super().__getitem__(index)


def init_from_checkpoint(file: Any, assignments: Mapping[str, Any], variables: Mapping[str, Any]) -> None:
    """Assigns at once, and looks for the names of the map among `variables`."""
    wholes = _Wholes()
    store = variable_scope._VariableStore()
    for name, variable in variables.items():
        is_part = variable._save_slice_info is not None
        store._vars[name.rpartition("/part_")[0] if is_part else name] = wholes.of(variable)
    targets = {key: wholes.of(_parts_of(target)[0]) for key, target in assignments.items()}
    for part in (part for target in assignments.values() for part in _parts_of(target)):
        wholes.of(part)
    with variable_scope.with_variable_store(store):
        checkpoint_utils._init_from_checkpoint(file, targets)
    wholes.copy_back()


def _parts_of(target: Any) -> list[Any]:
    return list(getattr(target, "_variable_list", target if isinstance(target, (list, tuple)) else [target]))


class _Wholes:
    """TensorFlow cannot restore a partition eagerly, so a whole variable stands in for those of one name."""

    def __init__(self) -> None:
        self._wholes: dict[str, tf.Variable] = {}
        self._parts: list[tuple[tf.Variable, tf.Variable, tuple[slice, ...]]] = []

    def of(self, variable: Any) -> Any:
        if (info := getattr(variable, "_save_slice_info", None)) is None:
            return variable
        if info.full_name not in self._wholes:
            with creators([]):
                self._wholes[info.full_name] = tf.Variable(tf.zeros(info.full_shape, variable.dtype.base_dtype))
        whole = self._wholes[info.full_name]
        span = tuple(slice(at, at + size) for at, size in zip(info.var_offset, info.var_shape, strict=True))
        whole[span].assign(variable)
        self._parts.append((variable, whole, span))
        return whole

    def copy_back(self) -> None:
        for part, whole, span in self._parts:
            part.assign(whole[span])


def watch_global_step(graph: tf.Graph, hear: Callable[[Any], None]) -> None:
    """Reports each time that `get_global_step` finds the step in this graph."""
    key = tf.compat.v1.GraphKeys.GLOBAL_STEP
    if type(steps := graph._collections.get(key)) is list and steps:
        graph._collections[key] = _WatchedSteps(steps, hear)


class _WatchedSteps(wrapt.ObjectProxy):
    """Stands in for the collection that has the global step."""

    def __init__(self, steps: list[Any], hear: Callable[[Any], None]) -> None:
        super().__init__(steps)
        self._self_hear = hear

    def __iter__(self) -> Any:
        if sys._getframe(2).f_code.co_name == "get_global_step" and len(self) == 1:
            self._self_hear(self[0])
        return iter(self.__wrapped__)
