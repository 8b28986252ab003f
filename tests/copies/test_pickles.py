"""Pickles in other processes, after edits, and the golden pickle of format 2.

`PYTHONPATH=.:tests python tests/copies/test_pickles.py` wrote that pickle, on TensorFlow 2.10. Never replace it.
"""

import json
import pathlib
import pickle
import shutil
import sys

import numpy as np
import pytest
import sonnet as snt
import stored_models
from stored_models import Holder, X
from support import ROOT, assert_close, both_modes, imported, python, traced

from templates import TemplateError

GOLDEN = ROOT / "tests" / "golden"


def outputs_of(pickled):
    """The first call skips a turn, so it cannot be the order that places the variables."""
    return [pickled["looped"](X, ("b", "a"), skipped=0), pickled["looped"](X), pickled["holder"].forward(X)]


@both_modes
def test_golden_pickle_of_format_2(mode):
    pickled = pickle.loads((GOLDEN / "templates_2.pickle").read_bytes())
    assert_close(mode(outputs_of)(pickled), expected_of("pickle_2"))


def expected_of(name):
    return [np.array(output) for output in json.loads((GOLDEN / f"{name}.json").read_text())]


MODELS = """
import sonnet as snt
import tensorflow as tf
from templates import make_template, once, template

def built():
    linear = snt.Linear(2)
    linear(tf.ones([1, 2]))
    return linear

class Model(tf.Module):
    def __init__(self):
        self.linear, self.ready, self.mlp = snt.Linear(2), built(), snt.nets.MLP([2, 2], activation=tf.tanh)

    @template
    def __call__(self, x):
        return self.mlp(self.ready(self.linear({x}))) + once(built, "a")({x}) + once(lambda: snt.Linear(2), "b")({x})

class Own(snt.Module):
    @snt.once
    def setup(self):
        self.w = tf.Variable(tf.random.normal([]), name="{name}")

    def __call__(self):
        self.setup()
        return self.w

@template
def renamed():
    return once(Own, "own")() + 0

def one():
    return tf.Variable(lambda: tf.random.normal([]))

left, right = make_template("side", one), make_template("side", one)

@template
def sides():
    return {sides}
"""

OPEN = """
import pickle, pytest, sonnet, test_golden, test_pickles
from support import assert_close, eagerly
assert "site-packages" not in sonnet.__file__
test_golden.test_pickle(eagerly)
test_pickles.test_golden_pickle_of_format_2(eagerly)
model, x, expected, renamed = pickle.load(open("p", "rb"))
assert_close([model(x), model(x)], [expected] * 2)
for _ in range(2):
    with pytest.raises(ValueError, match="the pickle has '.*own/w:0'"):
        renamed()
"""


def models(tmp_path, monkeypatch, **changes):
    text = MODELS.format(**{"x": "x", "name": "w", "sides": "left() - right()", **changes})
    monkeypatch.setitem(sys.modules, "edited", module := imported(tmp_path / "edited.py", text))
    return module


def test_after_edits_to_the_model_and_to_sonnet(tmp_path, monkeypatch):
    module, x = models(tmp_path, monkeypatch), X[:, :2]
    model = module.Model()
    module.renamed()
    expected = model(x)
    (tmp_path / "p").write_bytes(pickle.dumps((model, x, expected, module.renamed)))
    models(tmp_path, monkeypatch, x="x * 1.0", name="weight")
    sonnet = shutil.copytree(pathlib.Path(snt.__file__).parent, tmp_path / "sonnet")
    file = sonnet / "src" / "linear.py"
    file.write_text(file.read_text().replace("_initialize", "_set_up").replace("inputs", "batch"))
    python("-B", "-c", OPEN, cwd=tmp_path)


def test_captured_templates_of_one_name_keep_their_values(tmp_path, monkeypatch):
    module = models(tmp_path, monkeypatch)
    expected, data = module.sides(), pickle.dumps(module.sides)
    models(tmp_path, monkeypatch, sides="-right() + left()")
    assert_close(pickle.loads(data)(), expected)
    models(tmp_path, monkeypatch, sides="left()")
    with pytest.raises(TemplateError, match="could reach 2 templates"):
        pickle.loads(data)()


SCRIPT = """
import multiprocessing, pickle, sys
import cloudpickle, sonnet as snt, tensorflow as tf
from templates import template

@tf.function
@template
def child():
    return tf.Variable(lambda: tf.random.normal([])) + 0

class Model(tf.Module):
    def __init__(self):
        self.linear = snt.Linear(1)

    @template
    def __call__(self):
        return sum(tf.Variable(lambda: tf.random.normal([])) for _ in range(2)) + self.linear(tf.ones([1, 1]))[0, 0]

@template
def net(model):
    return model() + child()

def work(net, model):
    return float(net(model)), net, model

if __name__ == "__main__":
    model = Model()
    expected = float(net(model))
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        got, net_back, model_back = pool.apply(work, (net, model))
    assert got == expected == float(net_back(model_back))
    with open("p", "wb") as file:
        cloudpickle.dump((net, model, expected), file)
"""


def test_a_script_through_spawn_and_cloudpickle(tmp_path):
    pytest.importorskip("cloudpickle")
    script = tmp_path / "script.py"
    script.write_text(SCRIPT)
    python(script, cwd=tmp_path)
    script.unlink()  # As on another machine.
    net, model, expected = pickle.loads((tmp_path / "p").read_bytes())
    assert_close([net(model), traced(net)(model)], [expected] * 2)


if __name__ == "__main__":
    stored_models.looped(X)
    stored = {"looped": stored_models.looped, "holder": Holder()}
    outputs = [output.numpy().tolist() for output in outputs_of(stored)]
    with open(GOLDEN / "templates_2.pickle", "xb") as new:
        pickle.dump(stored, new)
    (GOLDEN / "pickle_2.json").write_text(json.dumps(outputs) + "\n")
