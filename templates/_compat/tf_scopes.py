"""TF1's variable scopes, with hooks. A public `custom_getter` costs six times as much, and is not told `reuse`."""

import functools
import inspect
import operator
import sys
from collections.abc import Iterator
from types import FrameType, FunctionType, SimpleNamespace
from typing import Any, TypeVar

import tensorflow as tf
from tensorflow.python.ops import variable_scope, variables

from .tf_graphs import executing_eagerly, root_name_scope

S = TypeVar("S", bound="ScopeBase")

# The function of `zero_debias` that numbers its variables, after those that the scope has already.
_DEBIASING = "_maybe_get_unique"


def is_debiasing(frame: FrameType) -> bool:
    return frame.f_code.co_name == _DEBIASING and frame.f_globals["__name__"].endswith(".moving_averages")


def as_in_a_graph(name: str) -> Any:
    """All that `zero_debias` reads of a variable. An eager one has no `op`."""
    return SimpleNamespace(op=SimpleNamespace(name=name))


def scope_of_recomputation(frame: FrameType) -> Any:
    """The scope in which `tf.recompute_grad` will run its function again."""
    return frame.f_locals["current_var_scope"]


def can_call_directly(getter: Any, initializer: Any) -> bool:
    """Whether `call_getter` does all that TensorFlow would do before it calls a custom getter."""
    is_plain = type(getter) is FunctionType and (initializer is None or callable(initializer))
    return bool(is_plain and getter.__code__.co_flags & inspect.CO_VARKEYWORDS and executing_eagerly())


def new_variable(**arguments: Any) -> Any:
    """Turns the arguments of `get_variable` into those of a variable, and passes them to the creators."""
    return variable_scope._VariableStore()._get_single_variable(reuse=False, **arguments)


class ScopeBase(variable_scope.VariableScope):
    """A variable scope that keeps `reuse` as the user gave it. Eagerly, TensorFlow's own always claim to reuse."""

    prefix: str  # The scope's full name with a slash.
    folder: str  # The same, relative to its template.
    given_reuse = property(operator.attrgetter("_reuse"))
    given_getter = property(operator.attrgetter("_custom_getter"))
    dtype = property(operator.attrgetter("_dtype"))

    @classmethod
    def convert(cls: type[S], scope: Any, reuse: Any) -> S:
        scope.__class__, scope._reuse = cls, reuse
        scope.prefix = f"{scope.name}/" if scope.name else ""
        return scope

    def duplicate(self: S) -> S:
        scope = object.__new__(type(self))
        scope.__dict__ = self.__dict__.copy()
        return scope

    def below(self: S, name: str, name_scope: str | None) -> S:
        """The scope that `variable_scope(name)` would open in this one."""
        scope = object.__new__(type(self))
        scope.__dict__ = self.__dict__.copy()
        scope._name = full_name = self.prefix + name
        scope.prefix, scope.folder = f"{full_name}/", f"{self.folder}{name}/"
        scope._name_scope = name_scope or scope.prefix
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
    """How often each scope has been opened. TensorFlow consults it as it opens, numbers and closes one."""

    def opening(self, scope: Any, source: Any, reuse: Any, default_name: str | None) -> None:
        """Called as `scope` is entered. It inherits from `source`; the rest is as the user wrote it."""
        raise NotImplementedError

    @functools.cached_property
    def _trail(self) -> list[str]:
        return []

    def note_opened(self, name: str) -> None:
        self[name] = 1
        self._trail.append(name)

    def close_under(self, prefix: str) -> None:
        """Only the scopes that were opened last can be under the one that closes, so this takes linear time."""
        trail = self._trail
        while trail and trail[-1].startswith(prefix):
            self[trail.pop()] = 0

    def __contains__(self, name: object) -> bool:
        # Only the `variable_scope` statement still has `reuse` as the user gave it.
        opening, statement = sys._getframe(2).f_locals, sys._getframe(3).f_locals.get("self")
        entering = opening["self"]
        given = entering._name_or_scope
        scope = opening.get("variable_scope_object") or entering._cached_variable_scope_object
        is_numbered = statement and getattr(statement, "_name_or_scope", given) is None
        source = entering._old if isinstance(given, str) else given
        default_name = getattr(statement, "_default_name", None) if is_numbered else None
        self.opening(scope, source, getattr(statement, "_reuse", None), default_name)
        self._trail.append(scope.name)
        return super().__contains__(name)

    def __iter__(self) -> Iterator[str]:
        """TensorFlow would look at every name as a scope closes, to reset those under it."""
        self.close_under(variable_scope.get_variable_scope().prefix)
        return iter(())

    def __copy__(self) -> "ScopeCounts":
        copy = type(self)(self.items())
        copy._trail = list(self._trail)
        return copy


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

    def as_getter(self, *args: Any, **options: Any) -> Any:
        """Answers as the innermost getter does, which custom getters call."""
        with root_name_scope():
            return super().get_variable("", custom_getter=lambda getter, **_: getter(*args, **options))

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
