"""Reads from a template's records, and from the source, what each of its automatic names stands for."""

from __future__ import annotations

import ast
import base64
import collections
import contextlib
import functools
import hashlib
import itertools
import linecache
import re
import sys
import types
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import tensorflow as tf

from .._compat import keras_layers
from .._stack import sites
from .._stack.source import Source, parse
from .._stack.syntax import last_name, own_nodes
from .._state.entries import Entry, Key, ObjectEntry, VariableEntry
from .._state.store import ChildEntry, HasStore, Store

_NUMBER = re.compile(r"_(\d+)$")
_NUMBERS = re.compile(r"(_\d+)+$")  # The second "layer_1" is "layer_1_1".
_STATEMENT = re.compile(r"\S+ #\d+")
_LONGEST_ADDRESS = 6
_LARGEST_CONTAINER = 10_000  # A larger one holds data.


def digest(*parts: object) -> str:
    """Five characters for some text, or none for no text. Saved files depend on this function."""
    hashed = hashlib.blake2s(ascii(parts).encode(), digest_size=6).digest()
    return base64.urlsafe_b64encode(hashed).decode()[:5] if any(parts) else ""


class Step(NamedTuple):
    """One call on the way to a variable, as digests of its parts. An edit seldom changes them all."""

    function: str  # The name of the function that it is in.
    branch: str  # The tests and arms that it is under.
    target: str  # What its statement assigns to.
    context: str  # What its statement does with the result.
    callee: str
    text: str
    shape: str  # Its text without the names of Python's variables.
    twin: str  # How many calls before it in the function have the same statement, if any have.

    @property
    def statement(self) -> tuple[str, str, str]:
        return self.target, self.context, self.text


class Origin(NamedTuple):
    """What one automatically named variable stands for."""

    automatic: int  # A bit for each part of the path that is automatic. The lowest is for the last part.
    steps: tuple[Step, ...]  # Outermost first.
    turns: tuple[int | str, ...]  # The turn of each loop: an integer, or a digest.
    address: str  # How the function reaches the captured object that keeps it.
    age: int  # Where that object comes in the order of construction, from 1, if nothing better tells.


class Spot(NamedTuple):
    """A call in the source."""

    source: Source
    node: ast.AST

    @property
    def body(self) -> ast.AST:
        """The function that it is in, or else its statement in the module."""
        outer = list(self.source.ancestors(self.node))
        return next((node for node in outer if isinstance(node, ast.FunctionDef)), outer[-2])


class Found(NamedTuple):
    """What is known of a variable in this process."""

    automatic: int = 0
    where: str = ""
    spots: tuple[Spot, ...] = ()
    turns: tuple[int | str, ...] = ()
    owners: tuple[int, ...] = ()  # The ids of the captured objects that ask for it, outermost first.
    keeper: Any = None

    def then(self, inner: Found) -> Found:
        return Found(
            self.automatic | inner.automatic,
            self.where or inner.where,
            self.spots + inner.spots,
            self.turns + inner.turns,
            self.owners + inner.owners,
            self.keeper if inner.keeper is None else inner.keeper,
        )


class Captures:
    """Leads from a store to its template's function, and so to the objects that the function captures."""

    def __init__(self, store: Store) -> None:
        self.template: Callable[[], Any] = lambda: None

    def set_template(self, template: HasStore) -> None:
        self.template = weakref.ref(template)


def series_of(path: str, automatic: int) -> str:
    """The path without its automatic numbers. Only variables of one series can be taken for each other."""
    parts = enumerate(reversed(path.split("/")))
    return "/".join([_NUMBERS.sub("", part) if automatic >> index & 1 else part for index, part in parts][::-1])


