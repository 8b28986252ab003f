"""Files that an earlier version wrote still open.

Never replace one. For a new format add files: `PYTHONPATH=tests python tests/saving/test_golden.py NAME...`
writes those named, and should run on the oldest TensorFlow that can write them.
"""

import json
import pickle
import sys

import numpy as np
import pytest
import stored_models
import tensorflow as tf
from stored_models import DecoratedCall, HeldTemplate, Holder, X, every_kind, regularized, tf1_style
from support import KERAS_3, ROOT, TF_VERSION, assert_close, both_modes, keras, v1

from templates import as_layer, make_template, stacked, template, wrap_cell
from templates._saving.origins import origin_check

GOLDEN = ROOT / "tests" / "golden"
KERAS = "keras3" if KERAS_3 else "keras2"
OURS = ("checkpoint", "checkpoint_with_origins")
WHOLE = {"loops": stored_models.in_loops, f"{KERAS}_named_rnns": stored_models.named_rnns}


def expected(name):
    return [np.array(output) for output in json.loads((GOLDEN / f"{name}.json").read_text())]


def keras_model():
    return keras.Sequential([keras.Input([3]), as_layer(template(regularized)), DecoratedCall(), HeldTemplate()])


def outputs_of(pickled):
    return [pickled["parent"](X), pickled["holder"].forward(X), pickled["compiled"](X), pickled["cell"](X, X)[0]]


@both_modes
@pytest.mark.parametrize("name", ["checkpoint", "checkpoint_with_origins", "tensorflows_checkpoint"])
def test_checkpoint(name, mode):
    model = template(every_kind) if name in OURS else make_template("m", tf1_style, make=make_template)
    status = tf.train.Checkpoint(m=model).read(str(GOLDEN / name))
    assert_close([mode(model)(X)], expected(name))
    status.assert_consumed()


def test_name_based_checkpoint():
    model = make_template("m", tf1_style, make=make_template)
    model.load(GOLDEN / "name_based")
    assert_close([model(X)], expected("name_based"))


def test_saved_model():
    loaded = tf.saved_model.load(str(GOLDEN / "saved_model"))
    assert_close([loaded.serve(X)], expected("saved_model"))


@both_modes
def test_pickle(mode):
    assert_close(mode(outputs_of)(pickle.loads((GOLDEN / "templates.pickle").read_bytes())), expected("pickle"))


@pytest.mark.skipif(TF_VERSION < (2, 13), reason="Keras before 2.13 has no .keras format")
@pytest.mark.parametrize("name", [KERAS, f"{KERAS}_with_origins"])
def test_keras_files(name):
    fresh = keras_model()
    fresh.load_weights(GOLDEN / f"{name}.weights.h5")
    for model in (fresh, keras.models.load_model(GOLDEN / f"{name}.keras")):
        assert_close([model(X)], expected(name))


@both_modes
def test_origins_are_the_same_in_every_version(mode):
    """If they drifted, files would still open, and swaps would go unnoticed."""
    graph = tf.train.load_checkpoint(str(GOLDEN / "checkpoint_with_origins")).get_tensor("_CHECKPOINTABLE_OBJECT_GRAPH")
    mode(model := template(every_kind))(X)
    assert origin_check.as_name(origin_check.describe(model._store)).encode() in graph


@pytest.mark.skipif(not KERAS_3, reason="Keras 2 cannot quantize")
@pytest.mark.parametrize("is_built", [False, True])
def test_a_checkpoint_that_lacks_a_built_model_and_has_a_weight_from_before_quantizing(is_built):
    restored, loaded = stored_models.with_kept_models(), stored_models.with_kept_models()
    if is_built:
        restored(X), loaded(X)
    status = tf.train.Checkpoint(m=restored).read(str(GOLDEN / "kept_models"))
    loaded.load(GOLDEN / "kept_models")
    assert_close([restored(X), loaded(X)], expected("kept_models") * 2)
    status.assert_consumed()


@pytest.mark.skipif(not KERAS_3, reason="The file is of Keras 3")
def test_a_keras_file_with_a_string_and_a_frozen_child():
    model = keras.models.load_model(GOLDEN / "keras3_frozen.keras")
    assert_close([model(X)], expected("keras3_frozen"))
    assert len(model.trainable_weights) == 1
    assert model.layers[0].template.named_variables["note"].numpy() == b"saved"


