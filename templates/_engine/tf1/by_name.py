"""Answers `get_variable` inside a template, by TF1's graph-mode rules in every mode (rule 2)."""

import copy
import dataclasses
import functools
import itertools
import sys
from types import FrameType
from typing import Any

import tensorflow as tf

from ... import _older_files
from ..._compat.keras import keras_layers
from ..._compat.roles import Role
from ..._compat.tf import tf_graphs
from ..._compat.tf1 import v1_scopes
from ..._frames.owners import owners_in
from ..._frames.stack import Mark, Stack, follow, has_marks
from ..._numbering import base_of
from ..._state.entries import Spec, VariableEntry
from ..._state.store import Store
from ..call import Call, Mode, Phase
from ..checks import check_fits, check_marks, check_new, loop_refusal
from ..creating.creation import make, shape_and_dtype
from ..creating.scratch import is_fresh, make_fresh
from ..ownership.naming import plain_prefix, without_template_numbers
from ..ownership.recording import note_functions
from ..place.turns import Turns, is_in_tensor_loop
from . import regularizers
from .warm_start import WarmStart

_COMPARABLE_SHAPES = (list, tuple, tf.TensorShape, int, type(None))
_SCRATCH = Mode.SCRATCH


def replay(
    call: Call, scope: Any, name: str, shape: Any, dtype: Any, initializer: Any, reuse: Any, frame: FrameType
) -> Any:
    """The variable, if the same request has been checked before; otherwise None."""
    entry, passes = call.store.by_name.get(name := f"{scope.prefix}{name}"), call.passes
    asked = (type(shape), shape, scope.given_dtype if dtype is None else dtype, type(initializer))
    if entry is None or entry.asked != asked or call.mode is _SCRATCH:
        return None
    # Neither the frame that asks nor that of the template's function has a role, and often there is no other.
    top, caller = call.frame, frame.f_back
    if name in passes or (caller is not top and caller and caller.f_back is not top and has_marks(caller, top)):
        _count_name(call, name, reuse or scope.given_reuse, frame)
    else:
        passes[name] = 1
    return call.hand_out(entry) if call.plugins else entry.value


class InnermostGetter:
    """What a custom getter calls in the end, with a full name. It is `replay`'s scope, too."""

    prefix, given_dtype = "", None

    def __init__(self, call: Call, scope: Any, reuse: Any) -> None:
        self._call, self._scope, self.given_reuse = call, scope, reuse or scope.given_reuse

    def __call__(self, name: str, shape: Any = None, dtype: Any = tf.float32, *args: Any, **options: Any) -> Any:
        asked, initializer = None, options.get("initializer")
        if not args and options.get("partitioner") is None:
            reuse, frame = options.get("reuse"), sys._getframe(1)
            if (variable := replay(self._call, self, name, shape, dtype, initializer, reuse, frame)) is not None:
                return variable
            asked = (type(shape), shape, dtype, type(initializer))
        requests = NamedRequests(self._call, self._scope, asked, self.given_reuse)
        return requests.as_getter(name, shape, dtype, *args, **options)


def times_asked(call: Call, name: str, frame: FrameType) -> int:
    """How often the call has asked for a name, not counting the earlier turns of a TensorFlow loop."""
    return _times_asked(call, name, follow(frame, call.frame))


def _times_asked(call: Call, name: str, stack: Stack) -> int:
    turns = Turns(call, stack).found if any(mark.role is Role.FUNCTION for mark in stack.marks) else []
    return call.passes.so_far(name, call.passes.repetitions(call.store, stack, turns))


def _count_name(call: Call, name: str, reuse: Any, frame: FrameType) -> None:
    """Notes a use of a name, and refuses a second one without reuse."""
    if has_marks(frame, call.frame):
        stack = follow(frame, call.frame)
        _times_asked(call, name, stack)
        note_functions(filter(None, [call.store.by_name.get(name)]), stack.marks)
        if reuse:
            stack = stack._replace(marks=[mark for mark in stack.marks if not _finds_it_again(call, name, mark)])
        check_marks(call, stack, repr(name), frame, is_reused=bool(reuse))
    if not reuse and call.passes.get(name):
        entry = call.store.by_name[name]
        if is_in_tensor_loop(follow(frame, call.frame)):
            raise loop_refusal(call, repr(entry.path), frame)
        raise call.refuse(
            f"variable {entry.path or name!r} already exists: it was made at {entry.where}, and {call.where(frame)} "
            "asks for it again in the same call. Give it another name or scope, or share it under "
            "variable_scope(..., reuse=tf.compat.v1.AUTO_REUSE)."
        )
    call.passes.add(name)


