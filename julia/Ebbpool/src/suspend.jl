# Moving live memory to the host and back, and the tags that name its parts.

const SUSPENDED = (:copied_bytes, :discarded_bytes, :held_bytes, :shared_bytes, :skipped_bytes, :external_bytes)
const RESUMED = (:restored_bytes, :zeroed_bytes, :held_bytes, :spilled_bytes)

"How many calls of `tag` are running. At 0, an allocation looks for none."
const OPEN_TAGS = Threads.Atomic{Int}(0)

"What a `ccall` turns into a list of names, or into the null pointer that stands for all memory."
tag_names(::Nothing) = Ptr{Cstring}(C_NULL)
tag_names(name::Union{AbstractString,Symbol})::Vector{String} = [String(name)]
tag_names(names)::Vector{String} = String[String(name) for name in names]

"""
    tag(f, name; pool = default_pool())

Call `f()`, and tag the arrays that this task makes in `pool` meanwhile, for [`suspend!`](@ref) to name. The innermost tag
counts.
"""
function tag(f, name::Union{AbstractString,Symbol}; pool::Pool=default_pool())
    under_tag(() -> nothing, pool, String(name))   # The pool knows the name from now on.
    Threads.atomic_add!(OPEN_TAGS, 1)
    try
        return task_local_storage(f, (OPEN_TAGS, pool), String(name))
    finally
        Threads.atomic_sub!(OPEN_TAGS, 1)
    end
end

"The library's tags belong to a thread, and a task may change threads. So each allocation opens its task's tag anew."
function with_task_tag(allocate::F, pool::Pool) where {F}
    name = OPEN_TAGS[] == 0 ? nothing : get(task_local_storage(), (OPEN_TAGS, pool), nothing)
    return name === nothing ? allocate() : under_tag(allocate, pool, name::String)
end

function under_tag(f::F, pool::Pool, name::String) where {F}
    scope = Ref{UInt64}()
    @checked ebbpool_tag_begin(pool::Ptr{Cvoid}, name::Cstring, scope::Ptr{UInt64})
    try
        return f()
    finally
        @checked ebbpool_tag_end(pool::Ptr{Cvoid}, scope[]::UInt64)
    end
end

"""
    suspend!(pool = default_pool(); tags = nothing, discard = ()) -> (; $(join(SUSPENDED, ", ")))

Wait for the device, move live memory to the host, and give the device's back: all of it, or what has one of `tags`. No
address changes, and arrays still work, only slower. What has a tag in `discard` is arbitrary until its [`resume!`](@ref),
and zeros after it.

Nothing may queue work on a `pointer` meanwhile. Give memory that NCCL has registered to [`mark_registered!`](@ref) first.

```julia
pool = Ebbpool.Pool()
weights = PoolArray([1, 2, 3]; pool)
cache = Ebbpool.tag(() -> PoolArray([4, 5, 6]; pool), "cache"; pool)
@assert Ebbpool.suspend!(pool; discard=["cache"]).held_bytes == 0
Ebbpool.resume!(pool)
@assert Array(weights) == [1, 2, 3] && Array(cache) == [0, 0, 0]
```
"""
function suspend!(pool::Pool=default_pool(); tags=nothing, discard=())::NamedTuple
    out = report(SUSPENDED)
    @checked ebbpool_suspend(pool::Ptr{Cvoid}, tag_names(tags)::Ptr{Cstring}, tag_names(discard)::Ptr{Cstring},
        out::Ptr{Cvoid}, report_size(out)::Csize_t)
    return NamedTuple{SUSPENDED}(Int.(out[]))
end

"""
    resume!(pool = default_pool(); tags = nothing) -> (; $(join(RESUMED, ", ")))

Bring what is suspended back to the device, under the rules of [`suspend!`](@ref), and as much spilled memory as fits. With
no room it brings nothing, and throws an [`OutOfDeviceMemoryError`](@ref).
"""
function resume!(pool::Pool=default_pool(); tags=nothing)::NamedTuple
    out = report(RESUMED)
    @checked ebbpool_resume(pool::Ptr{Cvoid}, tag_names(tags)::Ptr{Cstring}, out::Ptr{Cvoid}, report_size(out)::Csize_t)
    return NamedTuple{RESUMED}(Int.(out[]))
end

"""
    prepare_suspend!(pool = default_pool(); tags = nothing, discard = ())

Take the host memory that [`suspend!`](@ref) would need now, which is most of its time. Other tasks may go on working.
"""
function prepare_suspend!(pool::Pool=default_pool(); tags=nothing, discard=())::Nothing
    @checked ebbpool_prepare_suspend(pool::Ptr{Cvoid}, tag_names(tags)::Ptr{Cstring}, tag_names(discard)::Ptr{Cstring})
end

"""
    mark_registered!(pool, pointer, bytes)

Say that this memory is registered with NCCL or for RDMA, so that suspending and compacting leave it in place.
"""
function mark_registered!(pool::Pool, address::Ptr, bytes::Integer)::Nothing
    @checked ebbpool_mark_registered(pool::Ptr{Cvoid}, address::Ptr{Cvoid}, bytes::Csize_t)
end

"""
    unmark_registered!(pool, pointer)

Undo one [`mark_registered!`](@ref).
"""
function unmark_registered!(pool::Pool, address::Ptr)::Nothing
    @checked ebbpool_unmark_registered(pool::Ptr{Cvoid}, address::Ptr{Cvoid})
end
