# The hook through which a pool runs Julia's collector.
#
# `GC.gc` may return before the finalizers have run: Julia puts them off while the task holds a lock or is itself in a
# finalizer, and another thread may have taken them. So the hook frees the unreachable arrays itself.

const ALL_REFERENCES = ReferenceList()

"A spin lock, as a finalizer must not switch tasks. No finalizer runs on a thread that holds it."
const ALL_REFERENCES_LOCK = Threads.SpinLock()

const COLLECT_FULL = Cint(2)
const FULL_ATTEMPTS = 8

watch(reference::Reference)::Nothing = (@lock ALL_REFERENCES_LOCK push!(ALL_REFERENCES, reference); nothing)

isunreachable(reference::Reference)::Bool = reference.array.value === nothing && !isdead(reference)

function collect_fully()::Nothing
    # `GC.gc` only joins a collection that another thread has begun, and that may be a quick one.
    before = Base.gc_num().full_sweep
    for _ in 1:FULL_ATTEMPTS
        GC.gc(true)
        Base.gc_num().full_sweep == before || break
    end
    return nothing
end

"The library calls this on the allocating thread, which Julia adopts if it is not one of its own."
function collect_garbage(collection::Cint, ::Ptr{Cvoid})::Nothing
    contain("collecting garbage") do
        collection == COLLECT_FULL ? collect_fully() : GC.gc(false)
        kill_all!(@lock ALL_REFERENCES_LOCK filter(isunreachable, ALL_REFERENCES.items))
    end
end

"Runs `work` beneath the library's frames, which no exception may cross, and which must stay on their thread."
function contain(work::F, doing::String)::Nothing where {F}
    task = current_task()
    was_sticky, task.sticky = task.sticky, true
    try
        work()
    catch error
        try
            @error "Ebbpool ignored an error while $doing" exception = (error, catch_backtrace())
        catch
            # Logging can fail too, as it does inside a finalizer.
        end
    finally
        task.sticky = was_sticky
    end
    return nothing
end

"Returns the name of the hook."
function add_collector(pool::Ptr{Cvoid})::UInt64
    collector, hook = @cfunction(collect_garbage, Cvoid, (Cint, Ptr{Cvoid})), Ref{UInt64}()
    @checked ebbpool_on_collect(
        pool::Ptr{Cvoid}, collector::Ptr{Cvoid}, C_NULL::Ptr{Cvoid}, C_NULL::Ptr{Cvoid}, hook::Ptr{UInt64})
    return list_hook(pool, hook[])
end
