"""Installing under PyTorch, and the ends of a process."""

import ctypes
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

PIECE = """
const char *backend = "native";
extern "C" const char *ebbpool_torch_install() { backend = "ebbpool"; return nullptr; }
"""


def fake_torch(version="2.11.0+cu130", cuda="13.0", backend="native", started=False):
    return SimpleNamespace(
        __version__=version,
        version=SimpleNamespace(cuda=cuda, git_version="0"),
        cuda=SimpleNamespace(get_allocator_backend=lambda: backend, is_initialized=lambda: started),
    )


@pytest.fixture
def hook(tmp_path, monkeypatch):
    """Installs under a fake PyTorch, with a few lines of C++ in place of the allocator."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr("ebbpool._libraries.torch._SOURCE", tmp_path / "piece.cpp")
    monkeypatch.setattr("ebbpool._libraries.torch._flags", lambda _: [])

    def backend():
        for piece in tmp_path.glob("ebbpool/*.so"):
            return ctypes.c_char_p.in_dll(ctypes.CDLL(str(piece)), "backend").value.decode()
        return "native"

    def run(version, source=PIECE):
        (tmp_path / "piece.cpp").write_text(source)
        torch = fake_torch(version)
        torch.cuda.get_allocator_backend = backend
        torch.cuda.change_current_allocator = lambda _: None
        torch.cuda.memory = SimpleNamespace(change_current_allocator=lambda _: None)
        torch.cuda.ipc_collect, torch.storage = lambda: None, SimpleNamespace()
        torch.UntypedStorage = SimpleNamespace(_share_cuda_=lambda _: "PyTorch's")
        install(torch)
        return torch

    return run


def test_a_build_without_cuda_is_left_alone():
    install(fake_torch("2.3.0+cpu", cuda=None))


@pytest.mark.parametrize("version", ["1.13.1", "2.1.1", "2.8.0+cu128"])
def test_an_older_release_is_refused(version):
    with pytest.raises(ebbpool.Error, match=r"too old: upgrade it to 2\.9 or later") as refusal:
        install(fake_torch(version))
    assert version in str(refusal.value)


@pytest.mark.parametrize("version", ["2.9.0", "2.10.0+cu128", "2.16.3"])
def test_a_tested_release_is_hooked_in_silence(hook, capsys, version):
    assert hook(version).cuda.get_allocator_backend() == "ebbpool"
    assert capsys.readouterr().err == ""


def test_another_allocator_is_told_of(hook, capsys):
    cuda = hook("2.11.0").cuda
    for owner in (cuda, cuda.memory):
        owner.change_current_allocator(object())
        assert "gives PyTorch another allocator" in capsys.readouterr().err


@pytest.mark.parametrize("version", ["2.17.0.dev20270101+cu132", "2.110.0", "3.0.0"])
def test_a_newer_release_is_hooked_and_called_untested_once(hook, capsys, version):
    torch = hook(version)
    install(torch)
    assert torch.cuda.get_allocator_backend() == "ebbpool"
    [line] = capsys.readouterr().err.splitlines()
    assert f"PyTorch {version} is untested" in line


def test_a_newer_release_that_does_not_build_is_refused_with_what_to_do(hook, capsys):
    with pytest.raises(ebbpool.Error, match=r"pip install 'torch==2\.16\.\*'") as refusal:
        hook("2.17.0", "#error the interface has changed")
    assert "the interface has changed" in str(refusal.value)
    assert capsys.readouterr().err == ""


def test_an_allocator_that_did_not_take_is_an_error(hook):
    with pytest.raises(ebbpool.Error, match="still says that it uses 'native'"):
        hook("2.16.0", PIECE.replace('ebbpool";', 'native";'))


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


@pytest.mark.parametrize("backend", ["native", "cudaMallocAsync"])
def test_a_program_with_allocator_options_runs_on_the_pool(python, backend):
    need_gpu()
    program = """
        import ebbpool
        ebbpool.install()
        import torch
        x = torch.ones(1024, pin_memory=True).cuda()
        print(torch.cuda.get_allocator_backend(), ebbpool.stats().live_bytes, x.sum().item())
    """
    variables = {"EBBPOOL_BACKEND": "cuda", "PYTORCH_ALLOC_CONF": f"backend:{backend}"}
    assert python(program, **variables) == "ebbpool 4096 1024.0\n"
