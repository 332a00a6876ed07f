"""PyTorch's memory snapshots and statistics, and the call sites of a report."""

import collections
import csv
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from torch_process import MIB, empty, need_gpu, network, on_both, on_ebbpool

EBBPOOL = (sys.executable, "-m", "ebbpool")


def names(item):
    return [frame["name"] for frame in item["frames"]]


@on_both()
def test_a_snapshot_has_stacks_and_failures_and_opens_in_both_viewers(torch):
    from torch.cuda import _memory_viz

    def layer():
        return empty(torch, 30)

    earlier = empty(torch, 0.25)
    torch.cuda.memory._record_memory_history()
    kept, _ = layer(), layer().data_ptr()
    with pytest.raises(torch.OutOfMemoryError, match=r"^CUDA out of memory. Tried to allocate 40"):
        empty(torch, 4000 * 1024)
    snapshot = torch.cuda.memory._snapshot()
    blocks = {each["address"]: each for part in snapshot["segments"] for each in part["blocks"]}
    stack = names(blocks[kept.data_ptr()])
    assert "layer" in stack and any("empty_cuda" in name for name in stack)
    assert blocks[earlier.data_ptr()]["frames"] == []
    trace = snapshot["device_traces"][0]
    actions = [event["action"] for event in trace if not event["action"].startswith("segment")]
    assert actions == ["alloc", "alloc", "free_requested", "free_completed", "oom"]
    assert trace[-1]["size"] == 4000 << 30 and trace[-1]["device_free"] > 0

    assert "total_allocated: 30" in _memory_viz.segsum(snapshot)
    assert "OutOfMemoryError" in _memory_viz.trace(snapshot) and _memory_viz.trace_plot(snapshot)
    with tempfile.TemporaryDirectory() as folder:
        file, page = Path(folder, "snapshot.pickle"), Path(folder, "page.html")
        torch.cuda.memory._dump_snapshot(str(file))
        report = json.loads(
            subprocess.check_output([*EBBPOOL, "report", file, "-o", page, "--json"])
        )
        assert (report["allocations"], report["recorded_failures"]) == (3, 1)
        assert "test_torch_snapshots.py" in page.read_text()

    del kept
    torch.cuda.empty_cache()
    last = torch.cuda.memory._snapshot()["device_traces"][0][-1]
    assert last["action"] in ("segment_free", "segment_unmap")
    torch.cuda.memory._record_memory_history(None)
    assert torch.cuda.memory._snapshot()["device_traces"][0] == []


@on_both()
def test_the_statistics_are_the_sums_of_the_segments(torch):
    tensors, private = [], torch.cuda.MemPool()
    for turn, stream in enumerate([torch.cuda.current_stream(), torch.cuda.Stream()] * 3):
        with torch.cuda.stream(stream):
            tensors += [empty(torch, mib) for mib in (0.001, 0.7, 3, 50 + turn)]
            with torch.cuda.use_mem_pool(private):
                tensors.append(empty(torch, 5))
        del tensors[::3]
        sums = collections.Counter()
        for segment in torch.cuda.memory_snapshot():
            blocks = segment["blocks"]
            free = sum(block["size"] for block in blocks if block["state"] == "inactive")
            for kind in ("all", segment["segment_type"] + "_pool"):
                sums[f"segment.{kind}.current"] += 1
                sums[f"reserved_bytes.{kind}.current"] += segment["total_size"]
                sums[f"inactive_split_bytes.{kind}.current"] += free if len(blocks) > 1 else 0
                for figure in ("allocated", "active", "requested"):
                    sums[f"{figure}_bytes.{kind}.current"] += segment[f"{figure}_size"]
        stats = torch.cuda.memory_stats()
        assert {key: stats[key] for key in sums} == dict(sums)
    torch.cuda.empty_cache()
    with pytest.raises(torch.OutOfMemoryError):
        empty(torch, 4000 * 1024)
    stats = torch.cuda.memory_stats()
    counters = ("alloc_retries", "ooms", "sync_all_streams", "device_alloc", "device_free")
    assert all(stats[f"num_{name}"] > 0 for name in counters)


@on_both()
def test_a_recorded_tensor_is_active_until_its_stream_is_done(torch):
    side = torch.cuda.Stream()
    torch.cuda.memory._record_memory_history(stacks="python")
    tensor = empty(torch, 64)
    with torch.cuda.stream(side):
        torch.cuda._sleep(2_000_000_000)
    tensor.record_stream(side)
    del tensor
    assert torch.cuda.memory_stats()["active_bytes.all.current"] == 64 * MIB
    states = [each["state"] for part in torch.cuda.memory_snapshot() for each in part["blocks"]]
    assert "active_pending_free" in states and torch.cuda.memory_allocated() == 0
    side.synchronize()
    empty(torch, 1)
    assert torch.cuda.memory_stats()["active_bytes.all.current"] == 0


@on_ebbpool()
def test_statistics_and_snapshots_end_no_capture(torch):
    model, x, graph = network(torch), torch.ones(4, 64, device="cuda"), torch.cuda.CUDAGraph()
    torch.cuda.memory._record_memory_history(stacks="python")
    expected = model(x)
    empty(torch, 1).record_stream(torch.cuda.Stream())
    with torch.cuda.graph(graph):
        result = model(x)
        assert torch.cuda.memory_stats() and torch.cuda.memory._snapshot()["segments"]
    graph.replay()
    assert torch.allclose(result, expected)
    assert graph.pool() in {part["segment_pool_id"] for part in torch.cuda.memory_snapshot()}


def test_a_report_names_the_lines_of_a_training_step(start, monkeypatch):
    need_gpu()
    monkeypatch.delenv("EBBPOOL_BACKEND")
    program = """\
        import torch
        model = torch.nn.Linear(64, 64, device="cuda")
        optimizer = torch.optim.Adam(model.parameters())
        model(torch.ones(8, 64, device="cuda")).sum().backward()
        optimizer.step()
    """
    done = start(program, *EBBPOOL, "run", "--report", "page.html", "--log", "log.csv", "main.py")
    assert done.returncode == 0, done.stderr
    with Path("log.csv").open(newline="") as file:
        sites = {Path(row["Location"]).name for row in csv.DictReader(file)}
    assert sites >= {"main.py:2", "main.py:4", "main.py:5", "backward pass"}
