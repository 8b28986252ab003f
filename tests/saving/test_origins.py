"""A model is edited between saving and restoring. Each value goes to its own variable, or the restore is refused."""

import ast
import copy
import itertools
import json
import pickle
import re
import sys
import textwrap

import numpy as np
import pytest
import stored_models
import tensorflow as tf
from support import TF_VERSION, assert_close, both_modes, eagerly, imported, keras, traced

from templates import TemplateError, as_layer, template
from templates._saving.origins import origin_check

X = tf.constant([[1.0, 2.0]])
HEADER = """\
import sonnet as snt
import tensorflow as tf
from templates import get_variable, make_template, once, template
Dense, v1 = tf.keras.layers.Dense, tf.compat.v1
def noise(): return tf.random.normal([2])
def scale(x): return x * get_variable("w", [2])
def shift(x): return x + get_variable("w", [2])
def block(x):
    with v1.variable_scope(None, default_name="block"):
        return scale(x)
"""
_numbers = itertools.count()


@pytest.fixture
def model(tmp_path):
    """Makes a template of a function's body, in a module of its own. What comes before `---` goes above it."""

    def make(text):
        above, _, body = text.rpartition("---\n")
        source = f"{HEADER}{above}@template\ndef net(x):\n{textwrap.indent(body, '    ')}\n"
        return imported(tmp_path / f"edited{next(_numbers)}.py", source).net

    return make


@pytest.fixture
def restore(tmp_path):
    def restore(new, old):
        path = tf.train.Checkpoint(m=old).write(str(tmp_path / "state"))
        return tf.train.Checkpoint(m=new).read(path)

    return restore


def advice_in(error):
    return [ast.literal_eval(text) for text in re.findall(r"rename=(\{.*\})", str(error.value))]


def renamed(old, rename):
    arrays = {}
    for path, variable in old.named_variables.items():
        key = next((key for key in rename if f"{path}/".startswith(f"{key}/")), None)
        if key is None or rename[key] is not None:
            arrays[rename[key] + path.removeprefix(key) if key else path] = variable.numpy()
    return arrays


def swapped(first, second, above=""):
    return tuple(f"{above}---\n{one}\n{two}\nreturn a, b" for one, two in [(first, second), (second, first)])


def edited(text, old, new):
    assert old in text
    return text, text.replace(old, new)


HEADS = "p, q = Dense(2), Dense(2)\n"
CHILDREN = "p, q = make_template('head', scale), make_template('head', scale)\n"
SWAPS = {
    "statements": swapped("a = Dense(2)(x)", "b = Dense(2, activation='softplus')(x)"),
    "only the names differ": swapped("a = Dense(2)(x)", "b = Dense(2)(x)"),
    "variables": swapped("a = tf.Variable(noise) + 0", "b = tf.Variable(noise) + 0"),
    "a repeated name": swapped("a = x * tf.Variable(noise, name='w')", "b = x * tf.Variable(noise, name='w')"),
    "sonnet": swapped("a = snt.Linear(2)(x)", "b = snt.Linear(2)(x)"),
    "calls of a helper": swapped("a = f(x)", "b = f(x)", "def f(x): return Dense(2)(x)\n"),
    "once": swapped("a = once(lambda: Dense(2))(x)", "b = once(lambda: Dense(2))(x)"),
    "once of a variable": swapped(*(f"{name} = x * once(lambda: tf.Variable(noise))" for name in "ab")),
    "default_name": swapped("a = block(x)", "b = block(x)"),
    "inner templates": swapped("a = make_template('t', scale)(x)", "b = make_template('t', shift)(x)"),
    "captured layers": swapped("a = p(x)", "b = q(x)", HEADS),
    "captured templates": swapped("a = p(x)", "b = q(x)", CHILDREN),
    "captured layers in a list": edited(HEADS + "---\nreturn [h(x) for h in (p, q)]", "(p, q)]", "(q, p)][::-1]"),
    "captured Sonnet modules": edited(
        "d = {k: snt.Linear(2) for k in 'ab'}\nfirst, last = 'ab'\n---\n"
        "return {k: h(x) for k, h in [(first, d[first]), (last, d[last])][::-1]}",
        "last = 'ab'",
        "last = 'ba'",
    ),
    "captured templates in one expression": edited(CHILDREN + "---\nreturn p(x) - q(x)", "p(x) - q(x)", "-q(x) + p(x)"),
    "a dict of templates": edited(
        "d = {k: make_template('head', scale) for k in 'ab'}\n---\nreturn {k: h(x) for k, h in d.items()}",
        "'ab'",
        "'ba'",
    ),
    "in a child": tuple(
        f"@template\ndef child(x):\n    {one} = Dense(2)(x)\n    {two} = Dense(2)(x)\n    return a, b\n"
        "---\nreturn child(x)"
        for one, two in ["ab", "ba"]
    ),
    "keys": edited("return {k: Dense(2)(x) for k in ['a', 'b', 'c']}", "'a', 'b', 'c'", "'c', 'a', 'b'"),
    "a dict display": tuple(f"return {{'{one}': Dense(2)(x), '{two}': Dense(2)(x)}}" for one, two in ["ab", "ba"]),
    "one statement": tuple(f"{names} = Dense(2)(x), Dense(2)(x)\nreturn a, b" for names in ["a, b", "b, a"]),
    "with changed arguments": (
        "a = Dense(2)(x)\nb = Dense(2, activation='tanh')(x)\nreturn a, b",
        "b = Dense(1 + 1, activation='tanh')(x)\na = Dense(units=2)(x)\nreturn a, b",
    ),
}


