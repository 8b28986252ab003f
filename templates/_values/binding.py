"""For the length of one call, in one thread, a variable stands for a cell, whoever holds that variable."""

from __future__ import annotations

import functools
import sys
import threading
from collections.abc import Callable, Iterable
from types import FrameType
from typing import Any, TypeVar

import tensorflow as tf

from .._compat import hidden_loops
from .._compat.tf import tf_binding, tf_graphs, tf_ops
from .._engine.call import Call, Plugin
from .._errors import TemplateError, refusal

T = TypeVar("T")


class _Thread(threading.local):
    """The innermost binding in this thread."""

    binding: Binding | None = None


_thread = _Thread()


class Binding(Plugin):
    """Some variables with their cells. It joins a call so that the threads of that call's replicas can find it."""

    is_inherited = True
    call: Call | None = None  # The outermost call under it.
    outer: Binding | None = None  # The binding around it.
    frame: FrameType | None = None  # The frame of `run`, at which walks of the stack stop.

    def __init__(self, name: str) -> None:
        self.name = name  # The template's.
        self.cells: dict[int, Any] = {}  # By the id of the variable.
        self.graph = None if tf_graphs.executing_eagerly() else tf_graphs.default_graph()
        self._problem: TemplateError | None = None

    def start(self, call: Call) -> None:
        self.call = self.call or call

    @functools.cached_property
    def is_vectorized(self) -> bool:
        """Whether it is under `tf.vectorized_map`, where one variable cannot hold a value for each member."""
        return self.graph is not None and is_vectorizing(self.frame or sys._getframe())

    @property
    def is_in_inner_graph(self) -> bool:
        """Whether a loop, a branch or a function is being traced under it."""
        return not tf_graphs.executing_eagerly() and tf_graphs.default_graph() is not self.graph

    def add(self, cells: Iterable[Any]) -> None:
        """Binds the cells' variables from now on."""
        new = {id(cell.variable): cell for cell in cells}
        tf_binding.hold([cell.variable for cell in new.values()], cell_of)
        self.cells.update(new)

    def run(self, cells: Iterable[Any], function: Callable[[], T]) -> tuple[T, dict[int, tf.Tensor]]:
        """Gives the function's result, and what it has written to cells, by the id of their variables."""
        before, self.outer = _thread.binding, current() or _NOTHING
        version = 0 if self.graph is None else self.graph.version
        try:
            self.frame, _thread.binding = sys._getframe(), self
            self.add(cells)
            if self.graph is None:
                tf_ops.start_watching(self._see)
            result = function()
            if self.graph is not None:
                self._check_graphs(tf_ops.graphs_called_since(self.graph, version))
            if self._problem:
                raise self._problem
            return result, {key: cell.current() for key, cell in self.cells.items() if cell.is_written}
        except Exception as error:
            if self._problem is None or error is self._problem:
                raise
            raise self._problem from None
        finally:
            _thread.binding, self.frame, self.call = before, None, None
            bound, self.cells = self.cells, {}  # They refer to this object, and a cycle would keep their tensors.
            tf_binding.release([cell.variable for cell in bound.values()])
            if self.graph is None:
                tf_ops.stop_watching(self._see)

    def outside(self, function: Callable[..., T], *args: Any, **kwargs: Any) -> T:
        """Calls a function with the variables as they are around this binding."""
        before, _thread.binding = _thread.binding, self.outer
        try:
            return function(*args, **kwargs)
        finally:
            _thread.binding = before

    def refuse(self, problem: str) -> TemplateError:
        """The first refusal ends the call, also if TensorFlow replaces it or takes another way."""
        self._problem = self._problem or refusal(self.name, problem)
        return self._problem

    def _see(self, op_type: Any, inputs: Any, attrs: Any, outputs: Any, op_name: Any = None, graph: Any = None) -> None:
        if graph is None and tf_ops.is_function_call(op_type if type(op_type) is str else op_type.decode()):
            self._check_graphs(tf_ops.graphs_being_called(sys._getframe(1)))

    def _check_graphs(self, graphs: list[tf.Graph]) -> None:
        """A graph that was traced earlier has the variables themselves, and no Python runs for it."""
        cells = self.cells.values() if graphs else ()
        by_handle = {id(handle): cell for cell in cells for handle in tf_binding.own_handles(cell.variable)}
        for outer, inner in (capture for graph in graphs for capture in graph.captures):
            cell = by_handle.get(id(outer))
            if cell and (cell.is_replaced or any(tf_ops.writes(op, inner) for op in inner.consumers())):
                cell.refuse(IN_A_TRACE)  # `run` raises it, since no exception may pass through a callback.


IN_A_TRACE = (
    "a tf.function inside the template uses it, and keeps its graph from call to call. "
    "Put tf.function around the template instead, or give the child compile=True."
)
_NOTHING = Binding("")


def is_vectorizing(frame: FrameType | None, stop: FrameType | None = None) -> bool:
    while frame and frame is not stop and not hidden_loops.is_vectorizing(frame):
        frame = frame.f_back
    return frame is not None and frame is not stop


def current() -> Binding | None:
    """The innermost binding. A replica's thread has that of the call which started it."""
    if _thread.binding is not None or not tf_binding.users:
        return _thread.binding
    creators = dict[int, Any](tf_graphs.creators_of(tf_graphs.default_graph()))
    call = getattr(creators.get(tf_graphs.OUR_PRIORITY), "__self__", None)
    return next((plugin for plugin in reversed(call.plugins if call else ()) if isinstance(plugin, Binding)), None)


def cell_of(variable: tf.Variable) -> Any:
    """None if the variable stands for itself."""
    binding = _thread.binding or current()
    while binding is not None:
        if cell := binding.cells.get(id(variable)):
            return cell
        binding = binding.outer
    return None
