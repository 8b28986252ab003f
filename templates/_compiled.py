"""`compile=True`: TensorFlow traces; this is the short way to a graph that is already there."""

from __future__ import annotations

import itertools
import logging
import operator
from collections.abc import Callable, Hashable
from typing import Any, ParamSpec, TypeVar

import numpy as np
import tensorflow as tf

from ._compat import keras_state, tf_graphs
from ._compat.tf_tracing import unconverted
from ._engine.call import running
from ._engine.run import WATCHER, run
from ._features.losses import LatestLosses, replace_latest
from ._state.store import Store
from ._template import Template

P = ParamSpec("P")
R = TypeVar("R")

MOST_GRAPHS = 64
_TENSORS = (tf_graphs.EagerTensor, np.ndarray)
_PLAIN = frozenset({int, float, bool, str, bytes, type(None)})
_OPAQUE = (tf.resource, tf.variant)
_OPAQUE_NUMBERS = frozenset(dtype.as_datatype_enum for dtype in _OPAQUE)


class Compiled(Template[P, R], hidden=["_graphs", "_general"]):
    """A template with `compile=True`: eager calls run a cached graph."""

    _graphs: dict[Hashable, _Graph]  # One for each kind of plain arguments.
    _general: Any  # A `tf.function` for all other arguments.
    _is_full: bool  # Whether it has logged that it has all the graphs that it may have.
    _uses_xla = False

    def _attach(self, func: Callable[P, R], store: Store) -> None:
        super()._attach(func, store)
        self.__dict__.update(
            _graphs={}, _general=self._function(lambda *args, **kwargs: (args, kwargs)), _is_full=False
        )

    def _function(self, arguments: Callable[..., Any]) -> Any:
        @unconverted
        def compiled(*inputs: Any, **named: Any) -> Any:
            result = run(self, self._func, *arguments(*inputs, **named))
            return result, *self._store.part(LatestLosses).terms()

        return tf.function(compiled, jit_compile=self._uses_xla or None)

    def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> R:
        device, parent = tf_graphs.plain_eager_device(), running.call
        # Other values or another template may take the place of what its graphs have.
        if parent and any(each.needs_python or each.stand_in_for(self._store) for each in parent.plugins):
            return run(self, self._func, args, kwargs)
        if device is None:
            if tf.config.functions_run_eagerly() or not (self._uses_xla or tf_graphs.executing_eagerly()):
                return run(self, self._func, args, kwargs)
        elif not self._store.built:
            self.build(*args, **kwargs)
        if parent or keras_state.watch_layers(WATCHER) is not None:
            # The template or layer that calls must hear of it, also when nothing is traced.
            return run(self, unconverted(lambda *args, **kwargs: self._execute(device, args, kwargs)), args, kwargs)
        return self._execute(device, args, kwargs)

    def _execute(self, device: str | None, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        tensors: list[Any] = []
        key: list[Any] = [device]
        if device is not None and _describe((args, kwargs) if kwargs else args, key, tensors):
            signature = (bool(kwargs), *key)
            graph = self._graphs.get(signature) or self._trace(signature, args, kwargs, tensors)
            outputs = graph.call(tensors) if graph else None
        else:
            is_full = self._general.experimental_get_tracing_count() >= MOST_GRAPHS
            outputs = None if is_full else self._general(*args, **kwargs)
        if outputs is None:
            return self._run_uncompiled(args, kwargs)
        if self._store.plugins:
            replace_latest(self._store, tuple(outputs[1:]))
        return outputs[0]

    def _trace(self, signature: Hashable, args: Any, kwargs: Any, tensors: list[Any]) -> _Graph | None:
        if len(self._graphs) >= MOST_GRAPHS:
            return None
        positions = itertools.count()
        build = _builder((args, kwargs), lambda leaf: next(positions) if type(leaf) in _TENSORS else None)
        function = self._function(lambda *inputs: build(inputs)).get_concrete_function(*tensors)
        return self._graphs.setdefault(signature, _Graph(function, self._uses_xla))

    def _run_uncompiled(self, args: Any, kwargs: Any) -> Any:
        if not self._is_full:
            self.__dict__["_is_full"] = True
            logging.getLogger(__package__).warning(
                "Template %r has been compiled for %d kinds of arguments, and runs further kinds uncompiled. "
                "Pad inputs to a few shapes, and pass numbers that change as tensors.",
                self.name,
                MOST_GRAPHS,
            )
        args, kwargs = tf.nest.map_structure(lambda leaf: _as_tensor(leaf, np.ndarray), (args, kwargs))
        result = run(self, self._func, args, kwargs)
        return tf.nest.map_structure(lambda leaf: _as_tensor(leaf, (np.ndarray, int, float, str, tf.Variable)), result)


class JitCompiled(Compiled[P, R]):
    """A template with `jit_compile=True`: its graphs are compiled by XLA."""

    _uses_xla = True


class _Graph:
    """One traced function, with the short way to run it if there is one."""

    def __init__(self, function: Any, uses_xla: bool) -> None:
        self._function, self._execute = function, None
        outputs = [leaf for leaf in tf.nest.flatten(function.structured_outputs) if leaf is not None]
        if _is_plain_nest(function.structured_outputs) and all(leaf.dtype not in _OPAQUE for leaf in outputs):
            positions = {id(leaf): position for position, leaf in enumerate(outputs)}
            self._build = _builder(function.structured_outputs, lambda leaf: positions.get(id(leaf)))
            self._execute = tf_graphs.direct_call(function, [leaf.dtype for leaf in outputs], uses_xla)

    def call(self, tensors: list[Any]) -> Any:
        if self._execute and tf_graphs.nothing_records():
            return self._build(self._execute(tensors))
        return self._function(*tensors)


def _describe(items: Any, key: list[Any], tensors: list[Any]) -> bool:
    """Adds what a graph depends on to `key`, and its inputs to `tensors`. False if only `tf.function` can tell."""
    for item in items:
        cls = type(item)
        if cls in _TENSORS:
            tensor = tf.convert_to_tensor(item) if cls is np.ndarray else item
            dtype = tf_graphs.dtype_number(tensor)
            if dtype in _OPAQUE_NUMBERS:
                return False
            tensors.append(tensor)
            key += (dtype, tf_graphs.shape_tuple(tensor))
        elif cls in _PLAIN:
            key += (cls, item.hex() if cls is float else item)
        elif _is_container(cls):
            key += (cls, tuple(item) if cls is dict else len(item))
            if not _describe(item.values() if cls is dict else item, key, tensors):
                return False
        else:
            return False
    return True


def _is_container(cls: type) -> bool:
    return cls is tuple or cls is list or cls is dict or (issubclass(cls, tuple) and hasattr(cls, "_make"))


def _is_plain_nest(nest: Any) -> bool:
    cls = type(nest)
    if _is_container(cls):
        return all(map(_is_plain_nest, nest.values() if cls is dict else nest))
    return nest is None or isinstance(nest, tf.Tensor)


def _builder(nest: Any, position_of: Callable[[Any], int | None]) -> Callable[[Any], Any]:
    """A function that makes a nest like this one from a list of tensors. `tf.nest` takes far longer."""
    cls = type(nest)
    if not _is_container(cls):
        position = position_of(nest)
        return (lambda _: nest) if position is None else operator.itemgetter(position)
    parts = [_builder(item, position_of) for item in (nest.values() if cls is dict else nest)]
    if cls is tuple and len(parts) == 1:
        # Each graph's outputs are one, unless it has losses.
        return lambda tensors: (parts[0](tensors),)
    names = list(nest) if cls is dict else []
    make = (lambda values: dict(zip(names, values, strict=True))) if cls is dict else getattr(cls, "_make", cls)
    return lambda tensors: make([part(tensors) for part in parts])


def _as_tensor(leaf: Any, types: Any) -> Any:
    return tf.convert_to_tensor(leaf) if isinstance(leaf, types) else leaf