@pytest.mark.parametrize("before, after", SWAPS.values(), ids=SWAPS)
def test_a_swap_is_refused_and_the_advice_settles_it(model, restore, before, after):
    old, new, advised = model(before), model(after), model(after)
    expected = old(X)
    restore(new, old)
    with pytest.raises(TemplateError, match=r"load\('.*state', prefix='m', rename=") as error:
        new(X)
    assert not new.built
    advised(X)
    advised.load(renamed(old, advice_in(error)[0]))
    assert_close(advised(X), expected)


BRANCHES = {
    "return": "if FLAG:\n    return x * tf.Variable(1.0)\nreturn x * tf.Variable(2.0)",
    "equal arms": "if FLAG:\n    x = Dense(2)(x)\nelse:\n    x = Dense(2)(x)\nreturn x",
    "expression": "return block(x) if FLAG else block(x)",
    "argument": "def f(x, on):\n    return Dense(2)(x) if on else Dense(2)(-x)\n---\nreturn f(x, FLAG)",
    "function": "def f(x): return Dense(2)(x)\ndef g(x): return Dense(2)(x)\nh = f if FLAG else g\n---\nreturn h(x)",
    "lambdas": "on = FLAG\n---\nreturn {True: lambda: Dense(2)(x), False: lambda: Dense(2)(-x)}[on]()",
    "turn": "return [Dense(2)(x) for i in range(2) if i == FLAG]",
    "key": "return [Dense(2)(x) for task in (['a'] if FLAG else ['b'])]",
    "cond": "return tf.cond(tf.constant(bool(FLAG)), lambda: Dense(2)(x), lambda: Dense(2)(x))",
    "captured by key": "d, k = {'a': Dense(2), 'b': Dense(2)}, 'ab'[FLAG]\n---\nreturn d[k](x)",
    "captured in a module": "m = tf.Module()\nm.d = {'a': Dense(2), 'b': Dense(2)}\n---\nreturn m.d['ab'[FLAG]](x)",
    "captured in a module's tuple": "m = tf.Module()\nm.t = (Dense(2), Dense(2))\n---\nreturn m.t[FLAG](x)",
    "picked from a dict": "d = {'a': Dense(2), 'b': Dense(2)}\nreturn d['ab'[FLAG]](x)",
    "picked from a list": "heads = [Dense(2) for _ in range(2)]\nhead = heads[FLAG]\nreturn head(x)",
    "picked by a test": "p = Dense(2)\nq = Dense(2)\nreturn (p if FLAG else q)(x)",
    "captured": HEADS + "---\nreturn p(x) if FLAG else q(x)",
}


