# The hooks that pools have into Julia. None may outlast it, as C code can go on using a pool once Julia has shut down.
#
# Finalizers cannot see to that: at exit another thread may take them, and be stopped before it has run them.

"Each as its pool and its name. The pool is open while it is listed."
const HOOKS = Set{Tuple{Ptr{Cvoid},UInt64}}()
const HOOKS_LOCK = Threads.SpinLock()

"Julia runs every finalizer at exit, also of objects that other threads still use. Ours then free nothing."
const EXITING = Threads.Atomic{Bool}(false)

function list_hook(pool::Ptr{Cvoid}, hook::UInt64)::UInt64
    @lock HOOKS_LOCK push!(HOOKS, (pool, hook))
    EXITING[] && unlist_hook(pool, hook)
    return hook
end

function unlist_hook(pool::Ptr{Cvoid}, hook::UInt64)::Nothing
    @lock HOOKS_LOCK if pop!(HOOKS, (pool, hook), nothing) !== nothing
        # This fails only in the child of a fork, where no hook runs.
        @unchecked ebbpool_remove_hook(pool::Ptr{Cvoid}, hook::UInt64)::Cint
    end
    return nothing
end

function begin_exit()::Nothing
    EXITING[] = true
    foreach(splat(unlist_hook), @lock HOOKS_LOCK collect(HOOKS))
end
