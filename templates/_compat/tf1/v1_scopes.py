"""TF1's variable scopes, with hooks. A public `custom_getter` costs six times as much, and is not told `reuse`."""

import inspect
import operator
import sys
from types import FrameType, FunctionType, SimpleNamespace
from typing import Any, TypeVar

import tensorflow as tf
from tensorflow.python.eager import context
from tensorflow.python.ops import variable_scope, variables
from tensorflow.python.training import moving_averages

from ..tf.tf_graphs import root_name_scope

S = TypeVar("S", bound="ScopeBase")

# What hands `reuse` down to a new scope.
ENTERING = variable_scope._pure_variable_scope.__enter__.__code__
# What numbers the variables of `zero_debias`, after those that the scope has already.
DEBIASING = next(
    code
    for code in moving_averages._zero_debias.__code__.co_consts
    if getattr(code, "co_name", "") == "_maybe_get_unique"
)


def as_in_a_graph(name: str) -> Any:
    """All that `zero_debias` reads of a variable. An eager one has no `op`."""
    return SimpleNamespace(op=SimpleNamespace(name=name))


def scope_of_recomputation(frame: FrameType) -> Any:
    """The scope in which `tf.recompute_grad` will run its function again."""
    return frame.f_locals["current_var_scope"]


def is_eager() -> bool:
    """`tf.executing_eagerly`, without its three calls. A running template has made the context."""
    return context._context._thread_local_data.is_eager


def can_call_directly(getter: Any, initializer: Any) -> bool:
    """Whether `call_getter` does all that TensorFlow would do before it calls a custom getter."""
    is_plain = type(getter) is FunctionType and (initializer is None or callable(initializer))
    return bool(is_plain and getter.__code__.co_flags & inspect.CO_VARKEYWORDS and is_eager())


def new_variable(**arguments: Any) -> Any:
    """Turns the arguments of `get_variable` into those of a variable, and passes them to the creators."""
    return variable_scope._VariableStore()._get_single_variable(reuse=False, **arguments)


class ScopeBase(variable_scope.VariableScope):
    """A variable scope that keeps `reuse` as the user gave it. Eagerly, TensorFlow's own always claim to reuse."""

    prefix: str  # The scope's full name with a slash.
    folder: str  # The same, relative to its template.
    given_reuse = property(operator.attrgetter("_reuse"))
    # Copies of two settings that each `get_variable` reads, which a property would slow down by a tenth.
    given_getter: Any
    given_dtype: Any
    # TensorFlow reads these for each new scope, and its own properties are slower.
    name, dtype, initializer, regularizer, caching_device, partitioner, use_resource = (
        property(operator.attrgetter(f"_{setting}"))
        for setting in ("name", "dtype", "initializer", "regularizer", "caching_device", "partitioner", "use_resource")
    )

    @classmethod
    def convert(cls: type[S], scope: Any, reuse: Any, root: str | None) -> S:
        """`root` is the prefix of its template's scope, or None if it is that scope."""
        scope._reuse, scope.given_getter, scope.given_dtype = reuse, scope._custom_getter, scope._dtype
        scope.prefix = prefix = f"{scope._name}/" if scope._name else ""
        scope.folder = "" if root is None else prefix.removeprefix(root)
        scope.__class__ = cls
        return scope

    def set_custom_getter(self, custom_getter: Any) -> None:
        self._custom_getter = self.given_getter = custom_getter

    def set_dtype(self, dtype: Any) -> None:
        self._dtype = self.given_dtype = dtype

    def duplicate(self: S) -> S:
        scope = object.__new__(type(self))
        scope.__dict__ = self.__dict__.copy()
        return scope

    def below(self: S, name: str, name_scope: str | None) -> S:
        """The scope that `variable_scope(name)` would open in this one."""
        scope = object.__new__(type(self))
        scope.__dict__ = self.__dict__.copy()
        scope._name = full_name = self.prefix + name
        scope.prefix = prefix = full_name + "/"
        scope.folder, scope._name_scope = f"{self.folder}{name}/", name_scope or prefix
        return scope

    def call_getter(self, getter: Any, innermost: Any, /, **given: Any) -> Any:
        """Fills in the scope's defaults. TensorFlow would also inspect the getter, which costs ten times as much."""
        for name in ("dtype", "initializer", "regularizer", "caching_device", "partitioner", "constraint"):
            if given[name] is None:
                given[name] = self.__dict__[f"_{name}"]
        given["dtype"] = getattr(given["dtype"], "base_dtype", given["dtype"])
        given["synchronization"], given["aggregation"], given["trainable"] = (
            variables.validate_synchronization_aggregation_trainable(
                given["synchronization"], given["aggregation"], given["trainable"], given["name"]
            )
        )
        return getter(getter=innermost, reuse=False, use_resource=True, **given)

    def settings(self, *names: str) -> dict[str, Any]:
        return {name: vars(self)[f"_{name}"] for name in names}

    def change_settings(self, settings: dict[str, Any]) -> None:
        self.__dict__.update({f"_{name}": value for name, value in settings.items()})
        self.given_getter, self.given_dtype = self._custom_getter, self._dtype


