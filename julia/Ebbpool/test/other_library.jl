# What another library does with our pointers and its own streams: through the driver on a GPU, and through libc elsewhere.

const DRIVER = "libcuda.so.1"

succeed(status::Cint)::Nothing = status == 0 ? nothing : error("the driver returned $status")

"Runs `work`, which must not yield, in the first GPU's primary context."
function in_context(work::Function)::Nothing
    context = Ref{Ptr{Cvoid}}()
    succeed(@ccall DRIVER.cuDevicePrimaryCtxRetain(context::Ptr{Ptr{Cvoid}}, 0::Cint)::Cint)
    succeed(@ccall DRIVER.cuCtxPushCurrent_v2(context[]::Ptr{Cvoid})::Cint)
    try
        work()
    finally
        succeed(@ccall DRIVER.cuCtxPopCurrent_v2(context::Ptr{Ptr{Cvoid}})::Cint)
    end
    return nothing
end

"A stream that the pool has not heard of. It lasts as long as the process."
function foreign_stream()::Ptr{Cvoid}
    # The host backend takes any value for a stream.
    stream, non_blocking = Ref(Ptr{Cvoid}(1 << 40)), 1
    ON_GPU && in_context(() -> succeed(@ccall DRIVER.cuStreamCreate(stream::Ptr{Ptr{Cvoid}}, non_blocking::Cuint)::Cint))
    return stream[]
end

"Copies `count` bytes on the default stream, and waits for that. Each end is whatever a `ccall` takes for a pointer."
function foreign_copy!(to::T, from::Any, count::Int)::T where {T}
    if ON_GPU
        GC.@preserve to from in_context() do
            succeed(@ccall DRIVER.cuMemcpyAsync(to::Ptr{Cvoid}, from::Ptr{Cvoid}, count::Csize_t, C_NULL::Ptr{Cvoid})::Cint)
            succeed(@ccall DRIVER.cuStreamSynchronize(C_NULL::Ptr{Cvoid})::Cint)
        end
    else
        @ccall memcpy(to::Ptr{Cvoid}, from::Ptr{Cvoid}, count::Csize_t)::Ptr{Cvoid}
    end
    return to
end
