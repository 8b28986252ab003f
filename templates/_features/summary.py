"""`Template.summary`: a table of variables for a terminal or a notebook."""

import html

from .._state.store import Store

_HEADINGS = ("path", "shape", "dtype", "trainable", "size")


class Summary(str):
    """The table as text. A notebook shows it as HTML."""

    _html: str

    def __repr__(self) -> str:
        return str(self)

    def _repr_html_(self) -> str:
        return self._html


def parameter_count(store: Store) -> int:
    return sum(entry.value.shape.num_elements() or 0 for entry in store.named().values())


def summarize(store: Store) -> Summary:
    rows: list[tuple[str, ...]] = []
    trainable = size_in_bytes = 0
    for path, entry in store.named().items():
        shape, dtype, is_trainable = entry.value.shape, entry.value.dtype.base_dtype, entry.settings.trainable
        size = shape.num_elements()
        rows.append(
            (path, str(shape), dtype.name, "yes" if is_trainable else "no", "?" if size is None else f"{size:,}")
        )
        trainable += (size or 0) * is_trainable
        size_in_bytes += (size or 0) * dtype.size
    title = f"Template {store.name!r}" + ("" if store.built else " (not built: call it or build(...) it first)")
    total = parameter_count(store)
    totals = f"{total:,} parameters: {trainable:,} trainable, {total - trainable:,} not; {size_in_bytes:,} bytes"

    widths = [max(map(len, column)) for column in zip(_HEADINGS, *rows, strict=True)]
    rule = tuple("-" * width for width in widths)
    lines = [
        "  ".join([*map(str.ljust, row[:-1], widths), row[-1].rjust(widths[-1])])
        for row in (_HEADINGS, rule, *rows, rule)
    ]
    summary = Summary("\n".join([title, *lines, totals]))
    body = "".join(_html_row("td", row) for row in rows)
    summary._html = (
        f"<table><caption>{html.escape(title)}</caption>"
        f"<thead>{_html_row('th', _HEADINGS)}</thead><tbody>{body}</tbody>"
        f'<tfoot><tr><td colspan="{len(_HEADINGS)}">{totals}</td></tr></tfoot></table>'
    )
    return summary


def _html_row(tag: str, cells: tuple[str, ...]) -> str:
    sides = ["left"] * (len(cells) - 1) + ["right"]
    marked = (
        f'<{tag} style="text-align:{side}">{html.escape(cell)}</{tag}>' for side, cell in zip(sides, cells, strict=True)
    )
    return f"<tr>{''.join(marked)}</tr>"
