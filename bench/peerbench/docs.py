"""Every table by name, and a page of them all."""

from collections.abc import Callable, Mapping

from . import chart
from .limit_tables import LIMIT_TABLES
from .load_tables import LOAD_TABLES
from .losses import losses
from .release_tables import RELEASE_TABLES
from .results import Results
from .tables import TABLES


def render(results: Results) -> dict[str, str]:
    """Return every table by name. One whose section was not run is empty."""
    tables: dict[str, Callable[[Results], str]]
    tables = {"chart": chart.link, "peer-wins": losses}
    tables |= {**TABLES, **LIMIT_TABLES, **LOAD_TABLES, **RELEASE_TABLES}
    return {name: draw(results) for name, draw in tables.items()}


def page(tables: Mapping[str, str]) -> str:
    """Return the tables that have data, each under its name."""
    return "\n".join(f"## {name}\n\n{text}\n" for name, text in tables.items() if text)
