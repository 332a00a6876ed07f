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


def snapshot(names, traced=True):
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
        trace.append(both | {"action": "alloc", "addr": address, "stream": 0})
    used = 4 * len(names) * MIB
    rest = {"address": BASE + used, "size": 64 * MIB - used, "requested_size": 0}
    blocks.append(rest | {"state": "inactive", "frames": []})
    segment = {"device": 0, "address": BASE, "total_size": 64 * MIB, "stream": 0, "blocks": blocks}
    content = {"segments": [segment], "device_traces": [trace if traced else []]}
    return pickle.dumps(content, protocol=4)
