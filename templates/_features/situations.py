"""Whether the code that is running is a real part of a call, and whether a graph could return what it computes.

The answers come from the stack and the source, so that an eager call gives those of a trace.
"""

import enum
import itertools
import re
from types import FrameType

import tensorflow as tf

from .._compat import keras_layers, keras_state, sonnet_calls, tf_graphs
from .._compat.roles import Role
from .._engine import creation
from .._engine.call import Call, Mode
from .._engine.turns import is_in_tensor_loop
from .._stack.frames import Mark, Stack
from .._stack.loops import has_tensor_value

_THROWN_AWAY = re.compile("^build$|scratch_graph")  # The names of graphs that only make variables or find shapes.


class Enclosure(enum.Enum):
    """What keeps a tensor from being returned."""

    LOOP = "a loop over tensors"
    BRANCH = "a branch on a tensor"
    FUNCTION = "a tf.function"
    RECOMPUTATION = "tf.recompute_grad"


def is_rehearsal(call: Call, frame: FrameType | None, stack: Stack) -> bool:
    """Whether the code runs only to make something or to learn its shapes, which not every call does."""
    if call.mode is Mode.KEEP or any(_THROWN_AWAY.search(getattr(g, "name", "")) for g in _inner_graphs(call)):
        return True
    if any(_is_building(method, call) for method in stack.methods):
        return True
    loops, is_in_loop = {mark.frame for mark in stack.marks if mark.role is Role.LOOP}, False
    while frame and frame is not call.frame:
        if frame.f_globals is vars(creation) or (not is_in_loop and keras_state.is_rnn_loop(frame)):
            return True
        is_in_loop, frame = is_in_loop or frame in loops, frame.f_back
    return False


def _is_building(method: FrameType, call: Call) -> bool:
    name = method.f_code.co_name
    if name in ("__call__", "call") or (owner := method.f_locals.get("self")) is call.instance:
        return False
    return keras_layers.is_building(owner, name) and (keras_layers.is_layer(owner) or sonnet_calls.is_module(owner))


def enclosure_of(call: Call, stack: Stack) -> Enclosure | None:
    roles = {mark.role for mark in stack.marks}
    if Role.LOOP in roles or Role.CONVERTED_LOOP in roles or is_in_tensor_loop(stack):
        return Enclosure.LOOP
    tests = (has_tensor_value(test, frame) for frame, site in stack.steps for test in site.guards)
    if any(map(_is_branch_on_tensor, stack.marks)) or any(tests):
        return Enclosure.BRANCH
    if _inner_graphs(call):
        return Enclosure.FUNCTION
    return Enclosure.RECOMPUTATION if Role.RECOMPUTATION in roles else None


def _is_branch_on_tensor(mark: Mark) -> bool:
    if mark.role is not Role.BRANCH:
        return False
    return mark.frame.f_code.co_name != "smart_cond" or bool(tf.is_tensor(mark.frame.f_locals["pred"]))


def _inner_graphs(call: Call) -> list[tf.Graph]:
    """The graphs that are being traced inside a call."""
    graphs = [] if tf_graphs.executing_eagerly() else tf_graphs.enclosing_graphs()
    return [g for g in itertools.takewhile(lambda graph: graph is not call.graph, graphs) if g.building_function]
