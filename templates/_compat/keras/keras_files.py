"""Getting Keras to save and load an object that is not a layer."""

import itertools
import os
import sys
import traceback
from collections.abc import Iterable
from types import FrameType
from typing import Any

import tensorflow as tf
from tensorflow.core.protobuf.struct_pb2 import StructuredValue
from tensorflow.python.saved_model import nested_structure_coder

from ..libraries import KERAS_PACKAGES
from .keras_hosts import is_in_sublayers
from .keras_layers import is_keras_3, package_of
from .keras_rnns import Build, build_in_progress

_CALLED = "called_templates"


def _arguments_of(loader: FrameType) -> list[Any]:
    """The object, the stores of weights and assets, its path, `skip_mismatch`, the ids visited, and any failures."""
    return [loader.f_locals[name] for name in loader.f_code.co_varnames[: loader.f_code.co_argcount]]


def load_from_its_host(template: Any) -> bool:
    """For a template whose group in the file is empty: loads it from its other place, and says whether it has one.

    Keras saves an object where it first meets it. A wrapper such as `TimeDistributed` that has called a template
    leads to it by a second way, which a model that has not been called lacks.
    """
    loaders = [frame for frame, _ in traceback.walk_stack(sys._getframe()) if frame.f_code.co_name == "_load_state"]
    (*_, path, _, visited), *outer = (_arguments_of(loader)[:6] for loader in loaders)
    if path.split("/")[-2:-1] == [_CALLED]:
        if is_held := is_in_sublayers(template, outer[0][0]):
            visited.remove(id(template))
            visited.add((_CALLED, id(template)))
        return is_held
    for loader in loaders[1:] if (_CALLED, id(template)) not in visited else ():
        host, weights, assets, path, skip_mismatch, _, *failures = _arguments_of(loader)
        if f"{path}/{_CALLED}" in getattr(weights, "h5_file", ()):
            if not vars(host).get(_CALLED):
                finish_building_loaded_model()
            if any(called is template for called in vars(host).get(_CALLED, ())):
                loader.f_globals["_load_state"](host, weights, assets, path, skip_mismatch, set(), *failures)
                return True
    return False


def finish_building_loaded_model() -> None:
    """Traces the model that is being loaded, and loads its optimizer again.

    Keras skips `call` in a layer that has `build` or `compute_output_shape`, so its templates have no variables yet.
    """
    frames = [frame for frame, _ in traceback.walk_stack(sys._getframe())]
    loader = [frame for frame in frames if frame.f_code.co_name == "_load_state"][-1]
    model, weights, assets, _, skip_mismatch, _, *failures = _arguments_of(loader)
    if is_keras_3(model):
        # Without its scope, the templates could not tell that the model is calling them.
        with model._open_name_scope():
            _trace_keras_3_model(model)
    else:
        # Keras 2 forgets the shape if the model's `build` does not call its own.
        configs = (frame.f_locals.get("config_dict") for frame in frames if frame.f_code.co_name == "load_model")
        saved = (next(configs, None) or {}).get("build_config", {})
        if shape := saved.get("input_shape", model._build_input_shape):
            package_of(model).Model.build(model, shape)
    optimizer = getattr(model, "optimizer", None)
    if getattr(optimizer, "built", False) or getattr(optimizer, "_built", False):
        model.compile_from_config(model.get_compile_config())
        loader.f_globals["_load_state"](model.optimizer, weights, assets, "optimizer", skip_mismatch, set(), *failures)


def encode_spec(spec: tf.TypeSpec) -> str:
    return nested_structure_coder.encode_structure(spec).SerializeToString().hex()


def decode_spec(text: str) -> tf.TypeSpec:
    return nested_structure_coder.decode_proto(StructuredValue.FromString(bytes.fromhex(text)))


def arrays_in(file: Any) -> dict[str, Any]:
    """What a file has for one object. HDF5 reads each array when it is converted."""
    arrays = {key: file[key] for key in list(file.keys())}
    if hasattr(file, "sharding_config") and not hasattr(file, "current_shard_filenames") and arrays:
        # Keras 3.10 notes only the shard in which an object's values begin.
        group, h5py = file._h5_entry_group.name, sys.modules["h5py"]
        shards = (f"{file.base_name}_{number:05}.weights.h5" for number in itertools.count())
        for path in itertools.takewhile(os.path.exists, map(file.path.with_name, shards)):
            with h5py.File(path) as shard:
                arrays |= {key: _read(value) for key, value in shard.get(group, {}).items() if key not in arrays}
    return arrays


def _read(dataset: Any) -> Any:
    return dataset[()].view(tf.bfloat16.as_numpy_dtype) if dataset.attrs.get("dtype") == "bfloat16" else dataset[()]


def skips_mismatches() -> bool:
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()) if frame.f_code.co_name == "_load_state")
    return any(_arguments_of(loader)[4] for loader in itertools.islice(frames, 1))


def is_saving() -> bool:
    """Whether a configuration is asked for in order to be stored. Keras also asks for one to make a copy."""
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    names = (
        frame.f_code.co_name for frame in frames if str(frame.f_globals.get("__name__")).startswith(KERAS_PACKAGES)
    )
    return any(name in ("to_json", "model_metadata", "get_serialized") or "save_model" in name for name in names)


def _trace_keras_3_model(model: Any) -> None:
    inputs = getattr(getattr(model, "_functional", model), "_inputs_struct", None)
    shapes = model._build_shapes_dict or {}
    if inputs is not None:
        sys.modules["keras.src.backend"].compute_output_spec(model.call, inputs)
    elif len(shapes) == 1:
        model._build_by_run_for_single_pos_arg(*shapes.values())
    elif shapes:
        model._build_by_run_for_kwargs(shapes)


def _saveable_base() -> type:
    """Keras 3 saves an attribute only if it is of this class."""
    try:
        uses_keras_3 = hasattr(tf.keras, "ops")  # This also makes TensorFlow import Keras.
    except ImportError as error:
        if os.environ.get("KERAS_BACKEND", "tensorflow") == "tensorflow":
            raise
        raise ImportError(
            f"Keras cannot be imported with KERAS_BACKEND={os.environ['KERAS_BACKEND']}, and templates work only "
            "with TensorFlow's variables. Set KERAS_BACKEND=tensorflow."
        ) from error
    module = sys.modules.get("keras.src.saving.keras_saveable")
    if uses_keras_3 and module is None:
        raise ImportError(
            "templates needs Keras 2, or 3.3.3 or later: this Keras would leave templates out of saved models. "
            'Run: pip install "keras>=3.3.3"'
        )
    return module.KerasSaveable if module else object


class Saveable(_saveable_base()):  # type: ignore[misc]
    """What Keras's savers need in order to call an attribute's `save_own_variables` and `load_own_variables`."""

    def build_as_cell(self, build: Build) -> None:
        """Called where a recurrent layer would build this object, if it were a layer."""

    def _obj_type(self) -> str:
        return "Layer"

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        # Keras 2 has no class to inherit but `Layer` itself, and would leave the template out of its files.
        caller = sys._getframe(1)
        if build := build_in_progress(caller):
            self.build_as_cell(build)
        return caller.f_globals["base_layer"].Layer if caller.f_code.co_name == "_is_keras_trackable" else type(self)

    def __dir__(self) -> Iterable[str]:
        # The savers would go on into the children and the cell, whose variables the template has saved.
        return [] if sys._getframe(1).f_code.co_name in ("_walk_saveable", "_walk_trackable") else super().__dir__()
