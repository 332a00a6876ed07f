"""The `stream=` argument."""

from typing import Protocol, TypeAlias


class _HasProtocol(Protocol):
    def __cuda_stream__(self) -> tuple[int, int]: ...


class _HasPtr(Protocol):
    @property
    def ptr(self) -> int: ...


class _HasCudaStream(Protocol):
    @property
    def cuda_stream(self) -> int: ...


StreamLike: TypeAlias = int | _HasProtocol | _HasPtr | _HasCudaStream | None


def value_of(stream: object) -> int:
    """The `cudaStream_t`. It is good only while the caller holds `stream`."""
    if stream is None:
        return 0
    if hasattr(stream, "__dlpack__"):
        # An array has a `ptr` too, which the driver would crash on.
        value = None
    elif (described := getattr(stream, "__cuda_stream__", None)) is not None:
        _, value = described() if callable(described) else described
    else:
        value = getattr(stream, "cuda_stream", getattr(stream, "ptr", stream))
    if not isinstance(value, int) or isinstance(value, bool):
        raise TypeError(
            "a stream is an int, or has __cuda_stream__, ptr or cuda_stream: "
            f"a {type(stream).__name__} is not one"
        )
    if not 0 <= value < 2**64:
        raise ValueError(f"{value} is not the value of a stream")
    return value
