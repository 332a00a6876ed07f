# The user's last resorts before an out-of-memory error.
#
# The pool keeps its callbacks alive. The library knows each only by a number, so that one which mentions its pool does not
# keep it open, and a run that races with the removal finds nothing.

mutable struct Callback
    const run::Any
    const pool::Pool
    hook::UInt64
end

"Under `HOOKS_LOCK`."
const CALLBACKS = Dict{UInt,WeakRef}()
const CALLBACK_COUNT = Threads.Atomic{UInt}(0)

function run_callback(oom::Ptr{OomFields}, number::UInt)::Nothing
    contain("running an out-of-memory callback") do
        callback = @lock HOOKS_LOCK get(() -> WeakRef(nothing), CALLBACKS, number).value
        callback === nothing && return
        fields = unsafe_load(oom)
        error = out_of_memory("there is no room for $(first(fields)) bytes", fields)
        # What it allocates is not part of the scope that it interrupted.
        within(() -> invokelatest(callback.run, error), nothing)
    end
end

"""
    on_out_of_memory(f, pool = default_pool()) -> hook

Have `f(error::OutOfDeviceMemoryError)` called when a request does not fit even after a full collection, to empty a cache
with [`unsafe_free!`](@ref), say. Callbacks run in the order in which they were added, and the request is tried again after
each. The result is for [`remove_hook!`](@ref).

`f` runs inside the allocation, on any thread. It may free and allocate. What it throws is logged and ignored. It should not
wait for other tasks: those that run on its thread meanwhile get no collections or callbacks.

```julia
pool = Ebbpool.Pool(limit="64MiB")
cache = PoolArray{UInt8}(undef, 40 * 2^20; pool)
hook = Ebbpool.on_out_of_memory(_ -> unsafe_free!(cache), pool)
large = PoolArray{UInt8}(undef, 40 * 2^20; pool)
@assert !Ebbpool.isalive(cache) && Ebbpool.remove_hook!(hook)
```
"""
function on_out_of_memory(f::Any, pool::Pool=default_pool())::Callback
    callback, number, out = Callback(f, pool, 0), Threads.atomic_add!(CALLBACK_COUNT, UInt(1)), Ref{UInt64}()
    entry = @cfunction(run_callback, Cvoid, (Ptr{OomFields}, UInt))
    @checked ebbpool_on_out_of_memory(
        pool::Ptr{Cvoid}, entry::Ptr{Cvoid}, C_NULL::Ptr{Cvoid}, Ptr{Cvoid}(number)::Ptr{Cvoid}, out::Ptr{UInt64})
    callback.hook = list_hook(Base.unsafe_convert(Ptr{Cvoid}, pool), out[])
    @lock HOOKS_LOCK begin
        filter!(((_, weak),) -> weak.value !== nothing, CALLBACKS)[number] = WeakRef(callback)
        pool.hooks[callback.hook] = callback
    end
    return callback
end

"""
    remove_hook!(hook) -> Bool

Undo [`on_out_of_memory`](@ref), and say whether the callback was still there. A run that has begun may still finish.
"""
function remove_hook!(callback::Callback)::Bool
    (@lock HOOKS_LOCK pop!(callback.pool.hooks, callback.hook, nothing)) === nothing && return false
    GC.@preserve callback unlist_hook((@atomic callback.pool.handle), callback.hook)
    return true
end
