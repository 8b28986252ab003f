"""What a template records of each thing that it makes, and the keys that it finds them by."""

import dataclasses
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, TypeVar

import tensorflow as tf

from .._compat.keras.keras_layers import Settings, Weight
from .._compat.tf import tf_variables
from . import stacks


class Place(NamedTuple):
    """Where in the program a request is made."""

    sites: tuple[str, ...]  # The module and the text of each call on the way, innermost first.
    folder: str  # The variable scope, relative to the template.
    name: str | None
    labels: tuple[str, ...] = ()  # The names of the layers that ask.
    from_outside: bool = False  # Whether an object that is older than the call asks.
    turns: tuple[Hashable, ...] = ()  # The turn of each Python loop and the arm of each branch, innermost first.


class Key(NamedTuple):
    """Tells a request from every other in the same call, and is the same on every call."""

    place: Place
    passes: Hashable  # How often the call had passed the place before.
    keepers: tuple[int, ...] = ()  # The ids of the outside objects that ask, for as long as one may keep it.


class Spec(NamedTuple):
    """A shape and a dtype, in any form that TensorFlow takes. None fits everything."""

    shape: Any
    dtype: Any

    def fits(self, value: Any) -> bool:
        if self.dtype is value.dtype and type(self.shape) is tf.TensorShape and self.shape == value.shape:
            return True
        same_dtype = self.dtype is None or tf.as_dtype(self.dtype).base_dtype == tf.as_dtype(value.dtype).base_dtype
        return bool(same_dtype and tf.TensorShape(value.shape).is_compatible_with(self.shape))

    def text(self, otherwise: Any = None) -> str:
        """For a message. What it leaves open is taken from `otherwise`."""
        shape = otherwise.shape if self.shape is None and otherwise is not None else self.shape
        return f"{tf.as_dtype(self.dtype or otherwise.dtype).base_dtype.name} {tf.TensorShape(shape)}"


def spec_of(value: Any) -> Spec:
    return Spec(value.shape, tf.as_dtype(value.dtype).base_dtype)


class Check:
    """What one rule remembers of an entry, in order to look at later requests for it."""

    def asked_again(self, request: Any, entry: Any, initial_value: Any) -> None:
        """May refuse the request."""


C = TypeVar("C", bound=Check)


@dataclasses.dataclass(eq=False, kw_only=True)
class Entry:
    """Something that a template has made or called."""

    where: str  # The user's file and line, for messages.
    path: str = ""  # Empty if the template does not list it.
    making_call: object = None  # The call that made it, while that call runs.
    is_kept: bool = False  # Whether an outside or `once` object holds it, and so will not ask for it again.
    keeper: Callable[[], Any] | None = None  # Gives that outside object.
    pinned: tuple[Any, ...] = ()  # Objects whose ids are in its key, and must not go to others.
    traced_in: weakref.WeakSet[Any] | None = None  # Inner `tf.function`s whose graphs hold it.
    checks: tuple[Check, ...] = ()

    def check_of(self, cls: type[C]) -> C | None:
        return next((check for check in self.checks if isinstance(check, cls)), None)

    def drop_check(self, check: Check) -> None:
        self.checks = tuple(other for other in self.checks if other is not check)

    def note_traced_in(self, function: Any) -> None:
        if self.traced_in is None:
            self.traced_in = weakref.WeakSet()
        self.traced_in.add(function)

    def set_kept(self, is_kept: bool, keeper: object = None, pinned: tuple[Any, ...] = ()) -> None:
        self.is_kept, self.pinned = is_kept, pinned
        if keeper is not None:
            self.keeper = weakref.ref(keeper) if hasattr(type(keeper), "__weakref__") else lambda: keeper


@dataclasses.dataclass(eq=False, kw_only=True)
class ObjectEntry(Entry):
    """What `once` keeps. The variables in it have entries of their own."""

    value: Any
    layers: Sequence[Any] = ()  # The Keras layers that it is, or is a list or dict of.
    variable_ids: Sequence[int] = ()  # Their variables, as they were last seen.


