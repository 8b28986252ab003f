"""Which of the loops around a request compute a name for it, so that the name says which turn it is in."""

import ast
import functools
from collections.abc import Sequence

from .loops import Loop
from .sites import INSTALLED, Site
from .syntax import Function, computed_from, last_name, own_nodes, stores_of


@functools.lru_cache(maxsize=256)
def loops_that_name_a_scope(sites: tuple[Site, ...]) -> set[Loop]:
    """The loops whose turns each compute the name of a `scope` that is open around the request."""
    return _loops_that_compute(sites, list(map(_scopes_around, sites)))


@functools.lru_cache(maxsize=256)
def loops_that_name_a_variable(sites: tuple[Site, ...]) -> set[Loop]:
    """The loops whose turns each compute the `name=` of the variable, or of a layer that is being called."""
    users = [site for site in sites if not site.location.startswith(INSTALLED)]
    return _loops_that_compute(sites, [_names_given(site, site is users[0]) if site in users else [] for site in sites])


def _scopes_around(site: Site) -> list[ast.AST]:
    around = site.source.ancestors(site.node) if site.node else ()
    contexts = [item.context_expr for node in around if isinstance(node, ast.With) for item in node.items]
    return [node for node in contexts if isinstance(node, ast.Call) and last_name(node.func) == "scope"]


def _names_given(site: Site, is_innermost: bool) -> list[ast.AST]:
    if not isinstance(site.node, ast.Call):
        return []
    nodes = computed_from(site.source, [site.node.func])[0] + [site.node] * is_innermost
    keywords = (keyword for node in nodes if isinstance(node, ast.Call) for keyword in node.keywords)
    return [keyword.value for keyword in keywords if keyword.arg == "name"]


def _loops_that_compute(sites: Sequence[Site], expressions: Sequence[list[ast.AST]]) -> set[Loop]:
    """Given some expressions at each site, innermost first: the loops whose turns go into any of them."""
    found: set[Loop] = set()
    wanted: list[tuple[Function, str]] = []  # The parameters that those of the inner sites are computed from.
    callee: Function | None = None  # The function that the next site calls.
    for site, sources in zip(sites, expressions, strict=True):
        if isinstance(site.node, ast.Call) and not _passes_arguments_on(site.node):
            passed = [(function, name) for function, name in wanted if function is callee]
            sources = sources + [node for function, name in passed for node in _argument(site.node, function, name)]
            wanted, callee = [pair for pair in wanted if pair not in passed], site.function
        nodes, parameters = computed_from(site.source, sources)
        for loop in site.loops:
            inside = (node for node in nodes if loop.whole in site.source.ancestors(node))
            if {getattr(node, "id", "") for node in inside} & (names_set_by(loop) | {"next"}):
                found.add(loop)
        wanted += parameters
    return found


def _passes_arguments_on(call: ast.Call) -> bool:
    """As a decorator's wrapper does."""
    return [type(argument) for argument in call.args] == [ast.Starred] and not any(k.arg for k in call.keywords)


def _argument(call: ast.Call, function: Function, parameter: str) -> list[ast.AST]:
    """What a call passes for a parameter. Nothing if that is in doubt, as with a partial: the turn must be certain."""
    names = [arg.arg for arg in (*function.args.posonlyargs, *function.args.args) if arg.arg != "self"]
    given = {keyword.arg: keyword.value for keyword in call.keywords}
    lacking = set(names[len(call.args) : len(names) - len(function.args.defaults)]) - given.keys()
    if not (lacking or any(isinstance(argument, ast.Starred) for argument in call.args)):
        given.update(zip(names, call.args, strict=False))
    return [given[parameter]] if parameter in given else []


@functools.lru_cache(maxsize=256)
def names_set_by(loop: Loop) -> set[str]:
    stored = (target for node in (loop.whole, *own_nodes(loop.whole)) for target, _ in stores_of(node))
    return {part.id for target in stored for part in ast.walk(target) if isinstance(part, ast.Name)}
