"""The graphs that a compiled template keeps, and which of them serves a call."""

import logging
from collections.abc import Hashable
from typing import Any

import tensorflow as tf

from .._compat.tf import tf_tracing
from .._compat.tf.tf_calls import DirectCall, report_use
from .._compat.tf.tf_graphs import shape_tuple
from .._compat.tf.tf_tracing import PassesThrough
from .._errors import PACKAGE
from .._state.store import Store
from . import nests, tracing
from .nests import Arguments

MOST_GRAPHS = 64
_FULL = (
    "Template %r has been compiled for %d kinds of arguments, and runs further kinds uncompiled. If sizes change, read "
    "them with tf.shape(x) and give it input_signature=[tf.TensorSpec([None, ...])], so that one graph serves them "
    "all. Pass numbers that change as tensors."
)


class _Full(PassesThrough):
    """The template may have no further graph."""


class _Graph:
    """One traced function of a flat list of tensors, with the short way to run it if there is one."""

    def __init__(self, function: Any, uses_xla: bool) -> None:
        self._function, self._direct = function, None
        self._trainable = [variable for variable in function.graph.variables if variable.trainable]
        if nests.has_only_tensors(function.structured_outputs) and not function.graph.deferred_external_captures:
            self._build = nests.outputs_builder(function.structured_outputs)
            self._direct = DirectCall(function, uses_xla)

    def call(self, tensors: list[Any]) -> Any:
        report_use(self._trainable)
        outputs = self._direct(tensors) if self._direct else None
        return self._function(*tensors) if outputs is None else self._build(outputs)


class Graphs:
    """Runs a template's calls as graphs, and traces those that are missing.

    A call's *context* is what its graph depends on besides the arguments. The leading arguments must fit `specs`
    already, and their shapes do not count.
    """

    def __init__(self, store: Store, body: tracing.Body, specs: tuple[Any, ...], uses_xla: bool) -> None:
        self._store, self._body, self._specs, self._uses_xla = store, body, specs, uses_xla
        self._leading = len(nests.leaves(specs))  # How many of a call's tensors have a spec.
        self._plain: dict[Hashable, _Graph] = {}
        self._general: dict[Hashable, Any] = {}  # A `tf.function` for each context.
        self._count, self._has_warned = 0, False

    def call(self, context: Hashable, device: str | None, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """The graph's outputs, or None if it needs one graph too many. `device` is None but for a plain eager call."""
        parts: list[Any] = [context, device, bool(kwargs)]
        tensors: list[Any] = []
        try:
            if device is None or not nests.describe((args, kwargs) if kwargs else args, parts, tensors):
                return self._call_general(context, args, kwargs)
            key = (*parts, *map(shape_tuple, tensors[self._leading :]))
            return (self._plain.get(key) or self._trace(key, (args, kwargs), tensors)).call(tensors)
        except _Full:
            if not self._has_warned:
                self._has_warned = True
                logging.getLogger(PACKAGE).warning(_FULL, self._store.name, MOST_GRAPHS)
            return None

    def _trace(self, key: Hashable, arguments: Arguments, tensors: list[Any]) -> _Graph:
        self._check_room()
        others = (tf.TensorSpec(tensor.shape, tensor.dtype) for tensor in tensors[self._leading :])
        specs = [*nests.leaves(self._specs), *others]
        function = tracing.concrete_function_of(self._counted_body, arguments, specs, self._uses_xla)
        return self._plain.setdefault(key, _Graph(function, self._uses_xla))

    def _call_general(self, context: Hashable, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Leaves it to `tf.function` to tell which graph the arguments need."""
        if context not in self._general:
            self._check_room()
            self._general.setdefault(context, tracing.function_of(self._counted_body, self._uses_xla))
        function, masks = self._general[context], tracing.masks_of((args, kwargs))
        if self._specs:
            function = function.get_concrete_function(masks, *self._specs, *args[len(self._specs) :], **kwargs)
            args, kwargs = tf_tracing.as_traced(function, args, kwargs)
        outputs = function(masks, *args, **kwargs)
        report_use([entry.value for _, entry in self._store.variables() if entry.value.trainable])
        return outputs

    def _counted_body(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self._check_room()
        outputs = self._body(args, kwargs)
        self._count += 1
        return outputs

    def _check_room(self) -> None:
        if self._count >= MOST_GRAPHS:
            raise _Full("it has all the graphs that it may have")
