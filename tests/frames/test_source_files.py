"""Places come from source, which may change, vanish, or be watched."""

import sys

import pytest
import tensorflow as tf
from support import assert_close, both_modes, imported, python, traced

from templates import template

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
