"""What tells the turns of a Python loop apart: its integers, its strings, or a dict's keys (rule 3)."""

import ast
import enum
import re
from collections.abc import Hashable, Iterator, Mapping
from types import FrameType, SimpleNamespace
from typing import Any

import numpy as np
import tensorflow as tf

from .._compat.bytecode import COMPREHENSIONS
from .source import Source
from .syntax import FUNCTIONS, bindings_in, function_around, guards_of, last_name, own_nodes, stores_of

_MISSING = object()
# These give a Python list of tensors.
_SPLITTING = {"unstack", "split", "flatten", "map_structure", "meshgrid", "gradients", "dynamic_partition"}
# These tell of settings and of the program's state.
_GIVES_NO_TENSOR = re.compile(
    r"\.(config|distribute|test|sysconfig|gfile|nest|mixed_precision)\.|"
    r"\.(is_|exec|get_|has_|inside_|floatx$|image_data_format$|backend$|epsilon$)\w*$"
)
_TENSORS = (tf.Tensor, tf.Variable)
_DATASETS = (tf.data.Dataset, tf.data.Iterator)


def value_of(node: ast.AST | str, frame: FrameType) -> Any:
    """The value of a name, a dotted name or a list of constants, without running any code. Else None."""
    if isinstance(node, ast.Attribute):
        return getattr(value_of(node.value, frame), "__dict__", {}).get(node.attr)
    if isinstance(node, (ast.List, ast.Tuple)) and all(isinstance(item, ast.Constant) for item in node.elts):
        return ast.literal_eval(node)
    name = node if isinstance(node, str) else getattr(node, "id", "")
    # AutoGraph splits a function into several, and before Python 3.12 a comprehension is one too.
    outer: FrameType | None = frame
    while outer and name:
        if outer.f_code.co_filename == frame.f_code.co_filename:
            if (value := outer.f_locals.get(name, _MISSING)) is not _MISSING:
                return value
            if not outer.f_code.co_name.startswith(("<", "if_body", "else_body", "loop_", "extra_test")):
                break
        outer = outer.f_back
    return frame.f_globals.get(name)


def _plain(value: Any) -> Hashable:
    """A string, an integer, a tuple of them or a record's name, as it goes into a key. None for anything else."""
    if isinstance(value, enum.Enum):
        return value.name
    if isinstance(value, (str, bytes)):
        return value[:]
    if isinstance(value, (int, np.integer)) and not isinstance(value, bool):
        return int(value)
    if type(name := _name_of_record(value)) is str:
        return name
    parts = tuple(map(_plain, value)) if type(value) is tuple and len(value) < 9 else (None,)
    return None if None in parts else parts


def _name_of_record(value: Any) -> object:
    """For plain data. The name of a layer or a tensor may come from a counter."""
    cls = type(value)
    if cls is SimpleNamespace or hasattr(cls, "__dataclass_fields__") or issubclass(cls, tuple):
        return None if issubclass(cls, tf.Module) else getattr(value, "name", None)
    return value.get("name") if cls is dict else None


