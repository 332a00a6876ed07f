"""Says where, with what and when a run was made."""

import datetime
import os
import platform
import re
from collections.abc import Iterable
from pathlib import Path

from .commands import SetupError, output_of


def describe(versions: Iterable[str]) -> str:
    """Return one line of hardware, driver, library versions and date."""
    today = datetime.datetime.now(datetime.UTC).date().isoformat()
    return "; ".join(part for part in (_gpu(), _cpu(), ", ".join(versions), today) if part)


def _gpu() -> str:
    first_visible = os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")[0] or "0"
    query = ["nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader"]
    try:
        name, _, driver = (
            output_of([*query, "-i", first_visible], timeout_s=30).strip().rpartition(", ")
        )
    except SetupError:
        return "unknown GPU"
    return f"{name}, driver {driver}"


def _cpu() -> str:
    info = Path("/proc/cpuinfo").read_text()
    model = re.search(r"^model name\s*: (.+)$", info, re.MULTILINE)
    return f"{model[1] if model else platform.machine()}, {os.cpu_count()} logical cores"
