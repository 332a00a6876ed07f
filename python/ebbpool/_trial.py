"""For `ebbpool check`: imports one library, hooks it as a program would, and keeps its hook."""

import dataclasses
import importlib
import json
import os
import sys
from typing import Literal, NoReturn

from . import _native_cache
from ._install import cause_of, hook
from ._libraries import LIBRARIES, Library


@dataclasses.dataclass
class Finding:
    """Its fields are the JSON keys."""

    name: str
    status: Literal["hooked", "absent", "skipped", "no_cuda", "failed"]
    version: str | None = None
    reason: str | None = None
    shared_hook: str | None = None


def main(name: str) -> NoReturn:
    """Prints the finding as the last line, whatever the library prints or does at exit."""
    result = os.dup(1)
    os.dup2(2, 1)
    finding = _try(next(library for library in LIBRARIES if library.name == name))
    sys.stdout.flush()
    with os.fdopen(result, "w") as output:
        print("\n" + json.dumps(dataclasses.asdict(finding)), file=output)
    os._exit(0)


def _try(library: Library) -> Finding:
    try:
        module = importlib.import_module(library.module)
    except Exception as error:
        missing = isinstance(error, ModuleNotFoundError) and error.name
        if missing and f"{library.module}.".startswith(f"{missing}."):
            return Finding(library.name, "absent")
        return Finding(library.name, "failed", reason=f"it cannot be imported: {error!r}")
    # A directory that merely has the name.
    if getattr(module, "__file__", None) is None:
        return Finding(library.name, "absent")

    version = getattr(module, "__version__", None) or getattr(
        sys.modules[library.module.partition(".")[0]], "__version__", None
    )
    finding = Finding(library.name, "hooked", version and str(version))
    try:
        hook(library.name, module)
        if not library.uses_cuda(module):
            finding.status = "no_cuda"
    except Exception as error:
        return dataclasses.replace(finding, status="failed", reason=cause_of(error))
    # Only now, so that no user gets a hook that does not load.
    for key in _native_cache.loaded:
        try:
            finding.shared_hook = str(_native_cache.share(key))
        except OSError as error:
            finding.reason = f"other users will have to compile its hook for themselves: {error}"
    return finding