class Loop:
    """A `for`, a `while` or a comprehension's clause, as seen from one call inside it."""

    def __init__(self, source: Source, node: ast.For | ast.While | ast.comprehension, guards: list[ast.AST]) -> None:
        self._node = node
        self.guards = guards  # The tests between the start of a turn and the call.
        self.whole = source.parents[node] if isinstance(node, ast.comprehension) else node
        self._index: str | None = None  # The name of `enumerate`'s index.
        self._items: ast.AST | None = None  # What it loops over, without `enumerate` and `.items()`.
        self._is_reordered = False  # Whether `sorted` or `reversed` is in between.
        self._method = ""  # "items", "keys" or "values".
        self._names: list[str] = []  # The other names that each turn binds.
        self._function = function_around(source, node)
        self._counters = list(self._find_counters())
        if not isinstance(node, ast.While):
            self._read_header(node.target, node.iter)
        self.is_filtered = self._items is not None and self._is_filtered(source, self._items)
        self.is_numbered = bool(self._index or self._counters)
        self.stops_early = self._stops_early()
        is_range = isinstance(self._items, ast.Call) and last_name(self._items.func) == "range"
        self.range_name = self._names[0] if is_range and self._names and not self._index else None

    def _read_header(self, target: ast.AST, items: ast.AST) -> None:
        while isinstance(items, ast.Call) and isinstance(items.func, ast.Name) and items.args:
            if items.func.id == "enumerate" and isinstance(target, ast.Tuple) and len(target.elts) == 2:
                self._index, target = last_name(target.elts[0]), target.elts[1]
            elif items.func.id in ("sorted", "reversed"):
                self._is_reordered = True
            elif items.func.id not in ("list", "tuple"):
                break
            items = items.args[0]
        method = items.func if isinstance(items, ast.Call) and not items.args else None
        if isinstance(method, ast.Attribute) and method.attr in ("items", "keys", "values"):
            self._method, items = method.attr, method.value
        if self._method == "items" and isinstance(target, ast.Tuple):
            target = target.elts[0]
        inside = (store for part in own_nodes(self.whole) if part is not self._node for store in stores_of(part))
        # As in `_, y = f(x)`, which says nothing of the turn.
        clobbered = {n.id for store, _ in inside if isinstance(store, ast.Tuple) for n in _names_in(store)}
        self._names, self._items = [name.id for name in _names_in(target) if name.id not in clobbered], items

    def _stops_early(self) -> bool:
        """Whether the source shows why it may have fewer turns. Else any of the items may be the missing one."""
        if isinstance(self._node, ast.While) and isinstance(self._node.test, ast.Compare):
            return not any(last_name(part) == "len" for part in ast.walk(self._node.test))
        cut = self._items.slice if isinstance(self._items, ast.Subscript) else None
        is_start = isinstance(cut, ast.Slice) and cut.lower is None and cut.step is None and not self._is_reordered
        return is_start or any(isinstance(part, (ast.Break, ast.Return)) for part in own_nodes(self._node))

    def _find_counters(self) -> Iterator[str]:
        """Names that start at a constant, and that every turn adds a constant to."""
        for statement in getattr(self._node, "body", ()):
            for target, value in stores_of(statement) if isinstance(statement, (ast.Assign, ast.AugAssign)) else ():
                name = getattr(target, "id", "")
                if isinstance(value, ast.BinOp) and last_name(value.left) == name:
                    value = value.right
                elif isinstance(statement, ast.Assign):
                    continue
                starts = bindings_in(self._function).get(name, []) if self._function else []
                if isinstance(value, ast.Constant) and len(starts) == 2 and isinstance(starts[0], ast.Constant):
                    yield name
            if any(isinstance(part, ast.Continue) for part in ast.walk(statement)):
                return

    def _is_filtered(self, source: Source, items: ast.AST) -> bool:
        """Whether the items are themselves chosen by a test, so that a position among them says nothing."""
        values = bindings_in(self._function).get(getattr(items, "id", ""), []) if self._function else []
        is_appended = any(isinstance(source.parents.get(value), ast.Call) for value in values)
        if is_appended and any(guards_of(source, value, self._function) for value in values):
            return True
        parts = (part for value in (items, *values) for part in ast.walk(value))
        return any(getattr(part, "ifs", None) or last_name(part) in ("filter", "compress") for part in parts)

    def turn(self, frame: FrameType) -> Hashable:
        """What this turn is known by, or None."""
        values = [] if self._method == "values" else [_plain(value_of(name, frame)) for name in self._names]
        words = tuple(value for value in values if value is not None and not isinstance(value, int))
        numbers = tuple(value for value in values if isinstance(value, int))
        if self._index and not self._is_unordered(frame):
            index, items = _plain(value_of(self._index, frame)), self._items and value_of(self._items, frame)
            if not words:
                return index
            # Strings may come in another order. Only equal ones need the index.
            if not (isinstance(items, (list, tuple)) and [*map(_plain, items)].count(words[0]) == 1):
                return (index, *words)
        if known := words or numbers:
            return known[0] if len(known) == 1 else known
        return None if self._is_unordered(frame) else _plain(tuple(value_of(n, frame) for n in self._counters)) or None

    def _is_unordered(self, frame: FrameType) -> bool:
        return bool(self._method) or isinstance(self._items and value_of(self._items, frame), (Mapping, set, frozenset))

    def positions(self, frame: FrameType, may_skip: bool) -> tuple[Hashable, ...]:
        """The keys or indices under which the loop's container has this turn's item. Several if it is there twice."""
        items = self._items and len(self._names) == 1 and value_of(self._items, frame)
        if self._method == "values" and isinstance(items, Mapping):
            pairs: Any = ((_plain(key), item) for key, item in items.items())
        elif may_skip and not self.is_filtered and isinstance(items, (list, tuple)):
            pairs = enumerate(items)
        else:
            return ()
        current = value_of(self._names[0], frame)
        return tuple(position for position, item in pairs if item is current and position is not None)

    def length_of_list(self, frame: FrameType) -> int:
        """0 if it loops over no list or tuple."""
        items = self._items and value_of(self._items, frame)
        return len(items) if isinstance(items, (list, tuple)) else 0

    def enumerated_number(self, frame: FrameType) -> int | None:
        """The item of `enumerate`, if it is an integer. That may be a size, or else say which variable is meant."""
        item = self._index and len(self._names) == 1 and _plain(value_of(self._names[0], frame))
        return item if type(item) is int else None

    def is_over_tensors(self, frame: FrameType) -> bool:
        """Whether the number of turns is a tensor's, so that a trace would have a single turn."""
        if isinstance(self._node, ast.While):
            return has_tensor_value(self._node.test, frame)
        items = self._items
        if isinstance(items, ast.Call) and last_name(items.func) in ("zip", "iter", "tqdm"):
            return any(isinstance(value_of(_root(part), frame), _DATASETS) for part in items.args)
        if items is None or self._method or isinstance(value_of(_root(items), frame), _DATASETS):
            return items is not None and not self._method
        if isinstance(items, ast.Call) and ast.unparse(items.func) == "range":
            return isinstance(self._node, ast.For) and any(has_tensor_value(part, frame) for part in items.args)
        if isinstance(items, ast.Call):
            text = ast.unparse(items.func)
            is_tensor = text.startswith("tf.") and last_name(items.func) not in _SPLITTING
            return is_tensor and (not self._index or text.startswith("tf.data"))
        return not self._index and has_tensor_value(items, frame)


