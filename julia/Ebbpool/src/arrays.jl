# The array type: making one, and freeing it.

"""
    PoolArray{T}(undef, dims...; pool = default_pool(), stream = nothing)
    PoolArray(host::AbstractArray; pool = default_pool(), stream = nothing)

A contiguous, column-major array of an `isbits` type in a pool's memory. Its work goes on `stream`, unless a call names
another. It is freed by [`unsafe_free!`](@ref), by a [`scope`](@ref), or else by the collector.

- `view` (of a contiguous part), `reshape` and `vec` make references of their own to the same memory.
- `fill!`, `copyto!`, `copy` and `Array` move data in bulk, and take a `stream` keyword. `similar` allocates.
- `pointer`, or passing it to a `ccall` as a `Ptr`, gives its device address. See also [`export_pointer`](@ref).
- Indexing copies one element at a time, and so does every generic function that is built on it.
"""
mutable struct PoolArray{T,N} <: AbstractArray{T,N}
    const reference::Reference
    const dims::Dims{N}
    const pool::Pool
    const stream::OptionalStream
    "What keeps wrapped memory valid."
    const owner::Any
    "A second reference that only the collector frees, once the address has been exported."
    @atomic exported::Union{PoolArray,Nothing}

    # Takes over the handle that `make` writes. An interrupt waits, or it would be lost in a hook, or lose the handle.
    global function adopt_array(
        make::F, ::Type{T}, dims::Dims{N}, pool::Pool, stream::OptionalStream, owner::Any,
    )::PoolArray{T,N} where {F,T,N}
        disable_sigint() do
            out = Ref{UInt64}()
            make(out)
            reference = Reference(out[], pool.tracking, WeakRef(nothing), nothing)
            array = new{T,N}(reference, dims, pool, stream, owner, nothing)
            reference.array.value = array
            watch(reference)
            finalizer(finalize_array, array)
        end
    end
end

finalize_array(array::PoolArray)::Nothing = (EXITING[] || kill!(array.reference); nothing)

"The distance between elements."
element_bytes(::Type{T}) where {T} = Base.elsize(Vector{T})::Int

function bytes_for(::Type{T}, dims::Dims)::Int where {T}
    isbitstype(T) || throw(ArgumentError("the elements of a PoolArray must be of an isbits type, and $T is not"))
    all(>=(0), dims) || throw(ArgumentError("the dimensions $dims include a negative one"))
    0 in dims && return 0
    count, too_many = 1, false
    for factor in (dims..., element_bytes(T))
        count, overflowed = Base.mul_with_overflow(count, factor)
        too_many |= overflowed
    end
    return too_many ? throw(ArgumentError("an array of $T with the dimensions $dims is too large to address")) : count
end

function PoolArray{T,N}(
    ::UndefInitializer, dims::NTuple{N,Integer}; pool::Pool=default_pool(), stream::OptionalStream=nothing,
) where {T,N}
    bytes = bytes_for(T, Dims{N}(dims))
    array = adopt_array(T, Dims{N}(dims), pool, stream, nothing) do out
        create()::Cint = @unchecked ebbpool_buffer_create(
            pool::Ptr{Cvoid}, bytes::Csize_t, argument(stream)::Ptr{Cvoid}, out::Ptr{UInt64})::Cint
        with_task_tag(pool) do
            status = create()
            if status == OUT_OF_MEMORY && EXITING[]
                # The pool has no hook any more, but other exit handlers may still allocate.
                collect_garbage(COLLECT_FULL, C_NULL)
                status = create()
            end
            check(status)
        end
    end
    return add_to_scope(array)
end

PoolArray{T,N}(::UndefInitializer, dims::Vararg{Integer,N}; options...) where {T,N} = PoolArray{T,N}(undef, dims; options...)
PoolArray{T}(::UndefInitializer, dims::NTuple{N,Integer}; options...) where {T,N} = PoolArray{T,N}(undef, dims; options...)
PoolArray{T}(::UndefInitializer, dims::Integer...; options...) where {T} = PoolArray{T}(undef, dims; options...)

function Base.similar(array::PoolArray, ::Type{T}, dims::Dims{N})::PoolArray{T,N} where {T,N}
    live_handle(array)
    return PoolArray{T,N}(undef, dims; array.pool, array.stream)
end

"""
    unsafe_free!(array::PoolArray) -> Bool

Kill `array`, and say whether that put its memory back in the pool. It does not if a view or an export still holds the
memory, if the memory is only wrapped, or if `array` was dead already. It waits for no stream, and any thread may call it.

Any later use of the contents throws a [`UseAfterFreeError`](@ref). What is unsafe is an address from `pointer`: all work on
it must have been queued before the free.
"""
unsafe_free!(array::PoolArray)::Bool = GC.@preserve array kill!(array.reference)

"""
    isalive(array::PoolArray) -> Bool

False once `array` has been freed. Other references to its memory may still live.
"""
isalive(array::PoolArray)::Bool = !isdead(array.reference)

live_handle(array::PoolArray)::UInt64 = live_handle(array.reference)

synchronize(array::PoolArray)::Nothing = (live_handle(array); wait_for(array.pool, array.stream))

Base.size(array::PoolArray{T,N}) where {T,N} = array.dims::Dims{N}
Base.elsize(::Type{<:PoolArray{T}}) where {T} = element_bytes(T)
Base.sizeof(array::PoolArray{T}) where {T} = length(array) * element_bytes(T)
Base.IndexStyle(::Type{<:PoolArray}) = IndexLinear()

# Showing never reads the contents: they may be gone, or behind a long queue.
Base.show(io::IO, array::PoolArray) = print(io, summary(array), isalive(array) ? "" : " (freed)")
Base.show(io::IO, ::MIME"text/plain", array::PoolArray) = show(io, array)
