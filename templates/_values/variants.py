"""`apply`, and the functions that `with_values` and `with_outputs` return. Each has the other as a method."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, Generic, ParamSpec, TypeVar

import tensorflow as tf

from .._compat.tf import tf_graphs
from .._compat.tf.tf_tracing import unconverted
from .._copies.stand_ins import meant
from .._engine.run import run
from .._errors import refusal
from .._inspect import outputs
from .._inspect.output_graphs import call_in_a_graph
from .._inspect.recorder import Recorder
from .._keras.keras_inputs import has_keras_input
from . import recomputation, values
from .values import Values

P = ParamSpec("P")
R = TypeVar("R")


class WithValues(Generic[P, R]):
    """Runs a template with other values in place of its variables."""

    def __init__(self, template: Any, mapping: Mapping[str, Any]) -> None:
        self._template, self._values = template, values.checked(template._store, "with_values", mapping)
        self.__name__ = template.__name__
        unconverted(self)

    def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> R:
        """Calls the template."""
        if (template := meant(self._template)) is not self._template:
            return WithValues[P, R](template, self._values)(*args, **kwargs)
        _check_no_keras_input("with_values", template, args, kwargs)
        return values.call(template, self._values, False, args, kwargs)[0]

    @property
    def losses(self) -> list[tf.Tensor]:
        """The template's `losses`, with the penalties of the given values."""
        template = meant(self._template)
        return values.call_bound(template._store, self._values, False, lambda _: template.losses)[0]

    def with_outputs(self, *patterns: str) -> WithOutputs[P, R]:
        """A function that uses these values, and returns `(result, outputs)`."""
        return WithOutputs(self._template, patterns, self._values)


class WithOutputs(Generic[P, R]):
    """Runs a template, and returns its result with the outputs of what it has called."""

    def __init__(self, template: Any, patterns: tuple[str, ...], mapping: Mapping[str, Any] | None = None) -> None:
        outputs.check_patterns(template._store, patterns)
        self._template, self._patterns = template, patterns
        self._values = {} if mapping is None else values.checked(template._store, "with_values", mapping)
        self.__name__ = template.__name__
        unconverted(self)

    def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> tuple[R, outputs.Outputs]:
        """Calls the template."""
        template, recorder = meant(self._template), Recorder()
        if template is not self._template:
            return WithOutputs[P, R](template, self._patterns, self._values or None)(*args, **kwargs)
        _check_no_keras_input("with_outputs", template, args, kwargs)
        if self._values:
            result, _ = values.call(template, self._values, False, args, kwargs, recorder)
        elif returned := call_in_a_graph(template, self._patterns, args, kwargs):
            return returned
        else:
            recomputation.note_template(template._store)
            result = run(template, template.func, *template._without_graphs(args, kwargs), recorder)
        return result, outputs.pick(recorder.root, self._patterns)

    def with_values(self, mapping: Mapping[str, Any]) -> WithOutputs[P, R]:
        """The same function, with these values in place of the variables at their paths."""
        return WithOutputs(self._template, self._patterns, {**self._values, **mapping})


def apply(template: Any, mapping: Mapping[str, Any], args: Any, kwargs: Any) -> tuple[Any, Values]:
    _check_no_keras_input("apply", template, args, kwargs)
    given = values.checked(template._store, "apply", mapping)
    given = {path: v if type(v) is tf_graphs.EagerTensor else tf.convert_to_tensor(v) for path, v in given.items()}
    result, written = values.call(template, given, True, args, kwargs)
    return result, given | written


def _check_no_keras_input(method: str, template: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    if has_keras_input(args) or (kwargs and has_keras_input(kwargs.values())):
        raise refusal(
            template.name,
            f"{method} needs tensors, and a keras.Input is none. Call it in another template, and give that the input.",
        )
