"""The same programs from other places and with other names. Each must agree with the reference too."""

import ast
import itertools
import linecache
import os
import sys
import sysconfig
import types

import tensorflow as tf
from support import imported
from trial import NeedlessRefusal, Trial

_numbers = itertools.count()
# Names that look like those of random numbers, scopes, shapes and built-in functions.
AWKWARD = {"x": "brand", "p": "order", "t": "choice", "at": "scope", "tf": "flow", "np": "size", "holder": "filter"}


def run_as(file, source):
    module = types.ModuleType(f"form{next(_numbers)}")
    module.__file__, sys.modules[module.__name__] = file, module
    exec(compile(source, file, "exec"), vars(module))
    return module


class Installed(Trial):
    def _import(self, source):
        """The file has a name in site-packages. Its text comes from Python's cache, so nothing is written there."""
        file = os.path.join(sysconfig.get_path("purelib"), f"installed{next(_numbers)}.py")
        linecache.cache[file] = (0, None, source.splitlines(keepends=True), file)
        self._module = run_as(file, source)
        del self._module.__file__  # Or AutoGraph would look for it on disk.


class Edited(Trial):
    def _import(self, source):
        file = self._folder / f"edited{next(_numbers)}.py"
        self._module = sys.modules[file.stem] = imported(file, source)
        file.write_text("# Saved while the program runs.\n" + source.replace("mix(", "mix(7 * "), "utf-8")


class Renamed(Trial):
    def _import(self, source):
        tree = ast.parse(source)
        for node in ast.walk(tree):
            for field in ("id", "arg", "asname"):
                if not isinstance(node, ast.keyword) and getattr(node, field, None) in AWKWARD:
                    setattr(node, field, AWKWARD[getattr(node, field)])
        super()._import(ast.unparse(tree) + "\n")


class WithoutSource(Trial):
    """It may be refused more often. AutoGraph cannot convert it, so TensorFlow refuses an `if` on a traced tensor."""

    def _import(self, source):
        self._module = run_as(f"<typed {next(_numbers)}>", source)

    def run(self, steps):
        try:
            super().run(steps)
        except (NeedlessRefusal, tf.errors.OperatorNotAllowedInGraphError):
            self._count_refusal("for want of source")
