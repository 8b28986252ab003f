"""An argument that has `tf.function` trace for a spec of our choice, without an input signature for all the others."""

from typing import Any

import tensorflow as tf


class Boxed(tf.__internal__.CompositeTensor):
    """A tensor or composite tensor, with a spec that it fits."""

    def __init__(self, value: Any, spec: tf.TypeSpec) -> None:
        self.value, self.spec = value, spec

    @property
    def _type_spec(self) -> tf.TypeSpec:
        return _BoxSpec(self.spec)


class _BoxSpec(tf.TypeSpec):
    """The spec of a `Boxed`."""

    value_type = Boxed

    def __init__(self, spec: tf.TypeSpec) -> None:
        self.spec = spec

    @property
    def _component_specs(self) -> tf.TypeSpec:
        return self.spec

    def _serialize(self) -> tuple[tf.TypeSpec]:
        return (self.spec,)

    def _to_components(self, box: Boxed) -> Any:
        return box.value

    def _from_components(self, value: Any) -> Boxed:
        return Boxed(value, self.spec)
