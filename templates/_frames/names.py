"""The objects that a frame's names stand for, and what is known of them. No user's code runs to find out."""

import ast
import inspect
import re
from types import BuiltinFunctionType, FrameType, FunctionType, MemberDescriptorType, ModuleType
from typing import Any

import numpy as np
import tensorflow as tf

from .._compat.bytecode import has_own_locals, local
from .._compat.keras.keras_layers import kind_of
from .._compat.libraries import is_library
from .heap_walk import captured_by, names_in

_MISSING = object()
_ARRAYS = (tf.Tensor, tf.Variable, np.ndarray, tf.RaggedTensor, tf.SparseTensor)
_SHAPE_ATTRIBUTES = ("shape", "dtype", "ndim", "size", "get_shape")
_SHAPE_FUNCTIONS = (len, isinstance, tf.shape, tf.size, tf.rank, tf.zeros_like, tf.ones_like)
_SHAPE_FUNCTIONS += (np.shape, np.size, np.ndim, np.zeros_like, np.ones_like)  # type: ignore[assignment]
_RANDOM_MODULES = re.compile(
    r"_?random$|secrets$|(numpy|keras\.src|tf_keras\.src)\.random|scipy\.stats|tensorflow\..*\.(random|\w*random_ops)$"
)
_OPS_MODULES = re.compile(r"(tensorflow\.python|keras\.src)\.ops\.(?!variable)|.*\.(constant_op|tensor_conversion)$")
# These give a Python list of tensors.
_SPLITTING = {"unstack", "split", "meshgrid", "gradients", "gradients_v2", "dynamic_partition"}


def value_of(node: ast.AST | str, frame: FrameType) -> Any:
    """The value of a name, a dotted name or a list of constants. Else None."""
    if isinstance(node, ast.Attribute):
        return _attribute(value_of(node.value, frame), node.attr)
    if isinstance(node, (ast.List, ast.Tuple)) and all(isinstance(item, ast.Constant) for item in node.elts):
        return ast.literal_eval(node)
    name = node if isinstance(node, str) else getattr(node, "id", "")
    # AutoGraph splits a function into several, and before Python 3.12 a comprehension is one too.
    outer: FrameType | None = frame
    while outer and name:
        if (code := outer.f_code).co_filename == frame.f_code.co_filename:
            if name in code.co_varnames or name in code.co_cellvars or name in code.co_freevars:
                if not has_own_locals(code):
                    return None
                if (value := local(outer, name, _MISSING)) is not _MISSING:
                    return value
            if not code.co_name.startswith(("<", "if_body", "else_body", "loop_", "extra_test")):
                break
        outer = outer.f_back
    return frame.f_globals.get(name, frame.f_builtins.get(name))


def _attribute(owner: Any, name: str) -> Any:
    if (value := getattr(owner, "__dict__", {}).get(name, _MISSING)) is not _MISSING:
        return value
    value = inspect.getattr_static(type(owner), name, None)
    is_field = isinstance(value, MemberDescriptorType) or (isinstance(owner, tuple) and inspect.isdatadescriptor(value))
    return getattr(owner, name, None) if is_field else value


def _module_of(value: Any) -> str:
    value = value.__self__ if type(value) is BuiltinFunctionType and value.__self__ is not None else value
    if issubclass(type(value), ModuleType):
        return str(vars(value).get("__name__"))
    return str(getattr(value if inspect.isroutine(value) or isinstance(value, type) else type(value), "__module__", ""))


def gives_only_a_shape(node: ast.AST, frame: FrameType) -> bool:
    """Whether an expression depends on nothing of a value but its shape and dtype."""
    callee = node.func if isinstance(node, ast.Call) else node
    if isinstance(callee, ast.Attribute) and callee.attr in _SHAPE_ATTRIBUTES:
        # Only an array has a `shape` that is computed on the spot, as in `f(x).shape`.
        owner = value_of(callee.value, frame)
        if (
            isinstance(owner, _ARRAYS)
            or kind_of(type(owner)) == "variable"
            or (owner is None and callee.attr != "size")
        ):
            return True
    return callee is not node and any(value_of(callee, frame) is known for known in _SHAPE_FUNCTIONS)


def uses_randomness(node: ast.AST, frame: FrameType) -> bool:
    """Whether an expression uses a source of random numbers, or a function that does."""
    names = (part for part in ast.walk(node) if isinstance(part, (ast.Name, ast.Attribute)))
    return any(draws(value_of(name, frame)) for name in names)


def draws(value: Any, depth: int = 2) -> bool:
    """Whether it is a source of random numbers, or a user's function that refers to one."""
    if _RANDOM_MODULES.match(module := _module_of(value)):
        return True
    function = value if type(value) is FunctionType else getattr(type(value), "__call__", None)  # noqa: B004
    if not depth or type(function) is not FunctionType or is_library(module):
        return False
    names = names_in(function.__code__)
    found = [*captured_by(function).values(), *(_attribute(value, name) for name in names)]
    found += [vars(module).get(name) for module in found if issubclass(type(module), ModuleType) for name in names]
    return any(draws(each, depth - 1) for each in found)


def is_op(value: Any) -> bool:
    return bool(_OPS_MODULES.match(_module_of(value)))


def gives_a_tensor(node: ast.AST, frame: FrameType) -> bool:
    if isinstance(node, ast.Call):
        return is_op(callee := value_of(node.func, frame)) and getattr(callee, "__name__", "") not in _SPLITTING
    if isinstance(node, ast.Compare) and isinstance(node.ops[0], (ast.Is, ast.IsNot, ast.In, ast.NotIn)):
        return False
    if isinstance(node, (ast.Compare, ast.BinOp, ast.BoolOp, ast.UnaryOp)):
        return any(gives_a_tensor(part, frame) for part in ast.iter_child_nodes(node))
    if isinstance(node, ast.Subscript):
        return gives_a_tensor(node.value, frame)
    return isinstance(value_of(node, frame), (tf.Tensor, tf.Variable))


def is_in_a_class(function: Any) -> bool:
    """Whether a function was defined in a class body."""
    scope = function.__qualname__.rpartition(".")[0] if type(function) is FunctionType else ""
    return bool(scope) and not scope.endswith(">")