class Survey:
    """The automatically named variables of a template and its children, by path."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._spots: dict[tuple[str, str], Spot | None] = {}
        self._steps: dict[Spot, Step] = {}
        self._calls: dict[Source, dict[str, ast.AST]] = {}
        self._has_looked = False
        self.found: dict[str, Found] = {}
        self._survey(store, "", Found(), {id(store)})
        self.addresses = _Addresses(store if any(found.owners for found in self.found.values()) else None)
        ages = self._ages()
        self.origins = {
            path: Origin(
                found.automatic,
                tuple(map(self._step, found.spots)),
                found.turns,
                self.addresses.of(found.owners),
                ages.get(path, 0),
            )
            for path, found in self.found.items()
        }

    def _survey(self, store: Store, prefix: str, outer: Found, visited: set[int]) -> None:
        members, keys = store.members.copy(), _keys_by_value(store)
        folders = {folder for path in members for folder in _folders(path)}
        bases = {folder: _base(store, folder) for folder in folders}
        sizes = collections.Counter(bases.values())
        scopes: dict[str, Key] = {}
        for key, number in store.scope_numbers.copy().items():
            name = key.place.folder.removeprefix(store.scope.prefix)
            scopes.setdefault(f"{name}_{number}" if number else name, key)

        for path, entry in members.items():
            value = _value_of(entry)
            if isinstance(entry, ObjectEntry) or value is None or id(value) in visited:
                continue
            visited.add(id(value))
            found, bits, has_own_part = outer, 0, False
            for folder in _folders(path) if path else ():
                base, holder, bits = bases[folder], members.get(folder), bits << 1
                if folder in scopes and folder != path:
                    found, bits = found.then(self._at(scopes[folder], entry.where)), bits | 1
                elif base and isinstance(holder, ObjectEntry):
                    key_of_once = keys.get(id(holder.value))
                    is_unnamed = _plain(base) in (type(holder.value).__name__.replace("_", "").lower(), "model")
                    if key_of_once and key_of_once.passes != "once" and (is_unnamed or sizes[base] > 1):
                        found, bits = found.then(self._at(key_of_once, holder.where)), bits | 1
                elif base and (sizes[base] > 1 or self._is_default(base, entry, folder == path)):
                    has_own_part, bits = True, bits | 1
            if has_own_part:
                found = found.then(self._own(entry, keys.get(id(value))))
            found = found._replace(automatic=outer.automatic << len(_folders(path) if path else ()) | bits)
            if isinstance(entry, ChildEntry):
                self._survey(value, entry.folder_under(prefix), found, visited)
            elif found.automatic:
                self.found.setdefault(prefix + path, found)

    def _is_default(self, base: str, entry: Entry, is_last: bool) -> bool:
        """Whether nobody chose a name. A layer that has none is named after its class."""
        if is_last:
            return isinstance(entry, VariableEntry) and base.rpartition("/")[2] == "Variable"
        return _plain(base) in self._layer_classes

    @functools.cached_property
    def _layer_classes(self) -> set[str]:
        classes = [tf.Module, tf.keras.layers.Layer]
        seen = set(classes)
        for cls in classes:
            classes += (new := [other for other in type.__subclasses__(cls) if other not in seen])
            seen.update(new)
        return {cls.__name__.replace("_", "").lower() for cls in classes}

    def _own(self, entry: Entry, key: Key | None) -> Found:
        found = self._at(key, entry.where) if key else Found(where=entry.where, spots=self._on_line(entry.where))
        if isinstance(entry, ChildEntry) and not key and (template := entry.template()) is not None:
            return found._replace(owners=(id(template),))
        if entry.keeper and (keeper := entry.keeper()) is not None:
            return found._replace(owners=(*found.owners, id(keeper)), keeper=keeper)
        return found

    def _at(self, key: Key, where: str) -> Found:
        place = key.place
        if key.passes == "once":
            return Found(where=where, turns=(digest(place.name),))
        calls = list(zip(place.sites[-2::-2], place.sites[::-2], strict=True))
        home = calls[0][0].partition(".")[0] if calls else ""
        turns: list[int | str] = []
        for turn in reversed(place.turns):
            if isinstance(turn, str) and _STATEMENT.fullmatch(turn):  # A `for` that runs a generator.
                calls.append(("", turn))
            else:
                turns.append(turn if isinstance(turn, int) else digest(ascii(turn)))
        spots = (self._spot(module, name, home) for module, name in calls)
        return Found(0, where, tuple(filter(None, spots)), tuple(turns), key.keepers)

    def _spot(self, module: str, name: str, home: str) -> Spot | None:
        """None for a call in another package, whose text is not the model's, and for one without source."""
        if (module, name) not in self._spots or id(name) in _sites:
            site = self._site(id(name))
            file = site.location if site else getattr(sys.modules.get(module), "__file__", None) or ""
            package = module.partition(".")[0]
            if file.startswith(sites.INSTALLED) and (package != home or package in ("sonnet", "tf_slim")):
                return None
            if site:
                return Spot(site.source, site.node) if site.node else None
            self._spots[module, name] = self._search(file, name)
        return self._spots[module, name]

    def _site(self, key: int | str) -> sites.Site | None:
        if key not in _sites and not self._has_looked:
            self._has_looked = True
            for code in sites.known.copy().values():
                for site in code.sites.copy().values():
                    _sites[id(site.name or site.statement)] = _sites[site.location] = site
        return _sites.get(key)

    def _search(self, file: str, name: str) -> Spot | None:
        """For a call that has not run in this process, as in a template from a pickle."""
        source = parse("".join(linecache.getlines(file)))
        if source not in self._calls:
            self._calls[source] = {source.describe(n): n for n in source.parents if isinstance(n, ast.Call)}
        return Spot(source, node) if (node := self._calls[source].get(name)) else None

    def _on_line(self, where: str) -> tuple[Spot, ...]:
        """For what is recorded with a line but no place: a captured template, or a part of a `once` object."""
        _sites.pop(where if not self._has_looked else "", None)  # The file may have been edited and run again.
        site = self._site(where)
        if site is None or site.node is None or where.startswith(sites.INSTALLED):
            return ()
        nodes = site.source.on_line[vars(site.node)["lineno"]]
        return tuple(Spot(site.source, node) for node in nodes if isinstance(node, ast.Call))

    def _step(self, spot: Spot) -> Step:
        if spot not in self._steps:
            self._steps[spot] = steps_in(spot.source, spot.body).get(spot.node) or _read(spot.source, spot.node)
        return self._steps[spot]

    def _ages(self) -> dict[str, int]:
        """Keras counts the layers of a class as they are constructed. Only the order is the same in each process."""
        counts: dict[str, dict[str, int]] = collections.defaultdict(dict)
        for path, found in self.found.items():
            has_key = any(isinstance(turn, str) for turn in found.turns)
            if keras_layers.kind_of(type(found.keeper)) == "layer" and not has_key:
                number = _NUMBER.search(found.keeper.name)
                counts[series_of(path, found.automatic)][path] = int(number[1]) if number else 0
        ages = {}
        for series in counts.values():
            order = {count: age for age, count in enumerate(sorted(set(series.values())), 1)}
            ages.update({path: order[count] for path, count in series.items() if len(order) > 1})
        return ages


