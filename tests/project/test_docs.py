"""Every snippet in the manual and the docstrings runs."""

import doctest
import importlib
import linecache
import pkgutil
import re
import sys
import types

import pytest
import tensorflow as tf
from support import ROOT, TF_VERSION

import templates

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
PUBLIC = {name: getattr(templates, name) for name in templates.__all__}
MODULES = [importlib.import_module(found.name) for found in pkgutil.walk_packages(templates.__path__, "templates.")]
_BLOCK = re.compile(r"^```python\n(.*?)^```$(?:\n\n```text\n(.*?)^```$)?", re.MULTILINE | re.DOTALL)


@pytest.mark.parametrize(
    "page", [page for page in PAGES if "```python" in page.read_text("utf-8")], ids=lambda page: page.name
)
def test_snippets(page, tmp_path, monkeypatch, capsys):
    """A page's snippets share one module. A text block after one is what it prints, or the error it ends with."""
    monkeypatch.chdir(tmp_path)
    module = types.ModuleType(f"page_{page.stem}")
    monkeypatch.setitem(sys.modules, module.__name__, module)
    for number, (code, shown) in enumerate(_BLOCK.findall(page.read_text("utf-8"))):
        if ".keras" in re.findall(r'(\.\w+)"', code) and TF_VERSION < (2, 13):
            pytest.skip("Keras before 2.13 has no .keras format; the snippets up to here ran")
        file = tmp_path / f"snippet{number}.py"
        file.write_text(code, "utf-8")
        linecache.checkcache()
        if error := re.match(r"(\w+Error): (.*)", shown):
            with pytest.raises(Exception, match=re.escape(error[2].removesuffix("..."))) as caught:
                exec(compile(code, file, "exec"), vars(module))
            assert error[1] in [cls.__name__ for cls in caught.type.__mro__]
        else:
            exec(compile(code, file, "exec"), vars(module))
            printed = capsys.readouterr().out
            assert not shown or printed == shown


def test_docstrings():
    results = [doctest.testmod(module, extraglobs={"tf": tf, **PUBLIC}) for module in MODULES]
    assert sum(result.failed for result in results) == 0
    assert sum(result.attempted for result in results) > 20


def test_every_class_and_public_name_has_a_docstring_of_its_own():
    assert len(MODULES) + 1 == len(list((ROOT / "templates").rglob("*.py")))
    classes = [item for module in MODULES for item in vars(module).values() if isinstance(item, type)]
    ours = [cls for cls in classes if cls.__module__.startswith("templates")]
    assert len(ours) > 50
    members = [member for name, member in vars(templates.Template).items() if not name.startswith("_")]
    assert [item for item in (*ours, *members, *PUBLIC.values()) if not item.__doc__] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text("utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_api_page_has_every_public_name():
    listed = re.findall(r"^::: templates\.(\w+)$", (ROOT / "docs" / "api.md").read_text("utf-8"), re.MULTILINE)
    assert sorted(listed) == sorted(PUBLIC)
