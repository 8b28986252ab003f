"""`as_layer`: a template as a Keras layer."""

from __future__ import annotations

import inspect
from typing import Any

import tensorflow as tf

from . import _older_files
from ._cells import Cell
from ._compat.keras import keras_hosts, keras_layers
from ._compat.tf.tf_tracing import unconverted
from ._compiled import Compiled, JitCompiled
from ._errors import TemplateError, refusal
from ._keras import host_layers, keras_inputs, masks
from ._template import Template

keras = tf.keras
_register = keras.utils.register_keras_serializable(__package__)
for _class in (Template, Compiled, JitCompiled, Cell):
    _register(_class)


def as_layer(template: Template[..., Any]) -> Any:
    """A Keras layer that calls a template, and has its variables as weights.

    It passes `training` and `mask` on if the function has those parameters. To save the model, register the function
    with `keras.utils.register_keras_serializable`.

    >>> @template
    ... def scale(x):
    ...     return x * get_variable("gain", x.shape[-1:])
    >>> model = tf.keras.Sequential([tf.keras.Input([3]), as_layer(scale)])
    >>> model.count_params()
    3
    """
    if not isinstance(template, Template):
        raise TemplateError(f"as_layer takes a template; got {template!r}. Decorate the function with @template.")
    return TemplateLayer(template, name=keras_layers.unique_layer_name(keras, template.name))


keras_inputs.LAYER_MAKERS.append(as_layer)


@_register
class TemplateLayer(keras_hosts.AroundTemplate, keras.layers.Layer):  # type: ignore[name-defined]
    """What `as_layer` returns."""

    def __init__(self, template: Template[..., Any], mask_if_unsure: bool | None = None, **options: Any) -> None:
        # The function sees its inputs as they are, as it does outside Keras.
        super().__init__(**{"autocast": False, **options})
        self.template = template
        host_layers.lend(self, template)
        if not options.get("trainable", True) and template.trainable:
            template.trainable = False
        parameters = inspect.signature(template.func).parameters
        self.supports_masking = "mask" in parameters and mask_if_unsure is not False
        self._mask_if_unsure = mask_if_unsure  # None until the user has set `supports_masking`.
        self._follows_length: bool | None = None
        self._has_steps = True  # Whether the latest output has the steps of its mask.
        self._accepted = frozenset({"training", "mask"} & set(parameters))
        self._required = frozenset(
            name for name in self._accepted if parameters[name].default is inspect.Parameter.empty
        )

    def build(self, input_shape: Any) -> None:
        self.built = True

    if hasattr(keras, "ops"):  # Keras 2 finds a layer's output shape by itself, and Keras 3's wrappers ask for it.

        def compute_output_spec(self, *args: Any, **kwargs: Any) -> Any:
            return keras.Operation.compute_output_spec(self, *args, **kwargs)

        def compute_output_shape(self, input_shape: Any) -> Any:
            try:
                outputs = self.compute_output_spec(keras.KerasTensor(input_shape, self.compute_dtype))
            except Exception as error:
                raise NotImplementedError(f"{self.name} cannot be traced from a shape alone.") from error
            return tf.nest.map_structure(lambda output: output.shape, outputs)

    @unconverted
    def call(
        self,
        inputs: Any,
        *args: Any,
        training: Any = None,
        mask: Any = None,
        plain_arguments: Any = None,
        **kwargs: Any,
    ) -> Any:
        kwargs.update(plain_arguments or {})
        for name, value in (("training", training), ("mask", mask)):
            is_given = any(leaf is not None for leaf in tf.nest.flatten(value))
            if name in (self._accepted if is_given else self._required):
                kwargs[name] = value
        outputs = self.template(inputs, *args, **kwargs)
        if kwargs.get("mask") is not None and self.supports_masking:
            has_steps = masks.fits(kwargs["mask"], outputs)
            self._has_steps = self._check_length((inputs, *args), kwargs) if has_steps is None else has_steps
        return outputs

    def _check_length(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        if self._follows_length is None:
            found = masks.follows_the_length(self.template, args, kwargs)
            self._follows_length = self._mask_if_unsure if found is None else found
        if self._follows_length is None:
            raise refusal(
                self.template.name,
                "a trace with another length does not show whether its output still has the mask's steps. Write "
                "layer = as_layer(...), and set layer.supports_masking to True to pass the mask on, or else to False.",
            )
        return self._follows_length

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name == "supports_masking":
            self._mask_if_unsure = bool(value)

    def compute_mask(self, inputs: Any, mask: Any = None) -> Any:
        return mask if self.supports_masking and self._has_steps else None

    def get_config(self) -> dict[str, Any]:
        # With the id, layers that share a template still do when they are loaded.
        template = {**keras.utils.serialize_keras_object(self.template), "shared_object_id": id(self.template)}
        return {**super().get_config(), "template": template, "mask_if_unsure": self._mask_if_unsure}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> TemplateLayer:
        saved = config["template"]
        # Keras 2 reads an .h5 file by class names alone.
        saved = {**saved, "class_name": saved.get("registered_name") or saved["class_name"]}
        return cls(**{**_older_files.LAYER_DEFAULTS, **config, "template": keras.utils.deserialize_keras_object(saved)})
