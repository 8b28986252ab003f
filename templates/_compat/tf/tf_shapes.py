"""Notices where the user's code, as it is traced, takes the `None` of an unknown size out of a tensor's shape."""

import contextlib
import dis
import functools
import itertools
import sys
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

import tensorflow as tf
from tensorflow.python.eager import context

from ..libraries import KERAS_PACKAGES
from . import tf_ops
from .tf_graphs import FuncGraph
from .tf_tracing import unconverted

# These are written for unknown sizes.
_LIBRARIES = {"tensorflow", *KERAS_PACKAGES, "tensorflow_probability", "tf_slim", "sonnet", __name__.partition(".")[0]}
_PASSING_ON = (__name__, "tensorflow.python.autograph.", "tensorflow.python.util.")


class SizeWatch:
    """Gives each tensor of a trace that has unknown sizes a shape that reports to this."""

    def __init__(self) -> None:
        self._reads: dict[object, str] = {}  # For each function that has read an unknown size: its name.
        self._prepared: set[object] = set()  # The functions that call `tf.shape`, and so expect unknown sizes.
        self._tensors: list[tf.Tensor] = []
        self._gradients: list[Callable[[], object]] = []  # The backward functions of each `tf.custom_gradient`.

    def reader(self) -> str | None:
        """The name of a function that may have mistaken `None` for a size."""
        return next((name for function, name in self._reads.items() if function not in self._prepared), None)

    @contextlib.contextmanager
    def watching(self, inputs: list[tf.Tensor]) -> Iterator[None]:
        """Watches a graph's inputs, and the outputs of all ops that this thread adds."""
        self._watch(inputs)
        tf_ops.start_watching(self._see_op)
        try:
            yield
            # They are traced later, when nothing watches.
            for gradient in self._gradients[:]:
                with FuncGraph("build").as_default():
                    gradient()
        finally:
            tf_ops.stop_watching(self._see_op)
            for tensor in self._tensors:
                vars(tensor).pop("set_shape", None)
                tensor._shape_val = None
            self._tensors, self._gradients = [], []

    def _see_op(
        self, op_type: Any, inputs: Any, attrs: Any, outputs: Any, op_name: Any = None, graph: Any = None
    ) -> None:
        if graph is None:
            return
        if op_type in ("Shape", b"Shape"):
            callers = itertools.pairwise(_frames())
            callee, caller = next((pair for pair in callers if _is_users(pair[1])), (None, None))
            if callee and caller and callee.f_code.co_name in ("shape", "shape_v2"):
                self._prepared.add(_function_of(caller))
        elif op_type in ("IdentityN", b"IdentityN") and (gradient := _custom_gradient()):
            self._gradients.append(functools.partial(gradient, *outputs))
        self._watch(outputs)

    def _watch(self, tensors: list[tf.Tensor]) -> None:
        for tensor in tensors:
            if not tensor.shape.is_fully_defined():
                self._tensors.append(tensor)
                tensor.set_shape = unconverted(functools.partial(self._set_shape, tensor))
                tensor._shape_val = _Shape(tensor.shape, self)

    def _set_shape(self, tensor: tf.Tensor, shape: Any) -> None:
        type(tensor).set_shape(tensor, shape)
        tensor._shape_val = _Shape(tensor.shape, self)

    def note(self, sizes: list[Any], is_iterated: bool = False) -> None:
        """Called with the sizes that a shape hands out."""
        unknown = [index for index, size in enumerate(sizes) if tf.compat.dimension_value(size) is None]
        if unknown and _is_users(frame := next(_frames())) and not (is_iterated and _drops(frame, unknown)):
            self._reads.setdefault(_function_of(frame), frame.f_code.co_name.removeprefix("tf__"))


def watch_too(outputs: Any) -> None:
    """For the outputs of a function's call, which TensorFlow does not report."""
    for callback in context.context().op_callbacks:
        if type(watch := getattr(callback, "__self__", None)) is SizeWatch:
            watch._watch([output for output in tf.nest.flatten(outputs) if output is not None])


