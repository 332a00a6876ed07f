"""What went wrong in a run."""

from .catalog import EBBPOOL, HARNESS_SECTIONS, SPEED_SECTIONS
from .figures import clean, overran
from .peer_runs import NOT_RUN
from .results import Results
from .tables import rows_of


def problems(results: Results) -> list[str]:
    """List every failure, with the rows that failed alike on one line."""
    alike: dict[tuple[str, str], list[str]] = {}
    for section_name, section in results.items():
        for name, row in section.rows.items():
            for who, outcome in row.items():
                if "failure" in outcome:
                    what = f"{outcome['failure']}: {outcome['detail'][:400]}"
                elif overran(outcome):
                    what = "held more than its limit"
                else:
                    continue
                alike.setdefault((who, what), []).append(f"{section_name} {name}")
    lines = [f"{name}: the allocators disagree on peak live bytes" for name in _mismatched(results)]
    for (who, what), rows in alike.items():
        more = f" and {len(rows) - 1} more" if len(rows) > 1 else ""
        lines.append(f"{who} on {rows[0]}{more}: {what}")
    return lines


def is_sound(results: Results) -> bool:
    """Say whether ebbpool passed every row and all else ran. A peer's failure is a result."""
    return not _mismatched(results) and not any(
        outcome.get("failure") == NOT_RUN
        or (who.startswith(EBBPOOL) and ("failure" in outcome or overran(outcome)))
        for section in results.values()
        for row in section.rows.values()
        for who, outcome in row.items()
    )


def _mismatched(results: Results) -> list[str]:
    """Return the rows on which the allocators cannot have run the same operations."""
    return [
        f"{section} {name}"
        for section in (*SPEED_SECTIONS, *HARNESS_SECTIONS, "release")
        for name, row in rows_of(results, section).items()
        if len({clean(outcome, "peak_live_bytes") for outcome in row.values()} - {None}) > 1
    ]
