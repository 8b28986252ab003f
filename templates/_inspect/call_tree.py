"""The tree of calls that `summary` shows: one node for each template, layer, module, scope and exposed value."""

from __future__ import annotations

import collections
import dataclasses
import functools
import re
import sys
from collections.abc import Hashable, Iterator
from typing import Any, NamedTuple

import tensorflow as tf

from .._compat.keras import keras_layers
from .._compat.tf import tf_tracing, tf_variables
from .._engine.call import Call
from .._engine.run import run
from .._keras.keras_inputs import has_keras_input
from .._keras.losses import keeping_latest
from .._state.entries import VariableEntry
from .._state.paths import is_seed
from .._state.store import HasStore, Store
from .enclosures import Enclosure
from .layer_paths import Block
from .recorder import Recorder, Visit, VisitPaths

_LONGEST_PERIOD = 12  # The most nodes that a loop without scopes can make in a turn, and still be folded.
_ENCLOSURES = {Enclosure.LOOP: "in a loop", Enclosure.BRANCH: "in a branch"}


class Parameter(NamedTuple):
    """A variable, as a node shows it."""

    name: str
    shape: tuple[int | None, ...] | None
    dtype: tf.DType
    is_trainable: bool
    is_owned: bool = True  # Whether the template lists and saves it.

    @property
    def size(self) -> int:
        return tf.TensorShape(self.shape).num_elements() or 0


@dataclasses.dataclass(eq=False)
class Node:
    """A row of the summary, with those under it."""

    path: str
    label: str
    kind: str = ""  # Empty for a scope.
    outputs: tuple[str, ...] = ()
    owner: Any = None  # The layer or module.
    notes: list[str] = dataclasses.field(default_factory=list)
    parameters: list[Parameter] = dataclasses.field(default_factory=list)
    children: list[Node] = dataclasses.field(default_factory=list)
    is_repeat: bool = False  # Whether an earlier node has its path, and so its parameters.
    calls: int = 1  # How often it was called in a row.
    alike: list[Node] = dataclasses.field(default_factory=list)  # The later nodes that are folded into it.

    @functools.cached_property
    def all_parameters(self) -> list[Parameter]:
        nodes = (node for child in self.children for node in (child, *child.alike))
        return self.parameters + [parameter for node in nodes for parameter in node.all_parameters]

    @functools.cached_property
    def likeness(self) -> Hashable:
        """What nodes must have in common to be folded, besides a name that differs only in its numbers."""
        children = tuple((child.label, len(child.alike), child.likeness) for child in self.children)
        return self.kind, self.outputs, tuple(self.notes), tuple(self.parameters), self.calls, children

    def walk(self) -> Iterator[Node]:
        """Each node comes after those under it."""
        for child in self.children:
            yield from child.walk()
        yield self


class _TreeRecorder(Recorder):
    """Also notes the variables that functions ask for themselves, so that a scope without layers is in its place."""

    shows_one_block = True

    def hand_out(self, call: Call, entry: VariableEntry, value: Any) -> Any:
        self.note(call, sys._getframe(1), entry)
        return value


