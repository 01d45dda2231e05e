"""Rows of text that show as columns in a terminal and as a table in a notebook."""

import dataclasses
import html
import itertools
import textwrap
from collections.abc import Iterable, Sequence

_WIDTH = 120


def _wrapped(row: Sequence[str], widths: Sequence[int]) -> Iterable[Sequence[str]]:
    """One row as lines of text, with each cell wrapped to its column's width."""
    pairs = zip(row, widths, strict=True)
    cells = ([cell] if len(cell) <= width else textwrap.wrap(cell, width) for cell, width in pairs)
    return itertools.zip_longest(*cells, fillvalue="")


@dataclasses.dataclass(frozen=True, repr=False)
class Table:
    """A header and rows of strings. The first `text_columns` align left, the others right."""

    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    text_columns: int = 1

    def _side(self, column: int) -> str:
        return "left" if column < self.text_columns else "right"

    def __repr__(self) -> str:
        lines = [self.header, *self.rows]
        widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
        while sum(widths) + 2 * (len(widths) - 1) > _WIDTH and max(widths[1:], default=0) > 20:
            widths[widths.index(max(widths[1:]), 1)] -= 1
        lines = [part for line in lines for part in _wrapped(line, widths)]
        pad = {"left": str.ljust, "right": str.rjust}
        return "\n".join(
            "  ".join(pad[self._side(k)](cell, widths[k]) for k, cell in enumerate(line)).rstrip()
            for line in lines
        )

    def _repr_html_(self) -> str:
        def row(cells: Sequence[str], tag: str) -> str:
            parts = (
                f'<{tag} style="text-align: {self._side(k)}; white-space: pre-wrap">'
                f"{html.escape(cell)}</{tag}>"
                for k, cell in enumerate(cells)
            )
            return f"<tr>{''.join(parts)}</tr>"

        body = "".join(row(cells, "td") for cells in self.rows)
        return f"<table><thead>{row(self.header, 'th')}</thead><tbody>{body}</tbody></table>"
