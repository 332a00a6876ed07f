"""
Arrays in a stream-ordered GPU memory pool. Free them at once with [`unsafe_free!`](@ref) or a [`scope`](@ref), or
leave them to the collector, which the pool runs when memory is short. Start with [`PoolArray`](@ref).
"""
module Ebbpool

using Libdl: Libdl

export PoolArray, unsafe_free!, @scoped
public Pool, default_pool, set_default_pool!, limit_bytes, stats, trim!, compact!, Stream, synchronize
public isalive, export_pointer, scope, keep, workspace, on_out_of_memory, remove_hook!
public suspend!, resume!, prepare_suspend!, tag, mark_registered!, unmark_registered!
public OutOfDeviceMemoryError, UseAfterFreeError, LibraryError

include("library.jl")
include("errors.jl")
include("references.jl")
include("hooks.jl")
include("collector.jl")
include("pools.jl")
include("default_pools.jl")
include("suspend.jl")
include("streams.jl")
include("arrays.jl")
include("views.jl")
include("contents.jl")
include("pointers.jl")
include("scopes.jl")
include("callbacks.jl")

function __init__()::Nothing
    load_library()
    atexit(begin_exit)
    return nothing
end

end
