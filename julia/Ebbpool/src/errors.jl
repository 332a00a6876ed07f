# The library's failures, as exceptions. A bad argument is an `ArgumentError`.

"""
    OutOfDeviceMemoryError

A request did not fit, even after collections and callbacks. The pool is as usable as before.

It has a `message`, `requested_bytes`, `live_bytes`, `held_bytes`, `pinned_bytes` (free, but sharing physical memory with
live bytes), and `limit_bytes` and `device_free_bytes`, either of which may be `nothing`.
"""
struct OutOfDeviceMemoryError <: Exception
    message::String
    requested_bytes::Int
    live_bytes::Int
    held_bytes::Int
    limit_bytes::Union{Int,Nothing}
    pinned_bytes::Int
    device_free_bytes::Union{Int,Nothing}
end

"""
    UseAfterFreeError

A freed array was used. If its pool has `track=true`, the `message` says where it was freed.
"""
struct UseAfterFreeError <: Exception
    message::String
end

"""
    LibraryError

Any other failure, with a `message`. Its `kind` is `:unavailable` (no driver, device or feature, or the child of a fork),
`:driver` (a call to the driver or the system failed), `:damaged` (live memory is lost) or `:internal`.
"""
struct LibraryError <: Exception
    kind::Symbol
    message::String
end

function Base.showerror(io::IO, error::Union{OutOfDeviceMemoryError,UseAfterFreeError,LibraryError})
    print(io, nameof(typeof(error)), ": ", error.message)
end

"The fields of `ebbpool_out_of_memory`."
const OomFields = NTuple{6,UInt64}

function out_of_memory(message::String, (requested, live, held, limit, pinned, free)::OomFields)::OutOfDeviceMemoryError
    return OutOfDeviceMemoryError(message, requested, live, held, optional(limit), pinned, optional(free))
end

const OUT_OF_MEMORY = Cint(1)

check(status::Cint)::Nothing = status == 0 ? nothing : throw(failure(status))

@noinline function failure(status::Cint)::Exception
    # The thread has one last error, which a finalizer's call could replace while it is read.
    GC.enable_finalizers(false)
    try
        message = unsafe_string(@unchecked ebbpool_last_error()::Cstring)
        if status == OUT_OF_MEMORY
            fields = Ref{OomFields}()
            @unchecked ebbpool_last_out_of_memory(fields::Ptr{Cvoid}, sizeof(OomFields)::Csize_t)::Cvoid
            return out_of_memory(message, fields[])
        end
        status == 2 && return ArgumentError(message)
        status == 3 && return UseAfterFreeError(message)
        return LibraryError(status == 4 ? :unavailable : status == 5 ? :driver : status == 6 ? :damaged : :internal, message)
    finally
        GC.enable_finalizers(true)
    end
end
