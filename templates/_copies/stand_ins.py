"""The function of a copy or a clone still refers to the original's children, so others stand in for them.

`run` asks for the stand-in of each template that the function calls. A captured `tf.function` would not ask again
once it is traced, so the copy gets traces of its own. Every other way around the stand-ins is refused.
"""

from __future__ import annotations

import functools
import sys
import weakref
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any, TypeVar

from .._compat.roles import Role
from .._compat.tf import tf_copies, tf_tracing
from .._engine.call import Call, Phase, Plugin, running
from .._engine.checks import repeated_by
from .._errors import PACKAGE, TemplateError, refusal
from .._frames.heap_walk import Reach
from .._frames.stack import current_task, follow, has_marks
from .._state.entries import Key
from .._state.store import HasStore, Store
from .captures import Captures, layers_with_weights
from .moved_keys import module_being_built

T = TypeVar("T", bound=HasStore)

# Ways around a stand-in, each with its fix.
IN_A_GRAPH = "through a traced graph, which has the original's variables. Call the tf.function, not a concrete function"
_DIRECTLY = "by its variables, not by a call. Have it return what is needed of them"
_IN_A_THREAD = "in another thread, which would get the original. Call it in the template's own thread"
_BY_A_HIDDEN_WAY = "by a way that cannot be followed, such as globals(). Refer to it by name, or pass it as an argument"
_OWN_CHILD = "Make it in the function, as in once(lambda: child.clone(share=False), 'child')"


class _Watches(dict[Plugin, tf_copies.VariableWatch]):
    """For one call: each plugin's watch on the variables that it uses."""


