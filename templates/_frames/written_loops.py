"""What the source adds to a loop's names: its container, `enumerate`, counters, and why it may stop early."""

import ast
import functools
from collections.abc import Hashable, Iterator, Mapping
from types import FrameType
from typing import Any

import tensorflow as tf

from .._compat.bytecode import COMPREHENSIONS
from .loops import Indexes, Loop, plain
from .names import gives_a_tensor, value_of
from .source import Source
from .syntax import FUNCTIONS, bindings_in, function_around, guards_of, last_name, own_nodes, stores_of, texts_in


class WrittenLoop(Loop):
    """A `for`, a `while` or a comprehension's clause, as the source shows it. That has what it loops over, too."""

    whole: ast.AST

    def __init__(self, source: Source, node: ast.For | ast.While | ast.comprehension, call: ast.AST) -> None:
        super().__init__([], False)
        self._node, self.whole = node, source.parents[node] if isinstance(node, ast.comprehension) else node
        self.guards = guards_of(source, call, self.whole)
        self._index: str | None = None  # The name of `enumerate`'s index.
        self._items: ast.AST | None = None  # What it loops over, without `enumerate` and `.items()`.
        self._zipped: list[tuple[str, ast.AST]] = []  # For `zip`: each name with its list.
        self._is_reordered = self._is_over_dict = self._hides_items = self._is_unreadable = False
        self._function = function_around(source, node)
        self._counters = list(self._find_counters())
        if not isinstance(node, ast.While):
            self._read_header(node.target, node.iter, _rebound_before(source, node, self.whole, call))
        if self._function and _keeps_its_locals(self._function):
            # Reading its names would change that dict. Over a range, a count says as much.
            self._is_unreadable, self.range_name, self._names, self._index = not self.range_name, None, [], None
        self.is_filtered = self._items is not None and self._is_filtered(source, self._items)
        self.stops_early = self._stops_early()

    def _read_header(self, target: ast.AST, items: ast.AST, rebound: set[str]) -> None:
        bound = {part.id for part in ast.walk(target) if isinstance(part, ast.Name)}
        while (callee := _builtin(items)) in ("enumerate", "sorted", "reversed", "list", "tuple"):
            if callee == "enumerate":
                if len(parts := getattr(target, "elts", [])) != 2:
                    break
                self._index, target = None if last_name(parts[0]) in rebound else last_name(parts[0]), parts[1]
            self._is_reordered |= callee in ("sorted", "reversed")
            items = vars(items)["args"][0]
        method = items.func if isinstance(items, ast.Call) and not items.args else None
        if isinstance(method, ast.Attribute) and method.attr in ("items", "keys", "values"):
            self._is_over_dict, self._is_over_values, items = True, method.attr == "values", method.value
            target = target.elts[0] if method.attr == "items" and isinstance(target, ast.Tuple) else target
        self._names = [part.id for part in ast.walk(target) if isinstance(part, ast.Name) and part.id not in rebound]
        self._hides_items = not bound.isdisjoint(texts_in(items))  # As in `for heads in heads.values()`.
        self._items = items
        if _builtin(items) == "range" and self._names and not self._index:
            self.range_name = self._names[0]
        elif _builtin(items) == "zip":
            pairs = zip(map(last_name, getattr(target, "elts", ())), vars(items)["args"], strict=False)
            self._zipped = [(name, part) for name, part in pairs if name in self._names]

    def _stops_early(self) -> bool:
        if isinstance(self._node, ast.While) and isinstance(self._node.test, ast.Compare):
            return not any(_builtin(part) == "len" for part in ast.walk(self._node.test))
        cut = self._items.slice if isinstance(self._items, ast.Subscript) else None
        is_start = isinstance(cut, ast.Slice) and cut.lower is None and cut.step is None and not self._is_reordered
        is_start = is_start or _builtin(self._items) == "range"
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
        return any(getattr(part, "ifs", None) or _builtin(part) == "filter" for part in parts)

    def _container(self, frame: FrameType) -> Any:
        return value_of(self._items, frame) if self._items and not self._hides_items else None

    def turn(self, frame: FrameType, indexes: Indexes) -> Hashable:
        """Before integers comes the index of `enumerate`, and after them a counter. A dict's order says nothing."""
        turn = super().turn(frame, indexes)
        if not (self._index or (turn is None and self._counters)):
            return turn
        if self._is_over_dict or isinstance(items := self._container(frame), (Mapping, set, frozenset)):
            return turn
        if not self._index:
            return plain(tuple(value_of(name, frame) for name in self._counters))
        values = [value_of(name, frame) for name in self._names]
        words = [value for value in values if not isinstance(plain(value), (int, type(None)))]
        # Strings may come in another order. Only equal ones need the index.
        if words and isinstance(items, (list, tuple)) and len(indexes.positions(items, words[0])) == 1:
            return turn
        index = plain(value_of(self._index, frame))
        return (index, *map(plain, words)) if words else index

    def is_opaque(self, frame: FrameType, turn: Hashable, may_skip: bool) -> bool:
        return self._is_unreadable or (self._is_over_values and self._hides_items)

    def positions(self, frame: FrameType, indexes: Indexes, may_skip: bool) -> tuple[Hashable, ...]:
        items: Any = self._container(frame) if len(self._names) == 1 else None
        is_listed = may_skip and not self.is_filtered and isinstance(items, (list, tuple))
        if not (is_listed or (self._is_over_values and isinstance(items, Mapping))):
            return ()
        item = value_of(self._names[0], frame)
        return tuple(at for at in indexes.positions(items, item) if is_listed or items.get(at, item) is item)

    def positions_in_zip(self, frame: FrameType, indexes: Indexes) -> tuple[Hashable, ...]:
        pairs = ((value_of(part, frame), value_of(name, frame)) for name, part in self._zipped)
        columns = [(indexes.positions(items, item), item) for items, item in pairs if isinstance(items, (list, tuple))]
        if not columns or any(len(found) == 1 and plain(item) is not None for found, item in columns):
            return ()  # Such an item says by itself which turn it is.
        return tuple(sorted(set.intersection(*(set(found) for found, _ in columns))))

    def listed(self, frame: FrameType) -> tuple[int, int | None]:
        item = self._index and len(self._names) == 1 and plain(value_of(self._names[0], frame))
        length = len(items) if isinstance(items := self._container(frame), (list, tuple)) else 0
        return length, item if type(item) is int else None

    def is_over_tensors(self, frame: FrameType) -> bool:
        if isinstance(self._node, ast.While):
            return gives_a_tensor(self._node.test, frame)
        if (items := self._items) is None or self._is_over_dict:
            return False
        is_wrapped = isinstance(items, ast.Call) and isinstance(items.func, ast.Name)  # As by `zip` or a progress bar.
        if any(
            _is_dataset(value_of(_root(part), frame)) for part in (items, *(vars(items)["args"] if is_wrapped else ()))
        ):
            return True
        if _builtin(items) == "range":
            return isinstance(self._node, ast.For) and any(gives_a_tensor(part, frame) for part in vars(items)["args"])
        return not (self._index or self._hides_items) and gives_a_tensor(items, frame)


