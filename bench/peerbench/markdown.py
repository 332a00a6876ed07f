"""Markdown for tables and the numbers in them."""

from collections.abc import Iterable, Sequence

from .figures import Mean

ABSENT = "n/a"


def table(header: Sequence[str], rows: Iterable[Sequence[str]], notes: Iterable[str] = ()) -> str:
    """Return a table with names on the left and figures on the right, or "" if it has no rows."""
    body = list(rows)
    if not body:
        return ""
    rule = ["---", *["--:"] * (len(header) - 1)]
    lines = ("| " + " | ".join(cells) + " |" for cells in (header, rule, *body))
    return "\n\n".join(["\n".join(lines), *notes])


def number(value: float | None, digits: int = 0, unit: str = "") -> str:
    """Format a figure that may be missing."""
    return ABSENT if value is None else f"{value:,.{digits}f}{unit}"


def mebibytes(size: float | None) -> str:
    """Format bytes as MiB."""
    return number(None if size is None else size / 2**20)


def mean(value: Mean | None, digits: int, unit: str = "") -> str:
    """Format a mean, saying so if it leaves rows out."""
    if value is None:
        return ABSENT
    partial = f" ({value.counted} of {value.rows} rows)" if value.counted < value.rows else ""
    return number(value.value, digits, unit) + partial


def mean_row(group: str, cells: Iterable[str]) -> list[str]:
    """Return the bold row that ends a group of rows."""
    return [f"**{text}**" if text else "" for text in (f"{group}, geometric mean", *cells)]
