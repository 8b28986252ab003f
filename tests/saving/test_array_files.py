"""`load` from sharded files and with narrow dtypes, and Keras's own ways to load a part."""

import inspect
import json

import numpy as np
import pytest
import tensorflow as tf
from safetensors.numpy import save_file
from support import KERAS_3, assert_close, keras

from templates import TemplateError, as_layer, get_variable, make_template, template


def pair():
    return get_variable("a", [2]) + 10 * get_variable("b", [2])


def write_shards(folder):
    shards = {"a": "model-00001-of-00002.safetensors", "b": "model-00002-of-00002.safetensors"}
    for number, (key, name) in enumerate(shards.items(), 1):
        save_file({key: np.full(2, number, np.float32)}, str(folder / name))
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": shards}))
    (folder / "config.json").write_text("{}")


@pytest.mark.parametrize("name", ["model.safetensors.index.json", ""])
def test_shards_load_by_index_or_folder(tmp_path, name):
    write_shards(tmp_path)
    net = template(pair)
    net.load(tmp_path / name)
    assert_close(net(), np.full(2, 21))


def test_a_missing_shard_is_named(tmp_path):
    write_shards(tmp_path)
    (tmp_path / "model-00002-of-00002.safetensors").unlink()
    with pytest.raises(TemplateError, match="00002-of-00002"):
        template(pair).load(tmp_path)


def test_a_key_that_is_not_needed_is_not_read(tmp_path):
    np.savez(tmp_path / "w.npz", a=np.ones(2, np.float32), b=np.ones(2, np.float32), c=np.array([{}], object))
    net = template(pair)
    net()
    assert net.load(tmp_path / "w.npz", strict=False).unused == ["c"]
    assert_close(net(), np.full(2, 11))


@pytest.mark.parametrize(
    "name, form",
    [("bfloat16", "npz"), ("bfloat16", "safetensors"), ("float8_e4m3fn", "safetensors"), ("int4", "template")],
)
def test_narrow_dtypes(tmp_path, name, form):
    if not hasattr(tf.dtypes.experimental if name != "bfloat16" else tf, name) if KERAS_3 else name != "bfloat16":
        pytest.skip(f"this TensorFlow has no variables of {name}")
    dtype = tf.as_dtype(name).as_numpy_dtype

    def holding(value):
        made = make_template("m", lambda: tf.Variable(lambda: tf.constant(value), name="w", trainable=False))
        made()
        return made

    values, source = np.array([1, 3]).astype(dtype), str(tmp_path / f"w.{form}")
    if form == "template":
        source = holding(values)
    else:
        np.savez(source, w=values) if form == "npz" else save_file({"w": values}, source)
    net = holding(np.zeros(2, dtype))
    net.load(source)
    assert net().numpy().astype(int).tolist() == [1, 3]


def test_values_are_not_staged_on_the_ambient_device():
    from tensorflow.python.framework import op_callbacks

    def note(op, inputs, attributes, outputs, *_, **__):
        devices.update(output.device[-5:] for output in outputs or ())

    net, devices = template(pair), set()
    net()
    op_callbacks.add_op_callback(note)
    try:
        with tf.device("CPU:1"):
            net.load({"a": np.ones(2, np.float32), "b": np.zeros(2, np.float32)})
    finally:
        op_callbacks.remove_op_callback(note)
    assert "CPU:1" not in devices
    assert_close(net(), np.ones(2))


def classifier(classes):
    def net(x):
        return keras.layers.Dense(classes, name="head")(keras.layers.Dense(4, name="body")(x))

    return keras.Sequential([keras.Input([4]), as_layer(template(net))])


@pytest.mark.skipif(
    not hasattr(keras.saving if hasattr(keras, "saving") else None, "load_model"), reason="no .weights.h5"
)
@pytest.mark.filterwarnings("ignore")
def test_skip_mismatch_skips_only_what_mismatches(tmp_path):
    old, new = classifier(2), classifier(3)
    head = new.get_weights()[2]
    old.save_weights(str(tmp_path / "m.weights.h5"))
    new.load_weights(str(tmp_path / "m.weights.h5"), skip_mismatch=True)
    assert_close(new.get_weights()[::2], [old.get_weights()[0], head])


@pytest.mark.skipif(
    not KERAS_3 or "max_shard_size" not in inspect.signature(keras.Model.save_weights).parameters,
    reason="Keras before 3.10 has no sharded weights",
)
def test_weights_that_span_shards(tmp_path):
    def deep(x):
        for index in range(4):
            x = x @ get_variable(f"w{index}", [256, 256])
        return x

    old, new = (keras.Sequential([keras.Input([256]), as_layer(template(deep))]) for _ in range(2))
    old.save_weights(str(tmp_path / "m.weights.json"), max_shard_size=0.0006)
    new.load_weights(str(tmp_path / "m.weights.json"))
    assert len(list(tmp_path.glob("*.h5"))) > 1
    assert_close(new.get_weights(), old.get_weights())
