"""The allocators, the programs, and the rows that can be measured."""

from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path

OURS, DEFAULT, EXPANDABLE = "ebbpool", "default", "expandable"
OUT_OF_MEMORY = "out of memory"


@dataclass(frozen=True)
class Program:
    """One that is run as `FILE NAME -`."""

    name: str
    file: Path
    # Imported before it starts. The first is the library whose allocator it uses.
    imports: tuple[str, ...]

    @property
    def allocators(self) -> tuple[str, ...]:
        return (OURS, DEFAULT, EXPANDABLE) if self.imports[0] == "torch" else (OURS, DEFAULT)


_LLAMA = ("torch", "transformers.models.llama.modeling_llama")
_GIVEN = {
    "gpt2_train": ("torch", "transformers.models.gpt2.modeling_gpt2"),
    "resnet_train": ("torch", "torchvision"),
    "llama_generate": _LLAMA,
    "llama_lora": (*_LLAMA, "peft"),
    "cupy_analytics": ("cupy", "torch"),
    "cupy_streams": ("cupy", "torch"),
}


def rows(file: Path, patterns: list[str]) -> dict[str, Program]:
    """Return the program of each row, `MEASURE/PROGRAM`, that matches whole or by a part."""
    own = Path(__file__).with_name("programs.py")
    given = [Program(name, file, imports) for name, imports in _GIVEN.items()]
    timed = [*given, Program("small_batch_generate", own, _LLAMA)]
    streams = ("activation_offload", "three_stream_inference")
    programs = {
        "time": [*timed, *(Program(name, own, ("torch",)) for name in streams)],
        "results": timed,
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