@pytest.mark.parametrize("text", BRANCHES.values(), ids=BRANCHES)
def test_another_branch_is_refused(model, restore, text):
    old, same, other = (model(f"FLAG = {flag}\n{'' if '---' in text else '---' + chr(10)}{text}") for flag in (1, 1, 0))
    expected = old(X)
    restore(same, old)
    assert_close(same(X), expected)
    restore(other, old)
    with pytest.raises(TemplateError, match=r"(?s)another (statement|turn|captured).*leave out the load") as error:
        other(X)
    (keep,) = advice_in(error)
    assert renamed(old, keep).keys() == old.named_variables.keys()


PLAIN = "a = Dense(2)(x)\nb = Dense(2, activation='tanh')(a)\nreturn b"
TWINS = "x = Dense(2)(x)\nx = Dense(2)(x)\nreturn x"
HELPER = "def f(x):\n    return Dense(2)(x)\n---\na = f(x)\nb = f(a)\nreturn b"
LAMBDAS = "def f(x):\n" + "    x = (lambda x: Dense(2)(x))(x)\n" * 2 + "    return x\n---\nreturn f(x)"
ARMS = f"def f(x):\n    {BRANCHES['cond'].replace('FLAG', '1')}\n---\nreturn f(x)"
HARMLESS = {
    "argument": edited(PLAIN, "Dense(2", "Dense(units=2"),
    "one of two twins": (TWINS, TWINS.replace("Dense(2)", "Dense(units=2)", 1)),
    "a twin under a test": (TWINS, "if x is not None:\n    " + TWINS),
    "renamed variables": (PLAIN, "h = Dense(2)(x)\na = Dense(2, activation='tanh')(h)\nreturn a"),
    "renamed helper": (HELPER, re.sub(r"\bf\(", "layer(", HELPER)),
    "renamed helper with twin lambdas": edited(LAMBDAS, "f(x)", "layers(x)"),
    "renamed helper with equal arms": edited(ARMS, "f(x)", "layers(x)"),
    "new helper": (PLAIN, "def f(x):\n    return Dense(2)(x)\n---\nreturn Dense(2, activation='tanh')(f(x))"),
    "other lines": edited(PLAIN, "b =", "\n# Why.\nunused = tf.abs(x)\nb ="),
    "into a loop": (TWINS, "for _ in range(2):\n    x = Dense(2)(x)\nreturn x"),
    "renamed flag": edited("on = 1\nif on:\n    x = Dense(2)(x)\nelse:\n    x = Dense(2)(x)\nreturn x", "on", "up"),
    "edited arm": edited(
        BRANCHES["equal arms"].replace("FLAG", "1"), "1:\n    x = Dense(2)", "1:\n    x = Dense(1 + 1)"
    ),
    "captured layers made in another order": edited(SWAPS["captured layers"][0], "p, q =", "q, p ="),
    "a captured layer in another branch": edited(HEADS + "on = 1\n---\nreturn p(x) if on else p(x + 0)", "= 1", "= 0"),
    "a renamed captured layer": tuple(re.sub(r"\bp\b", name, SWAPS["captured layers"][0]) for name in ("p", "one")),
    "chosen names": swapped("a = Dense(2, name='l_1')(x)", "b = Dense(2, name='l_2')(x)"),
    "named once": swapped("a = once(lambda: Dense(2), 'p')(x)", "b = once(lambda: Dense(2), 'q')(x)"),
    "other classes": swapped("a = Dense(2)(x)", "b = snt.Linear(2)(x)"),
    "named scopes": edited(
        "out = {}\nfor i, k in enumerate(['a', 'b']):\n    with v1.variable_scope(k):\n        out[k] = Dense(2)(x)\n"
        "return out",
        "'a', 'b'",
        "'b', 'a'",
    ),
}


