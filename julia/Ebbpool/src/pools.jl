# Pools: making them, their statistics, and giving their memory back.

const INFO = (:on_gpu, :device, :tracking, :limit_bytes)
const STATS = (:live_bytes, :peak_live_bytes, :held_bytes, :peak_held_bytes, :released_bytes, :allocations, :frees,
    :failed_allocations, :pages_moved, :driver_calls, :collections, :early_collections, :collection_ns,
    :early_collection_ns, :chunked, :external_bytes, :suspended_bytes, :discarded_bytes, :spilled_bytes, :peak_spilled_bytes,
    :spare_host_bytes)
const TRIMMED = (:released_bytes, :held_bytes, :pinned_bytes, :pending_bytes)
const COMPACTED = (:released_bytes, :held_bytes, :copied_bytes, :skipped_bytes)

"""
    Pool(; settings...)

A memory pool on one device, which any thread may use. It runs Julia's collector when memory is short, and closes when it,
its arrays and its streams have been collected.

The settings are the C library's, as in `Pool(limit="4GiB", backend=:host, track=true)`. One that is left out, or is
`nothing`, is read from its variable, such as `EBBPOOL_LIMIT`. In a `ccall`, a pool converts to a `Ptr{Cvoid}` that is an
`ebbpool_pool *`.
"""
mutable struct Pool
    @atomic handle::Ptr{Cvoid}
    "The number of the GPU, or `nothing` on the host backend."
    const device::Union{Int,Nothing}
    const tracking::Bool
    "The name of each hook of ours, and what it needs kept alive. Under `HOOKS_LOCK`."
    const hooks::Dict{UInt64,Any}

    # Takes over one reference.
    global function adopt_pool(handle::Ptr{Cvoid})::Pool
        (; on_gpu, device, tracking) = describe(handle)
        hooks = Dict{UInt64,Any}(add_collector(handle) => nothing)
        return finalizer(close_pool, new(handle, on_gpu == 1 ? Int(device) : nothing, tracking == 1, hooks))
    end
end

function describe(pool::Union{Pool,Ptr{Cvoid}})::NamedTuple{INFO,NTuple{length(INFO),UInt64}}
    out = report(INFO)
    @checked ebbpool_pool_describe(pool::Ptr{Cvoid}, out::Ptr{Cvoid}, report_size(out)::Csize_t)
    return NamedTuple{INFO}(out[])
end

function Pool(; settings...)
    texts, out = String["$name=$value" for (name, value) in settings if value !== nothing], Ref{Ptr{Cvoid}}()
    # The conversion ends the list with a null pointer.
    @checked ebbpool_pool_create(texts::Ptr{Cstring}, out::Ptr{Ptr{Cvoid}})
    return adopt_pool(out[])
end

function close_pool(pool::Pool)::Nothing
    EXITING[] && return nothing
    handle = @atomic pool.handle
    foreach(hook -> unlist_hook(handle, hook), @lock HOOKS_LOCK collect(keys(pool.hooks)))
    @atomic pool.handle = C_NULL
    @checked ebbpool_pool_release(handle::Ptr{Cvoid})
end

function Base.unsafe_convert(::Type{Ptr{Cvoid}}, pool::Pool)::Ptr{Cvoid}
    handle = @atomic :acquire pool.handle
    return handle == C_NULL ? throw(ArgumentError("this pool has been finalized")) : handle
end

# A copy would share the reference, and not own it.
Base.deepcopy_internal(pool::Pool, ::IdDict)::Pool = pool

function Base.show(io::IO, pool::Pool)
    bytes = (@atomic pool.handle) == C_NULL ? nothing : limit_bytes(pool)
    limit = bytes === nothing ? "" : ", limit $(Base.format_bytes(bytes))"
    print(io, "Ebbpool.Pool(", pool.device === nothing ? "host" : "GPU $(pool.device)", limit, ")")
end

"""
    limit_bytes(pool = default_pool()) -> Union{Int,Nothing}

The most that the pool may hold now, if it has a limit. C and Python code that shares the pool can change it.
"""
limit_bytes(pool::Pool=default_pool())::Union{Int,Nothing} = optional(describe(pool).limit_bytes)

"""
    stats(pool = default_pool()) -> NamedTuple

The pool's statistics now, as in the C library's `ebbpool_stats`: $(join(("`$name`" for name in STATS), ", ", " and ")).
"""
function stats(pool::Pool=default_pool())::NamedTuple
    out = report(STATS)
    @checked ebbpool_get_stats(pool::Ptr{Cvoid}, out::Ptr{Cvoid}, report_size(out)::Csize_t)
    statistics = NamedTuple{STATS}(Int.(out[]))
    return (; statistics..., chunked=statistics.chunked == 1)
end

"""
    trim!(pool = default_pool(); keep = 0, wait = true) -> (; released_bytes, held_bytes, pinned_bytes, pending_bytes)

Give wholly free memory back until at most `keep` is held: bytes, or a size such as `"256MiB"` or `"10%"`. With
`wait=false`, leave what queued work may still use. It runs no collection.

```julia
pool = Ebbpool.Pool()
unsafe_free!(PoolArray{UInt8}(undef, 2^26; pool))
@assert Ebbpool.trim!(pool).held_bytes == 0
```
"""
function trim!(pool::Pool=default_pool(); keep::Union{Integer,AbstractString}=0, wait::Bool=true)::NamedTuple
    bytes, out = Ref{UInt64}(), report(TRIMMED)
    @checked ebbpool_parse_size(pool::Ptr{Cvoid}, string(keep)::Cstring, bytes::Ptr{UInt64})
    @checked ebbpool_trim(pool::Ptr{Cvoid}, bytes[]::UInt64, wait::Bool, out::Ptr{Cvoid}, report_size(out)::Csize_t)
    return NamedTuple{TRIMMED}(Int.(out[]))
end

"""
    compact!(pool = default_pool(); force = false) -> (; released_bytes, held_bytes, copied_bytes, skipped_bytes)

Wait for the device, trim, and split partly used physical memory so that less is held. No address changes, but live pages
are briefly unmapped: all work on a `pointer` must have been queued before it begins.

Exported arrays and C callers' pointers are left alone, unless `force` promises that nothing uses them meanwhile and that
none is registered with NCCL or for RDMA.

```julia
pool = Ebbpool.Pool(initial_size="64MiB")
small = PoolArray([1, 2, 3]; pool)
@assert Ebbpool.compact!(pool).held_bytes == 2^21   # one page
```
"""
function compact!(pool::Pool=default_pool(); force::Bool=false)::NamedTuple
    out = report(COMPACTED)
    @checked ebbpool_compact(pool::Ptr{Cvoid}, force::Bool, out::Ptr{Cvoid}, report_size(out)::Csize_t)
    return NamedTuple{COMPACTED}(Int.(out[]))
end