# By location, and by the id of the name: a place has that very string, while an equal one may be from another file.
_sites: weakref.WeakValueDictionary[int | str, sites.Site] = weakref.WeakValueDictionary()


def _folders(path: str) -> list[str]:
    return list(itertools.accumulate(path.split("/"), "{}/{}".format))


def _base(store: Store, folder: str) -> str | None:
    """The name that a folder or variable was numbered from. None if it cannot have a number."""
    return next((base for base in (folder, _NUMBER.sub("", folder)) if base in store.paths.numbered), None)


def _plain(base: str) -> str:
    return base.rpartition("/")[2].replace("_", "").lower()


def _value_of(entry: Any) -> Any:
    return entry.store() if isinstance(entry, ChildEntry) else entry.value


def _keys_by_value(store: Store) -> dict[int, Key]:
    """By the id of a variable, of a `once` object, or of a child's store."""
    keys: dict[int, Key] = {}
    by_place = store.by_place.copy()
    constructed = {key: made for key in by_place if (made := store.construction_of(key))}
    # A line that calls the layers of a list says nothing of which is which. The lines that construct them do.
    lines = collections.defaultdict(set)
    for key, made in constructed.items():
        lines[key.place.sites, key.place.labels].add(made.place.sites)
    for key, entry in by_place.items():
        value = _value_of(entry)
        if key in constructed and len(lines[key.place.sites, key.place.labels]) > 1:
            key = constructed[key]
        keys.setdefault(id(value._store if issubclass(type(value), HasStore) else value), key)
    return keys


