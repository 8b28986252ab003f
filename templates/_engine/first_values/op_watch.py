"""Watches the ops of a first call, for what no request shows: where a value comes from, a variable that was made
behind the creators' back, and a child in a function that has been traced already. Later calls are not watched."""

import enum
import sys
import weakref
from typing import Any

import tensorflow as tf

from ..._compat.bytecode import local
from ..._compat.tf import tf_graphs, tf_ops
from ..._errors import PACKAGE
from ..._frames.heap_walk import Reach
from ..._frames.stack import follow
from ..._state.store import HasStore
from ..call import Call, Mode, Phase, Plugin, running
from ..creating import lifting
from ..ownership.unseen_children import list_from_graphs

_MARK = "templates_origin"  # The attribute in which an eager tensor has the watches of whose arguments it is made.
_RANDOM = "random"
_ENGINE = f"{PACKAGE}._engine."


class Origin(enum.Flag):
    """What goes into a value."""

    NOTHING = 0
    ARGUMENTS = enum.auto()  # The values of the call's tensors or variables, and not just their shapes.
    RANDOM = enum.auto()


def _is_state(value: Any) -> bool:
    return isinstance(value, tf.Variable) or (isinstance(value, tf.Tensor) and value.dtype is tf.resource)


def _id_of_state(state: Any) -> int:
    return id(state.handle if isinstance(state, tf.Variable) and tf_ops.has_one_handle(state) else state)


def is_computed_from(value: Any, variable: tf.Variable) -> bool:
    """As far as the graph or the watch of a first call shows."""
    own, behind = _id_of_state(variable), filter(lambda tensor: tensor is not None, lifting.tensors_behind(value))
    return any(_id_of_state(tensor) == own or own in getattr(tensor, _MARK, ()) for tensor in behind)


def _arguments_of(call: Call) -> list[Any]:
    leaves = tf.nest.flatten([*call.roots[1], *call.roots[2].values()], expand_composites=False)
    tensors = [leaf for leaf in leaves if isinstance(leaf, (tf.Tensor, tf.Variable))]
    return tensors + [leaf.handle for leaf in tensors if isinstance(leaf, tf.Variable) and tf_ops.has_one_handle(leaf)]


