"""Places come from source, which may change, vanish, or be watched."""

import importlib
import pathlib
import pickle
import sys
import types

import pytest
import tensorflow as tf
from support import assert_close, both_modes, imported, python, traced

from templates import TemplateError, template

SOURCE = """import tensorflow as tf
from templates import template

def weight():
    return tf.Variable(lambda: tf.random.normal([]))

@template
def model(flag):
    größe = "é"; first = weight() if flag else 0.0
    return first, weight() + 0
"""


def model_in(file, text=SOURCE, **options):
    return imported(file, text, **options).model


def assert_right(model):
    for call in (model, traced(model)):
        assert_close(call(True), model.variables)
        assert_close(call(False), [0, model.variables[1]])


@both_modes
@pytest.mark.parametrize("built", [True, False])
@pytest.mark.parametrize("edited", [None, "\n\n" + SOURCE.replace("+ 0", "+ 100"), "def broken(:"])
def test_a_file_that_is_edited_or_deleted(tmp_path, mode, built, edited):
    file = tmp_path / "edited.py"
    # A constant of its own, since AutoGraph keeps one conversion for equal code.
    model = model_in(file, SOURCE.replace("é", tmp_path.name))
    if built:
        mode(model)(True)
    if edited:
        file.write_text(edited, encoding="utf-8")
    else:
        file.unlink()
    mode(model)(True)
    assert_right(model)


@pytest.mark.parametrize(
    "text, options",
    [
        (SOURCE, {"newline": "\r\n"}),
        (SOURCE, {"encoding": "utf-8-sig"}),
        ("# coding: latin-1\n" + SOURCE, {"encoding": "latin-1"}),
        (SOURCE.replace("    ", "\t").rstrip(), {}),
    ],
)
def test_files_as_editors_save_them(tmp_path, text, options):
    model = model_in(tmp_path / "saved.py", text, **options)
    model(True)
    assert_right(model)


def test_equal_functions_in_two_files(tmp_path):
    for name in ("one", "two"):
        model = model_in(tmp_path / f"{name}.py")
        model(True)
        assert_right(model)


def test_equal_methods_of_other_classes_in_two_files(tmp_path):
    text = "import tensorflow as tf\nclass {}:\n    def count(self):\n"
    text += "        return tf.Variable(0, trainable=False).assign_add(1) + 0\n"
    for name in ("One", "Two"):
        model = template("model")(getattr(imported(tmp_path / f"{name}.py", text.format(name)), name)().count)
        assert [int(model()), int(traced(model)())] == [1, 2]


def test_a_lambda_that_has_moved_to_the_line_of_an_equal_one(tmp_path, monkeypatch):
    mapped = "tf.map_fn(lambda x: x * tf.Variable(1.0), x)"
    text = f"import tensorflow as tf\ndef model(x):\n    return tf.add(\n{mapped},\n10 * {mapped},\n)\n"
    for name, start in (("before", ""), ("after", "\n")):  # AutoGraph finds a lambda's source through its module.
        monkeypatch.setitem(sys.modules, name, imported(tmp_path / f"{name}.py", start + text))
    saved, moved = (template(sys.modules[name].model) for name in ("before", "after"))
    saved(x := tf.ones(1)), moved(x)
    saved.variables[1].assign(2.0)
    tf.train.Checkpoint(model=moved).read(tf.train.Checkpoint(model=saved).write(str(tmp_path / "saved")))
    assert_close([traced(moved)(x), moved(x)], [21 * x] * 2)


def test_under_a_debugger(tmp_path):
    def look(frame, event, argument):
        return look if frame.f_locals is not None else None

    model, tracer = model_in(tmp_path / "debugged.py"), sys.gettrace()
    sys.settrace(look)
    try:
        model(True)
        assert_right(model)
    finally:
        sys.settrace(tracer)
    assert_right(model)


CHECK = "from test_source_files import assert_right; model(True); assert_right(model); print('right')"


def test_under_coverage(tmp_path):
    (tmp_path / "covered.py").write_text(SOURCE + CHECK, encoding="utf-8")
    assert python("-m", "coverage", "run", "--branch", "covered.py", cwd=tmp_path) == "right\n"


def test_without_a_file(tmp_path):
    assert python("-c", SOURCE + CHECK, cwd=tmp_path) == "right\n"