def _names_in(target: ast.AST) -> list[ast.Name]:
    return [part for part in ast.walk(target) if isinstance(part, ast.Name)]


def _root(node: ast.AST) -> ast.AST:
    """`dataset` of `dataset.batch(2).take(3)`."""
    while isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute) and "numpy" not in node.func.attr:
        node = node.func.value
    return node


def has_tensor_value(node: ast.AST, frame: FrameType) -> bool:
    if isinstance(node, ast.Call):
        return (callee := ast.unparse(node.func)).startswith("tf.") and not _GIVES_NO_TENSOR.search(callee)
    if isinstance(node, ast.Compare) and isinstance(node.ops[0], (ast.Is, ast.IsNot, ast.In, ast.NotIn)):
        return False
    if isinstance(node, (ast.Compare, ast.BinOp, ast.BoolOp, ast.UnaryOp)):
        return any(has_tensor_value(part, frame) for part in ast.iter_child_nodes(node))
    if isinstance(node, ast.Subscript):
        return has_tensor_value(node.value, frame)
    return isinstance(value_of(node, frame), _TENSORS)


def loops_around(source: Source, node: ast.AST) -> Iterator[Loop]:
    """The loops of its own function that repeat `node`, innermost first."""
    inner, clause = node, None
    for outer in list(source.ancestors(node))[1:]:
        if isinstance(outer, ast.While) or (isinstance(outer, ast.For) and inner in outer.body):
            yield Loop(source, outer, guards_of(source, node, outer))
        elif isinstance(outer, ast.comprehension):
            clause = (outer, inner is not outer.iter)
        elif isinstance(outer, COMPREHENSIONS):
            # The items of a clause are computed on each turn of the clauses before it.
            end = outer.generators.index(clause[0]) + clause[1] if clause and inner is clause[0] else None
            yield from (Loop(source, loop, guards_of(source, node, outer)) for loop in outer.generators[:end][::-1])
            if isinstance(outer, ast.GeneratorExp) and end != 0:
                return
        elif isinstance(outer, FUNCTIONS):
            return
        inner = outer
