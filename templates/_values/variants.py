"""The functions that `with_values` and `with_outputs` return. Each has the other as a method."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping
from typing import Any, Generic, ParamSpec, TypeVar

from .._compat.tf.tf_tracing import unconverted
from .._copies.stand_ins import meant
from .._engine.run import run
from .._errors import refusal
from .._inspect import outputs
from .._inspect.output_graphs import call_in_a_graph
from .._inspect.recorder import Recorder
from .._keras.keras_inputs import has_keras_input
from .values import Replacements

P = ParamSpec("P")
R = TypeVar("R")


class WithValues(Generic[P, R]):
    """Runs a template with other values in place of its variables."""

    def __init__(self, template: Any, mapping: Mapping[str, Any]) -> None:
        self._template, self._replacements = template, Replacements(template, mapping)
        self.__name__ = template.__name__
        unconverted(self)

    def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> R:
        if (template := meant(self._template)) is not self._template:
            return WithValues[P, R](template, self._replacements.mapping)(*args, **kwargs)
        _check_no_keras_input("with_values", template, args, kwargs)
        inputs, named = template._without_graphs(args, kwargs)
        with self._replacements.for_one_call() as plugin:
            return run(template, template.func, inputs, named, plugin)

    def with_outputs(self, *patterns: str) -> WithOutputs[P, R]:
        """A function that uses these values, and returns `(result, outputs)`."""
        return WithOutputs(self._template, patterns, self._replacements)


class WithOutputs(Generic[P, R]):
    """Runs a template, and returns its result with the outputs of what it has called."""

    def __init__(self, template: Any, patterns: tuple[str, ...], replacements: Replacements | None = None) -> None:
        outputs.check_patterns(template._store, patterns)
        self._template, self._patterns, self._replacements = template, patterns, replacements
        self.__name__ = template.__name__
        unconverted(self)

    def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> tuple[R, outputs.Outputs]:
        template, recorder = meant(self._template), Recorder()
        if template is not self._template:
            replacements = self._replacements and Replacements(template, self._replacements.mapping)
            return WithOutputs[P, R](template, self._patterns, replacements)(*args, **kwargs)
        _check_no_keras_input("with_outputs", template, args, kwargs)
        if not self._replacements and (returned := call_in_a_graph(template, self._patterns, args, kwargs)):
            return returned
        inputs, named = template._without_graphs(args, kwargs)
        with self._replacements.for_one_call() if self._replacements else contextlib.nullcontext(None) as values:
            result = run(template, template.func, inputs, named, *filter(None, [values]), recorder)
        return result, outputs.pick(recorder.root, self._patterns)

    def with_values(self, mapping: Mapping[str, Any]) -> WithOutputs[P, R]:
        """The same function, with these values in place of the variables at their paths."""
        earlier = self._replacements.mapping if self._replacements else {}
        return WithOutputs(self._template, self._patterns, Replacements(self._template, {**earlier, **mapping}))


def _check_no_keras_input(method: str, template: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    if has_keras_input(args) or has_keras_input(kwargs.values()):
        raise refusal(
            template.name,
            f"{method} needs tensors, and a keras.Input is none. Call it in another template, and give that the input.",
        )