class StandIns(Plugin):
    """Sends a template's calls of captured templates to their stand-ins. A subclass says what those are."""

    is_inherited = True
    noun = "copy"  # For messages.
    or_share = "."  # The end of a message's advice.
    shares = False  # Whether it may use the captured templates and layers themselves.

    def __init__(self, function: Any) -> None:
        self.function = function
        self.own: weakref.WeakSet[Store] = weakref.WeakSet()  # The stores of the stand-ins.
        self._passed: weakref.WeakSet[Store] = weakref.WeakSet()  # Those of templates that came as arguments.
        self._others: weakref.WeakSet[Store] = weakref.WeakSet()  # All that were called and are not captured.
        self._traces: dict[tuple[int, bool], Any] = {}
        # The variables that it was seen to use and may use, by id.
        self._harmless: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._has_run = False

    def replacement(self, original: Any) -> Any:
        """The template to call for a captured one. It may be that one itself."""
        raise NotImplementedError

    def captured_layers(self) -> dict[int, Any]:
        """The layers that it must not share, by id."""
        return {} if self.shares else self.captures.layers

    def is_anothers(self, layer: Any, call: Call) -> bool:
        """Whether `once` has given it a layer that the original has or will get."""
        return not (self.shares or call.is_older_than(layer) or call.is_argument(layer))

    def may_share(self, variable: Any) -> bool:
        """Whether it may use this variable of a captured layer all the same."""
        return False

    def is_needed(self) -> bool:
        """Whether later calls have anything to replace or to check."""
        found = self.captures
        return bool(found.templates or found.traced or found.instances or self.captured_layers())

    @functools.cached_property
    def captures(self) -> Captures:
        """Found on first use: while a pickle is being read, the function's objects may be half made."""
        return Captures(self.function)

    def start(self, call: Call) -> None:
        """Prepares the checks, in the outermost call that it joins."""
        if call.parent and self in call.parent.plugins:
            return
        for function in self.captures.traced.values():
            tf_copies.divert(function, _own_function)
        if self.shares:
            return
        if not self._has_run or self.captures.has_threads:
            _ThreadGuard(self, call).stand_by()
        if self.captures.templates or self.captured_layers():
            watch = call.part(_Watches)[self] = tf_copies.VariableWatch()
            call.at_end(Phase.UNHOOK, watch.stop)
            watch.start()

    def succeeded(self, call: Call) -> None:
        """Checks what the call has used."""
        if call.parent and self in call.parent.plugins:
            return
        if not self.shares:
            if watch := call.part(_Watches).get(self):
                self._check_variables(call, watch.used)
            if self.captures.graphs and (child := self.captures.child_in_a_graph(call.store)):
                raise self.bypassed(call, child, IN_A_GRAPH)
        if not self._has_run:
            self._has_run = True
            if not (self.captures.graphs or self.is_needed()):  # Its calls then cost no more than the original's.
                call.store.detach(self)

    def stand_in_for(self, child: Store) -> Callable[..., Any] | None:
        """The answer of the innermost copy or clone that has captured the child."""
        # A replica's thread has no running call, but its parent has this plugin.
        askers: list[tuple[StandIns, Call | None]] = [*_askers()] if running.call else [(self, None)]
        if any(child in plugin.own for plugin, _ in askers):
            return None
        for plugin, call in askers:
            original = plugin._captured(child, call)
            if original is not None and (stand_in := plugin.replacement(original))._store is not child:
                return plugin._checked(stand_in, call) if call and has_marks(sys._getframe(), call.frame) else stand_in
        return None

    def _captured(self, child: Store, call: Call | None) -> Any:
        if call and not (child in self.captures.templates or child.is_inner or child in self._others):
            if call.is_argument(child):
                self._passed.add(child)
            elif not any(each.is_from_once(child) for each in _calls()):
                # It is newer than the walk, as the template of a method may be.
                self.captures = Captures(self.function)
                is_hidden = child not in self.captures.templates and not call.is_older_than(child)
                if is_hidden and not self.shares and child is not call.store:
                    raise self.bypassed(call, child.name, _BY_A_HIDDEN_WAY)
            self._others.add(child)
        return self.captures.templates.get(child)

    def _checked(self, stand_in: Any, call: Call) -> Callable[..., Any]:
        """The stand-in, with a refusal if code around it will run again without asking for it."""
        stack = follow(sys._getframe(), call.frame)
        functions = [mark.frame.f_locals["self"] for mark in stack.marks if mark.role is Role.FUNCTION]
        if repeater := repeated_by(stack):
            problem = f"under {repeater}, whose backward pass would use the original's variables. {_OWN_CHILD}"
        elif any(self._is_shared_function(function, call) for function in functions):
            problem = "through a tf.function that was passed in, whose traces others use too. Pass the plain function"
        else:
            return stand_in

        @tf_tracing.unconverted
        def refuse_variables(*args: Any, **kwargs: Any) -> Any:
            result = stand_in(*args, **kwargs)
            if stand_in.variables:
                raise self.bypassed(call, stand_in.name, problem)
            return result

        return refuse_variables

    def _is_shared_function(self, function: Any, call: Call) -> bool:
        if id(function) in self.captures.traced or any(function is own for own in self._traces.values()):
            return False
        if str(getattr(function.python_function, "__module__", "")).startswith(f"{PACKAGE}._"):
            return False  # That of a compiled template.
        is_own = (function is getattr(c.roots[0], "func", c.roots[0]) or c.is_from_once(function) for c in _calls())
        is_method = getattr(call.roots[0], "__func__", None) is function  # It has a trace for each instance.
        return call.is_outside(function) and not (is_method or any(is_own))

    def own_function(self, function: Any, call: Call) -> Any:
        """Its own twin of a captured `tf.function`. None for any other."""
        if id(function) not in self.captures.traced:
            return None
        # A trace that passed the checks elsewhere must not be used where a gradient repeats it.
        key = (id(function), bool(repeated_by(follow(sys._getframe(), call.frame))))
        return self._traces.get(key) or self._traces.setdefault(key, tf_tracing.with_own_traces(function))

    def unrecorded(self, call: Call, key: Key, path: str, frame: FrameType) -> None:
        """Refuses before a captured layer is built, so that the original can still build and list it."""
        is_captured = key.keepers and key.keepers[-1] in self.captured_layers()
        if is_captured and (layer := module_being_built(key, frame)) is not None:
            raise call.refuse(self.shared_layer(layer))

    def keeping(self, call: Call, value: Any) -> None:
        """Refuses before the copy can train a pretrained model that the original keeps too."""
        asker = next((each for plugin, each in _askers() if plugin is self), None)
        for layer in layers_with_weights(value):
            if asker and self.is_anothers(layer, asker):
                raise call.refuse(self.shared_layer(layer))

    def _check_variables(self, call: Call, watched: list[Any]) -> None:
        used = [variable for variable in watched if id(variable) not in self._harmless]
        if not used:
            return
        own = {id(entry.value) for _, entry in call.store.variables() if not entry.keeper}
        originals = {id(entry.value): store for store in self.replaced() for _, entry in store.variables()}
        layers = self.captured_layers()
        held = Reach(layers.values(), lambda _, item: type(item) is not Store)
        for variable in used:
            if id(variable) not in own and not self.may_share(variable):
                if call.is_argument(variable):
                    continue
                if variable in held:
                    holders = [item for item in held.way_to(variable) if id(item) in layers]
                    raise call.refuse(self.shared_layer(holders[-1]))
                if store := originals.get(id(variable)):
                    raise self.bypassed(call, store.name, _DIRECTLY)
            self._harmless[id(variable)] = variable

    def replaced(self) -> list[Store]:
        """The stores of the captured templates that it must not use."""
        return [store for store in self.captures.templates if store not in self.own]

    def bypassed(self, call: Call, child: str, how: str) -> TemplateError:
        """The refusal of a use of a captured template that no stand-in can take over."""
        return call.refuse(
            f"this {self.noun} needs its own {child!r}, but its function uses that captured template {how}"
            f"{self.or_share}"
        )

    def shared_layer(self, layer: Any) -> str:
        """The refusal's text for a captured layer."""
        return (
            f"a {self.noun} would share the variables of the {type(layer).__name__} that its function captures. "
            f"For one of its own, construct or load it inside the factory of once(lambda: ...){self.or_share}"
        )


