"""`ebbpool check`: tries each library in a process of its own, and prints the findings."""

import argparse
import dataclasses
import json
import signal
import subprocess
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor

from . import _native, _skip
from ._libraries import LIBRARIES
from ._trial import Finding

_TRIAL = "import sys, ebbpool._trial as trial; trial.main(sys.argv[1])"


def main(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="ebbpool check",
        description="Say which installed libraries `ebbpool run` would hook, and why not, and "
        "compile their hooks for every user of this Python. It needs no GPU. The exit status is 3 "
        "if an installed library cannot be hooked.",
        allow_abbrev=False,
    )
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    _skip.add_option(parser)
    options = parser.parse_args(arguments)
    try:
        skipped = _skip.skipped(*options.skip)
    except ValueError as error:
        parser.error(str(error))

    def find(name: str) -> Finding:
        return Finding(name, "skipped") if name in skipped else _try(name)

    with ThreadPoolExecutor() as threads:
        findings = list(threads.map(find, (library.name for library in LIBRARIES)))
    if options.json:
        libraries = [dataclasses.asdict(finding) for finding in findings]
        whole = {"version": _native.version(), "python": sys.executable, "libraries": libraries}
        print(json.dumps(whole, indent=2))
    else:
        print(f"ebbpool {_native.version()} in {sys.executable}", *map(_row, findings), sep="\n")
    return 3 if any(finding.status == "failed" for finding in findings) else 0


def _try(name: str) -> Finding:
    """An import may crash, and what one library loads must not help or hinder another."""
    done = subprocess.run(
        [sys.executable, "-Pc", _TRIAL, name], stdin=subprocess.DEVNULL, stdout=subprocess.PIPE
    )
    if (status := done.returncode) == 0 and done.stdout.endswith(b"}\n"):
        return Finding(**json.loads(done.stdout.splitlines()[-1]))
    ending = f"signal {-status}, {signal.strsignal(-status)}" if status < 0 else f"status {status}"
    return Finding(name, "failed", reason=f"the process that tried it ended with {ending}")


def _row(finding: Finding) -> str:
    verdict = {
        "hooked": "would be hooked",
        "absent": "is not installed",
        "skipped": "is skipped",
        "no_cuda": "does not use CUDA, so there is nothing to hook",
        "failed": "cannot be hooked",
    }[finding.status]
    details = [finding.reason, finding.shared_hook and f"its hook is {finding.shared_hook}"]
    first = " ".join(filter(None, (finding.name, finding.version, verdict)))
    return "\n".join([first, *(textwrap.indent(text, "    ") for text in details if text)])
