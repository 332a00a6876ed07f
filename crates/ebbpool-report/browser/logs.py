"""Small logs whose figures can be worked out by eye."""

import pickle

MIB = 1 << 20
BASE = 0x7F00_0000_0000
ALLOCATED = "active_allocated"


def rmm_log(rows):
    """Rows are an action, an offset from BASE in MiB or None, and a size in MiB, a second apart."""
    lines = ["Thread,Time,Action,Pointer,Size,Stream"]
    for second, (action, offset, size) in enumerate(rows):
        pointer = "(nil)" if offset is None else hex(BASE + offset * MIB)
        time = f"01:{second // 60:02}:{second % 60:02}.000000"
        lines.append(f"1,{time},{action},{pointer},{size * MIB},0x10")
    return "\n".join([*lines, ""]).encode()


def staircase(failures=1):
    """Allocates 40 blocks of 4 MiB side by side, frees the even ones, fails, and frees ten more."""
    return rmm_log(
        [("allocate", 4 * block, 4) for block in range(40)]
        + [("free", 4 * block, 4) for block in range(0, 40, 2)]
        + [("allocate failure", None, 16)] * failures
        + [("free", 4 * block, 4) for block in range(1, 20, 2)]
    )


def sliding_window(count):
    """Block n has 1 + n % 7 MiB. Operation 2n allocates it, and operation 2n + 3 frees it."""
    lines = ["Action,Pointer,Size,Stream"]
    for block in range(count):
        for verb, n in [("allocate", block), ("free", block - 1)][: block + 1]:
            lines.append(f"{verb},{hex(BASE + n % 2 * 8 * MIB)},{(1 + n % 7) * MIB},0x10")
    return "\n".join([*lines, ""]).encode()


def snapshot(names, traced=True, stream=0):
    """One segment of 64 MiB, which starts with a live block of 4 MiB from each named function."""
    blocks, trace = [], []
    for index, name in enumerate(names):
        address, size = BASE + 4 * index * MIB, 4 * MIB
        frames = [
            {"filename": f"{name}.py", "line": index + 1, "name": name},
            {"filename": "train.py", "line": 7, "name": "outermost"},
        ]
        both = {"size": size, "frames": frames}
        blocks.append(both | {"address": address, "requested_size": size, "state": ALLOCATED})
        trace.append(both | {"action": "alloc", "addr": address, "stream": stream})
    used = 4 * len(names) * MIB
    rest = {"address": BASE + used, "size": 64 * MIB - used, "requested_size": 0}
    blocks.append(rest | {"state": "inactive", "frames": []})
    segment = {
        "device": 0,
        "address": BASE,
        "total_size": 64 * MIB,
        "stream": stream,
        "blocks": blocks,
    }
    content = {"segments": [segment], "device_traces": [trace if traced else []]}
    return pickle.dumps(content, protocol=4)


def taking_turns():
    """Four streams each reach 64 MiB, one after the other, and keep 1 MiB."""
    lines = ["Action,Pointer,Size,Stream"]
    for stream in range(4):
        kept, passing = hex(BASE + stream * MIB), hex(BASE + 8 * MIB)
        rows = [("allocate", kept, 1), ("allocate", passing, 63), ("free", passing, 63)]
        lines += [f"{verb},{at},{size * MIB},0x{stream + 1}0" for verb, at, size in rows]
    return "\n".join([*lines, ""]).encode()


def deep_stack(function, line, caller="main"):
    """As PyTorch records one: the user's two frames are the 28th and the 35th of 42."""
    native = [{"filename": "??", "line": 0, "name": f"c10::call{n}()"} for n in range(34)]
    layer = {"filename": "/env/site-packages/torch/nn/modules/module.py", "name": "_call_impl"}
    own = {"filename": "/work/model.py", "line": line, "name": function}
    outer = {"filename": "/work/train.py", "line": 9, "name": caller}
    layers = [layer | {"line": n + 1} for n in range(6)]
    return [*native[:27], own, *layers, outer, *native[27:]]


def split_segment():
    """A block of 512 bytes stays in the middle of a segment of 1 GiB, and two requests fail.

    Another segment is full of 24 blocks of 4 MiB from one line, with two callers, and one of
    32 MiB from before the recording.
    """
    half, other = 512 * MIB, BASE + 2048 * MIB

    def event(action, address, size, frames=()):
        return {"action": action, "addr": address, "size": size, "stream": 0, "frames": [*frames]}

    def failure(size, frames):
        return event("oom", 0, size, frames) | {"device_free": 10 * MIB}

    def block(address, size, frames=None):
        state = "inactive" if frames is None else ALLOCATED
        return {"address": address, "size": size, "state": state, "frames": frames or []}

    weights = [
        block(other + 4 * n * MIB, 4 * MIB, deep_stack("load", 3, "resume" if n % 4 else "main"))
        for n in range(24)
    ]
    tiny = block(BASE + half, 512, deep_stack("log_loss", 77))
    trace = [
        *(event("alloc", one["address"], one["size"], one["frames"]) for one in weights),
        event("segment_alloc", BASE, 2 * half),
        event("alloc", BASE, half, deep_stack("forward", 42)),
        event("alloc", tiny["address"], 512, tiny["frames"]),
        failure(4096 * MIB, deep_stack("probe", 12)),
        event("free_completed", BASE, half),
        failure(768 * MIB, deep_stack("attention", 57)),
    ]
    split = [block(BASE, half), tiny, block(BASE + half + 512, half - 512)]
    full = [*weights, block(other + 96 * MIB, 32 * MIB, [])]
    segments = [
        {"address": BASE, "total_size": 2 * half, "blocks": split},
        {"address": other, "total_size": 128 * MIB, "blocks": full},
    ]
    return pickle.dumps({"segments": segments, "device_traces": [trace]}, protocol=4)