class _ThreadGuard(Plugin):
    """While a copy runs, it is on the originals of its stand-ins, and refuses the threads that the copy starts."""

    def __init__(self, stand_ins: StandIns, call: Call) -> None:
        self._stand_ins, self._call = stand_ins, call
        function = call.roots[0]
        # The original of the copy itself may well be running in another thread.
        self._stores = [s for s in stand_ins.replaced() if stand_ins.captures.templates[s].func != function]
        self._error: TemplateError | None = None

    def stand_by(self) -> None:
        """Joins the originals until the copy's call ends."""
        self._call.at_end(Phase.CHECK, self._leave)
        for store in self._stores:
            with store.lock:
                store.attach(self)

    def start(self, call: Call) -> None:
        """Called as an original runs."""
        is_elsewhere = all(each is not self._call for each in call.ancestors())
        is_started_here = is_elsewhere and all(each.store.is_inner or self._is_own(each) for each in call.ancestors())
        if is_started_here and self._call.is_older_than(current_task()):
            self._error = self._stand_ins.bypassed(self._call, call.store.name, _IN_A_THREAD)
            raise self._error

    def _is_own(self, call: Call) -> bool:
        return self._call.is_from_once(call.store)

    def _leave(self) -> None:
        for store in self._stores:
            with store.lock:
                store.detach(self)
        if self._error:  # The thread may have swallowed it.
            raise self._error


def stand_ins_of(store: Store) -> StandIns | None:
    """The stand-ins of a copy or a clone. None for any other template."""
    return next((plugin for plugin in store.plugins if isinstance(plugin, StandIns)), None)


def meant(template: T) -> T:
    """The template that the running code means. A copy's function means its own child by the original's name."""
    for plugin, _ in _askers() if running.call else ():
        if template._store in plugin.own:
            break
        if original := plugin.captures.templates.get(template._store):
            return plugin.replacement(original)
    return template


def listing_store(template: HasStore) -> Store:
    """The store whose variables the running code means."""
    twin = meant(template)
    if twin is not template and not twin._store.built and any(template._store.variables()):
        raise refusal(
            twin._store.name,
            "a copy that captures it has its own, which has no variables yet. "
            "Call it in the function before you use its variables.",
        )
    return twin._store


def _calls() -> Iterator[Call]:
    call = running.call
    while call:
        yield call
        call = call.parent


def _askers() -> Iterator[tuple[StandIns, Call]]:
    """The running copies and clones, innermost first. One has no say in a template that was passed to it."""
    inside: list[Store] = []
    for call in _calls():
        if (plugin := stand_ins_of(call.store)) and not any(store in plugin._passed for store in inside):
            yield plugin, call
        inside.append(call.store)


def _own_function(function: Any) -> Any:
    return next(filter(None, (plugin.own_function(function, call) for plugin, call in _askers())), None)