class _Shape(tf.TensorShape):
    """A shape that reports the unknown sizes that it hands out."""

    def __init__(self, shape: tf.TensorShape, watch: SizeWatch) -> None:
        super().__init__(shape)
        self._watch = watch

    def __getitem__(self, key: Any) -> Any:
        found = super().__getitem__(key)
        if isinstance(key, slice):
            return found if found.is_fully_defined() else _Shape(found, self._watch)
        self._watch.note([found])
        return found

    def __iter__(self) -> Any:
        self._watch.note(self._dims or [], is_iterated=True)
        return super().__iter__()

    def __eq__(self, other: object) -> Any:
        self._watch.note(self._dims or [])
        return super().__eq__(other)

    def __ne__(self, other: object) -> Any:
        return not self == other

    __hash__ = tf.TensorShape.__hash__

    @unconverted
    def is_compatible_with(self, other: Any) -> Any:
        given = tf.TensorShape(other)
        if given.rank is not None and self._dims is not None:
            self._watch.note(
                [size for size, wanted in zip(self._dims, given.as_list(), strict=False) if wanted is not None]
            )
        return super().is_compatible_with(other)

    @property
    def rank(self) -> Any:
        self._watch.note([super().rank])
        return super().rank

    ndims = rank

    @property
    def dims(self) -> Any:
        return self._for_user(super().dims)

    @unconverted
    def as_list(self) -> Any:
        return self._for_user(super().as_list())

    @unconverted
    def num_elements(self) -> Any:
        self._watch.note([count := super().num_elements()])
        return count

    def _for_user(self, sizes: list[Any] | None) -> Any:
        return _Sizes(sizes).reporting_to(self._watch) if sizes and _is_users(next(_frames())) else sizes


class _Sizes(list[Any]):
    """The same for a shape's list."""

    _watch = SizeWatch()  # For a copy, as `tf.nest` makes.

    def reporting_to(self, watch: SizeWatch) -> "_Sizes":
        self._watch = watch
        return self

    def __getitem__(self, key: Any) -> Any:
        found = super().__getitem__(key)
        if isinstance(key, slice):
            return _Sizes(found).reporting_to(self._watch)
        self._watch.note([found])
        return found

    def __iter__(self) -> Any:
        self._watch.note(self.copy(), is_iterated=True)
        return super().__iter__()

    def __eq__(self, other: object) -> Any:
        self._watch.note(self.copy())
        return super().__eq__(other)

    def __ne__(self, other: object) -> Any:
        return not self == other


def _frames() -> Iterator[FrameType]:
    """The stack from here outward, without the frames that only pass a call on."""
    frame: FrameType | None = sys._getframe()
    while frame:
        if not frame.f_globals.get("__name__", "").startswith(_PASSING_ON):
            yield frame
        frame = frame.f_back


def _custom_gradient() -> Callable[..., object] | None:
    """The backward function for the op that is being added, if the user's `tf.custom_gradient` is adding it."""
    frames = itertools.takewhile(lambda frame: not _is_users(frame), _frames())
    own = next((frame.f_locals for frame in frames if frame.f_code.co_name == "_graph_mode_decorator"), None)
    is_users = own and getattr(own["grad_fn"], "__module__", "").partition(".")[0] not in _LIBRARIES
    return own["tape_grad_fn"] if own and is_users else None


def _is_users(frame: FrameType) -> bool:
    return frame.f_globals.get("__name__", "").partition(".")[0] not in _LIBRARIES


def _function_of(frame: FrameType) -> object:
    """AutoGraph splits a function into several, in a file of their own."""
    return frame.f_code.co_filename if "__autograph_generated_file" in frame.f_code.co_filename else frame.f_code


def _drops(frame: FrameType, positions: list[int]) -> bool:
    """Whether the frame is unpacking these items into names that it never reads, as in `_, width = x.shape`."""
    code = list(dis.get_instructions(frame.f_code))
    current, *following = (each for each in code if each.offset >= frame.f_lasti)
    stored = _names(itertools.takewhile(lambda each: each.opname.startswith("STORE_FAST"), following))
    read = _names(each for each in code if "LOAD_FAST" in each.opname)
    return current.opname == "UNPACK_SEQUENCE" and all(at < len(stored) and stored[at] not in read for at in positions)


def _names(instructions: Iterator[dis.Instruction]) -> list[str]:
    return [name for each in instructions for name in (each.argval if type(each.argval) is tuple else [each.argval])]
