"""The harness's own programs. Usage: programs.py NAME -"""

import random
import sys
from collections import deque

import torch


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


def _encoder(layers: int) -> torch.nn.Module:
    torch.manual_seed(0)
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
    timed = small_batch_generate, activation_offload, three_stream_inference
    {run.__name__: run for run in timed}[sys.argv[1]]()
