"""The graphs that a compiled template keeps, and which of them serves a call."""

import contextlib
import logging
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from .._compat.tf import tf_graphs
from .._compat.tf.tf_calls import DirectCall, report_use
from .._compat.tf.tf_graphs import shape_tuple
from .._compat.tf.tf_tracing import PassesThrough, trace_once
from .._errors import PACKAGE
from .._keras.losses import keeping_latest
from .._state.store import HasStore
from . import nests, specs, tracing
from .nests import Arguments
from .specs import Specs

MOST_GRAPHS = 64  # For fixed shapes, and as many again for the specs of `build`.

Shapes = tuple[tuple[int, ...], ...]


class _Full(PassesThrough):
    """The template may have no further graph."""


class _Graph:
    """One traced function of a flat list of tensors, with the short way to run it if there is one."""

    def __init__(self, function: Any, inputs: Sequence[tf.TensorSpec], uses_xla: bool) -> None:
        self._function, self._direct = function, None
        self._trainable = [variable for variable in function.graph.variables if variable.trainable]
        self._shapes = [None if spec.shape.rank is None else spec.shape.as_list() for spec in inputs]
        if nests.has_only_tensors(function.structured_outputs) and not function.graph.deferred_external_captures:
            self._build = nests.outputs_builder(function.structured_outputs)
            self._direct = DirectCall(function, uses_xla)

    def fits(self, shapes: Shapes) -> bool:
        for wanted, shape in zip(self._shapes, shapes, strict=True):
            if wanted is not None:
                if len(wanted) != len(shape):
                    return False
                for wanted_size, size in zip(wanted, shape, strict=True):
                    if wanted_size != size and wanted_size is not None:
                        return False
        return True

    def call(self, tensors: list[Any]) -> Any:
        report_use(self._trainable)
        outputs = self._direct(tensors) if self._direct else None
        return self._function(*tensors) if outputs is None else self._build(outputs)