def _builtin(node: ast.AST | None) -> str:
    """The name of the function in a call such as `enumerate(items)`."""
    return node.func.id if isinstance(node, ast.Call) and isinstance(node.func, ast.Name) and node.args else ""


@functools.lru_cache(maxsize=256)
def _keeps_its_locals(function: ast.AST) -> bool:
    values = (node.value for node in own_nodes(function) if isinstance(node, ast.Assign))
    return any(isinstance(value, ast.Call) and last_name(value.func) == "locals" for value in values)


def _is_dataset(value: Any) -> bool:
    return value is tf.data.Dataset or isinstance(value, (tf.data.Dataset, tf.data.Iterator))


def _rebound_before(source: Source, loop: ast.AST, whole: ast.AST, call: Any) -> set[str]:
    """The names that a turn may have given other values by the time of the call, unless from their own."""
    around, rebound = set(source.ancestors(call)), set[str]()
    for node in own_nodes(whole):
        is_around = (source.parents[node] if isinstance(node, ast.comprehension) else node) in around
        if node is not loop and (is_around or not isinstance(node, ast.comprehension)):
            for target, value in stores_of(node) if getattr(node, "lineno", 0) <= call.end_lineno else ():
                names = {n.id for n in ast.walk(target) if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Store)}
                is_update = isinstance(node, ast.AugAssign) or (
                    isinstance(node, ast.Assign) and names <= texts_in(value)
                )
                rebound |= set() if is_update or (is_around and isinstance(node, ast.Assign)) else names
    return rebound


def _root(node: ast.AST) -> ast.AST:
    """`dataset` of `dataset.batch(2).take(3)`."""
    while isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute) and "numpy" not in node.func.attr:
        node = node.func.value
    return node


def loops_around(source: Source, node: ast.AST) -> Iterator[Loop]:
    """The loops of its own function that repeat `node`, innermost first."""
    inner, clause = node, None
    for outer in list(source.ancestors(node))[1:]:
        if isinstance(outer, ast.While) or (isinstance(outer, ast.For) and inner in outer.body):
            yield WrittenLoop(source, outer, node)
        elif isinstance(outer, ast.comprehension):
            clause = (outer, inner is not outer.iter)
        elif isinstance(outer, COMPREHENSIONS):
            # The items of a clause are computed on each turn of the clauses before it.
            end = outer.generators.index(clause[0]) + clause[1] if clause and inner is clause[0] else None
            yield from (WrittenLoop(source, loop, node) for loop in outer.generators[:end][::-1])
            if isinstance(outer, ast.GeneratorExp) and end != 0:
                return
        elif isinstance(outer, FUNCTIONS):
            return
        inner = outer
