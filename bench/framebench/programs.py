"""The harness's own programs. Usage: programs.py NAME -"""

import sys

import torch

PIECES = 60


def _piece() -> int:
    """Return the bytes of 1% of the device."""
    return int(torch.cuda.mem_get_info()[1]) // 100


def small_batch_generate() -> None:
    """Generate for one sequence with a narrow model, whose kernels are shorter than a launch."""
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(0)
    shape = LlamaConfig(
        hidden_size=512, intermediate_size=1536, num_hidden_layers=8, num_attention_heads=8
    )
    with torch.device("cuda"):
        model = LlamaForCausalLM(shape).half().eval()
        prompt = torch.randint(1, shape.vocab_size, (1, 16))
    model.generate(prompt, min_new_tokens=128, max_new_tokens=128, do_sample=False, pad_token_id=0)


def burst() -> None:
    """Fill 60% of the device with tensors, check them, and drop them."""
    size = _piece()
    pieces = [torch.full((size,), n, dtype=torch.uint8, device="cuda") for n in range(PIECES)]
    if any(not n == int(piece.min()) == int(piece.max()) for n, piece in enumerate(pieces)):
        raise RuntimeError("a tensor does not hold what was written to it")


def _cupy_burst() -> None:
    import cupy

    size = _piece()
    pieces = [cupy.full(size, n, cupy.uint8) for n in range(PIECES)]
    if any(not n == int(piece.min()) == int(piece.max()) for n, piece in enumerate(pieces)):
        raise RuntimeError("an array does not hold what was written to it")


def cupy_then_torch() -> None:
    """Give each library 60% of the device in turn, twice."""
    for _ in range(2):
        _cupy_burst()
        burst()


if __name__ == "__main__":
    {run.__name__: run for run in (small_batch_generate, burst, cupy_then_torch)}[sys.argv[1]]()
