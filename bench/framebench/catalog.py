"""The allocators, the programs, and the rows that can be measured."""

from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path

OURS, DEFAULT, EXPANDABLE = "ebbpool", "default", "expandable"
OUT_OF_MEMORY = "out of memory"


@dataclass(frozen=True)
class Program:
    """One that is run as `FILE NAME`."""

    name: str
    file: Path
    # Imported before it starts. The first is the library whose allocator it uses.
    imports: tuple[str, ...]

    @property
    def allocators(self) -> tuple[str, ...]:
        return (OURS, DEFAULT, EXPANDABLE) if self.imports[0] == "torch" else (OURS, DEFAULT)


_LLAMA = ("torch", "transformers.models.llama.modeling_llama")
_GPT2 = ("torch", "transformers.models.gpt2.modeling_gpt2")
_COMPARED = {
    "gpt2_train": _GPT2,
    "resnet_train": ("torch", "torchvision"),
    "llama_generate": _LLAMA,
    "llama_lora": (*_LLAMA, "peft"),
    "small_batch_generate": _LLAMA,
    "small_batch_train": _LLAMA,
    "cupy_analytics": ("cupy", "torch"),
    "cupy_streams": ("cupy", "torch"),
}
_MEASURED: dict[str, dict[str, tuple[str, ...]]] = {
    "time": {**_COMPARED, "activation_offload": ("torch",), "three_stream_inference": ("torch",)},
    "results": _COMPARED,
    "batch": {"gpt2_batch": _GPT2},
}
PROGRAMS = Path(__file__).with_name("programs.py")


def rows(file: Path, patterns: list[str]) -> dict[str, Program]:
    """Return the program of each row, `MEASURE/PROGRAM`, that matches whole or by a part."""
    programs = {
        measure: [Program(name, file, imports) for name, imports in listed.items()]
        for measure, listed in _MEASURED.items()
    }
    return {
        f"{measure}/{program.name}": program
        for measure, listed in programs.items()
        for program in listed
        if any(
            fnmatchcase(name, pattern)
            for name in (measure, program.name, f"{measure}/{program.name}")
            for pattern in patterns
        )
    }
