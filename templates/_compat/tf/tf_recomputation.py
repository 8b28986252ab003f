"""`tf.recompute_grad`: its forward passes that are running, and a way into their backward passes."""

import contextlib
import functools
import sys
import traceback
import weakref
from collections.abc import Callable
from types import FrameType
from typing import Any

import tensorflow as tf
from tensorflow.python import pywrap_tfe
from tensorflow.python.eager import backprop_util, tape
from tensorflow.python.ops.resource_variable_ops import BaseResourceVariable

from ..roles import Role, role_of_frame
from . import tf_graphs, tf_ops
from .tf_tracing import unconverted

# A forward pass stops the tapes. Little else does, and asking costs next to nothing.
may_be_running = pywrap_tfe.TFE_Py_TapeSetIsStopped
_stop_recording = (sys.modules.get("tensorflow.python.eager.record") or tape).stop_recording


class _Input(BaseResourceVariable):
    """A tensor that passes for a variable, since those are all that get a gradient besides the arguments."""

    def __init__(self, tensor: tf.Tensor, keeps: object) -> None:
        super().__init__(trainable=True, shape=tensor.shape, dtype=tensor.dtype, handle=tensor)
        self._keeps = keeps

    def _read_variable_op(self, no_copy: bool = False) -> tf.Tensor:
        return self.handle


class ForwardPass:
    """One run of a function under `tf.recompute_grad`. It lives as long as its gradient can be asked for."""

    def __init__(self, frame: FrameType) -> None:
        decorator: Any = frame.f_back
        self._kwargs = frame.f_locals["kwargs"]  # Its backward pass has the same dict, and no other has.
        self._inputs: list[tf.Tensor] = []
        traces = (each for each, _ in traceback.walk_stack(frame) if role_of_frame(each) is Role.TRACE)
        trace = None if decorator.f_code.co_name == "_eager_mode_decorator" else next(traces, None)
        self.graph = trace and trace.f_locals["func_graph"]  # None outside all traces.
        inner = decorator.f_locals["f"]
        cell = inner.__closure__[inner.__code__.co_freevars.index("f")]
        if getattr(cell.cell_contents, "func", None) is not _run_either_pass:
            cell.cell_contents = functools.partial(_run_either_pass, cell.cell_contents)
            cell.cell_contents.__name__ = "recomputed"
        with inside(self.graph):
            self.add_input(tf.constant(0.0))  # So that the gradient function keeps this object.

    def add_input(self, tensor: tf.Tensor) -> None:
        """Has the backward pass give a gradient to a tensor that is no argument."""
        self._inputs.append(tensor)
        pywrap_tfe.TFE_Py_VariableWatcherVariableAccessed(_Input(tensor, self))

    def run_again(self, function: Callable[[], Any]) -> Any:
        """Runs the function for the backward pass."""
        graph = None if tf_graphs.executing_eagerly() else tf_graphs.default_graph()
        for tensor in self._inputs if graph and graph.building_function else ():
            # The tape knows of a capture only if it was there when the graph first made it.
            if (captured := tf_graphs.default_graph().capture(tensor)) is not tensor:
                pywrap_tfe.TFE_Py_TapeSetRecordOperation("captured_value", [captured], [tensor], lambda x: [x], None)
        return function()


_passes: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


def forward_passes(cls: Callable[[FrameType], ForwardPass]) -> list[Any]:
    """Those that are running in this thread, each as an instance of `cls`."""
    found = []
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if frame.f_code.co_name == "inner" and role_of_frame(frame) is Role.RECOMPUTATION:
            key = id(frame.f_locals["kwargs"])
            found.append(_passes.get(key) or _passes.setdefault(key, cls(frame)))
    return found


def _run_either_pass(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Takes the function's place in one result of `tf.recompute_grad`."""
    caller = sys._getframe(1)
    if caller.f_code.co_name == "inner_recompute_grad" and (forward := _passes.get(id(caller.f_locals["kwargs"]))):
        return forward.run_again(functools.partial(function, *args, **kwargs))
    return function(*args, **kwargs)


def written_captures(graph: tf.Graph) -> list[tf.Tensor]:
    """The handles of the variables from outside that a graph writes."""
    resources = ((outer, inner) for outer, inner in graph.captures if inner.dtype == tf.resource)
    return [outer for outer, inner in resources if any(tf_ops.writes(op, inner) for op in inner.consumers())]


def reroute(old: tf.Tensor, new: tf.Tensor) -> None:
    """Has the ops that use one tensor use another."""
    uses = [(op, index) for op in old.consumers() for index, tensor in enumerate(op.inputs) if tensor is old]
    for op, index in uses:
        op._update_input(index, new)


def inside(graph: tf.Graph | None) -> contextlib.AbstractContextManager[Any]:
    """Goes back to an enclosing graph, or with None out of all traces."""
    return tf.init_scope() if graph is None else graph.as_default()


def call_recomputing(function: Any, arguments: list[tf.Tensor]) -> Any:
    """Calls a concrete function, and again for its gradient. `tf.recompute_grad` gives none to what it captures."""
    inputs = [tf.convert_to_tensor(tensor) for tensor in (*arguments, *function.captured_inputs)]
    varied = [at for at, tensor in enumerate(inputs) if tensor.dtype != tf.resource]

    def call(tensors: Any) -> list[tf.Tensor]:
        given = dict(zip(varied, tensors, strict=True))
        flat = [given.get(at, tensor) for at, tensor in enumerate(inputs)]
        outputs = function._call_flat(flat[: len(arguments)], flat[len(arguments) :])
        return tf.nest.flatten(outputs, expand_composites=True)

    def forward(*tensors: tf.Tensor) -> Any:
        def backward(*upstream: Any) -> Any:
            copies = [tf.identity(tensor) for tensor in tensors]
            sources = {at: copy for at, copy in enumerate(copies) if backprop_util.IsTrainable(copy)}
            with tf.GradientTape() as inner:
                inner.watch(sources)
                outputs = call(copies)
            used = [at for at, output in enumerate(outputs) if backprop_util.IsTrainable(output)]
            gradients = inner.gradient([outputs[at] for at in used], sources, [upstream[at] for at in used])
            return [gradients.get(at) for at in range(len(tensors))]

        with _stop_recording():
            return call(tensors), backward

    outputs = tf.custom_gradient(unconverted(forward))(*(inputs[at] for at in varied))
    return tf.nest.pack_sequence_as(function.structured_outputs, outputs, expand_composites=True)
