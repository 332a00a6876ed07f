import cupy
import rmm
import torch
from common import LARGE, expect, live, main
from numba import cuda

import ebbpool


def in_turn():
    for allocate in (
        lambda: cupy.empty(LARGE, "uint8"),
        lambda: cuda.device_array(LARGE, "uint8"),
        lambda: rmm.DeviceBuffer(size=LARGE),
        lambda: torch.empty(LARGE, dtype=torch.uint8, device="cuda"),
        lambda: ebbpool.empty(LARGE, "uint8"),
    ) * 2:
        array = allocate()
        expect((type(array), live()), (type(array), LARGE))
        del array


if __name__ == "__main__":
    main(globals())
