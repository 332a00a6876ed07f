# Addresses, to and from other code.

"""
    pointer(array::PoolArray; stream = <the array's>, write = true) -> Ptr

The device address, for work on `stream`, which is first made to wait for the array's conflicting uses on other streams.
Queue that work under `GC.@preserve array`, and before the array is freed or used on another stream. Passing the array to
a `ccall` as a `Ptr` does the same.
"""
function Base.pointer(array::PoolArray{T}; stream::OptionalStream=array.stream, write::Bool=true)::Ptr{T} where {T}
    out = Ref{Ptr{Cvoid}}()
    GC.@preserve array @checked ebbpool_buffer_use(
        live_handle(array)::UInt64, argument(stream)::Ptr{Cvoid}, write::Bool, out::Ptr{Ptr{Cvoid}})
    return out[]
end

Base.cconvert(::Type{<:Ptr}, array::PoolArray)::PoolArray = array
Base.unsafe_convert(::Type{Ptr{T}}, array::PoolArray{T}) where {T} = pointer(array)

"""
    export_pointer(array::PoolArray; stream = <the array's>, any_stream = true) -> Ptr

The device address, for another library to use whenever it likes, for as long as `array` is reachable. A free, or a scope,
then kills `array` but leaves the memory to the collector.

The library may use it on `stream` at once, and on any other that has waited for `stream`. From now on each use here
waits for the whole device, or only for `stream` if `any_stream=false` promises that the library uses no other.
"""
function export_pointer(array::PoolArray{T}; stream::OptionalStream=array.stream, any_stream::Bool=true)::Ptr{T} where {T}
    out = Ref{Ptr{Cvoid}}()
    GC.@preserve array @checked ebbpool_buffer_export(
        live_handle(array)::UInt64, argument(stream)::Ptr{Cvoid}, any_stream::Bool, out::Ptr{Ptr{Cvoid}})
    if (@atomic array.exported) === nothing
        second = share(array, 0, size(array))
        (@atomicreplace array.exported nothing => second).success || unsafe_free!(second)
    end
    return out[]
end

"""
    unsafe_wrap(PoolArray, address::Ptr{T}, dims; owner = nothing, pool = default_pool(), stream = nothing)

An array over someone else's memory on `pool`'s device, which is ready for work on `stream`. The memory is never freed
here. It must stay valid while the array or a view of it is used, and they keep `owner` alive to that end.
"""
function Base.unsafe_wrap(
    ::Type{PoolArray}, address::Ptr{T}, dims::Union{Integer,Tuple{Vararg{Integer}}};
    owner::Any=nothing, pool::Pool=default_pool(), stream::OptionalStream=nothing,
)::PoolArray{T} where {T}
    shape = map(Int, (dims...,))
    bytes = bytes_for(T, shape)
    array = adopt_array(T, shape, pool, stream, owner) do out
        @checked ebbpool_buffer_wrap(
            pool::Ptr{Cvoid}, address::Ptr{Cvoid}, bytes::Csize_t, argument(stream)::Ptr{Cvoid}, C_NULL::Ptr{Cvoid},
            C_NULL::Ptr{Cvoid}, out::Ptr{UInt64})
    end
    return add_to_scope(array)
end
