"""PyTorch's CUDA graphs, private pools and compiler, on the pool."""

import gc
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import ebbpool
from torch_process import MIB, churn, filled, network, on_ebbpool

# Workers of its own would each import PyTorch again.
ONE_COMPILER = {"TORCHINDUCTOR_COMPILE_THREADS": "1"}


def assert_all_returned(torch):
    gc.collect()
    torch.cuda.synchronize()
    torch.cuda.empty_cache()
    assert torch.cuda.memory_allocated() < MIB
    assert torch.cuda.memory_reserved() < 128 * MIB


@on_ebbpool(**ONE_COMPILER)
def test_reduce_overhead_records_a_branch_after_a_replay(torch):
    from torch._inductor.cudagraph_trees import get_manager

    first = torch.compile(lambda x: (x.sin() * 2, x + 1), mode="reduce-overhead")
    left = torch.compile(lambda x: x * 3, mode="reduce-overhead")
    right = torch.compile(lambda x: x - 5, mode="reduce-overhead")
    for turn in range(10):
        torch.compiler.cudagraph_mark_step_begin()
        x = torch.full((MIB,), float(turn), device="cuda")
        kept, dropped = first(x)
        del dropped
        result = left(kept) if turn < 4 or turn == 9 else right(kept)
        churn(torch)
        torch.testing.assert_close(kept, x.sin() * 2)
        torch.testing.assert_close(result, kept * 3 if turn < 4 or turn == 9 else kept - 5)
        del kept, result
    assert get_manager(0).debug_checkpointing_counter > 0


def trains_like_eager(torch, **options):
    eager, model = network(torch), network(torch)
    compiled = torch.compile(model, **options)
    for _ in range(6):
        torch.compiler.cudagraph_mark_step_begin()
        x = torch.randn(32, 64, device="cuda")
        for each in (eager, compiled):
            each.zero_grad()
            loss = each(x).square().mean()
            churn(torch)
            loss.backward()
        for ours, theirs in zip(model.parameters(), eager.parameters(), strict=True):
            torch.testing.assert_close(ours.grad, theirs.grad, atol=1e-4, rtol=1e-3)


@on_ebbpool(**ONE_COMPILER)
def test_reduce_overhead_trains_between_trims(torch):
    from torch._inductor.cudagraph_trees import get_manager

    trains_like_eager(torch, mode="reduce-overhead")
    assert len(list(get_manager(0).get_roots())) > 0


@on_ebbpool(**ONE_COMPILER)
def test_a_compiled_model_trains(torch):
    trains_like_eager(torch)


@on_ebbpool()
def test_a_captured_training_step_replays_between_trims(torch):
    def step(model):
        model.zero_grad()
        model(x).square().mean().backward()
        with torch.no_grad():
            for weight in model.parameters():
                weight -= 0.1 * weight.grad

    x, side = torch.randn(32, 64, device="cuda"), torch.cuda.Stream()
    eager, captured, graph = network(torch), network(torch), torch.cuda.CUDAGraph()
    step(eager)
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        step(captured)
    with torch.cuda.graph(graph):
        step(captured)
    for _ in range(5):
        churn(torch)
        x.normal_()
        graph.replay()
        step(eager)
    for ours, theirs in zip(captured.parameters(), eager.parameters(), strict=True):
        torch.testing.assert_close(ours, theirs)


@on_ebbpool()
def test_graphs_share_a_pool_until_the_last_is_gone(torch):
    x, first, second = filled(torch, 1, 1), torch.cuda.CUDAGraph(), torch.cuda.CUDAGraph()
    x + x
    with torch.cuda.graph(first):
        middle = filled(torch, 512, 2)[:MIB] + x
    with torch.cuda.graph(second, pool=first.pool()):
        result = filled(torch, 500, 4)[:MIB] + middle
    assert torch.cuda.memory_reserved() < 800 * MIB
    first.replay()
    del first
    churn(torch)
    second.replay()
    assert result.cpu().unique().tolist() == [7]
    del second, middle, result, x
    assert_all_returned(torch)


@on_ebbpool()
def test_a_capture_forks_to_a_stream_that_the_pool_has_not_seen(torch):
    x, side, graph = filled(torch, 1, 1), torch.cuda.Stream(), torch.cuda.CUDAGraph()
    x + x
    with torch.cuda.graph(graph):
        main, lent = torch.cuda.current_stream(), filled(torch, 200, 2)
        side.wait_stream(main)
        with torch.cuda.stream(side):
            torch.cuda._sleep(50_000_000)
            branch = filled(torch, 200, 4)[:MIB] + lent[:MIB] + x
        lent.record_stream(side)
        del lent
        trunk = filled(torch, 200, 8)[:MIB] + x
        main.wait_stream(side)
        result = trunk + branch
        del trunk, branch
    for value in (1, 10):
        churn(torch)
        x.fill_(value)
        graph.replay()
        assert result.cpu().unique().tolist() == [14 + 2 * value]
    del graph, result, x
    assert_all_returned(torch)


@on_ebbpool()
def test_captures_survive_another_threads_allocations_and_trims(torch):
    def housekeeping():
        nonlocal turns
        with torch.cuda.stream(other):
            while not stop.is_set():
                tensor = torch.empty((1 + turns % 40) * MIB, device="cuda")
                tensor.record_stream(recorded)
                del tensor
                if turns % 3 == 0:
                    torch.cuda.empty_cache()
                turns += 1
                turned.set()

    def await_turns():
        for _ in range(3):
            turned.clear()
            while not turned.wait(0.1):
                assert not helper.done(), helper.exception()

    turns, stop, turned = 0, threading.Event(), threading.Event()
    other, recorded, capturing = (torch.cuda.Stream() for _ in range(3))
    x = filled(torch, 1, 1)
    x + x
    torch.cuda.synchronize()
    with ThreadPoolExecutor(1) as executor, torch.cuda.stream(capturing):
        helper = executor.submit(housekeeping)
        try:
            for value in range(20):
                graph = torch.cuda.CUDAGraph()
                graph.capture_begin()
                result = filled(torch, 8, value)[:MIB] + x
                await_turns()
                graph.capture_end()
                graph.replay()
                assert result[-1].item() == value + 1
        finally:
            stop.set()
        helper.result()


@on_ebbpool(EBBPOOL_LIMIT="512MiB", EBBPOOL_PRESSURE="100%")
def test_the_collector_runs_again_after_a_capture_fails(torch):
    x, graph = filled(torch, 1), torch.cuda.CUDAGraph()
    with torch.cuda.stream(torch.cuda.Stream()):
        graph.capture_begin()
        with pytest.raises(RuntimeError):
            torch.cuda.current_stream().synchronize()
        with pytest.raises(RuntimeError, match="capture"):
            graph.capture_end()
    gc.disable()
    for _ in range(3):
        cycle = [x.new_empty(300 * MIB)]
        cycle.append(cycle)
        del cycle
    assert ebbpool.stats().collections >= 2


@on_ebbpool()
def test_a_mempool_keeps_its_memory_until_it_is_deleted(torch):
    torch.cuda.init()
    private = torch.cuda.MemPool()
    with torch.cuda.use_mem_pool(private):
        inside = filled(torch, 300)
        address = inside.data_ptr()
        assert private.use_count() == 2
    outside = filled(torch, 1)
    assert [segment["address"] for segment in private.snapshot()] == [address]
    del inside, outside
    churn(torch)
    with torch.cuda.use_mem_pool(private):
        assert filled(torch, 300).data_ptr() == address
    del private
    assert_all_returned(torch)
