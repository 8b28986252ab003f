"""What several test files share."""

import importlib.util
import os
import pathlib
import subprocess
import sys

import numpy as np
import pytest
import tensorflow as tf

ROOT = pathlib.Path(__file__).parent.parent
v1 = tf.compat.v1
keras = tf.keras
KERAS_3 = hasattr(keras, "ops")
TF_VERSION = tuple(int(part) for part in tf.__version__.split(".")[:2])

needs_v1_layers = pytest.mark.skipif(KERAS_3, reason="Keras 3 has no tf.compat.v1.layers or rnn_cell")


def assert_close(actual, expected, tolerance=1e-5):
    actual, expected = tf.nest.flatten(actual), tf.nest.flatten(expected)
    assert len(actual) == len(expected)
    for one, other in zip(actual, expected, strict=True):
        one, other = (tf.convert_to_tensor(x) if isinstance(x, tf.IndexedSlices) else x for x in (one, other))
        np.testing.assert_allclose(
            np.asarray(one, np.float64), np.asarray(other, np.float64), rtol=tolerance, atol=tolerance
        )


def is_ours(frame):
    return frame.f_globals.get("__name__", "").startswith("templates.")


def same_objects(first, second):
    return [id(item) for item in first] == [id(item) for item in second]


def eagerly(function):
    return function


def traced(function):
    """A new trace for each use."""
    return lambda *args, **kwargs: tf.function(lambda: function(*args, **kwargs))()


both_modes = pytest.mark.parametrize("mode", [eagerly, traced])
both_orders = pytest.mark.parametrize("first, then", [(eagerly, traced), (traced, eagerly)])


def imported(file, text, **options):
    """Saves a module's source, and runs it."""
    file.write_text(text, **{"encoding": "utf-8", **options})
    spec = importlib.util.spec_from_file_location(file.stem, file)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def python(*arguments, cwd=ROOT, timeout=600):
    """Runs another Python that can import the tests' modules, and returns what it prints."""
    folders = sorted({str(file.parent) for file in (ROOT / "tests").rglob("*.py")})
    path = os.pathsep.join(filter(None, [*folders, os.environ.get("PYTHONPATH")]))
    done = subprocess.run(
        [sys.executable, *map(str, arguments)],
        cwd=cwd,
        env={**os.environ, "PYTHONPATH": path},
        capture_output=True,
        text=True,
        timeout=timeout,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout
