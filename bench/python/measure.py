#!/usr/bin/env python3
"""Measures the installed ebbpool package, and prints Markdown tables.

Each part runs in a process of its own, so one's heap and failures do not reach another.
"""

import argparse
import importlib
import json
import multiprocessing
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

PARTS = {
    "allocation": "Allocate and release, in nanoseconds: the median of interleaved rounds",
    "hooks": "The same under PyTorch and CuPy, on the pool and on their own allocators",
    "factorization": "cuSOLVER's geqrf in a loop, with its arrays in a reference cycle",
    "garbage": "Cyclic garbage of 20 times the limit, beside a million live objects",
}


def rows_of(part: str) -> list[dict[str, Any]]:
    rows: list[dict[str, Any]] = importlib.import_module(part).measure()
    return rows


def table(rows: list[dict[str, Any]]) -> str:
    columns = list(dict.fromkeys(column for row in rows for column in row))
    cells = [[str(row.get(column, "")) for column in columns] for row in rows]
    lines = [columns, ["---"] * len(columns), *cells]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=PARTS, action="append", help="run only this part")
    parser.add_argument("--json", type=Path, metavar="FILE", help="write the figures here too")
    arguments = parser.parse_args()
    results: dict[str, list[dict[str, Any]]] = {}
    for part in arguments.only or PARTS:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            try:
                results[part] = process.submit(rows_of, part).result()
            except Exception as error:
                print(error.__cause__ or "", file=sys.stderr)
                results[part] = [{"error": repr(error)}]
        print(f"### {PARTS[part]}\n\n{table(results[part])}\n", flush=True)
        if arguments.json:
            arguments.json.write_text(json.dumps(results, indent=2) + "\n")
    return int(any("error" in row for rows in results.values() for row in rows))


if __name__ == "__main__":
    sys.exit(main())
