"""`Template.summary`: a table of variables, or a tree of calls, for a terminal or a notebook."""

import html
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import tensorflow as tf

from .._state.entries import VariableEntry
from .._state.paths import is_seed
from .._state.store import HasStore, Store
from .call_tree import Node, Parameter, trace_tree

_Row = Sequence[str]  # A cell may have several lines.
_RIGHT_ALIGNED = ("size", "total")
_CELL_WIDTH, _MOST_OUTPUTS = 40, 8


class Summary(str):
    """The table as text. A notebook shows it as HTML."""

    _html: str

    def __repr__(self) -> str:
        return str(self)

    def _repr_html_(self) -> str:
        return self._html


def _parameters(store: Store) -> dict[str, VariableEntry]:
    return {path: entry for path, entry in store.named().items() if not is_seed(path)}


def parameter_count(store: Store) -> int:
    return sum(entry.value.shape.num_elements() or 0 for entry in _parameters(store).values())


def summarize(template: HasStore, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Summary:
    store = template._store
    if not (args or kwargs):
        title = f"Template {store.name!r}" + ("" if store.built else " (not built: call it or build(...) it first)")
        return _table(title, ("path", "shape", "dtype", "trainable", "size"), _variable_rows(store), [_totals(store)])
    root = trace_tree(template, args, kwargs)
    footer = [_totals(store)]
    if not all(parameter.is_trainable for parameter in root.all_parameters):
        footer.append("* is not trainable")
    if outside := sum(parameter.size for parameter in root.all_parameters if not parameter.is_owned):
        footer.append(f"[{outside:,}] more are not owned: the template uses them, but does not list or save them")
    headings = ("path", "kind", "output", "parameters", "total", "notes")
    return _table(f"Template {store.name!r}", headings, _tree_rows(root, ""), footer)


def _variable_rows(store: Store) -> Iterator[_Row]:
    for path, entry in _parameters(store).items():
        shape, dtype, size = entry.value.shape, entry.value.dtype.base_dtype, entry.value.shape.num_elements()
        trainable = "yes" if entry.settings.trainable else "no"
        yield _printable(path), str(shape), dtype.name, trainable, "?" if size is None else f"{size:,}"


def _totals(store: Store) -> str:
    sizes = [(entry.value.shape.num_elements() or 0, entry) for entry in _parameters(store).values()]
    total, trainable = sum(size for size, _ in sizes), sum(size for size, entry in sizes if entry.settings.trainable)
    size_in_bytes = sum(size * entry.value.dtype.base_dtype.size for size, entry in sizes)
    return f"{total:,} parameters: {trainable:,} trainable, {total - trainable:,} not; {size_in_bytes:,} bytes"


def _tree_rows(node: Node, indent: str) -> Iterator[_Row]:
    label, notes, count = node.label, node.notes, 1 + len(node.alike)
    if node.alike and node.alike[-1].label != label:
        each = _subtotal(node.all_parameters)
        label, notes = f"{label} ... {node.alike[-1].label}", [f"{count} alike" + (each and f", {each} each"), *notes]
    elif count * node.calls > 1:
        notes = [f"{count * node.calls} calls", *notes]
    outputs = node.outputs
    if len(outputs) > _MOST_OUTPUTS:
        outputs = (*outputs[: _MOST_OUTPUTS - 1], f"and {len(outputs) - _MOST_OUTPUTS + 1} more")
    yield (
        indent + _printable(label),
        node.kind,
        "\n".join(map(_printable, outputs)),
        _wrapped(map(_parameter_text, node.parameters)),
        _subtotal([parameter for each in (node, *node.alike) for parameter in each.all_parameters]),
        _printable("; ".join(notes)),
    )
    for child in node.children:
        yield from _tree_rows(child, f"{indent}  ")


def _subtotal(parameters: list[Parameter]) -> str:
    owned = sum(parameter.size for parameter in parameters if parameter.is_owned)
    outside = sum(parameter.size for parameter in parameters) - owned
    return " + ".join(text for size, text in [(owned, f"{owned:,}"), (outside, f"[{outside:,}]")] if size)


def _parameter_text(parameter: Parameter) -> str:
    text = f"{_printable(parameter.name)}{'' if parameter.is_trainable else '*'} {tf.TensorShape(parameter.shape)}"
    return text if parameter.is_owned else f"[{text}]"


def _wrapped(items: Iterable[str]) -> str:
    lines: list[str] = []
    for item in items:
        if lines and len(lines[-1]) + len(item) + 2 <= _CELL_WIDTH:
            lines[-1] += f", {item}"
        else:
            lines.append(item)
    return "\n".join(lines)


def _printable(text: str) -> str:
    """A name must not break a line, or give commands to a terminal."""
    return text if text.isprintable() else repr(text)[1:-1]


def _table(title: str, headings: _Row, rows: Iterable[_Row], footer: list[str]) -> Summary:
    rows = list(rows)
    lines = [line for row in rows for line in itertools.zip_longest(*(cell.split("\n") for cell in row), fillvalue="")]
    widths = [max(map(len, column)) for column in zip(headings, *lines, strict=True)]
    rule = tuple("-" * width for width in widths)
    pads = [str.rjust if heading in _RIGHT_ALIGNED else str.ljust for heading in headings]
    text = [
        "  ".join(pad(cell, width) for pad, cell, width in zip(pads, line, widths, strict=True)).rstrip()
        for line in (headings, rule, *lines, rule)
    ]
    summary = Summary("\n".join([title, *text, *footer]))
    summary._html = (
        # The classes keep a notebook from reading a `$` as mathematics.
        f'<table class="tex2jax_ignore mathjax_ignore"><caption>{html.escape(title)}</caption>'
        f"<thead>{_html_row('th', headings, headings)}</thead>"
        f"<tbody>{''.join(_html_row('td', headings, row) for row in rows)}</tbody>"
        f'<tfoot><tr><td colspan="{len(headings)}" style="text-align:left">{"<br>".join(footer)}</td></tr></tfoot>'
        "</table>"
    )
    return summary


def _html_row(tag: str, headings: _Row, cells: _Row) -> str:
    sides = ("right" if heading in _RIGHT_ALIGNED else "left" for heading in headings)
    marked = (
        f'<{tag} style="text-align:{side};vertical-align:top;white-space:pre">{html.escape(cell)}</{tag}>'
        for side, cell in zip(sides, cells, strict=True)
    )
    return f"<tr>{''.join(marked)}</tr>"
