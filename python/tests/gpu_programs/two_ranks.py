"""One of two NCCL ranks. It does not import ebbpool. Usage: two_ranks.py NAME RANK STORE"""

import hashlib
import os
import sys
from datetime import timedelta
from pathlib import Path

import torch
from torch import distributed, nn

sys.path.append(str(Path(__file__).parents[1]))
from mapped_allocator import MappedAllocator

MIB = 1 << 20
NAME, RANK = sys.argv[1], int(sys.argv[2])


def blocks():
    torch.manual_seed(0)
    return nn.Sequential(
        *(nn.Sequential(nn.Linear(1024, 1024), nn.Tanh()) for _ in range(6))
    ).cuda()


def train(model):
    optimizer = torch.optim.Adam(model.parameters(), 1e-3)
    torch.manual_seed(1 + RANK)
    for step in range(12):
        model(torch.randn(512 * (1 + step % 5), 1024, device="cuda")).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        if step % 4 == 3:
            torch.cuda.empty_cache()
    return list(model.parameters())


def ddp():
    return train(nn.parallel.DistributedDataParallel(blocks(), bucket_cap_mb=4))


def fsdp2():
    from torch.distributed.fsdp import fully_shard

    model = blocks()
    for part in (*model, model):
        fully_shard(part)
    return [weight.to_local() for weight in train(model)]


def late_receive():
    """The receive is posted only once the sender has allocated and used more memory."""

    def filled(value):
        return torch.full((256 * MIB,), value, dtype=torch.uint8, device="cuda")

    # Connecting the ranks, and loading a kernel, wait for the device.
    first = filled(0)
    first.max().item()
    (distributed.send if RANK == 0 else distributed.recv)(first[:MIB], 1 - RANK)
    torch.cuda.synchronize()
    del first
    if RANK == 1:
        store.wait(["allocated"])
        received = filled(0)
        distributed.recv(received, 0)
        return [received.min(), received.max()]
    message = filled(1)
    sending = distributed.isend(message, 1)
    # This stream cannot go on until the send is over, whether or not PyTorch records NCCL's own.
    follower = torch.cuda.Stream()
    with torch.cuda.stream(follower):
        sending.wait()
    message.record_stream(follower)
    del message, sending
    seen = []
    for value, stream in enumerate([torch.cuda.current_stream(), torch.cuda.Stream()] * 4):
        with torch.cuda.stream(stream):
            seen.append(filled(2 + value).max().cpu())
    store.set("allocated", "")
    torch.cuda.synchronize()
    return seen


def registered_pools():
    """Collectives in registered pools and outside them, whose memory goes and comes meanwhile."""
    distributed.all_reduce(torch.ones(1, device="cuda"))
    backend = distributed.group.WORLD._get_backend(torch.device("cuda"))
    # NCCL has an allocator of its own only where the GPU can multicast.
    has_one = backend.supports_tensor_alloc(torch.device("cuda", 0))
    results = []
    for allocator in (backend.mem_allocator if has_one else MappedAllocator(torch).allocator, None):
        pool = torch.cuda.MemPool(allocator)
        backend.register_mem_pool(pool)
        for step in range(1, 4):
            with torch.cuda.use_mem_pool(pool):
                inside = torch.full((step * 4 * MIB,), float(RANK + step), device="cuda")
            for tensor in (inside, inside * 2):
                distributed.all_reduce(tensor)
                results.append(tensor.aminmax().min + tensor.aminmax().max)
            del inside, tensor
            torch.cuda.empty_cache()
        backend.deregister_mem_pool(pool)
    return results


def registration_hook():
    return ddp()


if NAME == "registration_hook":
    os.environ["TORCH_NCCL_USE_TENSOR_REGISTER_ALLOCATOR_HOOK"] = "1"
store = distributed.FileStore(sys.argv[3], 2)
store.set_timeout(timedelta(seconds=60))
distributed.init_process_group("nccl", store=store, rank=RANK, world_size=2)
results = b"".join(each.detach().cpu().numpy().tobytes() for each in globals()[NAME]())
print(torch.cuda.get_allocator_backend(), hashlib.sha256(results).hexdigest())
distributed.destroy_process_group()