def _finds_it_again(call: Call, name: str, mark: Mark) -> bool:
    """Whether this is a `tf.recompute_grad` whose second run asks for the same name. Numbers may differ by then."""
    if mark.role is not Role.RECOMPUTATION:
        return False
    outer = v1_scopes.scope_of_recomputation(mark.frame).name.split("/")
    parts = name.split("/")
    shared = len(list(itertools.takewhile(lambda pair: pair[0] == pair[1], zip(outer, parts[:-1], strict=False))))
    first = "/".join(parts[: shared + 1]).removeprefix(call.store.scope.prefix)
    return shared + 1 == len(parts) or not {first, base_of(first)} & call.store.paths.numbered


class NamedRequests(v1_scopes.VariableTable):
    """Answers one `get_variable` that `replay` could not. `asked` is the request as the user made it."""

    def __init__(self, call: Call, scope: Any, asked: Any, reuse: Any) -> None:
        super().__init__(scope.names.partitioned, reuse or scope.given_reuse)
        self._call, self._scope, self._asked = call, scope, asked

    def partitions_made(self, name: str, whole: Any) -> None:
        self._call.store.published.add_name(next(iter(whole)), self._scope.names.partitioned, name, whole)

    def single_variable(self, reuse: Any, options: dict[str, Any]) -> Any:
        call, store, frame = self._call, self._call.store, sys._getframe(1)
        name, shape, initializer = options["name"], options["shape"], options.get("initializer")
        if call.mode is Mode.SCRATCH and is_fresh(call, frame):
            return _construct(lambda _, **settings: make_fresh(call, settings), options)
        if call.frame and not call.is_first:  # It may be about to make a variable, or be a copy's first call.
            call.part(WarmStart)
        entry = store.by_name.get(name)
        layer = self._outside_layer(frame) if entry is None or entry.keeper else None
        if entry and entry.keeper and layer is not None and layer is not entry.keeper() and reuse is not True:
            # A second layer from outside, with the first one's name.
            return _construct(functools.partial(make, call, VariableEntry(where=call.where(frame)), shape), options)
        _count_name(call, name, reuse, frame)
        if entry is None:
            with store.lock:
                entry = store.by_name.get(name) or self._record(reuse, layer, options, frame)
        is_constant = not (initializer is None or callable(initializer) or isinstance(initializer, str))
        wanted = shape_and_dtype(initializer, None, None) if is_constant else (shape, options["dtype"])
        check_fits(call, entry, Spec(*wanted), frame)
        regularizer = _resolve("regularizers", options.get("regularizer"))
        is_renewed = entry.regularizer and regularizers.note_asked(call, name, entry, regularizer)
        # The type of a Python float or bool says all about its shape and dtype.
        is_unknown = is_constant and type(initializer) not in (float, bool)
        if not (is_unknown or is_renewed or entry.keeper or self.is_partitioned):
            self._remember_as_checked(entry, shape)
        return call.hand_out(entry)

    def _remember_as_checked(self, entry: VariableEntry, shape: Any) -> None:
        """Lets `replay` answer this request from now on, if it reached here as the user made it."""
        if self._asked and self._asked[0] in _COMPARABLE_SHAPES:
            kind, asked_shape, *others = self._asked
            if shape is None or tf.TensorShape(asked_shape) == shape:
                entry.asked = (kind, copy.copy(asked_shape), *others)

    def _outside_layer(self, frame: FrameType) -> Any:
        """The `tf.compat.v1.layers` object from outside that is asking, if one is."""
        call = self._call
        owners = owners_in(follow(frame, call.frame)[1], call.instance) if call.frame else []
        if owners and keras_layers.kind_of(type(owners[-1])) and call.mode is not Mode.KEEP:
            # One that a parent makes on each call keeps nothing for the next.
            return owners[-1] if call.is_outside(owners[-1]) and not call.is_made_by_a_parent(owners[-1]) else None
        return None

    def _record(self, reuse: Any, layer: Any, options: dict[str, Any], frame: FrameType) -> VariableEntry:
        call, store, name = self._call, self._call.store, options["name"]
        path, info = name.removeprefix(store.scope.prefix), options.get("partition_info")
        other, is_under = self._scopes_template(name), name.startswith(store.scope.prefix)
        existing, where = self._scope.names.variables.get(name), call.where(frame)
        is_kept = layer is not None or call.mode is Mode.KEEP
        if existing is not None:
            if not (reuse or self._scope.names.is_reusing):
                raise call.refuse(
                    f"variable {name!r}, asked for at {where}, already exists outside this template. Give the "
                    "template another name, or share the variable under variable_scope(..., reuse=True)."
                )
            childrens = (other.value for child, _ in store.live_children() for _, other in child.variables())
            is_childs = any(existing is other for other in childrens)
            path = "" if is_childs or not is_under else store.paths.take(path)
            entry = VariableEntry(value=existing, where=where, path=path, is_kept=is_kept)
        elif reuse is True:
            raise call.refuse(
                f"variable {path!r}, asked for with reuse=True at {where}, does not exist. "
                "Make it first, or use reuse=tf.compat.v1.AUTO_REUSE."
            )
        else:
            if options.get("trainable") is not False and not is_kept:
                check_new(call, repr(path), where, is_named=True)
            part_of = (list(info.full_shape), list(info.var_offset)) if info else None
            plain = path if store.graph else _without_counters(call, path, None if is_under else other)
            former = "" if plain == path or plain in store.members else path
            entry = VariableEntry(where=where, path=store.take_path(plain if former else path), part_of=part_of)
            entry.former_path = former
            _older_files.use_saved_path(store, entry)
            entry.set_kept(is_kept, layer)
            _construct(functools.partial(self._make, entry, options), options)
            regularizers.note_made(call, name, entry, _resolve("regularizers", options.get("regularizer")))
            if has_marks(frame, call.frame):
                note_functions([entry], follow(frame, call.frame)[2])
        if entry.path:
            store.add(entry)
        if other and existing is None:
            _list_in(other, name, entry, call)
        return store.record(name, entry)

    def _scopes_template(self, name: str) -> Store | None:
        """The template whose scope the call has entered, unless that is its own or one around it."""
        other = self._scope.names.template_over(name)
        return None if other is None or self._call.store.scope.prefix.startswith(other.scope.prefix) else other

    def _make(
        self, entry: VariableEntry, options: dict[str, Any], next_creator: tf_graphs.Creator, **settings: Any
    ) -> Any:
        store, name = self._call.store, options["name"]
        if store.graph is None:
            # An optimizer's slot is asked for by its scope's name and a slash.
            settings.update(caching_device=None, use_resource=True, name=settings["name"].removesuffix("/"))
        variable = make(self._call, entry, options["shape"], next_creator, **settings)
        store.published.add_name(variable, self._scope.names.variables, name, variable)
        store.published.add_variable(variable, options.get("collections"), eagerly_too=True)
        return variable


