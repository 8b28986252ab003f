"""Fails if code outside `templates/_compat` uses a private name of another package. Run by `tox -e lint`."""

import ast
import pathlib
import re
import sys

PACKAGE = pathlib.Path(__file__).parent.parent / "templates"
# Python documents the first four. The last two are our own hooks in `_compat.tf_checkpoints.Module`.
ALLOWED = {"_getframe", "_make", "_replace", "_repr_html_", "_checkpoint_node", "_start_module"}
_PRIVATE = re.compile(r"_[A-Za-z]\w*")
_PRIVATE_MODULE = re.compile(r"tensorflow\.python|keras\.src|\b__internal__")


def _used(tree):
    """Attributes, also as the strings that `getattr` and `vars` take."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute):
            yield node.attr, node.lineno
        elif isinstance(node, ast.Call) and getattr(node.func, "id", "") in ("getattr", "hasattr", "setattr"):
            yield str(getattr(node.args[1], "value", "")), node.lineno
        elif isinstance(node, ast.Subscript):
            yield str(getattr(node.slice, "value", "")), node.lineno


def _defined(tree):
    """Methods, the attributes of classes, and those set on `self`."""
    for node in ast.walk(tree):
        for member in node.body if isinstance(node, ast.ClassDef) else ():
            for name in getattr(member, "targets", [getattr(member, "target", member)]):
                yield getattr(name, "name", None) or getattr(name, "id", ""), member.lineno
        if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store) and ast.unparse(node.value) == "self":
            yield node.attr, node.lineno


def _drop_own_attributes(tree):
    """In a class that inherits nothing from TensorFlow or Keras, each attribute of `self` is ours."""
    for cls in ast.walk(tree):
        if isinstance(cls, ast.ClassDef) and not re.search("tf|keras|Template", str(list(map(ast.unparse, cls.bases)))):
            for node in ast.walk(cls):
                if isinstance(node, ast.Attribute) and ast.unparse(node.value) == "self":
                    node.attr = "own"


def offences(package):
    texts = {file: file.read_text("utf-8") for file in sorted(package.rglob("*.py"))}
    trees = {file: ast.parse(text) for file, text in texts.items()}
    outside = [file for file in trees if "_compat" not in file.relative_to(package).parts]
    ours = {name for file in outside for name, _ in _defined(trees[file])}
    # Defining one of these outside would override a private name that `_compat` knows of.
    theirs = {name for file in trees.keys() - outside for name, _ in (*_used(trees[file]), *_defined(trees[file]))}
    for file in outside:
        _drop_own_attributes(trees[file])
        for name, line in (*_used(trees[file]), *_defined(trees[file])):
            if _PRIVATE.fullmatch(name) and name not in ALLOWED and (name not in ours or name in theirs):
                yield f"{file}:{line}: {name}"
        yield from (f"{file}: {found}" for found in _PRIVATE_MODULE.findall(texts[file]))


if __name__ == "__main__":
    sys.exit("\n".join(offences(PACKAGE)) or None)
