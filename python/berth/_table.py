"""Results that read well in a terminal and in Jupyter. Names and commands in them stay text."""

from __future__ import annotations

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable, Sequence
    from typing import Any, TypeVar

    Row = TypeVar("Row")

_MOST_ROWS = 60


class Record(dict["str", "Any"]):
    """A JSON object of the command's, whose keys are also attributes."""

    __module__ = "berth"

    def __getattr__(self, name: str) -> Any:
        try:
            return self[name]
        except KeyError:
            raise AttributeError(f"there is no field {name!r}; there are {', '.join(self)}") from None

    def _repr_html_(self) -> str:
        return _html([["field", "value"], *([_heading(name), _cell(name, value)] for name, value in self.items())])


class Table(list["Row"]):
    """A list that displays as a table."""

    __module__ = "berth"

    def __init__(self, rows: Iterable[Row] = (), columns: Sequence[str] = ()) -> None:
        super().__init__(rows)
        self._columns = columns

    def __repr__(self) -> str:
        lines = self._lines()
        widths = [max(map(len, column)) for column in zip(*lines)]
        text = "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)
        return f"{text}\n{self._footer()}".rstrip()

    def _repr_html_(self) -> str:
        return _html(self._lines()) + self._footer()

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(repr(self))  # IPython would show it as any other list

    def _lines(self) -> list[list[str]]:
        rows: list[Any] = self[-_MOST_ROWS:]
        lines = [[_heading(name) for name in self._columns]]
        return lines + [[_cell(name, row[name]) for name in self._columns] for row in rows]

    def _footer(self) -> str:
        return f"(the last {_MOST_ROWS} of {len(self)})" if len(self) > _MOST_ROWS else ""


def size(count: int) -> str:
    amount = float(count)
    for unit in ("B", "KiB", "MiB", "GiB"):
        if amount < 1024:
            return f"{amount:.1f} {unit}"
        amount /= 1024
    return f"{amount:.1f} TiB"


def _heading(name: str) -> str:
    return name.removesuffix("_bytes")


def _cell(name: str, value: Any) -> str:
    if value is None or value in ("", []):
        return "-"
    if name.endswith("_bytes"):
        return size(value)
    text = " ".join(map(str, value)) if isinstance(value, list) else str(value)
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def _html(lines: list[list[str]]) -> str:
    from html import escape

    def row(tag: str, cells: list[str]) -> str:
        return "<tr>" + "".join(f'<{tag} style="text-align: left">{escape(cell)}</{tag}>' for cell in cells) + "</tr>"

    body = "".join(row("td", line) for line in lines[1:])
    # The classes keep MathJax from reading $...$ in a name as a formula.
    return f'<table class="tex2jax_ignore mathjax_ignore"><thead>{row("th", lines[0])}</thead><tbody>{body}</tbody></table>'
