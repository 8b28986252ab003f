"""`stacked` and `ensemble`. Stored pickles name the class of this module."""

import inspect
import numbers
from collections.abc import Callable
from typing import Any, TypeVar

from ._compat.tf.tf_tracing import unconverted
from ._compile import tracing
from ._engine.call import current_call, running
from ._errors import refusal
from ._frames.owners import has_folder
from ._frames.sites import remember_source
from ._template import Template, check_arguments
from ._values.repeating import Repetition, as_tensors

R = TypeVar("R")


class Repeated:
    """The function of a template that runs a block `count` times."""

    def __init__(self, func: Callable[..., Any], count: int, is_ensemble: bool, recompute: bool) -> None:
        self.func, self.count, self.is_ensemble, self.recompute = func, count, is_ensemble, recompute
        self.__doc__ = func.__doc__
        unconverted(self)

    @property
    def __signature__(self) -> inspect.Signature:
        signature = inspect.signature(self.func)
        return signature.replace(parameters=[each for each in signature.parameters.values() if each.name != "index"])

    def with_function(self, func: Callable[..., Any]) -> "Repeated":
        return Repeated(func, self.count, self.is_ensemble, self.recompute)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        call = current_call("a stacked function")
        if call.store.graph:
            raise call.refuse("blocks cannot be stacked in a v1 graph. Write a Python loop with a scope for each.")
        bound = self.__signature__.bind(*args, **kwargs)
        if not (self.is_ensemble or bound.args):
            raise call.refuse("its block needs a first argument, which it passes on to the next. Pass a tensor.")
        own = inspect.signature(self.func)
        position = list(own.parameters).index("index") if "index" in own.parameters else None
        is_by_position = position is not None and position < len(bound.args)

        def arguments(index: Any, first: Any) -> Any:
            leading, named = list(bound.args if self.is_ensemble else (first, *bound.args[1:])), bound.kwargs
            if position is not None and is_by_position:
                leading.insert(position, index)
            return tuple(leading), named if position is None or is_by_position else {**named, "index": index}

        carry = None if self.is_ensemble else (as_tensors(call, bound.args[0], "get"), tracing.masks_of(bound.args[0]))
        return Repetition(call, self.count, carry, arguments, self.func).run(self.recompute)


def _repeated(function: Any, n: Any, name: str | None, is_ensemble: bool, recompute: bool) -> Template[..., Any]:
    name = str(getattr(function, "__name__", "block")).strip("<>") if name is None else name
    check_arguments(name, function)
    if has_folder(function):
        raise refusal(
            name,
            f"a {type(function).__name__} has one set of weights, which all blocks would share. Pass a plain function "
            "that makes its layers itself, or a template's `func`.",
        )
    if not isinstance(n, numbers.Integral) or isinstance(n, bool) or int(n) < 1:
        raise refusal(name, f"the number of blocks must be a Python integer of at least 1; got {n!r}.")
    remember_source(getattr(function, "func", function), running.call is not None)
    return Template(name, Repeated(function, int(n), is_ensemble, recompute))


@unconverted
def stacked(
    function: Callable[..., R], n: int, name: str | None = None, *, recompute: bool = False
) -> Template[..., R]:
    """A template that runs a function `n` times in a row, each time with weights of its own.

    Each of the function's variables is one variable with a leading axis of `n`. So a trace has one loop whatever `n`
    is, and a deep model starts to train much sooner. What the function captures is shared by all blocks.

    Args:
        function: One block. It returns what the next block gets as its first argument: a tensor or a nest, always of
            the same shapes and dtypes. The other arguments go to all blocks. A parameter named `index` gets the
            block's number as a tensor.
        n: The number of blocks.
        name: The template's name; by default the function's.
        recompute: Keeps only each block's input for the backward pass, and computes the rest again.

    Returns:
        A `Template`, which is called like the function, without `index`.

    >>> def block(x):
    ...     return x + tf.keras.layers.Dense(4, name="mix")(x)
    >>> blocks = stacked(block, 12)
    >>> blocks(tf.ones([2, 4])).shape, blocks.named_variables["mix/kernel"].shape
    (TensorShape([2, 4]), TensorShape([12, 4, 4]))
    """
    return _repeated(function, n, name, False, recompute)


@unconverted
def ensemble(function: Callable[..., R], n: int, name: str | None = None) -> Template[..., R]:
    """A template that runs `n` sets of weights on the same arguments, and stacks their results.

    Its variables are those that `stacked` would have. In a graph the members run at once, as batched ops.

    Args:
        function: One member. It returns a tensor or a nest. A parameter named `index` gets the member's number as a
            tensor.
        n: The number of members.
        name: The template's name; by default the function's.

    Returns:
        A `Template`, which is called like the function, without `index`. Each result has a leading axis of `n`.

    >>> critics = ensemble(lambda x: tf.keras.layers.Dense(1)(x), 2, "critic")
    >>> critics(tf.ones([5, 3])).shape
    TensorShape([2, 5, 1])
    """
    return _repeated(function, n, name, True, False)
