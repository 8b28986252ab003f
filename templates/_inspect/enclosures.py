"""Whether the code that is running is a real part of a call, and whether a graph could return what it computes."""

import enum
import itertools
from types import FrameType
from typing import NamedTuple

import tensorflow as tf

from .._compat import hidden_loops, sonnet_calls
from .._compat.bytecode import local
from .._compat.keras import keras_layers
from .._compat.roles import Role
from .._compat.tf import tf_graphs
from .._compat.tf.tf_tracing import is_thrown_away
from .._engine.call import Call, Mode
from .._engine.creating import creation
from .._frames.stack import Mark, Stack, follow


class Enclosure(enum.Enum):
    """What keeps a tensor from being returned."""

    LOOP = "a loop over tensors"
    BRANCH = "a branch on a tensor"
    FUNCTION = "a tf.function"
    RECOMPUTATION = "tf.recompute_grad"


class Situation(NamedTuple):
    """Where some code runs in a call."""

    stack: Stack
    enclosure: Enclosure | None


def situation_of(call: Call, frame: FrameType | None) -> Situation | None:
    """None for a rehearsal: code that runs only to make something or to learn its shapes, and not on every call."""
    graphs, stack = _inner_graphs(call), follow(frame, call.frame)
    if call.mode is Mode.KEEP or any(is_thrown_away(graph) for graph in graphs):
        return None
    if any(_is_building(method, call) for method in stack.methods):
        return None
    loops, is_in_loop = {mark.frame for mark in stack.marks if mark.role in (Role.LOOP, Role.CONVERTED_LOOP)}, False
    while frame and frame is not call.frame:
        if frame.f_globals is vars(creation) or (not is_in_loop and hidden_loops.is_rnn_loop(frame)):
            return None
        is_in_loop, frame = is_in_loop or frame in loops or hidden_loops.is_vectorizing(frame), frame.f_back
    if is_in_loop:
        return Situation(stack, Enclosure.LOOP)
    if any(map(_is_branch_on_tensor, stack.marks)):
        return Situation(stack, Enclosure.BRANCH)
    is_recomputed = any(mark.role is Role.RECOMPUTATION for mark in stack.marks)
    return Situation(stack, Enclosure.FUNCTION if graphs else Enclosure.RECOMPUTATION if is_recomputed else None)


def _is_building(method: FrameType, call: Call) -> bool:
    name = method.f_code.co_name
    if name in ("__call__", "call") or (owner := local(method, "self")) is call.instance:
        return False
    return keras_layers.is_building(owner, name) and (keras_layers.is_layer(owner) or sonnet_calls.is_module(owner))


def _is_branch_on_tensor(mark: Mark) -> bool:
    if mark.role is not Role.BRANCH:
        return False
    return mark.frame.f_code.co_name != "smart_cond" or bool(tf.is_tensor(mark.frame.f_locals["pred"]))


def _inner_graphs(call: Call) -> list[tf.Graph]:
    """The graphs that are being traced inside a call."""
    graphs = [] if tf_graphs.executing_eagerly() else tf_graphs.enclosing_graphs()
    return [g for g in itertools.takewhile(lambda graph: graph is not call.graph, graphs) if g.building_function]
