"""Whether the `with` block that is being entered can hand its thread to other code."""

import contextlib
import dis
import inspect
from types import FrameType
from typing import Any, cast

SUSPENDABLE = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR


def block_can_yield(frame: FrameType | None) -> bool:
    """Whether the block has an `await` or a `yield`. `frame` is that of a context manager."""
    # The `yield` of a `contextmanager` stands for its caller's block.
    while frame and (_is_contextlibs(frame) or _is_contextlibs(frame.f_back)):
        frame = frame.f_back
    if not frame or not frame.f_code.co_flags & SUSPENDABLE:
        return False
    code = dis.Bytecode(frame.f_code)
    later = [each for each in code if each.offset > frame.f_lasti]
    entries = cast(Any, code).exception_entries

    def handler_of(offset: int) -> int | None:
        return next((each.target for each in entries if each.start <= offset < each.end), None)

    def is_in_block(offset: int | None) -> bool:
        """An exception there would reach the block's own handler."""
        while offset is not None and offset != block:
            offset = handler_of(offset)
        return offset == block

    block = handler_of(later[0].offset)
    return any(each.opname == "YIELD_VALUE" and is_in_block(each.offset) for each in later)


def _is_contextlibs(frame: FrameType | None) -> bool:
    return frame is not None and frame.f_globals is vars(contextlib)