def test_in_a_kernel_across_cells_that_are_run_again():
    from jupyter_client.manager import start_new_kernel

    imports, helper, definition = SOURCE.split("\n\n")
    check = "assert [float(y) for y in {0}(True)] == [float(w) for w in model.variables] == first"
    checks = [check.format("model"), check.format("tf.function(model)")]
    start = "model(True); first = [float(w) for w in model.variables]"
    cells = [imports, helper, definition, start, *checks, "# Again\n" + helper, *checks, definition, start, *checks]
    manager, client = start_new_kernel()
    try:
        for cell in cells:
            reply = client.execute_interactive(cell, timeout=120)["content"]
            assert reply["status"] == "ok", (cell, reply)
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)


HEADS = "import tensorflow as tf\ndef heads(d):\n    return {k: tf.Variable(lambda: v) + 0 for k, v in d.items()}\n"


@pytest.fixture
def helper(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    (tmp_path / "helper.py").write_text(HEADS.replace("+ 0", f"+ 0 * len({tmp_path.name!r})"))
    yield importlib.import_module("helper")
    del sys.modules["helper"]


def edit(module, old, new):
    file = pathlib.Path(module.__file__)
    file.write_text(file.read_text().replace(old, new))


def assert_goes_by_key(model, mode=lambda f: f):
    assert_close([model({"a": 1.0, "b": 2.0}), mode(model)({"b": 0.0, "a": 0.0})], [1, 2, 1, 2])


@both_modes
def test_a_comment_saved_before_the_template_is_made(helper, mode):
    edit(helper, "def ", "# A comment.\ndef ")
    assert_goes_by_key(template(helper.heads), mode)


@both_modes
def test_a_reloaded_helper(helper, mode):
    template(lambda d: helper.heads(d))({"a": 1.0})
    edit(helper, "    return", "    zero = 0\n    return")
    importlib.reload(helper)
    assert_goes_by_key(template(lambda d: helper.heads(d)), mode)


def test_a_trace_never_runs_text_that_was_not_imported(helper):
    own, outer = template(helper.heads), template(lambda d: helper.heads(d))
    edit(helper, "+ 0", "+ 100 + 0")
    with pytest.raises(TemplateError, match=r"helper.py has been edited since it was imported"):
        traced(outer)({"a": 1.0})
    assert_goes_by_key(own, traced)


def typed(text):
    exec(f"import tensorflow as tf\nDense = tf.keras.layers.Dense\n{text}", namespace := {"__name__": "typed"})
    return template(namespace["f"])


@both_modes
def test_loops_without_source(mode):
    assert_goes_by_key(typed(HEADS + "f = heads"), mode)
    model = typed("def f(x):\n    for layer in [Dense(2), Dense(2)]:\n        x = layer(x)\n    return x")
    assert_close(model(tf.ones([1, 2])), mode(model)(tf.ones([1, 2])))
    assert len(model.variables) == 4
    for loop in ("for v in d.values()", "for v in list(d.values())[:] if v"):
        with pytest.raises(TemplateError, match="items cannot be read"):
            mode(typed(f"def f(d):\n    return [tf.Variable(1.0) + v {loop}]"))({"a": 1.0})


SHIPPED = """import tensorflow as tf
def f(x, flip=False):
    if flip:
        return tf.keras.layers.Dense(2)(x)
    parts = [tf.keras.layers.Dense(2)(x) for _ in range(2)]
    return tf.keras.layers.Dense(2)(parts[0]) - parts[1] * tf.Variable(lambda: tf.random.normal([]))
"""


@pytest.mark.parametrize("saved_with_source", [True, False])
def test_a_pickle_and_a_checkpoint_open_with_and_without_source(tmp_path, monkeypatch, saved_with_source):
    def function(has_source):
        (file := tmp_path / "shipped.py").write_text(SHIPPED)
        monkeypatch.setitem(sys.modules, "shipped", module := types.ModuleType("shipped"))
        exec(compile(SHIPPED, file if has_source else "/build/shipped.py", "exec"), vars(module))
        return module.f

    saved, x = template(function(saved_with_source)), tf.ones([1, 2])
    expected, data = saved(x), pickle.dumps(saved)
    path = tf.train.Checkpoint(m=saved).write(str(tmp_path / "saved"))
    restored = template(function(not saved_with_source))
    tf.train.Checkpoint(m=restored).read(path)
    assert_close([pickle.loads(data)(x), restored(x)], [expected] * 2)
    with pytest.raises(TemplateError):
        pickle.loads(data)(x, flip=True)
