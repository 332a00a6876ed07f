"""Runs each test of PyTorch in a process of its own, as an allocator is installed for good."""

import functools
import importlib
import importlib.util
import os
import subprocess
import sys

import pytest

import ebbpool
from needs import missing

MIB = 1 << 20
_INSIDE = "EBBPOOL_TEST_INSIDE"
_NATIVE = "EBBPOOL_TEST_NATIVE"


@functools.cache
def _lack():
    if importlib.util.find_spec("torch") is None:
        return "torch is not installed"
    return None if ebbpool.Pool(backend="auto").backend == "cuda" else "there is no GPU"


def need_gpu():
    if reason := _lack():
        missing(reason)


def on_ebbpool(late=False, **variables):
    """The test takes `torch`, on ebbpool, in a process that has these variables.

    With `late`, the driver is loaded before the package, as it is by an earlier `import torch`.
    """
    if late:
        variables["LD_PRELOAD"] = "libcuda.so.1"

    def decorate(body):
        def test():
            if _INSIDE in os.environ:
                ebbpool.install()
                torch = importlib.import_module("torch")
                assert torch.cuda.get_allocator_backend() == "ebbpool"
                body(torch)
                torch.cuda.synchronize()
            else:
                need_gpu()
                _run(f"{body.__code__.co_filename}::{body.__name__}", variables)

        return test

    return decorate


def on_both(**variables):
    """As `on_ebbpool`, after a run on PyTorch's own allocator, which shows the test to be fair."""

    def decorate(body):
        on_ours = on_ebbpool(**variables)(body)

        def test():
            if _NATIVE in os.environ:
                torch = importlib.import_module("torch")
                assert torch.cuda.get_allocator_backend() == "native"
                return body(torch)
            if _INSIDE not in os.environ:
                need_gpu()
                _run(f"{body.__code__.co_filename}::{body.__name__}", {_NATIVE: "1", **variables})
            return on_ours()

        return test

    return decorate


def _run(test, variables):
    options = ["-qs", "--tb=short", "-p", "no:cacheprovider", "-o", "faulthandler_timeout=60"]
    done = subprocess.run(
        [sys.executable, "-m", "pytest", *options, test],
        env={**os.environ, _INSIDE: "1", "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", **variables},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=600,
    )
    # A deleter cannot throw, and writes its failure instead.
    if done.returncode != 0 or any(
        line.startswith("warning: ") for line in done.stdout.split("\n")
    ):
        pytest.fail(f"status {done.returncode}\n{done.stdout}", pytrace=False)
    if "1 skipped" in done.stdout:
        pytest.skip("the machine lacks what this test needs")


def empty(torch, mib):
    return torch.empty(int(mib * MIB), dtype=torch.uint8, device="cuda")


def filled(torch, mib, value=0):
    return torch.full((mib * MIB,), value, dtype=torch.uint8, device="cuda")


def churn(torch):
    """Overwrites the pool's free memory, and unmaps it."""
    junk = [filled(torch, mib, 0xFF) for mib in (1, 1, 3, 17, 64, 130) * 2]
    junk += [torch.full((size,), float("nan"), device="cuda") for size in range(1, 9000, 97)]
    del junk
    torch.cuda.empty_cache()


def network(torch):
    """The same weights at each call."""
    torch.manual_seed(0)
    nn = torch.nn
    return nn.Sequential(nn.Linear(64, 256), nn.Tanh(), nn.Linear(256, 8)).cuda()
