"""Builds the stand-in for the CUDA driver."""

import re
import subprocess
from pathlib import Path

CORE = Path(__file__).parents[2] / "crates/ebbpool"


def build(folder, *more_sources, more_calls=()):
    """Calls that no source defines say that they are not supported."""
    calls = set(re.findall(r"\bcu[A-Z]\w+", (CORE / "src/driver/cuda/api.rs").read_text()))
    calls.update(more_calls)
    rest = (f"__attribute__((weak)) int {call}(void) {{ return 801; }}\n" for call in calls)
    (folder / "rest.c").write_text("".join(rest))
    # As the real driver is linked.
    flags = ["-shared", "-fPIC", "-pthread", "-Wl,-Bsymbolic,-soname,libcuda.so.1"]
    sources = [CORE / "tests/process/libcuda.c", *more_sources, "rest.c"]
    subprocess.run(["cc", *flags, *sources, "-o", "libcuda.so.1.0"], cwd=folder, check=True)
    for name in ("libcuda.so", "libcuda.so.1"):
        (folder / name).symlink_to("libcuda.so.1.0")
    return folder
