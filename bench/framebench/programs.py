"""The whole programs. Weights and data are random. Usage: programs.py NAME [BATCH]"""

import random
import sys
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

import torch


def _train(model: Any, steps: int, loss_of: Callable[[], torch.Tensor]) -> None:
    """AdamW in mixed precision, on whichever parameters are not frozen."""
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trained, 1e-5)
    model.train()
    for _ in range(steps):
        with torch.autocast("cuda", torch.bfloat16):
            loss = loss_of()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()


def _tokens(model: Any, batch: int, length: int) -> torch.Tensor:
    return torch.randint(model.config.vocab_size, (batch, length), device="cuda")


def _language_loss(model: Any, batch: int, length: int) -> Any:
    tokens = _tokens(model, batch, length)
    return model(input_ids=tokens, labels=tokens).loss


def _gpt2() -> Any:
    from transformers import GPT2Config, GPT2LMHeadModel

    with torch.device("cuda"):
        return GPT2LMHeadModel(GPT2Config(n_embd=1024, n_layer=24, n_head=16))


def _llama() -> Any:
    """The shape of Llama 3.2 1B."""
    from transformers import LlamaConfig, LlamaForCausalLM

    shape = LlamaConfig(
        vocab_size=128256,
        hidden_size=2048,
        intermediate_size=8192,
        num_hidden_layers=16,
        num_attention_heads=32,
        num_key_value_heads=8,
    )
    with torch.device("cuda"):
        return LlamaForCausalLM(shape).bfloat16()


def gpt2_train() -> None:
    model = _gpt2()
    _train(model, 24, lambda: _language_loss(model, 12, random.randint(128, 1024)))


def gpt2_batch(batch: int) -> None:
    """A few steps at lengths that vary up to the longest, to see whether `batch` fits."""
    model, lengths = _gpt2(), iter((700, 1024, 900, 1000))
    _train(model, 4, lambda: _language_loss(model, batch, next(lengths)))


def resnet_train() -> None:
    from torchvision.models import resnet50

    model = resnet50().cuda()

    def loss() -> torch.Tensor:
        side = 32 * random.randint(5, 11)
        scores = model(torch.randn(96, 3, side, side, device="cuda"))
        return torch.nn.functional.cross_entropy(scores, torch.randint(1000, (96,), device="cuda"))

    _train(model, 24, loss)


def llama_lora() -> None:
    from peft import LoraConfig, get_peft_model

    frozen = _llama()
    frozen.gradient_checkpointing_enable()
    frozen.enable_input_require_grads()
    model = get_peft_model(frozen, LoraConfig(r=16, target_modules=["q_proj", "v_proj"]))
    _train(model, 16, lambda: _language_loss(model, 4, random.randint(256, 2048)))


def _generate(model: Any, batch: int, length: int, new_tokens: int) -> None:
    prompt = _tokens(model, batch, length)
    bounds = {"min_new_tokens": new_tokens, "max_new_tokens": new_tokens}
    mask = torch.ones_like(prompt)
    model.generate(prompt, attention_mask=mask, do_sample=False, pad_token_id=0, **bounds)


def llama_generate() -> None:
    model = _llama().eval()
    for batch, length in (64, 900), (16, 2000), (96, 300):
        _generate(model, batch, length, 40)


def _narrow_llama() -> Any:
    """Its kernels are shorter than a launch."""
    from transformers import LlamaConfig, LlamaForCausalLM

    shape = LlamaConfig(
        hidden_size=512, intermediate_size=1536, num_hidden_layers=8, num_attention_heads=8
    )
    with torch.device("cuda"):
        return LlamaForCausalLM(shape)


def small_batch_generate() -> None:
    _generate(_narrow_llama().half().eval(), 1, 16, 128)


def small_batch_train() -> None:
    model = _narrow_llama()
    _train(model, 30, lambda: _language_loss(model, 2, 64))