@functools.lru_cache(maxsize=256)
def steps_in(source: Source, body: ast.AST) -> dict[ast.AST, Step]:
    """Each call and `for` statement of a function, whether it has run or not."""
    steps: dict[ast.AST, Step] = {}
    seen: collections.Counter[tuple[str, str, str]] = collections.Counter()
    for node in own_nodes(body, (ast.FunctionDef,)):
        if isinstance(node, (ast.Call, ast.For)):
            step = _read(source, node)
            steps[node] = step._replace(twin=str(seen[step.statement] or ""))
            seen[step.statement] += 1
    return steps


@functools.lru_cache(maxsize=16)
def functions_in(source: Source) -> dict[str, ast.AST]:
    """By what a step has for its function."""
    return {_function(source, node): node for node in source.parents if isinstance(node, ast.FunctionDef)}


def _function(source: Source, node: ast.AST) -> str:
    return digest(*(n.name for n in source.ancestors(node) if isinstance(n, (ast.FunctionDef, ast.ClassDef))))


def _text(node: ast.AST | None) -> str:
    """Python versions differ in the spaces, brackets and quotes that they print."""
    return re.sub(r"""[\s()'"]""", "", ast.unparse(node)) if node else ""


def _read(source: Source, node: ast.AST) -> Step:
    branch: list[object] = []
    target: list[str] = []
    context: list[str] = []
    is_in_statement = not isinstance(node, ast.stmt)
    for inner, outer in itertools.pairwise(source.ancestors(node)):
        if isinstance(outer, ast.FunctionDef):
            break
        if isinstance(outer, (ast.If, ast.IfExp)) and inner is not outer.test:
            branch += [_text(outer.test), inner in outer.body if isinstance(outer, ast.If) else inner is outer.body]
        elif isinstance(outer, (ast.match_case, ast.ExceptHandler)):
            branch.append("case" + _text(outer.pattern if isinstance(outer, ast.match_case) else outer.type))
        elif is_in_statement:
            target += _targets(source, inner, outer)
            context += _uses(inner, outer)
        is_in_statement &= not isinstance(outer, ast.stmt)
    whole = node.iter if isinstance(node, ast.For) else node
    if isinstance(whole, ast.stmt):
        whole = ast.Constant(type(whole).__name__)
    callee = _text(whole.func) if isinstance(whole, ast.Call) else ""
    while isinstance(around := source.parents.get(whole), ast.Call) and around.func is whole:
        whole = around  # What `once(...)(x)` is called with tells it from others too.
    return Step(
        function=_function(source, node),
        branch=digest(*branch),
        target=digest(*target),
        context=digest(*context),
        callee=digest(callee),
        text=digest(_text(whole)),
        shape=digest(*_without_names(whole)),
        twin="",
    )


def _targets(source: Source, inner: ast.AST, outer: ast.AST) -> list[str]:
    """The names, keywords and keys that `outer` gives to the value of `inner`."""
    around = source.parents.get(outer)
    if isinstance(outer, ast.Tuple) and isinstance(around, ast.Assign) and (names := _unpacked(around)):
        return [_text(names[outer.elts.index(inner)])] if outer is around.value and inner in outer.elts else []
    if isinstance(outer, ast.Assign):
        return [] if _unpacked(outer) else [_text(target) for target in outer.targets]
    if isinstance(outer, (ast.AugAssign, ast.AnnAssign, ast.NamedExpr)):
        return [_text(outer.target)]
    if isinstance(outer, ast.Dict):
        return [_text(key) for key, value in zip(outer.keys, outer.values, strict=True) if value is inner]
    if isinstance(outer, ast.Call) and isinstance(around, ast.Expr) and inner is not outer.func:
        return [_text(outer.func), *(_text(other) for other in outer.args if isinstance(other, ast.Constant))]
    return [outer.arg or ""] if isinstance(outer, ast.keyword) else []


def _unpacked(statement: ast.Assign) -> list[ast.expr]:
    """`a` and `b` of `a, b = f(x), g(x)`."""
    names, values = getattr(statement.targets[0], "elts", []), statement.value
    return names if isinstance(values, ast.Tuple) and len(names) == len(values.elts) else []


def _uses(inner: ast.AST, outer: ast.AST) -> list[str]:
    """The function or operator that `outer` applies to `inner`, with the plain values that go in beside it."""
    if isinstance(outer, ast.Call):
        name = "call" if inner is outer.func else last_name(outer.func)
        others = outer.args
    elif isinstance(outer, ast.BinOp):
        name, others = type(outer.op).__name__, [outer.left, outer.right]
    else:
        return []
    return [name, *(_text(other) for other in others if isinstance(other, (ast.Name, ast.Constant)))]