def is_a_strategys(getter: Any) -> bool:
    """Whether a custom getter is the one that `strategy.scope()` sets, or is that around a template's own."""
    inner = (cell.cell_contents for cell in getattr(getter, "__closure__", None) or ())
    return any(getattr(each, "__name__", "") == "distributed_getter" for each in (getter, *inner))


def reuse_of(scope: Any) -> Any:
    return scope._reuse


def scope_under(outer: Any, name: str, custom_getter: Any, in_v1_graph: bool) -> Any:
    """A scope of this full name, with the defaults of `outer`."""
    scope = variable_scope.VariableScope(False, name, name_scope=f"{name}/" if name else "")
    for setting in ("initializer", "regularizer", "partitioner", "dtype", "use_resource", "constraint"):
        setattr(scope, f"_{setting}", getattr(outer, setting))
    scope._caching_device = outer.caching_device if in_v1_graph else None
    inherited = outer._custom_getter
    scope._custom_getter = custom_getter and variable_scope._maybe_wrap_custom_getter(custom_getter, inherited)
    scope._custom_getter = scope._custom_getter or inherited
    return scope


class ScopeCounts(dict[str, int]):
    """The scopes that have been opened, in order. TensorFlow consults it as it opens, numbers and closes one."""

    def opening(self, scope: Any, source: Any, reuse: Any) -> None:
        """Called as `scope` is entered. It inherits from `source`, and `reuse` is as the user wrote it."""
        raise NotImplementedError

    def note_opened(self, name: str) -> None:
        self.pop(name, None)
        self[name] = 1

    def __contains__(self, name: Any) -> bool:
        opening = sys._getframe(2).f_locals
        entering = opening["self"]
        if scope := opening.get("variable_scope_object"):
            self.opening(scope, entering._old, entering._reuse)
        else:
            self.opening(entering._cached_variable_scope_object, entering._name_or_scope, entering._reuse)
        self.pop(name, None)  # TensorFlow puts it in again, at the end.
        return False

    def __copy__(self) -> "ScopeCounts":
        return type(self)(self.items())


class VariableTable(variable_scope._VariableStore):
    """Leaves the defaults, getters and partitions of `get_variable` to TensorFlow, and asks for each variable."""

    def __init__(self, partitioned: dict[str, Any], reuse: Any) -> None:
        super().__init__()
        self._partitioned_vars, self._reuse = dict(partitioned), reuse
        self.is_partitioned = False

    def single_variable(self, reuse: Any, options: dict[str, Any]) -> Any:
        raise NotImplementedError

    def partitions_made(self, name: str, whole: Any) -> None:
        raise NotImplementedError

    def get_variable(self, name: str, *args: Any, **options: Any) -> Any:
        if name in self._partitioned_vars and options.get("partitioner") is None and self._reuse:
            return self._get_partitioned_variable(name, shape=options.get("shape"), dtype=options.get("dtype"))
        return super().get_variable(name, *args, **options)

    def as_getter(self, *args: Any, reuse: Any = None, **options: Any) -> Any:
        """Answers as the innermost getter does. Custom getters may give that `reuse`, even eagerly."""
        self._reuse = reuse or self._reuse
        with root_name_scope():
            return self.get_variable(*args, **options)

    def _get_partitioned_variable(self, name: str, partitioner: Any = None, **options: Any) -> Any:
        self.is_partitioned, self._reuse = True, options.pop("reuse", None) or self._reuse
        is_new = name not in self._partitioned_vars
        reuse = tf.compat.v1.AUTO_REUSE if is_new or partitioner else True
        whole = super()._get_partitioned_variable(name, partitioner, reuse=reuse, **options)
        if is_new:
            self.partitions_made(name, whole)
        else:
            for index, part in enumerate(whole):
                self._get_single_variable(f"{name}/part_{index}", part.shape, part.dtype.base_dtype)
        return whole

    def _get_single_variable(
        self, name: str, shape: Any = None, dtype: Any = None, reuse: Any = None, **options: Any
    ) -> Any:
        reuse = self._reuse if reuse in (None, False) or options.get("partition_info") else reuse
        return self.single_variable(reuse, {**options, "name": name, "shape": shape, "dtype": dtype})