class Watch:
    """One call's op callback."""

    _token: object = None
    _arguments: frozenset[int] = frozenset()

    def __init__(self) -> None:
        self._read: dict[int, Any] = {}  # The variables and handles that ops have read, by id.

    def start(self, call: Call) -> None:
        self._call, self._token = call, object()
        try:
            self._arguments = frozenset(map(id, _arguments_of(call)))
        except (TypeError, RecursionError):  # `tf.nest` refuses a dict whose keys cannot be sorted, and a cycle.
            self._arguments = frozenset()
        call.at_end(Phase.UNHOOK, tf_ops.stop_watching, self._see)
        tf_ops.start_watching(self._see)
        if (graph := tf_graphs.default_graph()).building_function and not tf_graphs.executing_eagerly():
            version = graph.version
            call.at_end(
                Phase.SETTLE,
                lambda: list_from_graphs(call, tf_ops.graphs_called_since(graph, version)),
            )

    def has_made(self, value: Any) -> bool:
        return id(value) in self._arguments or self._token in getattr(value, _MARK, ())

    def has_computed_with(self, variable: tf.Variable) -> bool:
        """Whether the user's code has read a variable eagerly."""
        return id(variable) in self._read or (tf_ops.has_one_handle(variable) and id(variable.handle) in self._read)

    def _note_reads(self, state: list[Any], frame: Any) -> None:
        if state := [each for each in state if id(each) not in self._read]:
            while frame and not str(frame.f_globals.get("__name__")).startswith(f"{PACKAGE}."):
                frame = frame.f_back
            if frame and frame.f_code.co_name == "run":  # Else it is ours, as to see what a regularizer gives.
                self._read.update({id(each): each for each in state})

    def _see(self, op_type: Any, inputs: Any, attrs: Any, outputs: Any, op_name: Any = None, graph: Any = None) -> None:
        op_type = op_type if type(op_type) is str else op_type.decode()
        if graph is None and outputs and op_type != "VarHandleOp":
            values = tf_ops.value_inputs(op_type, inputs)
            marks = {mark for value in values for mark in getattr(value, _MARK, ())}
            marks |= {self._token} if not self._arguments.isdisjoint(map(id, values)) else set()
            marks |= {_RANDOM} if tf_ops.is_random(op_type) else set()
            if state := list(filter(_is_state, values)):
                marks.update(map(_id_of_state, state))
                self._note_reads(state, sys._getframe(1))
            for output in outputs if marks else ():
                if isinstance(output, tf_graphs.EagerTensor):
                    setattr(output, _MARK, marks.union(getattr(output, _MARK, ())))
        if running.call is self._call:
            if graph is None and tf_ops.is_function_call(op_type):
                list_from_graphs(self._call, tf_ops.graphs_being_called(sys._getframe(1)))
            elif op_type == "VarHandleOp" and graph is self._call.store.graph:
                self._check_variable(sys._getframe(1))
            elif graph is None and self._call.graph and op_type in lifting.STATE_READS:
                lifting.check_read_is_in_order(self._call, inputs[0], sys._getframe(1))

    def _check_variable(self, frame: Any) -> None:
        call, outer, frames = self._call, frame, []
        while outer and outer is not call.frame:
            if outer.f_globals.get("__name__", "").startswith(_ENGINE) and outer.f_back is not call.frame:
                return
            frames.append(outer)
            outer = outer.f_back
        selves = (local(each, "self") for each in frames)
        variable = next((found for found in selves if isinstance(found, tf.Variable)), None)
        if variable is not None and call.mode is Mode.RECORD:
            problem = (
                f"the {type(variable).__name__} at {call.where(frame)} is made without TensorFlow's variable creators, "
                "as a copy or a subclass of tf.Variable is, so it would be new on each call. Make it with "
                "once(lambda: ...) to keep it, or under `with scratch():` for a fresh one."
            )
            if any(step.site.guards for step in follow(frame, call.frame).steps):
                call.refuse_unless_kept(variable, call.refuse(problem))
            else:
                call.refuse_at_end(problem)


class KeepWatching(Plugin):
    """Watches every call of a template that refers to a `tf.function` whose templates it has not yet called."""

    def __init__(self, templates: list[HasStore]) -> None:
        self._stores = weakref.WeakSet(template._store for template in templates)

    def start(self, call: Call) -> None:
        if not call.is_first and any(id(store) not in call.store.children for store in self._stores):
            call.part(Watch).start(call)


def look_for_hidden_children(call: Call) -> None:
    """At the end of a first call."""

    def stays_outside(_: Any, item: Any) -> bool:
        return not issubclass(type(item), HasStore)

    functions = filter(tf_ops.is_function, Reach(call.roots[:1], stays_outside).everything())
    templates = Reach([function.python_function for function in functions], stays_outside).instances_of(HasStore)
    if hidden := [each for each in templates if each._store not in call.store.tree()]:
        call.store.attach(KeepWatching(hidden))


def origin_of(call: Call, value: Any) -> Origin:
    """What is known to go into a value: from the graph in a trace, and eagerly from the watch of a first call."""
    calls = [call]
    while calls[-1].store.is_inner and calls[-1].parent:
        calls.append(calls[-1].parent)
    watches = [each.part(Watch) for each in calls]
    arguments = {id(tensor) for each in calls if each.graph for tensor in _arguments_of(each)}
    origin = Origin.NOTHING
    for tensor in lifting.tensors_behind(value):
        if tensor is None or id(tensor) in arguments or any(watch.has_made(tensor) for watch in watches):
            origin |= Origin.ARGUMENTS
        elif _RANDOM in getattr(tensor, _MARK, ()) or (
            lifting.is_symbolic(tensor) and tf_ops.is_random(tensor.op.type)
        ):
            origin |= Origin.RANDOM
    return origin
