"""`ebbpool check`, on a copy of the package in a Python of its own."""

import json
import os
import shutil
import subprocess
import tempfile
import venv
from pathlib import Path

import pytest

import ebbpool

# A PyTorch whose allocator is a few lines of C++.
TORCH = """
import ctypes
from pathlib import Path
from types import SimpleNamespace as Names
from ebbpool import _native_cache
from ebbpool._libraries import torch as hook

print("noise")
hook._SOURCE = Path(__file__).with_name("hook.cpp")
hook._flags = lambda _: [f"-isystem{path}" for path in hook.cuda_includes()]

def _backend():
    for file in _native_cache.loaded.values():
        return ctypes.c_char_p.in_dll(ctypes.CDLL(str(file)), "backend").value.decode()

__version__, version = "2.11.0", Names(cuda="13.0", git_version="0")
cuda = Names(get_allocator_backend=_backend, is_initialized=bool, change_current_allocator=id)
cuda.memory, cuda.ipc_collect = cuda, id
storage, UntypedStorage = Names(), Names(_share_cuda_=id)
"""
HOOK = """
#include <crt/host_defines.h>
const char *backend = "native";
extern "C" const char *ebbpool_torch_install() { backend = "ebbpool"; return nullptr; }
"""
SHOW = "import torch; print(torch.cuda.get_allocator_backend())"
OWNER, USER = 12345, 23456


class Image:
    def __init__(self, root):
        self.root = root
        venv.create(root / "python", symlinks=True)
        self.site = next(root.glob("python/lib/*/site-packages"))
        self.hooks = self.site / "ebbpool.hooks"
        shutil.copytree(Path(ebbpool.__file__).parent, self.site / "ebbpool")
        (self.site / "torch.py").write_text(TORCH)
        (self.site / "hook.cpp").write_text(HOOK)
        (root / "cuda/include/crt").mkdir(parents=True)
        (root / "cuda/include/crt/host_defines.h").touch()

    def python(self, *arguments, **variables):
        variables = {"HOME": str(self.root / "nowhere"), **variables}
        command = [self.root / "python/bin/python", *arguments]
        return subprocess.run(
            command, env=variables, cwd=self.root, capture_output=True, text=True, umask=0o077
        )

    def check(self, *options, **variables):
        """With a compiler and CUDA's headers. It gives the exit status and the findings."""
        tools = {"PATH": os.environ["PATH"], "CUDA_HOME": str(self.root / "cuda"), "CXX": "c++"}
        variables = {**tools, "HOME": str(self.root / "builder"), **variables}
        done = self.python("-m", "ebbpool", "check", "--json", *options, **variables)
        return done.returncode, {row["name"]: row for row in json.loads(done.stdout)["libraries"]}

    def run(self, user=None):
        """With neither, nor the cache. The interpreter may be where only root can start it."""
        become = f"import os; os.setgroups([]); os.setgid({user}); os.setuid({user}); "
        start = "import ctypes, ebbpool._libraries.torch; " + (become if user else "")
        command = ["run", "--limit", "1GiB", self.root / "python/bin/python", "-c", start + SHOW]
        return self.python("-m", "ebbpool", *command, PATH="/nowhere")

    def is_hooked(self, user=None):
        done = self.run(user)
        assert done.returncode == 0 or "ebbpool check" in done.stderr, done.stderr
        return done.stdout.endswith("ebbpool\n")


@pytest.fixture
def image():
    # Not `tmp_path`, which no other user can enter.
    with tempfile.TemporaryDirectory() as root:
        Path(root).chmod(0o755)
        yield Image(Path(root))


@pytest.fixture
def root():
    if os.geteuid() != 0:
        pytest.skip("only root can act as other users")


def test_a_hook_that_it_built_runs_with_no_compiler_no_headers_and_no_cache(image):
    assert not image.is_hooked()
    status, found = image.check()
    [hook] = image.hooks.iterdir()
    expected = {"status": "hooked", "version": "2.11.0", "reason": None, "shared_hook": str(hook)}
    assert (status, found.pop("torch")) == (0, {"name": "torch", **expected})
    assert {name: row["status"] for name, row in found.items()} == dict.fromkeys(
        ["cupy", "numba", "rmm", "cuda.core"], "absent"
    )
    assert image.is_hooked()
    table = image.python("-m", "ebbpool", "check", PATH="/nowhere")
    assert table.returncode == 0 and "noise" not in table.stdout
    assert f"torch 2.11.0 would be hooked\n    its hook is {hook}\ncupy is not" in table.stdout


