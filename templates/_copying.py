"""`pickle` and `copy.deepcopy` of a template. Stored pickles name the public functions of this module."""

import copy
import functools
import importlib
import linecache
import sys
import traceback
import zlib
from types import CodeType, FunctionType, MethodType
from typing import Any

import tensorflow as tf

from ._compat.tf import tf_copies, tf_ops
from ._copies import pickling, unpickling
from ._copies.captures import Captures
from ._copies.copied_children import Copied, describe_children
from ._copies.stand_ins import IN_A_GRAPH
from ._errors import PACKAGE, TemplateError, refusal
from ._frames.heap_walk import Reach, owned_by
from ._frames.sites import describe
from ._saving.origins import origin_check
from ._saving.tokens import token_of
from ._state.store import Store

_FORMAT = 2


def reduce(template: Any) -> tuple[Any, ...]:
    return blank, (type(template), template.name), _state_of(template, _sent_by_value(), is_deep=False)


def deepcopy(template: Any, memo: dict[int, Any]) -> Any:
    twin = memo[id(template)] = blank(type(template), template.name)
    restore(twin, copy.deepcopy(_state_of(template, (), is_deep=True), memo))
    return twin


def _state_of(template: Any, by_value: tuple[str, ...], is_deep: bool) -> dict[str, Any]:
    state = {
        "format": _FORMAT,
        "function": _portable(template.func, by_value),
        "attributes": {name: getattr(template, name) for name in template._COPIED},
        "is_method": "_method" in vars(template),
        "shares_with": vars(template).get("_shares_with"),
    }
    if state["shares_with"] is not None:
        return state
    owned, captures = owned_by(template.func), Captures(template.func)
    if child := captures.child_in_a_graph(template._store):
        raise refusal(template.name, f"a copy needs its own {child!r}, but its function uses that {IN_A_GRAPH}.")
    kept = filter(tf_copies.is_retraceable, owned_by(template._store).everything())
    for function in filter(tf_ops.has_traces, [*captures.traced.values(), *kept]):
        tf_copies.pickle_without_traces(function, _reduce_traced)
    obstacle = functools.partial(_obstacle, is_optional=template.built, needs_name=not (is_deep or by_value))
    sent = [function for function in captures.functions if _is_in(function.__globals__.get("__name__"), by_value)]
    unchecked = dict(template._store.part(origin_check.Unchecked))
    listed = {id(entry.value) for _, entry in template._store.variables()}
    return state | {
        "store": pickling.state_of(template._store, owned, Reach([template.func])),
        "stand_ins": describe_children(template, captures, owned, is_deep, obstacle),
        "origins": unchecked if is_deep or sent else origin_check.describe(template._store),
        "has_code": is_deep or bool(sent),
        # Places are read from the source, which a worker on another machine does not have.
        "sources": [_source_of(function) for function in sent],
        "captured_layers": [token_of(layer) for layer in captures.layers.values() if layer not in owned],
        "outside_variables": [token_of(variable) for variable in captures.variables if id(variable) not in listed],
    }


def _obstacle(template: Any, is_optional: bool, needs_name: bool) -> str | None:
    """Why a captured template that has not been called is left out: "" if it has no values. None if it is not."""
    try:
        pickling.state_of(template._store, owned_by(template.func), Reach([template.func]))
    except TemplateError as error:
        return str(error)
    function = getattr(template.func, "func", template.func)
    if needs_name and "<" in getattr(function, "__qualname__", ""):
        if not template.built:
            return ""
        if is_optional:
            return "Pickle cannot name its function. Define that at the top level of a module, or use cloudpickle."
    return None


def _sent_by_value() -> tuple[str, ...]:
    """The modules whose code the running pickler sends along. `__reduce__` is not told which pickler that is."""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        module = str(frame.f_globals.get("__name__"))
        if "cloudpickle" in module:  # joblib and Ray have copies of it under their own names.
            registered = getattr(sys.modules[module.rpartition(".")[0] or module], "list_registry_pickle_by_value", set)
            return ("__main__", *registered())
        if module.partition(".")[0] not in (PACKAGE, "pickle"):
            break
    return ()