def test_a_captured_proxy_does_not_stop_a_checkpoint(model, restore):
    old, new = (
        model("import wrapt\nn = wrapt.ObjectProxy([1])\np = Dense(2)\n---\nreturn p(x) * len(n)") for _ in "ab"
    )
    expected = old(X)
    restore(new, old)
    assert_close(new(X), expected)


def test_another_arm_of_a_renamed_helper_is_refused(model, restore):
    old, new = model(ARMS), model(ARMS.replace("f(x)", "layers(x)").replace("bool(1)", "bool(0)"))
    old(X)
    restore(new, old)
    with pytest.raises(TemplateError, match="automatic names"):
        new(X)


@pytest.mark.parametrize("before, after", HARMLESS.values(), ids=HARMLESS)
def test_an_edit_that_leaves_no_doubt_restores(model, restore, before, after):
    old, new = model(before), model(after)
    expected = old(X)
    status = restore(new, old)
    assert_close(new(X), expected)
    status.assert_consumed()


@both_modes
def test_a_built_template_is_refused_before_it_changes(model, restore, mode):
    old, new = map(model, SWAPS["statements"])
    old(X)
    expected = mode(new)(X)
    with pytest.raises(TemplateError, match=re.escape("rename={'dense': 'dense_1', 'dense_1': 'dense'})")):
        restore(new, old)
    assert_close(new(X), expected)


def test_an_inserted_layer_shifts_the_others(model, restore):
    old, new = model(PLAIN), model("c = Dense(2, activation='relu')(x)\n" + PLAIN)
    old(X), new(X)
    with pytest.raises(TemplateError, match=re.escape("{'dense': 'dense_1', 'dense_1': 'dense_2'}, strict=False)")):
        restore(new, old)


def test_paths_that_are_left_out_are_not_checked(model):
    old, new = map(model, SWAPS["keys"])
    old(X), new(X)
    saved = origin_check.describe(old._store)
    origin_check.check(new._store, {f"other/{path}": origin for path, origin in saved.items()}, "source")
    with pytest.raises(TemplateError, match=r"load\(source, rename="):
        origin_check.check(new._store, saved, "source")


@pytest.mark.skipif(TF_VERSION < (2, 13), reason="Keras before 2.13 has no .weights.h5 format")
def test_keras_files(model, tmp_path):
    layers = (as_layer(model(text.replace("a, b", "a - b"))) for text in SWAPS["statements"])
    old, new = (keras.Sequential([keras.Input([2]), layer]) for layer in layers)
    old.save_weights(file := tmp_path / "model.weights.h5")
    old.load_weights(file)
    with pytest.raises(ValueError, match="changed places"):
        new.load_weights(file)


def test_only_automatic_names_are_described_and_alike_in_each_mode():
    described = []
    for mode in (eagerly, traced):
        mode(net := template(stored_models.every_kind))(stored_models.X)
        described.append(origin_check.describe(net._store))
    assert described[0] == described[1] == json.loads(json.dumps(described[0]))
    assert list(described[0]) == ["Variable", "dense/kernel", "dense/bias", "linear/w", "linear/b", "inner/Variable"]
    assert len(described[0]["linear/w"][2]) == 1  # Sonnet's own calls are left out.
    assert origin_check.describe(copy.deepcopy(net)._store) == described[0]


def test_a_template_from_a_pickle_has_the_same_origins():
    net = template(stored_models.inner)
    net(np.ones(3, np.float32))
    assert origin_check.describe(pickle.loads(pickle.dumps(net))._store) == origin_check.describe(net._store)


@pytest.mark.parametrize("data", [[2, 1, [], [], "", 0], [1], None])
def test_an_unknown_format_is_refused(data):
    net = template(stored_models.inner)
    net(stored_models.X)
    with pytest.raises(TemplateError, match="Upgrade"):
        origin_check.check(net._store, {"Variable": data}, "source")