@both_modes
@pytest.mark.parametrize("is_built", [False, True])
@pytest.mark.parametrize("name", WHOLE)
def test_loops_scopes_and_named_rnns(name, is_built, mode):
    if name == "keras3_named_rnns" and keras.random.SeedGenerator(0).state.dtype == "uint32":
        pytest.skip("this Keras has no int64 seeds, which the file has")
    restored, from_checkpoint, from_arrays = models = [template(WHOLE[name]) for _ in range(3)]
    for model in models if is_built else ():
        model.build(X)
    status = tf.train.Checkpoint(m=restored).read(str(GOLDEN / name))
    from_checkpoint.load(GOLDEN / name)
    from_arrays.load(GOLDEN / f"{name}.npz")
    assert_close([mode(model)(X) for model in models], expected(name) * 3)
    status.assert_consumed()


@both_modes
def test_a_pickle_with_loops_and_scopes(mode):
    model = pickle.loads((GOLDEN / "loops.pickle").read_bytes())
    assert_close([mode(model)(X, tasks=["b"], skipped=0), mode(model)(X)], expected("loops_pickle"))


def test_a_pickle_of_a_pickle_that_lost_its_regularizer():
    model = pickle.loads((GOLDEN / "twice.pickle").read_bytes())
    assert_close([model(X), *model.losses], expected("twice_pickle"))


def test_a_stack():
    model = pickle.loads((GOLDEN / "stack.pickle").read_bytes())
    restored = stacked(stored_models.stacked_block, 2)
    tf.train.Checkpoint(m=restored).read(str(GOLDEN / "stack"))
    assert_close([model(X), restored(X)], expected("stack") * 2)


def write(name):
    path = str(GOLDEN / name)
    if name in WHOLE:
        outputs = [(model := template(WHOLE[name]))(X)]
        tf.train.Checkpoint(m=model).write(path)
        np.savez(path, **{key: variable.numpy() for key, variable in model.named_variables.items()})
    elif name == "loops_pickle":
        outputs = [(model := template(stored_models.in_loops))(X)]
        outputs.insert(0, model(X, tasks=["b"], skipped=0))
        (GOLDEN / "loops.pickle").write_bytes(pickle.dumps(model))
    elif name == "stack":
        outputs = [(model := stacked(stored_models.stacked_block, 2))(X)]
        tf.train.Checkpoint(m=model).write(path)
        (GOLDEN / "stack.pickle").write_bytes(pickle.dumps(model))
    elif name == "twice_pickle":
        outputs = [(model := template(stored_models.with_a_lambda))(X), *model.losses]
        (GOLDEN / "twice.pickle").write_bytes(pickle.dumps(pickle.loads(pickle.dumps(model))))
    elif name == "kept_models":
        outputs = [(model := stored_models.with_kept_models())(X)]
        tf.train.Checkpoint(m=model).write(path)
    elif name == "keras3_frozen":
        model = keras.Sequential([keras.Input([3]), as_layer(net := template(stored_models.with_a_note))])
        net.children["trunk"].trainable = False
        net.named_variables["note"].assign("saved")
        outputs = [model(X)]
        model.save(f"{path}.keras")
    elif name in (*OURS, "tensorflows_checkpoint"):
        model = template(every_kind) if name in OURS else v1.make_template("m", tf1_style, make=v1.make_template)
        outputs = [model(X)]
        tf.train.Checkpoint(m=model).write(path)
    elif name == "name_based":
        x = X.numpy()
        with tf.Graph().as_default(), v1.Session() as session:
            y = v1.make_template("m", tf1_style, make=v1.make_template)(tf.constant(x))
            session.run(v1.global_variables_initializer())
            v1.train.Saver().save(session, path, write_meta_graph=False, write_state=False)
            outputs = [session.run(y)]
    elif name == "saved_model":
        module = tf.Module()
        module.model = template(every_kind)
        module.serve = tf.function(module.model, input_signature=[tf.TensorSpec([None, 3])])
        outputs = [module.serve(X)]
        tf.saved_model.save(module, path)
    elif name == "pickle":
        compiled, cell = template(compile=True)(stored_models.inner), wrap_cell(stored_models.step, state_size=3)
        pickled = {"parent": stored_models.parent, "holder": Holder(), "compiled": compiled, "cell": cell}
        outputs = outputs_of(pickled)
        (GOLDEN / "templates.pickle").write_bytes(pickle.dumps(pickled))
    else:
        model = keras_model()
        outputs = [model(X)]
        model.save(f"{path}.keras")
        model.save_weights(f"{path}.weights.h5")
    (GOLDEN / f"{name}.json").write_text(json.dumps([np.asarray(output).tolist() for output in outputs]) + "\n")


if __name__ == "__main__":
    for argument in sys.argv[1:]:
        write(argument)