def _is_in(module: object, packages: tuple[str, ...]) -> bool:
    return any(f"{module}.".startswith(f"{package}.") for package in packages)


def _source_of(function: FunctionType) -> dict[str, Any]:
    code = function.__code__
    return {"function": function, "file": code.co_filename, "lines": describe(code, function.__globals__).lines}


def _give_source(function: FunctionType, file: str, lines: list[str]) -> None:
    """Leads a function that came by value to its text. cloudpickle may have dropped the name of its file."""
    if lines and linecache.getlines(file) != lines:
        file = f"{file} (pickled, {zlib.crc32(''.join(lines).encode()):x})"
        linecache.cache[file] = (0, None, lines, file)
    if function.__code__.co_filename != file:
        function.__code__ = _in_file(function.__code__, file)


def _in_file(code: CodeType, file: str) -> CodeType:
    constants = tuple(_in_file(value, file) if isinstance(value, CodeType) else value for value in code.co_consts)
    return code.replace(co_filename=file, co_consts=constants)


def blank(cls: Any, name: str) -> Any:
    template = object.__new__(cls)
    template._attach(blank, Store(name))
    return template


def restore(template: Any, state: dict[str, Any]) -> None:
    store: Store = template._store
    if state["format"] > _FORMAT:
        raise refusal(store.name, f"this pickle has format {state['format']}. Upgrade tf-templates to open it.")
    first = state.get("shares_with")
    template._attach(state["function"], store if first is None else first._store)
    vars(template).update(state["attributes"])
    if state["is_method"]:
        method = getattr(template.func, "func", template.func)
        vars(template)["_method"] = (method.__func__, id(method.__self__))
    if first is not None:
        vars(template)["_shares_with"] = first
        return
    for source in state.get("sources", ()):
        _give_source(source["function"], source["file"], source["lines"])
    unpickling.fill(store, state["store"], state["format"], state.get("has_code", False))
    # A pickle has its captured objects themselves, so their addresses and ages say nothing.
    origins = state.get("origins", {}).items()
    store.part(origin_check.Unchecked).update((path, data) for path, data in origins if not any(data[-2:]))
    store.attach(Copied(template.func, store, state))


class _Reduced:
    """Turns into `function(*arguments)` when it is pickled or copied."""

    def __init__(self, function: Any, *arguments: Any) -> None:
        self._reduced = (function, arguments)

    def __reduce__(self) -> tuple[Any, ...]:
        return self._reduced


def _portable(function: Any, by_value: tuple[str, ...]) -> Any:
    """A decorated function cannot be pickled as it is: its name leads to the template."""
    if type(function) is functools.partial:
        return _Reduced(bind_keywords, _portable(function.func, by_value), function.args, function.keywords)
    if isinstance(function, MethodType):
        return _Reduced(bind_method, _portable(function.__func__, by_value), function.__self__)
    if tf_copies.is_retraceable(function):
        return _Reduced(trace_anew, _portable(function.python_function, by_value), tf_copies.options_of(function))
    module = getattr(function, "__module__", None)
    if isinstance(function, FunctionType) and module in sys.modules and not _is_in(module, by_value):
        try:
            if find_function(function.__module__, function.__qualname__) is function:
                return _Reduced(find_function, function.__module__, function.__qualname__)
        except AttributeError:
            pass
    return function


def _reduce_traced(function: Any, protocol: int) -> tuple[Any, ...]:
    return _portable(function, _sent_by_value()).__reduce__()


def trace_anew(function: Any, options: dict[str, Any]) -> Any:
    return tf.function(function, **options)


def bind_keywords(function: Any, args: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    return functools.partial(function, *args, **keywords)


def bind_method(function: Any, instance: object) -> MethodType:
    return MethodType(function, instance)


def find_function(module: str, qualified_name: str) -> Any:
    found: Any = functools.reduce(getattr, qualified_name.split("."), importlib.import_module(module))
    found = getattr(found, "python_function", found)
    found = getattr(found, "_func", found)
    found = found.func if type(found) is functools.partial else found
    return getattr(found, "python_function", found)
