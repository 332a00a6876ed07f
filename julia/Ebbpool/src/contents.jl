# Filling and copying. Each call keeps its arrays from the collector until the library has counted them.

function Base.fill!(array::PoolArray{T}, value::Any; stream::OptionalStream=array.stream)::PoolArray{T} where {T}
    handle, pattern = live_handle(array), fill!(Vector{T}(undef, 1), value)
    sizeof(array) == 0 || GC.@preserve array @checked ebbpool_buffer_fill(
        handle::UInt64, 0::Csize_t, sizeof(array)::Csize_t, pattern::Ptr{Cvoid}, element_bytes(T)::Csize_t,
        argument(stream)::Ptr{Cvoid})
    return array
end

"The offset in bytes of `count` elements from the `start`th on, which must all exist."
function offset_of(array::AbstractArray{T}, start::Integer, count::Integer)::Int where {T}
    count < 0 && throw(ArgumentError("cannot copy $count elements"))
    count == 0 && return 0
    1 <= start && count <= length(array) - start + 1 || throw(BoundsError(array, start:start+count-1))
    return (start - 1) * element_bytes(T)
end

function Base.copyto!(
    to::PoolArray{T}, to_start::Integer, from::Array{T}, from_start::Integer, count::Integer;
    stream::OptionalStream=to.stream,
)::PoolArray{T} where {T}
    offset, host = offset_of(to, to_start, count), pointer(from) + offset_of(from, from_start, count)
    GC.@preserve to from @checked ebbpool_buffer_write(
        live_handle(to)::UInt64, offset::Csize_t, host::Ptr{Cvoid}, (count * element_bytes(T))::Csize_t,
        argument(stream)::Ptr{Cvoid})
    return to
end

function Base.copyto!(
    to::Array{T}, to_start::Integer, from::PoolArray{T}, from_start::Integer, count::Integer;
    stream::OptionalStream=from.stream,
)::Array{T} where {T}
    offset, host = offset_of(from, from_start, count), pointer(to) + offset_of(to, to_start, count)
    GC.@preserve to from @checked ebbpool_buffer_read(
        live_handle(from)::UInt64, offset::Csize_t, host::Ptr{Cvoid}, (count * element_bytes(T))::Csize_t,
        argument(stream)::Ptr{Cvoid})
    return to
end

function Base.copyto!(
    to::PoolArray{T}, to_start::Integer, from::PoolArray{T}, from_start::Integer, count::Integer;
    stream::OptionalStream=to.stream,
)::PoolArray{T} where {T}
    to_offset, from_offset = offset_of(to, to_start, count), offset_of(from, from_start, count)
    bytes = count * element_bytes(T)
    if abs((first(extent(to)) + to_offset - first(extent(from)) - from_offset) % Int) < bytes
        # The parts overlap, which Julia allows and the device does not.
        return workspace(T, count; to.pool, stream) do between
            copyto!(to, to_start, copyto!(between, 1, from, from_start, count), 1, count; stream)
        end
    end
    GC.@preserve to from @checked ebbpool_buffer_copy(
        live_handle(to)::UInt64, to_offset::Csize_t, live_handle(from)::UInt64, from_offset::Csize_t, bytes::Csize_t,
        argument(stream)::Ptr{Cvoid})
    return to
end

for (To, From) in ((PoolArray, Array), (Array, PoolArray), (PoolArray, PoolArray))
    @eval function Base.copyto!(to::$To{T}, from::$From{T}; options...)::$To{T} where {T}
        return copyto!(to, 1, from, 1, length(from); options...)
    end
end

function PoolArray{T,N}(host::AbstractArray{<:Any,N}; options...) where {T,N}
    contents = convert(Array{T,N}, host)
    return copyto!(PoolArray{T,N}(undef, size(contents); options...), contents)
end

PoolArray{T}(host::AbstractArray{<:Any,N}; options...) where {T,N} = PoolArray{T,N}(host; options...)
PoolArray(host::AbstractArray{T,N}; options...) where {T,N} = PoolArray{T,N}(host; options...)

Base.convert(::Type{A}, array::AbstractArray) where {A<:PoolArray} = array isa A ? array : A(array)::A

function Base.Array{T,N}(array::PoolArray{S,N}; stream::OptionalStream=array.stream) where {T,S,N}
    live_handle(array)
    return convert(Array{T,N}, copyto!(Array{S,N}(undef, size(array)), array; stream))
end

Base.Array(array::PoolArray{T,N}; options...) where {T,N} = Array{T,N}(array; options...)
Base.collect(array::PoolArray)::Array = Array(array)

function Base.copy(array::PoolArray{T,N}; stream::OptionalStream=array.stream)::PoolArray{T,N} where {T,N}
    live_handle(array)
    return copyto!(PoolArray{T,N}(undef, size(array); array.pool, stream), array)
end

Base.deepcopy_internal(array::PoolArray, copies::IdDict)::PoolArray = get!(() -> copy(array), copies, array)

Base.getindex(array::PoolArray{T}, index::Int) where {T} = only(copyto!(Vector{T}(undef, 1), 1, array, index, 1))::T

function Base.setindex!(array::PoolArray{T}, value::Any, index::Int)::PoolArray{T} where {T}
    return copyto!(array, index, fill!(Vector{T}(undef, 1), value), 1, 1)
end
