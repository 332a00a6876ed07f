"""PyTorch's tensors in other processes. What PyTorch's own allocator can do runs on that too."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from torch_process import need_gpu

PROGRAM = Path(__file__).with_name("gpu_programs") / "sharing_tensors.py"


def run(case, allocator="ebbpool", **variables):
    need_gpu()
    done = subprocess.run(
        [sys.executable, PROGRAM, case],
        env={**os.environ, "ALLOCATOR": allocator, **variables},
        capture_output=True,
        text=True,
        timeout=600,
    )
    print(done.stdout)
    # A deleter cannot throw, and writes its failure instead.
    assert done.returncode == 0 and "warning: " not in done.stderr, done.stderr


@pytest.mark.parametrize("allocator", ["native", "ebbpool"])
@pytest.mark.parametrize(
    "case",
    [
        "queues_share_tensors_and_views",
        "a_worker_changes_a_shared_model",
        "reduce_tensor_keeps_memory_until_it_is_collected",
        "the_receiver_waits_for_the_senders_work",
        "a_large_model_needs_few_descriptors",
        "a_trainer_sends_its_weights_at_every_step",
    ],
)
def test_on_either_allocator(case, allocator):
    run(case, allocator)


@pytest.mark.parametrize(
    "case",
    [
        "memory_comes_back_from_a_killed_receiver",
        "a_tensor_outlives_its_sender",
        "a_handle_opens_until_its_tensor_is_gone",
        "a_receiver_off_the_pool_is_told_what_to_do",
    ],
)
def test_on_the_pool(case):
    run(case)


def test_legacy_handles_still_go_through_a_queue():
    run("queues_share_tensors_and_views", EBBPOOL_LEGACY_IPC="1")
