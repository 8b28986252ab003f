"""Puts the README, the changelog and the examples on the site, so that one link works there and in a checkout."""

import ast
import pathlib
import posixpath
import re

import griffe
from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files
from mkdocs.structure.pages import Page

_ROOT = pathlib.Path(__file__).parents[2]
_MOVED = {"README.md": "index.md", "CHANGELOG.md": "changelog.md", "examples": "examples/index.md"}
_LINK = re.compile(r"(?<=\]\()(?!https?:)[^)#\s]+(?=[#)])")


class FencedExamples(griffe.Extension):
    """Shows a docstring's `>>>` example as code. Markdown would take it for a quotation."""

    def on_instance(self, *, obj: griffe.Object, **_: object) -> None:
        if obj.docstring:
            obj.docstring.value = re.sub(r"(?m)^>>> .*(\n.+)*", "```pycon\n\\g<0>\n```", obj.docstring.value)


def on_files(files: Files, config: MkDocsConfig) -> Files:
    pages = {_MOVED[name]: (_ROOT / name).read_text("utf-8") for name in ("README.md", "CHANGELOG.md")}
    index = ["# Examples\n"]
    for example in sorted((_ROOT / "examples").glob("*.py")):
        code = example.read_text("utf-8")
        pages[f"examples/{example.stem}.md"] = f"# {example.name}\n\n````python\n{code}````\n"
        summary = (ast.get_docstring(ast.parse(code)) or "").partition("\n\n")[0].replace("\n", " ")
        index.append(f"- [{example.name}]({example.name}): {summary}")
    for path, text in {**pages, _MOVED["examples"]: "\n".join(index)}.items():
        files.append(File.generated(config, path, content=text))
    return files


def on_page_markdown(markdown: str, page: Page, **_: object) -> str:
    folder = posixpath.dirname(page.file.src_uri)
    in_checkout = folder if page.file.generated_by else posixpath.join("docs", folder)

    def on_site(link: re.Match[str]) -> str:
        target = posixpath.normpath(posixpath.join(in_checkout, link[0]))
        moved = _MOVED.get(target) or re.sub(r"\.py$", ".md", target.removeprefix("docs/"))
        return posixpath.relpath(moved, folder or ".")

    parts = re.split(r"(^```.*?^```+$)", markdown, flags=re.MULTILINE | re.DOTALL)
    return "".join(part if part.startswith("```") else _LINK.sub(on_site, part) for part in parts)
