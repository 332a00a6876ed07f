# Streams: the package's own, and those of other libraries.

"""
    Stream(pool = default_pool())
    Stream(pool, raw::Ptr; owner = nothing)

A queue of work, for any pool on `pool`'s device. Wherever a `stream` is asked for, `nothing` is the legacy default one.

The first form creates a stream, which must not capture a graph. The second names another library's `CUstream`, and keeps
`owner` alive. That is slower: ordering it with other streams, and a free, wait for the whole device.

In a `ccall`, a stream converts to a `Ptr{Cvoid}` that is a `CUstream`.

```julia
writer, reader = Ebbpool.Stream(), Ebbpool.Stream()
a = fill!(PoolArray{Int}(undef, 2; stream=writer), 7)
@assert Array(a; stream=reader) == [7, 7]   # `reader` waits for `writer`
```
"""
mutable struct Stream
    const handle::Ptr{Cvoid}
    const pool::Pool
    const owner::Any
    @atomic closed::Bool

    Stream(pool::Pool, handle::Ptr; owner::Any=nothing) = new(handle, pool, owner, false)
end

function Stream(pool::Pool=default_pool())
    out = Ref{Ptr{Cvoid}}()
    @checked ebbpool_stream_create(pool::Ptr{Cvoid}, 0::UInt32, out::Ptr{Ptr{Cvoid}})
    # A reference of its own, as the pool's finalizer may run first.
    @checked ebbpool_pool_retain(pool::Ptr{Cvoid})
    counted = Base.unsafe_convert(Ptr{Cvoid}, pool)
    return finalizer(stream -> close_stream(stream, counted), Stream(pool, out[]))
end

function close_stream(stream::Stream, pool::Ptr{Cvoid})::Nothing
    EXITING[] && return nothing
    @atomic stream.closed = true
    @checked ebbpool_stream_release(pool::Ptr{Cvoid}, stream.handle::Ptr{Cvoid})
    @checked ebbpool_pool_release(pool::Ptr{Cvoid})
end

const OptionalStream = Union{Stream,Nothing}

"A stream as an argument of a call, which keeps it alive."
argument(stream::OptionalStream)::Union{Stream,Ptr{Cvoid}} = something(stream, C_NULL)

function Base.unsafe_convert(::Type{Ptr{Cvoid}}, stream::Stream)::Ptr{Cvoid}
    return (@atomic :acquire stream.closed) ? throw(ArgumentError("this stream has been finalized")) : stream.handle
end

Base.deepcopy_internal(stream::Stream, ::IdDict)::Stream = stream

Base.show(io::IO, stream::Stream) = print(io, "Ebbpool.Stream(0x", string(UInt(stream.handle); base=16), ")")

"""
    synchronize(stream)
    synchronize(array)

Block the thread until the work queued so far on `stream`, or on the array's own stream, has run.
"""
synchronize(stream::Stream)::Nothing = wait_for(stream.pool, stream)

function wait_for(pool::Pool, stream::OptionalStream)::Nothing
    @checked ebbpool_stream_synchronize(pool::Ptr{Cvoid}, argument(stream)::Ptr{Cvoid})
end
