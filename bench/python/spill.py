#!/usr/bin/env python3
"""Times a PyTorch training run that needs 5% more than its limit, and prints a Markdown table.

Beside it are the same run with room, and on managed memory with room. Managed memory ignores a
limit, and would page only if the whole device were overfilled. So its row is the best it could do.
"""

import multiprocessing
import os
import statistics
import time
from concurrent.futures import ProcessPoolExecutor

from measure import table

STEPS, LAYERS, WIDTH, BATCH = 8, 16, 4096, 8192
MIB = 1 << 20


def train(variables: dict[str, str]) -> tuple[list[float], float, int, int]:
    """The losses, the seconds of a warm step, and the peaks of live and of spilled bytes."""
    os.environ.update(variables)
    import ebbpool

    ebbpool.install()
    import torch

    torch.manual_seed(0)
    torch.set_default_device("cuda")
    parts = [(torch.nn.Linear(WIDTH, WIDTH), torch.nn.GELU()) for _ in range(LAYERS)]
    model = torch.nn.Sequential(*(part for layer in parts for part in layer))
    optimizer, losses, times = torch.optim.Adam(model.parameters(), lr=1e-4, fused=True), [], []
    for _ in range(STEPS):
        start, x = time.perf_counter(), torch.randn(BATCH, WIDTH)
        loss = (model(x) - x).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
        times.append(time.perf_counter() - start)
    stats = ebbpool.stats()
    return losses, statistics.median(times[2:]), stats.peak_live_bytes, stats.peak_spilled_bytes


def run(**variables: str) -> tuple[list[float], float, int, int]:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(train, variables).result()


def main() -> None:
    expected, _, peak, _ = roomy = run()
    runs = {
        "with room": roomy,
        "5% short, with spill": run(EBBPOOL_LIMIT=str(int(peak / 1.05)), EBBPOOL_SPILL=str(peak)),
        "managed memory, with room": run(EBBPOOL_UPSTREAM="managed"),
    }
    rows = [
        {
            f"peak live {peak // MIB} MiB": name,
            "ms a step": round(1e3 * step),
            "peak spilled, MiB": spilled // MIB,
            "same losses": losses == expected,
        }
        for name, (losses, step, _, spilled) in runs.items()
    ]
    print(table(rows))


if __name__ == "__main__":
    main()
