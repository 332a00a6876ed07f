"""Builds the programs: ebbpool's with cargo, and the peers' with the C++ compiler."""

import hashlib
import json
import os
import shlex
import shutil
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .catalog import ROOT
from .commands import SetupError, output_of
from .libraries import Library

SOURCES = ROOT / "bench" / "cpp"
C_HEADERS = ROOT / "crates" / "ebbpool-c" / "include"


@dataclass(frozen=True)
class RustPrograms:
    """The `ebbpool` command, and the examples that export its operations and measure the rest."""

    ebbpool: Path
    export: Path
    measure: Path


def rust_programs(bin_dir: Path | None) -> RustPrograms:
    """Take the programs from `bin_dir`, or build them if it is None."""
    if bin_dir is not None:
        paths = [bin_dir.resolve() / name for name in ("ebbpool", "export", "measure")]
        for path in paths:
            if not (path.is_file() and os.access(path, os.X_OK)):
                raise SetupError(f"--bin-dir: {path} is missing or not executable")
        return RustPrograms(*paths)
    if shutil.which("cargo") is None:
        raise SetupError("found no cargo. Install Rust, or pass --bin-dir with built programs.")
    return RustPrograms(
        cargo_build("--workspace", "--bin", "ebbpool"),
        cargo_build("-p", "ebbpool-trace", "--example", "export"),
        cargo_build("-p", "ebbpool-cli", "--example", "measure"),
    )


def c_library(bin_dir: Path | None) -> Library:
    """Take libebbpool.so from `bin_dir`, or build it if that is None."""
    if bin_dir is None:
        files = [
            Path(name) for each in _cargo("-p", "ebbpool-c") for name in each.get("filenames", ())
        ]
        path = next(file for file in files if file.name == "libebbpool.so")
    elif not (path := bin_dir.resolve() / "libebbpool.so").is_file():
        raise SetupError(f"--bin-dir: {path} is missing")
    return Library("libebbpool", (C_HEADERS,), (path,))


def peer_programs(
    libraries: Mapping[str, Sequence[Library]], work: Path
) -> dict[str, Path | SetupError]:
    """Compile the programs side by side. One that fails maps to its error, and stops no other."""

    def attempt(program: str) -> Path | SetupError:
        try:
            return compile_program(SOURCES / f"{program}.cpp", libraries[program], work)
        except SetupError as error:
            return error

    if libraries and shutil.which(_compiler()[0]) is None:
        raise SetupError(f"found no {_compiler()[0]}. Install a C++20 compiler, or set CXX.")
    with ThreadPoolExecutor() as threads:
        return dict(zip(libraries, threads.map(attempt, libraries), strict=True))


def compile_program(source: Path, libraries: Sequence[Library], work: Path) -> Path:
    """Compile `source`, unless its text, headers, flags, compiler and libraries are unchanged."""
    command = [*_compiler(), "-std=c++20", "-O2", "-DNDEBUG", "-pthread", str(source)]
    command += flags_for(libraries)
    digest = hashlib.sha256(repr((command, libraries)).encode())
    digest.update(output_of([*_compiler(), "--version"]).encode())
    for file in (source, *sorted(source.parent.glob("*.hpp")), *sorted(C_HEADERS.iterdir())):
        digest.update(file.read_bytes())
    program = work / f"{source.stem}-{digest.hexdigest()[:16]}"
    if not program.exists():
        work.mkdir(parents=True, exist_ok=True)
        unfinished = program.with_suffix(f".{os.getpid()}")
        output_of([*command, "-o", unfinished])
        unfinished.replace(program)
    return program


def _compiler() -> list[str]:
    return shlex.split(os.environ.get("CXX") or "g++")


def flags_for(libraries: Sequence[Library]) -> list[str]:
    """Return the compiler's flags for a program that uses `libraries`."""
    # librmm cannot find its logger by itself, so the program must load it, used or not. The search
    # path is an RPATH, so that LD_LIBRARY_PATH cannot put another version in a library's place.
    flags = ["-Wl,--no-as-needed,--disable-new-dtags,--allow-shlib-undefined"]
    for library in libraries:
        flags += [f"-I{folder}" for folder in library.includes]
        for file in library.shared_objects:
            flags += [str(file), f"-Wl,-rpath,{file.parent}"]
    return flags


def cargo_build(*target: str) -> Path:
    return Path([each["executable"] for each in _cargo(*target) if each.get("executable")][-1])


def _cargo(*target: str) -> list[dict[str, Any]]:
    cargo = ["cargo", "build", "--release", "--message-format=json-render-diagnostics"]
    return [json.loads(line) for line in output_of([*cargo, *target], cwd=ROOT).splitlines()]
