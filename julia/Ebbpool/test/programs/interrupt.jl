# Sends itself Ctrl-C: from a finalizer, from a callback, and at odd moments of a loop over scopes.

using Ebbpool

Base.exit_on_sigint(false)

interrupt()::Nothing = (@ccall kill(getpid()::Cint, 2::Cint)::Cint; nothing)

"Another thread takes the signal, so this gives it time to land here."
function interrupt_here()::Nothing
    interrupt()
    foreach(_ -> (Libc.systemsleep(0.001); GC.safepoint()), 1:50)
end

"Repeats `work` until the interrupt comes."
function until_interrupted(work::F)::Nothing where {F}
    try
        for _ in 1:10^7
            work()
        end
    catch error
        error isa InterruptException ? (return nothing) : rethrow()
    end
    error("the interrupt was lost")
end

function from_hooks()::Nothing
    pool = Ebbpool.Pool(limit="4MiB")
    cache, sent = PoolArray{UInt8}(undef, 4 << 20; pool), Ref(0)
    send_once(turn::Int) = sent[] < turn && (sent[] = turn; interrupt_here())
    @noinline leave_finalizer()::Nothing = (finalizer(_ -> send_once(1), Ref(0)); nothing)
    Ebbpool.on_out_of_memory(_ -> (unsafe_free!(cache); send_once(2)), pool)
    @noinline litter()::Nothing = (PoolArray{UInt8}(undef, 4 << 20; pool=Ebbpool.Pool(limit="4MiB")); nothing)
    until_interrupted(() -> (leave_finalizer(); litter()))
    until_interrupted(() -> unsafe_free!(PoolArray{UInt8}(undef, 1; pool)))
    sent[] == 2 || error("only $(sent[]) signals were sent")
    return nothing
end

function in_scopes()::Nothing
    pool = Ebbpool.Pool()
    work()::Nothing = Ebbpool.scope(() -> foreach(_ -> PoolArray{UInt8}(undef, 1; pool), 1:3))
    work()
    for _ in 1:100
        is_first = Ref(true)
        until_interrupted(() -> (is_first[] && (is_first[] = false; interrupt()); work()))
        Ebbpool.current_scope() === nothing || error("a scope is still open")
    end
    GC.gc()
    Ebbpool.stats(pool).live_bytes == 0 || error("$(Ebbpool.stats(pool).live_bytes) bytes were lost")
    return nothing
end

from_hooks()
in_scopes()