def _without_counters(call: Call, path: str, other: Store | None) -> str:
    """A path may have a template's whole scope in it, with a number that counts the process's templates."""
    if other:
        return path.replace(other.scope.prefix, plain_prefix(other), 1)
    is_slot = path.endswith("/") or base_of(path).endswith(("/biased", "/local_step"))  # Or one of `zero_debias`.
    return without_template_numbers(call, path) if is_slot else path


def _list_in(other: Store, name: str, entry: VariableEntry, call: Call) -> None:
    """A variable that is made in another template's scope is that one's too."""
    listed = dataclasses.replace(entry, path=other.paths.take(name.removeprefix(other.scope.prefix)))
    other.add(listed)

    def copy_regularizer() -> None:  # A layer gives it after it has the variable.
        if entry.regularizer:
            listed.regularizer = entry.regularizer

    call.at_end(Phase.SETTLE, copy_regularizer)


def _resolve(family: str, given: Any) -> Any:
    return getattr(tf.keras, family).get(given) if isinstance(given, str) else given


def _construct(creator: tf_graphs.Creator, options: dict[str, Any]) -> Any:
    """Has TensorFlow turn `get_variable`'s arguments into those of a variable, for `creator`."""
    options = {**options, "regularizer": None, "constraint": _resolve("constraints", options.get("constraint"))}
    options["initializer"] = _resolve("initializers", options.get("initializer"))
    others = [pair for pair in tf_graphs.creators_of(tf_graphs.default_graph()) if pair[0] != tf_graphs.OUR_PRIORITY]
    with tf_graphs.creators([*others, (tf_graphs.OUR_PRIORITY, creator)]):
        return v1_scopes.new_variable(**options)