def _without_names(node: ast.AST) -> Iterator[str]:
    for part in ast.walk(node):
        if isinstance(part, ast.Constant) and part.value != "":  # Some versions leave empty parts in an f-string.
            yield ascii(part.value)
        elif isinstance(part, (ast.Attribute, ast.keyword)):
            yield part.attr if isinstance(part, ast.Attribute) else part.arg or ""


class _Addresses:
    """The names and keys by which templates' functions reach objects, such as `heads["a"]`."""

    def __init__(self, store: Store | None) -> None:
        self.objects: dict[str, int] = {}  # The id of the object at each address.
        self.by_position: set[str] = set()  # The addresses that go through a list, which may have another order.
        self._shortest: dict[int, str] = {}
        templates = [each.part(Captures).template() for each in store.family()] if store else []
        pending: list[tuple[tuple[object, ...], Any]] = [((), vars(t).get("_func")) for t in templates if t is not None]
        seen = {id(item) for _, item in pending}
        for route, item in pending:
            for further, part in _parts(route, item) if len(route) < _LONGEST_ADDRESS else ():
                if isinstance(part, (str, bytes, int, float, type(None))):
                    continue
                if further and self.objects.setdefault(address := digest(ascii(further)), id(part)) == id(part):
                    self._shortest.setdefault(id(part), address)
                    if any(isinstance(key, list) for key in further):
                        self.by_position.add(address)
                if id(part) not in seen:
                    seen.add(id(part))
                    pending.append((further, part))

    def of(self, owners: tuple[int, ...]) -> str:
        return next((self._shortest[owner] for owner in reversed(owners) if owner in self._shortest), "")


def _parts(route: tuple[object, ...], item: Any) -> list[tuple[tuple[object, ...], Any]]:
    """What an object refers to, each with its route. A function starts a new one, since its name may change."""
    cls, named = type(item), dict[Any, Any]()
    if cls is types.FunctionType:
        return [((name,), value) for name, value in _captured_by(item).items()]
    if cls is types.MethodType:
        return [((), item.__func__), (route or ("self",), item.__self__)]
    if cls is functools.partial:
        return [((), item.func), *_parts(route, item.args), *_parts(route, item.keywords)]
    if issubclass(cls, (list, tuple)):
        return [((*route, [n]), part) for n, part in enumerate(item)] if len(item) < _LARGEST_CONTAINER else []
    if issubclass(cls, (dict, Mapping)):
        is_plain = issubclass(cls, dict) or str(cls.__module__).startswith("tensorflow.")  # Others may read files.
        named = dict(item) if is_plain and len(item) < _LARGEST_CONTAINER else {}
    elif isinstance(wrapped := getattr(cls, "__wrapped__", None) and item.__wrapped__, dict):
        return _parts(route, wrapped)  # What a `tf.Module` makes of a dict.
    elif not issubclass(cls, (type, types.ModuleType, HasStore, tf.Variable, tf.Tensor)) and cls.__dictoffset__:
        named = {name: value for name, value in vars(item).copy().items() if not _is_librarys(cls, name)}
    return [((*route, key), part) for key, part in named.items() if type(key) in (str, int)]


def _is_librarys(cls: type, attribute: str) -> bool:
    is_layer = issubclass(cls, tf.Module) or keras_layers.kind_of(cls)
    file = getattr(sys.modules.get(str(cls.__module__)), "__file__", None) or ""
    return bool(is_layer and attribute.startswith("_")) or (
        file.startswith(sites.INSTALLED) and cls not in (types.SimpleNamespace, tf.Module)
    )


def _captured_by(function: types.FunctionType) -> dict[str, Any]:
    codes = [function.__code__]
    for code in codes:
        codes += [constant for constant in code.co_consts if isinstance(constant, types.CodeType)]
    names = [] if codes[0].co_filename.startswith(sites.INSTALLED) else [n for code in codes for n in code.co_names]
    captured = {name: function.__globals__[name] for name in sorted(names) if name in function.__globals__}
    for name, cell in zip(codes[0].co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # The cell is empty.
            captured[name] = cell.cell_contents
    return captured