@dataclasses.dataclass(eq=False, kw_only=True)
class VariableEntry(Entry):
    """A variable."""

    value: tf.Variable = None  # None until it has been created.
    asked: tuple[Any, ...] | None = None  # A request that has been checked. Repeats of it need no further check.
    is_local: bool = False  # Whether it is in TF1's collection of local variables.
    regularizer: Callable[[Any], Any] | None = None
    weight: Weight | None = None  # What its Keras layer says of it. An inline layer's lasts until the call ends.
    is_trained: bool | None = None  # For an inline layer's weight: whether any call has had it trainable.
    is_frozen: bool = False  # Whether its template is.
    freezings: int = 0  # How often that flag has been set.
    former_path: str = ""  # The path that some files have for it, which differs by something that means nothing.
    came_with: str | None = None  # The folder of the `once` object that had it before the template had that object.
    part_of: tuple[list[int], list[int]] | None = None  # For a partition: the whole's shape, and the offset in it.
    block_rank: int | None = None  # For a stack: the rank of one block's slice.
    folders: tuple[str, ...] = ()  # The folders of the layers that made it, outermost first.
    restored_at: int | None = None  # When the `load` or restore that gave it a value was asked for.

    @property
    def settings(self) -> Settings:
        if (weight := self.weight) is None:
            trainable = self.value.trainable if self.is_trained is None else self.is_trained
            settings = Settings(trainable, self.value.constraint, self.regularizer)
        elif not (settings := weight.settings()).trainable and self.is_trained and not self.is_kept:
            settings = settings._replace(trainable=True)
        if self.block_rank is not None:
            settings = settings._replace(regularizer=stacks.penalty(settings.regularizer, self.block_rank))
        return settings.frozen() if self.is_frozen else settings

    def set_frozen(self, is_frozen: bool) -> None:
        self.is_frozen, self.freezings = is_frozen, self.freezings + 1
        if self.weight and self.is_kept and self.value.trainable:
            self.weight.set_trainable(not is_frozen)

    def set_variable(self, variable: tf.Variable, collections: Any = None) -> None:
        self.value, self.is_local = variable, tf.compat.v1.GraphKeys.LOCAL_VARIABLES in (collections or ())
        tf_variables.prepare_for_tracking(variable)
        if self.block_rank is not None:
            tf_variables.amend_variable(
                variable, variable.trainable, stacks.limit(variable.constraint, self.block_rank)
            )

    def lend_to(self, weight: Weight) -> None:
        """Called as a layer gets the variable. `follow` comes at the end of that call."""
        if self.is_trained is None:
            self.is_trained = self.making_call is None and self.value.trainable
        self.weight = weight
        if not self.value.trainable and weight.settings().trainable:  # An earlier call had the layer frozen.
            tf_variables.amend_variable(self.value, True, self.value.constraint)

    def follow(self, weight: Weight) -> None:
        """Takes over what Keras decided about the variable after it was created."""
        settings = weight.settings()
        if self.is_kept:
            self.weight = weight if self.path else None
            trainable = self.value.trainable or bool(weight.given and weight.given.trainable)
        else:
            self.weight, self.regularizer = None, settings.regularizer
            trainable = self.is_trained = self.is_trained or settings.trainable
            if trainable and not settings.trainable and settings.regularizer:
                self.regularizer = lambda variable: tf.stop_gradient(settings.regularizer(variable))
            weight.drop_repeats(self.value)
        tf_variables.amend_variable(self.value, trainable, stacks.limit(settings.constraint, self.block_rank))
        if weight.is_overwritten_by_gradient():
            self.value.overwrite_with_gradient = True  # Keras's optimizers look for this on any variable.
        if self.is_frozen and self.is_kept:
            self.set_frozen(True)

    def overwrite(self, value: Any) -> None:
        """Gives the variable a saved value: now, or in a v1 graph when it is initialized."""
        with tf.init_scope():
            assignment = tf_variables.set_everywhere(self.value, value)
            if not tf.executing_eagerly():
                tf_variables.set_initializer(self.value, assignment)

    def is_behind(self, moment: int) -> bool:
        """Whether no `load` or restore has set the variable at that moment or since."""
        return tf_variables.restored_at(self.value) < moment

    def mark_restored(self, moment: int) -> None:
        self.restored_at = moment
        if self.value is not None:
            tf_variables.mark_restored(self.value, moment)
