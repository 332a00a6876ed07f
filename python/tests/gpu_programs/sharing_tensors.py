"""The cases of test_torch_sharing.py. ALLOCATOR names the allocator of every process."""

import os
import pickle
import random
import resource
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

ON_POOL = os.environ["ALLOCATOR"] == "ebbpool"
if ON_POOL:
    import ebbpool

    ebbpool.install()

import torch  # noqa: E402
import torch.multiprocessing as mp  # noqa: E402
from torch.multiprocessing.reductions import reduce_tensor  # noqa: E402

MIB = 1 << 20
SPAWN = mp.get_context("spawn")
# What the second process has been sent.
kept = []


def filled(size, value):
    return torch.full((size,), value, dtype=torch.uint8, device="cuda")


def ends(tensors):
    return [(tensor[0].item(), tensor[-1].item()) for tensor in tensors]


def open_files():
    return len(list(Path("/proc/self/fd").iterdir()))


def churn():
    """Overwrites the free memory, and releases it."""
    junk = [filled(mib * MIB, 255) for mib in (1, 3, 64, 130)]
    del junk
    torch.cuda.empty_cache()


def collected():
    torch.cuda.ipc_collect()
    return torch.cuda.memory_allocated()


# What the second process can be asked to do.


def keep(*tensors):
    kept.extend(tensors)


def rebuild(function, arguments):
    kept.append(function(*arguments))


def read():
    return ends(kept)


def write(value):
    for tensor in kept:
        tensor.fill_(value)
    torch.cuda.synchronize()


def drop():
    kept.clear()


def swap(*tensors):
    kept[:] = tensors
    return ends(kept), open_files()


def double(model):
    for parameter in model.parameters():
        parameter.data.mul_(2)
    torch.cuda.synchronize()


def obey(orders, answers):
    assert torch.cuda.get_allocator_backend() == os.environ["ALLOCATOR"]
    while order := orders.get():
        answer = order[0](*order[1:])
        del order
        answers.put(answer)
    kept.clear()


@contextmanager
def second_process():
    orders, answers = SPAWN.Queue(), SPAWN.Queue()
    process = SPAWN.Process(target=obey, args=(orders, answers), daemon=True)
    process.start()

    def ask(*order):
        orders.put(order)
        return answers.get(timeout=120)

    ask.process = process
    yield ask
    orders.put(None)
    process.join()


# The cases.


def queues_share_tensors_and_views():
    with second_process() as ask:
        before, small, after = (filled(1000, value) for value in (1, 2, 3))
        large = filled(100 * MIB, 4)
        ask(keep, small, large[1:-1], large[5:9])
        assert ask(read) == [(2, 2), (4, 4), (4, 4)]
        ask(write, 9)
        assert ends([before, small, after]) == [(1, 1), (9, 9), (3, 3)]
        assert ends([large, large[1:-1]]) == [(4, 4), (9, 9)]


def a_worker_changes_a_shared_model():
    model = torch.nn.Linear(64, 8).cuda().share_memory()
    expected = model.weight.detach().cpu() * 2
    worker = SPAWN.Process(target=double, args=(model,))
    worker.start()
    worker.join()
    assert worker.exitcode == 0 and model.weight.is_shared()
    assert torch.equal(model.weight.detach().cpu(), expected)


def reduce_tensor_keeps_memory_until_it_is_collected():
    with second_process() as ask:
        message = reduce_tensor(filled(64 * MIB, 7))
        churn()
        ask(rebuild, *message)
        churn()
        assert (collected(), ask(read)) == (64 * MIB, [(7, 7)])
        ask(drop)
        assert collected() == 0
        torch.cuda.empty_cache()
        assert torch.cuda.memory_reserved() == 0


def the_receiver_waits_for_the_senders_work():
    with second_process() as ask:
        ask(swap, filled(1, 0))
        for stream in (torch.cuda.default_stream(), torch.cuda.Stream()):
            with torch.cuda.stream(stream):
                tensor = filled(MIB, 1)
                torch.cuda._sleep(2_000_000_000)
                tensor.fill_(2)
                ask(rebuild, *reduce_tensor(tensor))
            assert ask(read)[-1] == (2, 2)


def a_large_model_needs_few_descriptors():
    resource.setrlimit(resource.RLIMIT_NOFILE, (1024, 1024))
    with second_process() as ask:
        ask(swap, filled(1, 0))
        model = [filled((10 << 30) // 300, index % 256) for index in range(300)]
        torch.cuda.synchronize()
        began = time.perf_counter()
        ask(keep, *model)
        print(f"10 GiB in 300 tensors: {time.perf_counter() - began:.3f} s")
        assert ask(read)[1:] == ends(model)


def a_trainer_sends_its_weights_at_every_step():
    dice, files = random.Random(0), []
    state = [filled(256 * MIB, 0) for _ in range(16)]
    with second_process() as ask:
        for step in range(200):
            activations = [filled(dice.randrange(32 * MIB, 256 * MIB), 255) for _ in range(8)]
            del activations
            state[0].fill_(step)
            weights = [filled(dice.randrange(16 * MIB, 256 * MIB), step) for _ in range(4)]
            seen, theirs = ask(swap, state[0], *weights)
            del weights
            assert seen == [(step, step)] * 5
            files.append((open_files(), theirs))
    held, live = torch.cuda.max_memory_reserved(), torch.cuda.max_memory_allocated()
    print(f"held {held / live:.3f} x peak live; descriptors {files[10]}, then {files[-1]}")
    if ON_POOL:
        assert held <= 1.1 * live
        for counts in zip(*files, strict=True):
            assert max(counts[100:]) <= max(counts[:100])


def memory_comes_back_from_a_killed_receiver():
    with second_process() as ask:
        ask(rebuild, *reduce_tensor(filled(64 * MIB, 7)))
        assert collected() == 64 * MIB
        ask.process.kill()
        ask.process.join()
        assert collected() == 0


def make():
    return filled(64 * MIB, 7)


def a_tensor_outlives_its_sender():
    with second_process() as ask:
        tensor = ask(make)
    churn()
    assert ends([tensor]) == [(7, 7)]


def a_handle_opens_until_its_tensor_is_gone():
    tensor = filled(MIB, 7)
    function, arguments = reduce_tensor(tensor)
    for _ in range(3):
        assert ends([function(*arguments)]) == [(7, 7)]
        assert collected() == MIB
    del tensor
    assert collected() == 0
    try:
        function(*arguments)
    except RuntimeError as error:
        assert "stale" in str(error)
    else:
        raise AssertionError("a stale handle was opened")


def a_receiver_off_the_pool_is_told_what_to_do():
    done = subprocess.run(
        [sys.executable, "-c", "import pickle, sys; pickle.load(sys.stdin.buffer)"],
        input=pickle.dumps(reduce_tensor(filled(MIB, 7))),
        capture_output=True,
    )
    assert done.returncode == 1 and b"EBBPOOL_LEGACY_IPC=1" in done.stderr, done.stderr


if __name__ == "__main__":
    globals()[sys.argv[1]]()