def trace_tree(template: HasStore, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Node:
    recorder, used = _TreeRecorder(), []

    def record(args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        run(template, template._func, args, kwargs, recorder)
        used.extend(tf_variables.used_in_trace())

    with keeping_latest(template._store):
        tf_tracing.trace_once(record, tuple(map(_with_specs, args)), {k: _with_specs(v) for k, v in kwargs.items()})
    return _Tree(recorder.root).finish(used)


def _with_specs(value: Any) -> Any:
    """An argument with a spec in place of each `keras.Input`."""

    def spec(leaf: Any) -> Any:
        return tf.TensorSpec(leaf.shape, leaf.dtype) if has_keras_input([leaf]) else leaf

    return tf.nest.map_structure(spec, value) if has_keras_input([value]) else value


class _Tree:
    """Makes the nodes from a recorded call."""

    def __init__(self, root: Visit) -> None:
        self._paths, self._store = VisitPaths(root), root.store
        self._root = Node("", root.store.name, "template", _describe(root.output))
        self._first = {"": self._root}  # The node that has the parameters of each path.
        self._is_shared: dict[int, bool] = {}  # By id, for each variable that the call has asked for.
        self._add_children(self._root, root)

    def _add_children(self, node: Node, visit: Visit) -> None:
        requested: set[int] = set()
        node.notes += [f"{visit.repeats} stacked"] if visit.repeats else []
        for child in visit.children:
            path, around = self._paths.path_of(child), self._paths.folder_around(child)
            if isinstance(child.subject, VariableEntry):
                self._scope_under(node, around)
                variable = id(child.subject.value)
                self._is_shared[variable] = self._is_shared.get(variable, False) or variable in requested
                requested.add(variable)
            elif child.has_output and path and not (visit.repeats and child.subject is visit.subject):
                # One of TF1's layers has opened its scope by the time that it is seen.
                around = path[: path.rfind("/") + 1] if around == f"{path}/" else around
                label = path.removeprefix(around) if path.startswith(around) else f"/{path}"
                self._add(self._scope_under(node, around), child, path, label, visit)
            else:
                self._add_children(node, child)

    def _add(self, parent: Node, visit: Visit, path: str, label: str, caller: Visit) -> None:
        owner = visit.subject.owner if isinstance(visit.subject, Block) else None
        kind = "template" if isinstance(visit.subject, Store) else "exposed" if owner is None else type(owner).__name__
        node = Node(path, label, kind, _describe(visit.output), owner)
        if visit.enclosure in _ENCLOSURES and visit.enclosure is not caller.enclosure:
            node.notes.append(_ENCLOSURES[visit.enclosure])
        node.is_repeat = self._first.setdefault(f"{path}/" if kind != "exposed" else path, node) is not node
        self._add_children(node, visit)
        if node.is_repeat:
            _drop_repeats(node)
        before = parent.children[-1] if parent.children else None
        if before and not node.children and (before.path, before.kind, before.outputs) == (path, kind, node.outputs):
            before.calls += 1
        else:
            parent.children.append(node)

    def _scope_under(self, node: Node, folder: str) -> Node:
        """The node of a folder below `node`. The last child is used again if it is that scope."""
        own = f"{node.path}/" if node.path else ""
        for name in folder.removeprefix(own).split("/")[:-1] if folder.startswith(own) else ():
            own += f"{name}/"
            if not (node.children and not node.children[-1].kind and node.children[-1].label == name):
                node.children.append(Node(own[:-1], name))
                # A module may have asked for its variables long before it runs.
                if own not in self._first or not (self._first[own].kind or self._first[own].children):
                    self._first[own] = node.children[-1]
            node = node.children[-1]
        return node

    def finish(self, used: list[tf.Variable]) -> Node:
        named = self._store.named()
        for path, entry in named.items():
            if not is_seed(path):
                self._add_variable(path, entry)
        placed = {id(entry.value) for entry in named.values()}
        for node in self._root.walk():
            for variable in used if node is self._root else () if node.is_repeat else _variables_of(node.owner):
                if id(variable) not in placed and not is_seed(variable.name):
                    placed.add(id(variable))
                    name = variable.name.rpartition("/")[2].partition(":")[0]
                    node.parameters.append(_parameter(name, variable, True)._replace(is_owned=False))
            node.children = [child for child in node.children if child.kind or child.children or child.parameters]
        calls = collections.Counter[str]()
        for node in self._root.walk():
            calls[node.path] += node.calls if node.kind not in ("", "exposed") else 0
        for node in self._root.walk():
            first = self._first.get(f"{node.path}/", node)
            node.notes += ["shared"] if node.kind and calls[node.path] > 1 and first.all_parameters else []
            node.notes += _notes_on(node.all_parameters)
            node.notes += ["not owned"] if node is not self._root and _is_not_owned(node) else []
        for node in self._root.walk():
            node.children = list(_folded(node.children))
        return self._root

    def _add_variable(self, path: str, entry: VariableEntry) -> None:
        folder = whole = path[: path.rfind("/") + 1]
        while folder not in self._first:
            folder = folder[: folder.rfind("/", 0, -1) + 1]
        node = self._first[folder]
        if node.owner is None and id(entry.value) not in self._is_shared:  # The call did not run what has it.
            node, folder = self._scope_under(node, whole), whole
        name = path.removeprefix(folder)
        node.parameters.append(_parameter(name, entry.value, entry.settings.trainable))
        if self._is_shared.get(id(entry.value)):
            node.notes.append(f"{name} is shared")


def _drop_repeats(node: Node) -> None:
    """Leaves under a block that is called again only what its earlier calls did not show."""
    for child in node.children:
        if not child.kind:
            _drop_repeats(child)
    node.children = [child for child in node.children if child.children or (child.kind and not child.is_repeat)]


def _parameter(name: str, variable: tf.Variable, is_trainable: bool) -> Parameter:
    shape = None if variable.shape.rank is None else tuple(variable.shape.as_list())
    return Parameter(name, shape, variable.dtype.base_dtype, is_trainable)


def _variables_of(owner: Any) -> list[tf.Variable]:
    if keras_layers.is_layer(owner):
        return keras_layers.variables_of(owner)
    # Sonnet's own property raises an error if there are none.
    return list(tf.Module.variables.fget(owner)) if isinstance(owner, tf.Module) else []


def _is_not_owned(node: Node) -> bool:
    return any(not parameter.is_owned for parameter in node.parameters)


def _notes_on(parameters: list[Parameter]) -> list[str]:
    """Counters and random state are not trained either, but nobody has frozen them."""
    weights = [each for each in parameters if each.is_owned and (each.dtype.is_floating or each.dtype.is_complex)]
    return ["frozen"] if weights and not any(weight.is_trainable for weight in weights) else []


def _describe(output: Any) -> tuple[str, ...]:
    """The dtype and shape of each tensor in an output."""
    if isinstance(output, dict):
        return tuple(f"{key}: {text}" for key, value in output.items() for text in _describe(value))
    if isinstance(output, (list, tuple)):
        return tuple(text for item in output for text in _describe(item))
    if isinstance(dtype := getattr(output, "dtype", None), tf.DType) and hasattr(output, "shape"):
        kind = "ragged " if isinstance(output, tf.RaggedTensor) else "sparse " * isinstance(output, tf.SparseTensor)
        return (f"{kind}{dtype.base_dtype.name} {output.shape}",)
    return ("None" if output is None else type(output).__name__,)


def _folded(nodes: list[Node]) -> Iterator[Node]:
    """Folds runs of like nodes, and runs of a few nodes that a loop repeats."""
    kinds: dict[Hashable, int] = {}
    marks = [kinds.setdefault((re.sub(r"_?\d+", "", node.label), node.likeness), len(kinds)) for node in nodes]
    start = 0
    while start < len(nodes):
        runs = ((_turns(marks, start, period), period) for period in range(1, _LONGEST_PERIOD + 1))
        turns, period = max(runs, key=lambda run: (run[0] > 1) * run[0] * run[1])
        for index in range(start, start + period):
            nodes[index].alike = nodes[index + period : start + turns * period : period]
            yield nodes[index]
        start += turns * period


def _turns(marks: list[int], start: int, period: int) -> int:
    turn, turns = marks[start : start + period], 1
    while marks[start + turns * period : start + (turns + 1) * period] == turn:
        turns += 1
    return turns
