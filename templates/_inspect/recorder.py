"""Records what one call runs, as a tree: templates, layers, Sonnet modules and exposed values, with their outputs."""

from __future__ import annotations

import dataclasses
import functools
import sys
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

import tensorflow as tf

from .._compat import sonnet_calls
from .._compat.keras import keras_state
from .._engine.call import Call, Phase, Plugin, running
from .._frames.heap_walk import Reach
from .._frames.owners import kind_of
from .._state.entries import VariableEntry
from .._state.store import Store
from .enclosures import Enclosure, situation_of
from .layer_paths import Block, Blocks

_NOTHING = object()


@dataclasses.dataclass(eq=False)
class Visit:
    """One call of a template or a block, one exposed value, or one request for a variable."""

    subject: Store | Block | str | VariableEntry  # An exposed value has its name here.
    store: Store  # The template in whose function it took place.
    within: Block | str  # The block whose method it took place in, or else the variable scope.
    enclosure: Enclosure | None
    output: Any = _NOTHING
    repeats: int = 0  # For a template from `stacked` or `ensemble`: its number of blocks, each of which is a child.
    children: list[Visit] = dataclasses.field(default_factory=list)

    @property
    def has_output(self) -> bool:
        return self.output is not _NOTHING

    def descendants(self) -> Iterator[Visit]:
        for child in self.children:
            yield child
            yield from child.descendants()


class Recorder(Plugin):
    """Takes part in one call of a template, and in the calls of its children."""

    is_inherited = needs_python = True
    shows_one_block = False  # Whether one of a stack's blocks is enough for it.
    root: Visit

    def __init__(self) -> None:
        # For each call: its own visit, then those of the blocks that are running. A rehearsed call has none.
        self._open: dict[Call, list[Visit]] = {}

    def start(self, call: Call) -> None:
        is_root = "root" not in vars(self)
        if is_root:
            self.root = Visit(call.store, call.store, "", None)
        if visit := self.root if is_root else call.parent and self.note(call.parent, sys._getframe(), call.store):
            self._open[call] = [visit]
        if "sonnet" in sys.modules and _may_use_sonnet(call):
            if not (stop := sonnet_calls.listen(_module_called)):
                raise call.refuse(
                    "the calls of Sonnet modules cannot be seen while both a profiler and a debugger or coverage "
                    "tool are running. Turn one of them off."
                )
            call.at_end(Phase.UNHOOK, stop)

    def returned(self, call: Call, template: Any, result: Any) -> None:
        for visit in self._open.pop(call, ())[:1]:
            visit.output = _snapshot(result)

    def note_repeats(self, call: Call, count: int) -> None:
        for visit in self._open.get(call, ())[:1]:
            visit.repeats = count

    def layer_called(self, call: Call, layer: Any) -> None:
        if (entry := keras_state.LayerEntry()).is_call:
            entry.on_exit(self.block_called(call, layer, entry.frame))

    def block_called(self, call: Call, owner: Any, frame: FrameType) -> Callable[[Any], None]:
        """Opens a block's visit, and returns what closes it."""
        visit = self.note(call, frame, None, owner)
        if visit:
            self._open[call].append(visit)
        return functools.partial(self._close, call, visit)

    def _close(self, call: Call, visit: Visit | None, output: Any) -> None:
        if visit:
            self._open[call].remove(visit)
            if output is not None:
                visit.output = _snapshot(output)

    def exposed(self, call: Call, value: Any, name: str, frame: FrameType) -> None:
        if visit := self.note(call, frame, name):
            visit.output = _snapshot(value)

    def note(self, call: Call, frame: FrameType, subject: Any, owner: Any = None) -> Visit | None:
        """Adds a visit to `subject`, or to the block of `owner`. A rehearsal gets none."""
        if call not in self._open or not (situation := situation_of(call, frame)):
            return None
        blocks, enclosure = call.part(Blocks).running(call, situation, owner), situation.enclosure
        if owner is not None:
            if not (blocks and blocks[-1].owner is owner):  # It is there only to call a template.
                return None
            subject = blocks.pop()
        own, *_ = visits = self._open[call]
        if own.enclosure and enclosure in (None, Enclosure.RECOMPUTATION):
            enclosure = own.enclosure
        visits[-1].children.append(
            visit := Visit(subject, call.store, blocks[-1] if blocks else call.scope.folder, enclosure)
        )
        return visit


class _UsesSonnet(list[bool]):
    """For one template: whether its function leads to Sonnet, once that has been looked up."""


def _may_use_sonnet(call: Call) -> bool:
    """Listening for modules slows every Python call down."""
    known = call.store.part(_UsesSonnet)
    if call.is_first or not known:
        known[:] = [any(map(sonnet_calls.is_sonnets, Reach([call.roots[0], call.store]).everything()))]
    return known[0] or any(map(sonnet_calls.is_sonnets, Reach(call.roots[1:]).everything()))


def recorders_of(call: Call | None) -> list[Recorder]:
    return [plugin for plugin in call.plugins if isinstance(plugin, Recorder)] if call else []


def _module_called(module: Any, frame: FrameType) -> Callable[[Any], None]:
    call = running.call
    closings = [recorder.block_called(call, module, frame) for recorder in recorders_of(call) if call]

    def close(output: Any) -> None:
        for closing in closings:
            closing(output)

    return close


def _snapshot(output: Any) -> Any:
    """The caller may go on to change a list, a dict or a variable."""
    if isinstance(output, tf.Variable) or kind_of(output) == "variable":
        return tf.convert_to_tensor(output)
    if type(output) is dict:
        return {key: _snapshot(value) for key, value in output.items()}
    return type(output)(map(_snapshot, output)) if type(output) in (list, tuple) else output


class VisitPaths:
    """The paths of a finished call's visits, as the outermost template's `named_variables` has them."""

    def __init__(self, root: Visit) -> None:
        self.prefixes = root.store.tree()  # The folder of each template.
        self._users: dict[str, Store] = {}  # The template that has each path of a block without variables.
        # By id, the path of each layer whose variables one of the templates lists.
        self._layers = {
            owner: prefix + folder[:-1]
            for store, prefix in self.prefixes.items()
            for owner, folder in store.paths.folders().items()
        }
        for visit in root.descendants():
            for block in (visit.subject, visit.within):
                if isinstance(block, Block) and block.has_variables_in:
                    store, folder = block.has_variables_in
                    if store in self.prefixes:
                        self._layers[id(block.owner)] = self.prefixes[store] + folder[:-1]

    def path_of(self, visit: Visit) -> str:
        """Empty for a template that has no folder: the outermost one, or one without a name."""
        subject, prefix = visit.subject, self.prefixes.get(visit.store, "")
        if isinstance(subject, Store):
            own = self.prefixes.get(subject, prefix)
            return own[:-1] if own != prefix or subject is visit.store else ""
        if isinstance(subject, Block):
            return self._of_block(subject, visit.store)
        return self.folder_around(visit) + subject if isinstance(subject, str) else prefix + subject.path

    def folder_around(self, visit: Visit) -> str:
        within, prefix = visit.within, self.prefixes.get(visit.store, "")
        return prefix + within if isinstance(within, str) else self._of_block(within, visit.store) + "/"

    def _of_block(self, block: Block, store: Store) -> str:
        if path := self._layers.get(id(block.owner)):
            return path
        if block.parent and block.path.startswith(f"{block.parent.path}/"):
            return self._of_block(block.parent, store) + block.path.removeprefix(block.parent.path)
        path = self.prefixes.get(store, "") + block.path
        while self._users.setdefault(path, store) is not store:  # A child without a name shares its parent's folder.
            path += "_"
        return path
