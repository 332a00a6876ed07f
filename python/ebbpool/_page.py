"""The page that `Pool.report` gives."""

import html
from dataclasses import dataclass, field
from pathlib import Path


@dataclass(frozen=True, kw_only=True)
class Report:
    """Where a pool's memory went. A notebook shows it inline."""

    __module__ = "ebbpool"

    html: str = field(repr=False)
    """The whole page, which needs no network."""
    path: Path | None
    """The file that it was written to, if any."""

    def _repr_html_(self) -> str:
        # A frame keeps the page's style and script apart from the notebook's.
        return (
            f'<iframe sandbox="allow-scripts" srcdoc="{html.escape(self.html)}"'
            ' title="ebbpool report" style="width: 100%; height: 56em; border: 0"></iframe>'
        )
