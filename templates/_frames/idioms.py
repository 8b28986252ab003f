"""Ways of writing that show what a program means: a cache, a log, a flag for "once", a recomputed gradient."""

import ast
from functools import partial
from types import FrameType

from .dataflow import value_parts
from .sites import Site
from .syntax import (
    FUNCTIONS,
    bindings_in,
    computed_from,
    function_around,
    guards_of,
    last_name,
    own_nodes,
    stores_of,
    texts_in,
)


def is_cache_miss(site: Site) -> bool:
    """`if key not in cache: cache[key] = ...`, where what is stored comes from the site, or is called by it."""
    if not (isinstance(site.node, ast.Call) and site.function):
        return False
    if any(last_name(getattr(outer, "func", outer)) == "setdefault" for outer in site.source.ancestors(site.node)):
        return True
    callee = ast.unparse(site.node.func)
    for statement in own_nodes(site.function):
        for target, value in stores_of(statement):
            if isinstance(target, (ast.Attribute, ast.Subscript)):
                guards = guards_of(site.source, statement, site.function)
                tested = computed_from(site.source, guards)[0] + guards
                container = ast.unparse(target.value if isinstance(target, ast.Subscript) else target)
                is_tested = container in texts_in(*tested) or _is_asked_for(target, tested)
                stored = computed_from(site.source, [value])[0]
                if is_tested and (site.node in stored or callee in (ast.unparse(target), ast.unparse(value))):
                    return True
    return False


def _is_asked_for(target: ast.AST, tests: list[ast.AST]) -> bool:
    """As in `hasattr(self, "w")`."""
    constants = (part.value for test in tests for part in ast.walk(test) if isinstance(part, ast.Constant))
    return isinstance(target, ast.Attribute) and target.attr in constants


def keeps_a_log(site: Site) -> bool:
    """Whether the site's function appends to a list on every call."""
    nodes = own_nodes(site.function) if site.function else ()
    appends = (node for node in nodes if isinstance(node, ast.Call) and last_name(node.func) in ("append", "extend"))
    return any(not guards_of(site.source, node, site.function) for node in appends)


def is_behind_a_flag(site: Site) -> bool:
    """`if not self.ready: ...`, in a method that sets `self.ready`."""
    if not (site.node and site.function):
        return False
    stored = (target for node in own_nodes(site.function) for target, _ in stores_of(node))
    flags = {ast.unparse(part) for target in stored for part in ast.walk(target) if isinstance(part, ast.Attribute)
             and isinstance(part.ctx, ast.Store)}  # fmt: skip
    return bool(flags & texts_in(*guards_of(site.source, site.node, site.function)))


def assigns_to_self(site: Site) -> bool:
    return isinstance(site.node, ast.Call) and ast.unparse(site.node.func).startswith(f"{_name_of_self(site)}.")


def _name_of_self(site: Site) -> str:
    method = site.definition
    is_in_class = method and isinstance(site.source.parents[method], ast.ClassDef)
    if not (isinstance(method, ast.FunctionDef) and is_in_class and method.args.args):
        return "self"
    return "self" if "staticmethod" in map(last_name, method.decorator_list) else method.args.args[0].arg


def reads_its_target(site: Site, frame: FrameType) -> bool:
    """`v.assign(v + 1)`, and not `v.assign(tf.ones(v.shape))`."""
    if not (isinstance(call := site.node, ast.Call) and isinstance(call.func, ast.Attribute)):
        return False
    values = [*call.args, *(keyword.value for keyword in call.keywords)]
    nodes = computed_from(site.source, values, lambda name: name != _name_of_self(site), partial(value_parts, frame))[0]
    return ast.unparse(call.func.value) in {ast.unparse(n) for n in nodes if isinstance(n, (ast.Name, ast.Attribute))}


def is_repeated_by_gradient(site: Site) -> bool:
    """Whether a function that the site's function defines, as a custom gradient is, uses the site's callee too."""
    if not (isinstance(site.node, ast.Call) and site.function):
        return False
    inner = [node for node in own_nodes(site.function) if isinstance(node, FUNCTIONS)]
    returned = texts_in(*(node for node in own_nodes(site.function) if isinstance(node, ast.Return)))
    gradients = [node for node in inner if isinstance(node, ast.Lambda) or node.name in returned]
    gradients = [node for node in gradients if node is not function_around(site.source, site.node)]
    return ast.unparse(site.node.func) in texts_in(*gradients)


def names_in_common(one: Site, other: Site) -> set[str]:
    """The names that two calls of one function both use, and that it binds only once."""
    if not (one.node and other.node and one.function and one.function is other.function):
        return set()
    once = (name for name, values in bindings_in(one.function).items() if len(values) == 1)
    return texts_in(one.node).intersection(texts_in(other.node), once)