def test_a_hook_is_not_used_once_it_is_damaged_or_its_library_has_changed(image):
    image.check()
    [hook] = image.hooks.iterdir()
    hook.write_bytes(hook.read_bytes()[:-1])
    assert not image.is_hooked()
    assert image.check()[0] == 0 and image.is_hooked()
    (image.site / "torch.py").write_text(TORCH.replace("2.11.0", "2.12.10"))
    assert not image.is_hooked()


def test_another_user_trusts_a_hook_that_is_as_safe_as_the_package(image, root):
    image.check()
    [hook], code = image.hooks.iterdir(), image.site / "ebbpool/_native_cache.py"
    assert image.is_hooked(USER)
    for code_owner, code_mode, owner, mode, is_trusted in [
        ((0, 0), 0o644, (OWNER, 0), 0o644, False),
        ((OWNER, 0), 0o644, (OWNER, 0), 0o644, True),
        ((OWNER, 0), 0o644, (0, 0), 0o644, True),
        ((0, 0), 0o644, (0, 0), 0o646, False),
        ((0, 0), 0o644, (0, 0), 0o664, False),
        ((0, 0), 0o664, (0, 0), 0o664, True),
        ((0, 0), 0o664, (0, OWNER), 0o664, False),
    ]:
        for file, ids, bits in ((code, code_owner, code_mode), (hook, owner, mode)):
            os.chown(file, *ids)
            file.chmod(bits)
        assert image.is_hooked(USER) == is_trusted, (code_owner, code_mode, owner, mode)


def test_it_says_when_only_this_user_gets_the_hook(image):
    image.hooks.touch()
    status, found = image.check()
    assert (status, found["torch"]["status"], found["torch"]["shared_hook"]) == (0, "hooked", None)
    assert "other users will have to compile" in found["torch"]["reason"]
    assert len(list(image.root.glob("builder/.cache/ebbpool/*.so"))) == 1


@pytest.mark.parametrize(
    ("file", "text", "reason"),
    [
        ("torch.py", TORCH.replace("2.11.0", "2.1.0"), "PyTorch 2.1.0 is too old"),
        ("torch.py", "import torch_needs_this", "cannot be imported: ModuleNotFoundError"),
        ("torch.py", "import os; os.kill(os.getpid(), 9)", "ended with signal 9"),
        ("torch.py", "raise SystemExit", "ended with status 0"),
        ("hook.cpp", "#error a bad hook", "#error a bad hook"),
        ("hook.cpp", HOOK.replace("nullptr", '"it refuses"'), "it refuses"),
    ],
    ids=["old", "broken", "crash", "exit", "no build", "no load"],
)
def test_a_failure_has_its_reason_and_status_3_and_hides_no_other(image, file, text, reason):
    (image.site / file).write_text(text)
    shutil.copy(Path(__file__).with_name("standins") / "cupy.py", image.site)
    status, found = image.check()
    assert (status, found["torch"]["status"], found["cupy"]["status"]) == (3, "failed", "hooked")
    assert reason in found["torch"]["reason"] and not image.hooks.exists()


def test_a_library_that_is_skipped_or_has_no_cuda_is_no_failure(image):
    (image.site / "torch.py").write_text(TORCH.replace('"13.0"', "None"))
    (image.site / "numba").mkdir()
    for name in ("cupy", "rmm"):
        (image.site / f"{name}.py").write_text("1 / 0")
    status, found = image.check("--skip", "cupy", EBBPOOL_SKIP="rmm")
    statuses = [row["status"] for row in found.values()]
    assert (status, statuses) == (0, ["no_cuda", "skipped", "absent", "skipped", "absent"])
    done = image.python("-m", "ebbpool", "check", "--skip", "jax")
    assert done.returncode == 2 and "cannot skip 'jax'" in done.stderr
