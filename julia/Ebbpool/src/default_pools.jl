# The pools that the whole process shares. The library says which they are, since C code may replace them.

"The last one seen on each device. It is kept, so that its hooks are."
const DEFAULT_POOLS = Pool[]
const DEFAULT_POOLS_LOCK = Threads.SpinLock()

function remember_default(pool::Pool)::Pool
    push!(filter!(other -> other.device != pool.device, DEFAULT_POOLS), pool)
    return pool
end

"""
    default_pool([device]) -> Pool

The pool that the process shares, with its C and Python code too, on the GPU numbered `device`: by default the one that
`EBBPOOL_DEVICE` names, or else the thread's current one. It is made on first use from the `EBBPOOL_*` variables.
"""
function default_pool(device::Integer=-1)::Pool
    out = Ref{Ptr{Cvoid}}()
    @checked ebbpool_default_pool(device::Int32, out::Ptr{Ptr{Cvoid}})
    handle = out[]
    @lock DEFAULT_POOLS_LOCK begin
        known = findfirst(pool -> (@atomic pool.handle) == handle, DEFAULT_POOLS)
        known === nothing && return remember_default(adopt_pool(handle))
        @checked ebbpool_pool_release(handle::Ptr{Cvoid})
        return DEFAULT_POOLS[known]
    end
end

"""
    set_default_pool!(pool) -> pool

Make `pool` the [`default_pool`](@ref) of its device. Arrays from the one before stay valid.
"""
function set_default_pool!(pool::Pool)::Pool
    @checked ebbpool_set_default_pool(pool::Ptr{Cvoid})
    return @lock DEFAULT_POOLS_LOCK remember_default(pool)
end
