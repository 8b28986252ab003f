"""The names that `make_template` has in TensorFlow, and in the modules that have imported it."""

import sys
from collections.abc import Iterable
from types import ModuleType
from typing import Any

from tensorflow.python.ops import template

TENSORFLOWS = template.make_template


def modules_with(function: Any, names: Iterable[str]) -> list[ModuleType]:
    """Those of these modules whose `make_template` is `function`. No lazy module is loaded to find out."""
    modules = (sys.modules.get(name) for name in names)
    found = [module for module in modules if module is not None and _has(module, function)]
    # In some versions `tf.compat.v1` is a wrapper, with a copy of the names of the module in it.
    wrapped = [_namespace(module).get("_tfmw_wrapped_module") for module in found]
    return found + [module for module in wrapped if module and _has(module, function)]


def _namespace(module: ModuleType) -> dict[str, Any]:
    return object.__getattribute__(module, "__dict__") if issubclass(type(module), ModuleType) else {}


def _has(module: ModuleType, function: Any) -> bool:
    return _namespace(module).get("make_template") is function