def test_layers_that_change_places_in_a_sequential(model, restore):
    text = "return tf.keras.Sequential([Dense(2, '{}'), Dense(2, '{}')])(x)"
    old, edited, swapped = (model(text.format(*pair)) for pair in (("elu", "tanh"), ("elu", "elu"), ("tanh", "elu")))
    old(X)
    restore(edited, old), edited(X)
    assert_close(edited.variables, old.variables)
    with pytest.raises(TemplateError, match="'sequential/dense': 'sequential/dense_1'"):
        restore(swapped, old), swapped(X)


@pytest.fixture
def reopened(tmp_path, monkeypatch):
    """Pickles the template of one text after a call, and opens it with another. Gives both templates."""

    def imported_as_edited(text):
        above, _, body = text.rpartition("---\n")
        source = f"{HEADER}{above}@template\ndef net(x):\n{textwrap.indent(body, '    ')}\n"
        (folder := tmp_path / str(next(_numbers))).mkdir()
        monkeypatch.setitem(sys.modules, "edited", module := imported(folder / "edited.py", source))
        return module.net

    def reopen(before, after):
        (old := imported_as_edited(before))(X)
        data = pickle.dumps(old)
        imported_as_edited(after)
        return old, pickle.loads(data)

    return reopen


@pytest.mark.parametrize("name", ["a dict display", "one statement"])
def test_a_pickle_refuses_a_swap_and_the_advice_settles_it(model, reopened, name):
    old, opened = reopened(*SWAPS[name])
    for doubtful in (opened, copy.deepcopy(opened), pickle.loads(pickle.dumps(opened))):
        with pytest.raises(TemplateError, match="has changed places") as error:
            doubtful(X)
    new = model(SWAPS[name][1])
    new.load(opened, rename=advice_in(error)[0])
    assert_close(tf.nest.flatten(new(X)), tf.nest.flatten(old(X)))


@pytest.mark.parametrize("name", ["picked from a dict", "picked from a list", "picked by a test"])
def test_a_pickle_knows_which_layer_was_picked(reopened, name):
    old, opened = reopened(*[f"FLAG = 1\n---\n{BRANCHES[name]}"] * 2)
    assert_close(opened(X), old(X))
    with pytest.raises(TemplateError):
        reopened(*(f"FLAG = {flag}\n---\n{BRANCHES[name]}" for flag in (1, 0)))[1](X)


@pytest.mark.parametrize("text", [before for before, _ in (*SWAPS.values(), *HARMLESS.values()) if "---" not in before])
def test_a_pickle_of_unchanged_code_opens(reopened, text):
    old, opened = reopened(text, "# Moved.\n---\n" + text)
    assert_close(tf.nest.flatten(opened(X)), tf.nest.flatten(old(X)))


@pytest.mark.parametrize(
    "before, after",
    [
        ("return Dense(2)(x) * tf.sigmoid(Dense(2)(x))", "gate = tf.sigmoid(Dense(2)(x))\nreturn Dense(2)(x) * gate"),
        ("return Dense(2)(x) - Dense(2)(x)", "right = Dense(2)(x)\nreturn Dense(2)(x) - right"),
        edited("q, k = [Dense(2)(x) for _ in range(2)]\nreturn q - k", "q, k =", "k, q ="),
        (
            "a = Dense(2)(x)\nb = Dense(2)(x * 2)\nreturn a - b",
            "d = Dense(units=2)(x + x)\nc = Dense(1 + 1)(x)\nreturn c - d",
        ),
    ],
)
def test_without_evidence_that_they_kept_their_places_a_restore_is_refused(model, restore, before, after):
    old, new = model(before), model(after)
    old(X), restore(new, old).expect_partial()
    with pytest.raises(TemplateError, match="changed places"):
        new(X)


def test_variables_of_other_shapes_cannot_have_changed_places(model, restore):
    old = model("return Dense(1, use_bias=False)(x) * tf.sigmoid(Dense(2, use_bias=False)(x))")
    new = model(
        "a = Dense(units=1, use_bias=False)(x)\nb = tf.nn.sigmoid(x=Dense(units=2, use_bias=False)(x))\nreturn a * b"
    )
    expected = old(X)
    restore(new, old)
    assert_close(new(X), expected)
