"""Installing under PyTorch, and the ends of a process."""

from types import SimpleNamespace

import pytest

import ebbpool
from ebbpool._libraries.torch import install
from torch_process import need_gpu

TRAINING = """
    import hashlib, sys
    if sys.argv[1] == "ebbpool":
        import ebbpool
        ebbpool.install()
    import torch
    from torch import nn
    assert torch.cuda.get_allocator_backend() == sys.argv[1]
    torch.use_deterministic_algorithms(True)
    torch.manual_seed(0)
    layers = nn.Conv2d(3, 16, 3), nn.BatchNorm2d(16), nn.ReLU(), nn.Flatten(), nn.Linear(3136, 9)
    model = nn.Sequential(*layers).cuda()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.001, momentum=0.9)
    for batch in range(3, 9):
        optimizer.zero_grad()
        model(torch.randn(batch, 3, 16, 16, device="cuda")).square().mean().backward()
        optimizer.step()
    weights = nn.utils.parameters_to_vector(model.parameters()).detach().cpu()
    assert weights.isfinite().all()
    print(hashlib.sha256(weights.numpy()).hexdigest())
"""


def fake_torch(version="2.11.0+cu130", cuda="13.0", backend="native", started=False):
    return SimpleNamespace(
        __version__=version,
        version=SimpleNamespace(cuda=cuda),
        cuda=SimpleNamespace(get_allocator_backend=lambda: backend, is_initialized=lambda: started),
    )


def test_a_build_without_cuda_is_left_alone():
    install(fake_torch("2.3.0+cpu", cuda=None))


@pytest.mark.parametrize("version", ["2.1.1", "2.10.0+cu128", "2.110.0", "3.0.0"])
def test_another_release_is_refused(version):
    with pytest.raises(ebbpool.Error, match=r"pip install 'torch==2\.11\.\*'") as refusal:
        install(fake_torch(version))
    assert version in str(refusal.value)


def test_it_is_too_late_once_cuda_has_started():
    with pytest.raises(ebbpool.Error, match="top of the program"):
        install(fake_torch(started=True))


def test_an_allocator_that_the_program_has_chosen_stays():
    with pytest.raises(ebbpool.Error, match="change_current_allocator"):
        install(fake_torch(backend="pluggable"))


def test_a_second_install_is_not_too_late():
    install(fake_torch(backend="ebbpool", started=True))


def test_results_are_those_of_pytorchs_allocator_to_the_bit(python):
    need_gpu()
    variables = {"EBBPOOL_BACKEND": "cuda", "CUBLAS_WORKSPACE_CONFIG": ":4096:8"}
    assert python(TRAINING, "ebbpool", **variables) == python(TRAINING, "native", **variables)


def test_a_child_forked_after_the_import_uses_the_gpu_and_exits_with_live_memory(python):
    need_gpu()
    program = """
        import os, sys, warnings
        import torch, ebbpool
        ebbpool.install()
        warnings.simplefilter("ignore", DeprecationWarning)
        if child := os.fork():
            sys.exit(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
        x = torch.ones(1000, device="cuda")
        graph, side = torch.cuda.CUDAGraph(), torch.cuda.Stream()
        with torch.cuda.graph(graph):
            y = x + x
        graph.replay()
        x.record_stream(side)
        cycle = [x, y, graph]
        cycle.append(cycle)
        print(y.sum().item(), ebbpool.stats().live_bytes > 0)
    """
    assert python(program, EBBPOOL_BACKEND="cuda") == "2000.0 True\n"