def cupy_analytics() -> None:
    """Filter, sort and aggregate tables that grow, and keep some of the results for a while."""
    import cupy

    results: list[Any] = []
    for turn in range(60):
        rows = random.randint(2_000_000, 20_000_000 + 2_000_000 * turn)
        groups, values = cupy.random.randint(0, 100_000, rows), cupy.random.random(rows)
        wanted = values > 0.8 * random.random()
        groups, values = groups[wanted], values[wanted]
        values = values[groups.argsort()]
        results.append(cupy.bincount(groups, weights=values))
        results.append(values.cumsum()[:: random.randint(3, 50)].copy())
        while len(results) > 30:
            results.pop(random.randrange(len(results) - 1))


def cupy_streams() -> None:
    """Four interleaved queries, each on its own stream. They take turns to be the large one."""
    import cupy

    def queries(is_large: Callable[[], bool]) -> Iterator[None]:
        while True:
            rows = random.randint(1_000_000, 120_000_000 if is_large() else 12_000_000)
            groups = cupy.arange(rows) * 2654435761 % 100_000
            yield
            values = cupy.sin(groups * 0.37)
            yield
            wanted = values > 0.8 * random.random()
            yield
            groups, values = groups[wanted], values[wanted]
            yield
            values = values[groups.argsort()]
            yield
            values.cumsum().max()
            del groups, values, wanted
            yield

    def start(index: int) -> tuple[Any, Iterator[None]]:
        return cupy.cuda.Stream(non_blocking=True), queries(lambda: step // 200 % 4 == index)

    running = [start(index) for index in range(4)]
    for step in range(1600):  # noqa: B007
        stream, query = random.choice(running)
        with stream:
            next(query)


def _encoder(layers: int) -> torch.nn.Module:
    with torch.device("cuda"):
        blocks = [
            torch.nn.TransformerEncoderLayer(1024, 16, 4096, dropout=0, batch_first=True)
            for _ in range(layers)
        ]
    return torch.nn.Sequential(*blocks).bfloat16()


def activation_offload() -> None:
    """Train with the large saved tensors on the host, copied there and back on a side stream."""
    model, copier, dice = _encoder(8), torch.cuda.Stream(), random.Random(0)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=True)

    def to_host(tensor: torch.Tensor) -> torch.Tensor:
        if tensor.nbytes < 1 << 24 or not tensor.is_contiguous():
            return tensor
        copier.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(copier):
            saved = tensor.to("cpu", non_blocking=True)
        tensor.record_stream(copier)
        return saved

    def to_device(saved: torch.Tensor) -> torch.Tensor:
        if saved.is_cuda:
            return saved
        user = torch.cuda.current_stream()
        with torch.cuda.stream(copier):
            tensor = saved.to("cuda", non_blocking=True)
        user.wait_stream(copier)
        tensor.record_stream(user)
        return tensor

    for _ in range(8):
        shape = 16, dice.randint(600, 1000), 1024
        batch = torch.randn(shape, device="cuda", dtype=torch.bfloat16)
        with torch.autograd.graph.saved_tensors_hooks(to_host, to_device):
            loss = model(batch).float().square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if not loss.isfinite().item():
            raise RuntimeError("the loss is not finite")


def three_stream_inference() -> None:
    """Serve requests of varied shapes on three streams in turn, with one in flight on each."""
    model, dice = _encoder(12).eval(), random.Random(0)
    streams = [torch.cuda.Stream() for _ in range(3)]
    in_flight: deque[tuple[torch.cuda.Event, torch.Tensor]] = deque()
    torch.cuda.synchronize()
    for request in range(150):
        if len(in_flight) == len(streams):
            done, answer = in_flight.popleft()
            done.synchronize()
            if not answer.isfinite().all():
                raise RuntimeError("an answer is not finite")
        shape = dice.choice((1, 4, 16, 64)), dice.randint(64, 1024), 1024
        with torch.inference_mode(), torch.cuda.stream(streams[request % 3]):
            scores = model(torch.randn(shape, device="cuda", dtype=torch.bfloat16))
            answer = scores[:, 0, :8].float().to("cpu", non_blocking=True)
            in_flight.append((torch.cuda.current_stream().record_event(), answer))
            del scores
    # PyTorch keeps a workspace for each stream, and the next run here gets other streams.
    torch.cuda.synchronize()
    torch._C._cuda_clearCublasWorkspaces()


if __name__ == "__main__":
    random.seed(1)
    torch.manual_seed(1)
    globals()[sys.argv[1]](*map(int, sys.argv[2:]))
