"""What users' type checkers see. Mypy reports an ignore that is not needed, so each one is a check."""

import pytest
from support import ROOT, python

USAGE = """
from templates import make_template, template


@template
def bare(x: int, scale: float = 1.0) -> str:
    return str(x * scale)


@template("name", compile=True)
def named(x: int) -> str:
    return str(x)


class Model:
    @template
    def forward(self, x: int) -> str:
        return str(x)


def use() -> list[str]:
    bare("text")  # type: ignore[arg-type]
    named()  # type: ignore[call-arg]
    Model().forward("text")  # type: ignore[arg-type]
    bare.with_values({})("text")  # type: ignore[arg-type]
    paths = [*bare.named_variables, *Model().forward.named_variables]
    return [bare(1, scale=2), named.clone()(1), Model().forward(1), make_template("name", str)(), *paths]
"""


def test_a_decorated_function_keeps_its_signature(tmp_path, monkeypatch):
    pytest.importorskip("mypy", reason="mypy is installed only beside the newest TensorFlow")
    monkeypatch.setenv("MYPYPATH", str(ROOT))
    (tmp_path / "usage.py").write_text(USAGE)
    options = ["--strict", "--no-site-packages", "--follow-imports=silent"]
    assert python("-m", "mypy", *options, "usage.py", cwd=tmp_path).startswith("Success")
