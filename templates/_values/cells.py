"""What a bound variable reads and writes."""

import sys
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from .._compat.roles import Role
from .._compat.tf import tf_binding, tf_graphs, tf_recomputation
from .._engine.call import running
from .._engine.creating.creation import create_temporary
from .._errors import TemplateError
from .._frames.stack import Mark, follow, has_marks
from .binding import IN_A_TRACE, Binding, cell_of, is_vectorizing

# Each is told of a bound variable that is about to be used under `tf.recompute_grad`.
BEFORE_RECOMPUTED_USE: list[Callable[[list[tf.Variable]], None]] = []


class Cell:
    """Reads a tensor or another variable. A write goes to that variable, and is refused for a tensor."""

    is_written = False  # Whether it holds a write that no variable has got.

    def __init__(self, binding: Binding, path: str, variable: tf.Variable, value: Any, shape: Any = None) -> None:
        self.binding, self.path, self.variable, self.value = binding, path, variable, value
        self.shape = variable.shape if shape is None else shape

    @property
    def is_replaced(self) -> bool:
        return self.value is not self.variable

    def current(self) -> tf.Tensor:
        """Its value, without the checks of a use."""
        is_tensor = isinstance(self.value, tf.Tensor)
        return self.value if is_tensor else self.binding.outside(tf.convert_to_tensor, self.value)

    def read(self) -> tf.Tensor:
        self._check_use(self.is_replaced)
        return self.current()

    def write(self, method: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        variable = self._writable()
        args, kwargs = tf.nest.map_structure(_read_if_variable, (args, kwargs))
        return self.binding.outside(lambda: getattr(type(variable), method)(variable, *args, **kwargs))

    def handle(self) -> tf.Tensor:
        return self.binding.outside(getattr, self._writable(), "handle")

    def refuse(self, problem: str) -> TemplateError:
        return self.binding.refuse(f"cannot put another value in the place of {self.path!r}: {problem}")

    def _writable(self) -> tf.Variable:
        self._check_use(self.is_replaced)
        if isinstance(self.value, tf.Variable) and not self.binding.is_vectorized:
            return self.value
        cause = "under tf.vectorized_map all members share it" if self.binding.is_vectorized else "it is a tensor here"
        raise self.binding.refuse(
            f"the call writes {self.path!r} or uses its handle, but {cause}. Use `result, values = "
            "template.apply(values, ...)` in place of with_values: it returns what the call has written."
        )

    def _check_use(self, is_changed: bool) -> bool:
        """Refuses where the cell would be used after its call. Says whether this is a trace that outlives it."""
        if tf_recomputation.may_be_running():
            for note in BEFORE_RECOMPUTED_USE:
                note([self.variable])
        if not has_marks(sys._getframe(3), self.binding.frame):
            return False
        marks, call = follow(sys._getframe(3), self.binding.frame).marks, self.binding.call or running.call
        if is_changed and self.variable.trainable and any(map(self._hides_its_gradient, marks)):
            raise self.refuse(
                "a function under tf.custom_gradient uses it, and would give the value no gradient. Pass it to that "
                "function as an argument, or use tf.recompute_grad."
            )
        functions = (mark.frame.f_locals["self"] for mark in marks if mark.role is Role.FUNCTION)
        is_lasting = any(call is None or call.is_outside(function) for function in functions)
        if is_lasting and is_changed:
            raise self.refuse(IN_A_TRACE)
        return is_lasting

    def _hides_its_gradient(self, mark: Mark) -> bool:
        if mark.role is not Role.CUSTOM_GRADIENT or mark.callee is None:
            return False
        is_users = not mark.callee.f_globals.get("__name__", "").startswith("tensorflow.")
        arguments = tf.nest.flatten([mark.frame.f_locals["args"], mark.frame.f_locals["kwargs"]])
        return is_users and all(argument is not self.variable for argument in arguments)


def _read_if_variable(item: Any) -> Any:
    return tf.convert_to_tensor(item) if isinstance(item, tf.Variable) else item


class PureCell(Cell):
    """Keeps what is written, and changes no variable.

    It holds a tensor for as long as it can. A tensor cannot leave a loop or a branch that is being traced, so state
    that is used there moves to a temporary variable, as does state whose handle is needed.
    """

    is_temporary = False
    _first: tf.Tensor | None = None  # What it held before it was written or moved.

    def read(self) -> tf.Tensor:
        is_lasting = self._check_use(self.is_replaced)
        if self.binding.is_in_inner_graph and not (self.variable.trainable or is_lasting or self.binding.is_vectorized):
            self._temporary()  # A later line of the loop may write it.
        value, first = tf.stop_gradient(self.current()) if self.is_temporary else self.current(), self._first
        if first is None or not value.dtype.is_floating or first.shape != value.shape:
            return value
        # As with a variable, the gradient of each read goes to the variable, and none goes through a write.
        is_differentiated = not (tf_graphs.executing_eagerly() and tf_graphs.nothing_records())
        return tf.grad_pass_through(lambda _: tf.identity(value))(first) if is_differentiated else value

    def write(self, method: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self.is_temporary or self.binding.is_in_inner_graph or is_vectorizing(sys._getframe(), self.binding.frame):
            return getattr(self._writable(), method)(*args, **kwargs)
        self._check_use(True)
        new = tf_binding.UPDATES[method](old := self.current(), *args, **kwargs)
        self.shape.assert_is_compatible_with(new.shape)
        self._first = old if self._first is None else self._first
        self.value, self.is_written = tf.stop_gradient(new), True
        return self.value

    def _writable(self) -> tf.Variable:
        self._check_use(True)
        if self.variable.trainable:
            raise self.refuse(
                "it is trainable, and the call writes it in a TensorFlow loop or branch, or uses its handle as a tape "
                "or an optimizer does. Make state with trainable=False, and take gradients outside the template."
            )
        if self.binding.is_vectorized:
            raise self.refuse(
                "under tf.vectorized_map it cannot be written in a TensorFlow loop or branch, or by its handle as "
                "tf.random.Generator does. Use tf.map_fn in place of tf.vectorized_map."
            )
        self.is_written = True
        return self._temporary()

    def _temporary(self) -> tf.Variable:
        if not self.is_temporary:
            with tf_recomputation.inside(self.binding.graph):
                old = self.current()
                self.value, self.is_temporary = create_temporary(old, self.shape), True
            self._first = old if self._first is None else self._first
        return self.value


def meaning_of(variable: tf.Variable) -> Any:
    """The tensor or the unbound variable that a variable stands for here."""
    if (cell := cell_of(variable)) is None:
        return variable
    return cell.binding.outside(meaning_of, cell.value) if isinstance(cell.value, tf.Variable) else cell.value