class Graphs:
    """Runs a template's calls as graphs, and traces those that are missing.

    A call's *context* is what its graph depends on besides the arguments. Its *kind* is that and all of its plain
    arguments but their shapes. A graph is *open* if it was traced for the specs of `build`.
    """

    def __init__(self, template: HasStore, uses_xla: bool) -> None:
        self._store, self._body, self._uses_xla = template._store, tracing.body_of(template), uses_xla
        self._fixed: dict[tuple[Hashable, Shapes], _Graph] = {}
        self._open: dict[Hashable, list[_Graph]] = {}  # By kind, like the next.
        # For arrays that cannot keep their dtypes: the new dtypes by position, and the kind of the call with those.
        self._conversions: dict[Hashable, tuple[dict[int, tf.DType], Hashable]] = {}
        self._keeps_dtypes: dict[Hashable, bool] = {}  # The same for calls that get no graph, by the arrays' dtypes.
        self._general: dict[tuple[Hashable, bool], Any] = {}  # A `tf.function`, by context and whether it is open.
        self._needs_sizes: set[Hashable] = set()  # The kinds and general contexts that can have no open graph.
        self._counts = {False: 0, True: 0}  # Of the graphs, by whether they are open.
        self._logged: set[str] = set()

    def call(self, context: Hashable, device: str | None, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """The graph's outputs, or None if it needs one graph too many. `device` is None but for a plain eager call."""
        parts: list[Any] = [context, device, bool(kwargs)]
        tensors: list[Any] = []
        try:
            if device is None or not nests.describe((args, kwargs) if kwargs else args, parts, tensors):
                outputs = self._call_general(context, args, kwargs)
                report_use([entry.value for _, entry in self._store.variables() if entry.value.trainable])
                return outputs
            if graph := self._find(kind := tuple(parts), tensors):
                return graph.call(tensors)
            return self._call_new(context, device, (args, kwargs), kind, tensors)
        except _Full:
            self._log_once(
                f"has been compiled for {MOST_GRAPHS} kinds of arguments, and runs further kinds uncompiled. If sizes "
                "change, read them with tf.shape(x) and call build(tf.TensorSpec([None, ...])) on it, so that one "
                "graph serves them all. Pass numbers that change as tensors."
            )
            return None

    def _find(self, kind: Hashable, tensors: list[Any]) -> _Graph | None:
        shapes = tuple(map(shape_tuple, tensors))
        if graph := self._fixed.get((kind, shapes)):
            return graph
        for graph in self._open.get(kind, ()):
            if graph.fits(shapes):
                return graph
        return None

    def converted(self, arguments: Arguments) -> Arguments:
        """For a call that gets no graph: converts arrays to the dtypes of their specs, if a trace needs that."""
        leaves, fitting = nests.leaves(arguments), self._store.part(Specs).fitting(arguments)
        dtypes = specs.conversions(fitting, leaves) if fitting else {}
        if not dtypes or self._traces_as_they_are(arguments, tuple((at, leaves[at].dtype) for at in dtypes)):
            return arguments
        new = (leaf.astype(dtypes[at].as_numpy_dtype) if at in dtypes else leaf for at, leaf in enumerate(leaves))
        return nests.map_leaves(lambda *_: next(new), arguments)

    def _traces_as_they_are(self, arguments: Arguments, dtypes: Hashable) -> bool:
        if dtypes not in self._keeps_dtypes:
            self._keeps_dtypes[dtypes] = False
            with keeping_latest(self._store), contextlib.suppress(Exception):
                trace_once(self._body, *arguments)
                self._keeps_dtypes[dtypes] = True
        return self._keeps_dtypes[dtypes]

    def _call_new(self, context: Hashable, device: str, arguments: Arguments, kind: Hashable, tensors: Any) -> Any:
        """For plain arguments that have no graph as they are."""
        leaves = nests.leaves(arguments)
        inputs = list(filter(nests.is_input, leaves))
        dtypes, new_kind = self._conversions.get(kind, ({}, None))
        if not (dtypes and all(type(inputs[position]) is np.ndarray for position in dtypes)):
            new_kind, fitting = None, self._store.part(Specs).fitting(arguments) or [None] * len(leaves)
            declared = [spec for spec, leaf in zip(fitting, leaves, strict=True) if nests.is_input(leaf)]
            try:
                graph = self._trace(kind, arguments, tensors, declared)
            except Exception as error:
                if isinstance(error, _Full) or not (dtypes := specs.conversions(declared, inputs)):
                    raise
            else:
                return graph.call(tensors)
        for position, dtype in dtypes.items():
            tensors[position] = tf_graphs.array_to_tensor(inputs[position].astype(dtype.as_numpy_dtype))
        if known := self._find(new_kind, tensors):
            return known.call(tensors)
        args, kwargs = nests.with_inputs(arguments, tensors)
        outputs = self.call(context, device, args, kwargs)
        nests.describe((args, kwargs) if kwargs else args, parts := [context, device, bool(kwargs)], [])
        self._conversions[kind] = dtypes, tuple(parts)
        return outputs

    def _trace(self, kind: Hashable, arguments: Arguments, tensors: list[Any], declared: list[Any]) -> _Graph:
        def traced(inputs: list[tf.TensorSpec], is_open: bool) -> _Graph:
            self._check_room(is_open)
            function = tracing.concrete_function_of(self._counted(is_open), arguments, inputs, self._uses_xla)
            return _Graph(function, inputs, self._uses_xla)

        fixed = [tf.TensorSpec(tensor.shape, tensor.dtype) for tensor in tensors]
        opened = [own if spec is None else specs.opened(spec, own) for spec, own in zip(declared, fixed, strict=True)]
        problem = ""
        if opened != fixed and kind not in self._needs_sizes:
            try:
                self._open[kind] = [*self._open.get(kind, ()), graph := traced(opened, is_open=True)]
                return graph
            except tracing.NeedsSizes as error:
                problem = str(error)
        graph = self._fixed.setdefault((kind, tuple(map(shape_tuple, tensors))), traced(fixed, is_open=False))
        if problem:
            self._note_needs_sizes(kind, problem)
        return graph

    def _call_general(self, context: Hashable, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Leaves it to `tf.function` to tell which graph the arguments need."""
        problem, may_be_open = "", tf_graphs.executing_eagerly() and context not in self._needs_sizes
        if may_be_open and (fitting := self._store.part(Specs).fitting((args, kwargs))):
            boxed_args, boxed_kwargs = specs.boxed((args, kwargs), fitting)
            try:
                return self._function(context, is_open=True)(*boxed_args, **boxed_kwargs)
            except tracing.NeedsSizes as error:
                problem = str(error)
        outputs = self._function(context, is_open=False)(*args, **kwargs)
        if problem:
            self._note_needs_sizes(context, problem)
        return outputs

    def _function(self, context: Hashable, is_open: bool) -> Any:
        if (key := (context, is_open)) not in self._general:
            self._check_room(is_open)
            self._general.setdefault(key, tracing.function_of(self._counted(is_open), self._uses_xla))
        return self._general[key]

    def _counted(self, is_open: bool) -> tracing.Body:
        """The body for a new graph. It stops the trace if there is no room."""
        body = tracing.for_any_size(self._body) if is_open else self._body

        def counted(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            self._check_room(is_open)
            outputs = body(args, kwargs)
            self._counts[is_open] += 1
            return outputs

        return counted

    def _check_room(self, is_open: bool) -> None:
        if self._counts[is_open] >= MOST_GRAPHS:
            raise _Full("it has all the graphs that it may have")

    def _note_needs_sizes(self, kind: Hashable, problem: str) -> None:
        self._needs_sizes.add(kind)
        self._log_once(
            f"needs a graph for each shape, although build(...) left sizes unknown: {problem}. "
            "Read such a size with tf.shape(x)."
        )

    def _log_once(self, message: str) -> None:
        if message not in self._logged:
            self._logged.add(message)
            logging.getLogger(PACKAGE).warning("Template %r %s", self._store.name, message)
