# One reference to a buffer. It dies once, whoever asks first, and does not keep its array from the collector.

const Backtrace = Vector{Union{Ptr{Nothing},Base.InterpreterIP}}
const UNTRACKED = Backtrace()

mutable struct Reference
    const handle::UInt64
    const tracking::Bool
    "Cleared by the collection that finds the array unreachable, before any finalizer runs."
    const array::WeakRef
    "Where it was freed, or `nothing` while it lives."
    @atomic death::Union{Backtrace,Nothing}
end

isdead(reference::Reference)::Bool = (@atomic :acquire reference.death) !== nothing

"Says whether this returned the memory."
function kill!(reference::Reference)::Bool
    isdead(reference) && return false
    site = reference.tracking ? backtrace() : UNTRACKED
    # An interrupt between these steps would leave the memory to nobody.
    return disable_sigint() do
        (@atomicreplace reference.death nothing => site).success || return false
        returned = Ref(false)
        @checked ebbpool_buffer_free(reference.handle::UInt64, returned::Ptr{Bool})
        returned[]
    end
end

"The library checks the handle again, so a free that races with the call is caught too."
function live_handle(reference::Reference)::UInt64
    site = @atomic :acquire reference.death
    return site === nothing ? reference.handle : throw(use_after_free(site))
end

@noinline function use_after_free(site::Backtrace)::UseAfterFreeError
    site === UNTRACKED &&
        return UseAfterFreeError("this array has been freed. With track=true or EBBPOOL_TRACK=1, this says where")
    return UseAfterFreeError(join(["this array was freed at:"; string.(stacktrace(site))], "\n  "))
end

"References, of which the dead are dropped as it grows."
mutable struct ReferenceList
    const items::Vector{Reference}
    prune_at::Int
end

const LEAST_TO_PRUNE = 256

ReferenceList() = ReferenceList(Reference[], LEAST_TO_PRUNE)

function Base.push!(list::ReferenceList, reference::Reference)::ReferenceList
    if length(list.items) >= list.prune_at
        list.prune_at = max(LEAST_TO_PRUNE, 2 * length(filter!(!isdead, list.items)))
    end
    push!(list.items, reference)
    return list
end

"Kills them all, even if some fail, and then throws the first failure."
function kill_all!(references::Vector{Reference})::Nothing
    first_failure = nothing
    for reference in references
        try
            kill!(reference)
        catch error
            first_failure = something(first_failure, error)
        end
    end
    return first_failure === nothing ? nothing : throw(first_failure)
end
