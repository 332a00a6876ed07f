"""Keeps NCCL from registering the pool's pages.

By default NCCL registers the buffers of captured collectives with the other ranks, if they can be
exported, as the pool's can. On such memory that has caused hangs.
"""

import contextlib
import os
import pwd
from pathlib import Path

_VARIABLE = "NCCL_GRAPH_REGISTER"


def turn_off_graph_registration() -> None:
    """Unless the user has chosen. The variable would override a choice in one of NCCL's files."""
    if not os.environ.get(_VARIABLE) and not any(map(_sets_it, _configuration_files())):
        os.environ[_VARIABLE] = "0"


def _configuration_files() -> list[Path]:
    files = [Path("/etc/nccl.conf")]
    if chosen := os.environ.get("NCCL_CONF_FILE"):
        files.append(Path(chosen))
    else:
        # NCCL ignores HOME, and a container's user may have no entry.
        with contextlib.suppress(KeyError):
            files.append(Path(pwd.getpwuid(os.getuid()).pw_dir, ".nccl.conf"))
    return files


def _sets_it(file: Path) -> bool:
    try:
        lines = file.read_text(errors="replace").splitlines()
    except OSError:
        return False
    return any(line.startswith(f"{_VARIABLE}=") for line in lines)
