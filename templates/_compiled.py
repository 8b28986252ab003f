"""`compile=True`: TensorFlow traces; this is the short way to a graph that is already there."""

from __future__ import annotations

import logging
from collections.abc import Callable, Hashable, Iterator
from typing import Any, ParamSpec, TypeVar

import numpy as np
import tensorflow as tf

from . import _keras, _losses, _tf
from ._call import running
from ._inside import unconverted
from ._run import run
from ._store import Store
from ._template import Template

P = ParamSpec("P")
R = TypeVar("R")

MOST_GRAPHS = 64
_PLAIN = frozenset({int, bool, str, bytes, type(None)})
_OPAQUE = (tf.resource, tf.variant)


class _Unusual(Exception):
    """An argument that only `tf.function` itself knows how to treat."""


class Compiled(Template[P, R]):
    _TF_MODULE_IGNORED_PROPERTIES = Template._TF_MODULE_IGNORED_PROPERTIES | {"_graphs", "_general"}
    _graphs: dict[Hashable, _Graph]
    _general: Any
    _jit_compile = False

    def _attach(self, func: Callable[P, R], store: Store) -> None:
        super()._attach(func, store)
        vars(self).update(_graphs={}, _general=self._function(lambda *args, **kwargs: (args, kwargs)), _is_full=False)

    def _function(self, arguments: Callable[..., Any]) -> Any:
        @unconverted
        def compiled(*inputs: Any, **named: Any) -> Any:
            result = run(self, self._func, *arguments(*inputs, **named))
            return result, _losses.latest_terms(self._store)

        return tf.function(compiled, jit_compile=self._jit_compile or None)

    def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> R:
        parent, is_eager = running.call, _tf.executing_eagerly()
        if (parent and parent.values) or tf.config.functions_run_eagerly() or not (is_eager or self._jit_compile):
            return run(self, self._func, args, kwargs)
        if not self._store.built and is_eager and not tf.distribute.has_strategy():
            self.build(*args, **kwargs)
        if parent or _keras.watch_layers(_losses.note_layer) is not None:
            # The template or layer that calls must hear of it, also when nothing is traced.
            return run(self, self._execute, args, kwargs)
        return self._execute(*args, **kwargs)

    @unconverted
    def _execute(self, /, *args: Any, **kwargs: Any) -> Any:
        tensors: list[Any] = []
        try:
            if tf.distribute.has_strategy() or not _tf.executing_eagerly():
                raise _Unusual
            key = (_tf.eager_context().device_name, _key(args, tensors), _key(kwargs, tensors) if kwargs else None)
        except _Unusual:
            is_full = self._general.experimental_get_tracing_count() >= MOST_GRAPHS
            outputs = None if is_full else self._general(*args, **kwargs)
        else:
            graph = self._graphs.get(key) or self._trace(key, args, kwargs, tensors)
            outputs = graph(tensors) if graph else None
        if outputs is None:
            return self._run_uncompiled(args, kwargs)
        if self._store.has_losses:
            _losses.replace_latest(self._store, tuple(outputs[1]))
        return outputs[0]

    def _trace(self, key: Hashable, args: Any, kwargs: Any, tensors: list[Any]) -> _Graph | None:
        if len(self._graphs) >= MOST_GRAPHS:
            return None
        layout = _hollow((args, kwargs), iter(range(len(tensors))))
        function = self._function(lambda *inputs: _fill(layout, inputs))
        return self._graphs.setdefault(key, _Graph(function.get_concrete_function(*tensors)))

    def _run_uncompiled(self, args: Any, kwargs: Any) -> Any:
        if not self._is_full:
            vars(self)["_is_full"] = True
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
    _jit_compile = True


class _Graph:
    def __init__(self, function: Any) -> None:
        self._function = function
        leaves = tf.nest.flatten(function.structured_outputs)
        count = sum(leaf is not None for leaf in leaves)
        self._layout = self._execute = None
        if all(leaf is None or (isinstance(leaf, tf.Tensor) and leaf.dtype not in _OPAQUE) for leaf in leaves):
            slots = map(_Slot, range(count))
            layout = tf.nest.pack_sequence_as(function.structured_outputs, [None if leaf is None else next(slots) for leaf in leaves])
            if _can_fill(layout):
                self._layout, self._execute = layout, _tf.direct_call(function, count)

    def __call__(self, tensors: list[Any]) -> Any:
        if self._execute is None or not _tf.nothing_records():
            return self._function(*tensors)
        return _fill(self._layout, self._execute(tensors))


class _Slot(int):
    """Where a tensor goes in a nest."""


def _key(value: Any, tensors: list[Any]) -> Hashable:
    """What a graph depends on in an argument. The argument's tensors go to `tensors`."""
    cls = type(value)
    if cls is np.ndarray:
        value, cls = tf.convert_to_tensor(value), _tf.EagerTensor
    if cls is _tf.EagerTensor:
        tensors.append(value)
        return _tf.dtype_and_shape(value, _Unusual)
    if cls is tuple or cls is list or _is_named_tuple(cls):
        return (cls, *[_key(item, tensors) for item in value])
    if cls is dict:
        return (cls, *[(name, _key(item, tensors)) for name, item in value.items()])
    if cls is float:
        return cls, value.hex()
    if cls in _PLAIN:
        return cls, value
    raise _Unusual


def _is_named_tuple(cls: type) -> bool:
    return issubclass(cls, tuple) and hasattr(cls, "_make")


def _rebuild(nest: Any, convert: Callable[[Any, Any], Any], context: Any) -> Any:
    cls = type(nest)
    if cls is tuple or cls is list:
        return cls([convert(item, context) for item in nest])
    if cls is dict:
        return {name: convert(item, context) for name, item in nest.items()}
    return cls._make([convert(item, context) for item in nest]) if _is_named_tuple(cls) else nest


def _hollow(nest: Any, indices: Iterator[int]) -> Any:
    return _Slot(next(indices)) if type(nest) in (_tf.EagerTensor, np.ndarray) else _rebuild(nest, _hollow, indices)


def _fill(layout: Any, tensors: Any) -> Any:
    return tensors[layout] if type(layout) is _Slot else _rebuild(layout, _fill, tensors)


def _can_fill(layout: Any) -> bool:
    blanks = [None] * len(tf.nest.flatten(layout))
    return all(leaf is None for leaf in tf.nest.flatten(_fill(layout, blanks)))


def _as_tensor(leaf: Any, types: Any) -> Any:
    return tf.convert_to_tensor(leaf) if isinstance(leaf, types) else leaf
