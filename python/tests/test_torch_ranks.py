"""Two NCCL ranks on one GPU give the same bytes on the pool as on PyTorch's own allocator."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from torch_process import need_gpu

PROGRAM = Path(__file__).with_name("gpu_programs") / "two_ranks.py"
# NCCL accepts one GPU twice if the ranks seem to be on different machines.
OVER_LOOPBACK = {
    "NCCL_SOCKET_IFNAME": "lo",
    "NCCL_IB_DISABLE": "1",
    "NCCL_RAS_ENABLE": "0",
    "CUDA_DEVICE_MAX_CONNECTIONS": "32",
}


def run_ranks(prefix, name, store):
    def run(rank):
        done = subprocess.run(
            [sys.executable, *prefix, PROGRAM, name, str(rank), store],
            env={**os.environ, **OVER_LOOPBACK, "NCCL_HOSTID": f"rank{rank}"},
            capture_output=True,
            text=True,
            timeout=120,
        )
        assert done.returncode == 0, done.stderr
        return done.stdout.split()[-2:]

    with ThreadPoolExecutor(2) as threads:
        return list(threads.map(run, (0, 1)))


@pytest.mark.parametrize(
    "name", ["ddp", "fsdp2", "late_receive", "registered_pools", "registration_hook"]
)
def test_two_ranks_give_the_same_results(tmp_path, name):
    need_gpu()
    own = run_ranks([], name, tmp_path / "own")
    ours = run_ranks(["-m", "ebbpool", "run"], name, tmp_path / "ours")
    assert [backend for backend, _ in own + ours] == ["native"] * 2 + ["ebbpool"] * 2
    assert [digest for _, digest in own] == [digest for _, digest in ours]
