# Further references to an array's memory.

"A reference to the elements that follow the first `skip`. It is in no scope."
function share(array::PoolArray{T}, skip::Int, dims::Dims{N})::PoolArray{T,N} where {T,N}
    offset, bytes = skip * element_bytes(T), bytes_for(T, dims)
    GC.@preserve array adopt_array(T, dims, array.pool, array.stream, array.owner) do out
        @checked ebbpool_buffer_view(live_handle(array)::UInt64, offset::Csize_t, bytes::Csize_t, out::Ptr{UInt64})
    end
end

function Base.view(array::PoolArray, indices::Vararg{Any,N})::PoolArray where {N}
    live_handle(array)
    # Julia's own rules for indices, applied to the elements' positions.
    positions = view(LinearIndices(array), indices...)
    ranges = all(index -> index isa Union{Integer,AbstractUnitRange}, parentindices(positions))
    if !isempty(positions) && !(ranges && last(positions) - first(positions) + 1 == length(positions))
        throw(ArgumentError("a view of a PoolArray must be contiguous, and made of integers, unit ranges and colons, " *
                            "but $indices of $(summary(array)) is not"))
    end
    return add_to_scope(share(array, isempty(positions) ? 0 : first(positions) - 1, size(positions)))
end

function Base.reshape(array::PoolArray{T}, dims::Dims{N})::PoolArray{T,N} where {T,N}
    bytes_for(T, dims)
    prod(dims) == length(array) || throw(DimensionMismatch("$(summary(array)) cannot have the dimensions $dims"))
    return add_to_scope(share(array, 0, dims))
end

# For these Base returns the array itself, and freeing the result would kill both.
Base.vec(array::PoolArray{T,1}) where {T} = reshape(array, size(array))
Base.reshape(array::PoolArray{T,1}, ::Colon) where {T} = vec(array)
Base.reshape(array::PoolArray{T,1}, ::Tuple{Colon}) where {T} = vec(array)
Base.reshape(array::PoolArray{T,N}, ::Val{N}) where {T,N} = reshape(array, size(array))

"The addresses of its bytes, to compare and not to use."
function extent(array::PoolArray)::UnitRange{UInt64}
    out = report((:address, :size))
    GC.@preserve array @checked ebbpool_buffer_describe(
        live_handle(array)::UInt64, out::Ptr{Cvoid}, report_size(out)::Csize_t)
    address, bytes = out[]
    return bytes == 0 ? (UInt64(1):UInt64(0)) : (address:address+bytes-1)
end

Base.mightalias(a::PoolArray, b::PoolArray)::Bool = !isdisjoint(extent(a), extent(b))
