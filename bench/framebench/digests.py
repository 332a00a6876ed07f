"""Hashes of what a program computes, taken from outside it.

Each array is summed on the device, in integers that wrap, with an odd weight for each position.
So any one changed word changes the sum, and no stream is synchronized until the end.
"""

import functools
import hashlib
import os
import sys
from collections import defaultdict
from collections.abc import Callable
from typing import Any

# For determinism: cuBLAS needs a fixed workspace, and CUB's scans add in any order.
VARIABLES = {"CUBLAS_WORKSPACE_CONFIG": ":4096:8", "CUPY_ACCELERATORS": ""}

_WORDS_AT_ONCE = 1 << 24
# Without CUB, CuPy gives each sum to one thread block, so a long one is taken in rows.
_ROW = 1 << 12


class Digests:
    """Makes `library` deterministic, and watches its results from now on."""

    def __init__(self, library: str) -> None:
        if any(os.environ.get(name) != value for name, value in VARIABLES.items()):
            raise RuntimeError(f"deterministic results need the variables {VARIABLES}")
        self._library = sys.modules[library]
        self._sums: defaultdict[str, list[Any]] = defaultdict(list)
        if library == "torch":
            self._watch_torch()
        else:
            self._watch_cupy()

    def read(self) -> dict[str, str]:
        """Return a hash for each kind of result. The device must be idle."""
        return {
            kind: hashlib.sha256(str([int(one) for one in sums]).encode()).hexdigest()[:16]
            for kind, sums in self._sums.items()
        }

    def _note(self, kind: str, array: Any) -> None:
        library = self._library
        words = array.ravel().view(library.int16)
        place = {"device": array.device} if library.__name__ == "torch" else {}
        for start in range(0, len(words), _WORDS_AT_ONCE):
            part = words[start : start + _WORDS_AT_ONCE]
            weights = library.arange(1, 2 * len(part), 2, dtype=library.int64, **place)
            products, whole = weights * part, len(part) - len(part) % _ROW
            rows = products[:whole].reshape(whole // _ROW, _ROW).sum(1)
            self._sums[kind].append(rows.sum() + products[whole:].sum())

    def _watch_torch(self) -> None:
        from torch.optim.optimizer import register_optimizer_step_post_hook

        def after_step(optimizer: Any, *_: object) -> None:
            for parameter in (one for group in optimizer.param_groups for one in group["params"]):
                self._note("parameters", parameter.detach())
                if parameter.grad is not None:
                    self._note("gradients", parameter.grad)

        self._library.use_deterministic_algorithms(True)
        register_optimizer_step_post_hook(after_step)
        if "transformers" in sys.modules:
            self._watch_generation()

    def _watch_generation(self) -> None:
        from transformers import GenerationMixin

        plain = self._noting("tokens", GenerationMixin.generate)

        def generate(model: Any, *arguments: object, **keywords: object) -> object:
            with model.register_forward_hook(lambda _, __, out: self._note("logits", out.logits)):
                return plain(model, *arguments, **keywords)

        GenerationMixin.generate = generate

    def _watch_cupy(self) -> None:
        self._library.random.seed(1)
        for name in ("argsort", "bincount", "cumsum"):
            setattr(self._library, name, self._noting(name, getattr(self._library, name)))

    def _noting(self, kind: str, function: Callable[..., object]) -> Callable[..., object]:
        @functools.wraps(function)
        def noting(*arguments: object, **keywords: object) -> object:
            result = function(*arguments, **keywords)
            self._note(kind, result)
            return result

        return noting
