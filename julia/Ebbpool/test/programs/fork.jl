# Forks a child that lets go of all that it inherited.

using Ebbpool

function is_refused(work::F)::Bool where {F}
    try
        work()
        return false
    catch error
        return error isa Ebbpool.LibraryError && error.kind === :unavailable
    end
end

function belongings()::Tuple{PoolArray{Int,1},Ebbpool.Stream,Ebbpool.Pool}
    pool = Ebbpool.Pool()
    stream = Ebbpool.Stream(pool)
    return PoolArray([1, 2, 3]; pool, stream), stream, pool
end

@noinline function let_go(array::PoolArray, stream::Ebbpool.Stream, pool::Ebbpool.Pool)::Bool
    refused = is_refused(() -> fill!(array, 0)) & is_refused(() -> Ebbpool.trim!(pool))
    returned = unsafe_free!(array)
    foreach(finalize, (array, stream, pool))
    return refused && !returned
end

function main()::Nothing
    # A child of Julia can neither compile nor collect, so its part is rehearsed here.
    let_go(belongings()...) && error("the parent was refused")
    array, stream, pool = belongings()
    GC.enable(false)
    child, status = (@ccall fork()::Cint), Ref{Cint}(-1)
    child == 0 && @ccall _exit((let_go(array, stream, pool) ? 0 : 1)::Cint)::Cvoid
    @ccall waitpid(child::Cint, status::Ptr{Cint}, 0::Cint)::Cint
    status[] == 0 || error("the child's status is $(status[])")
    Array(array) == [1, 2, 3] && unsafe_free!(array) || error("the parent's array was harmed")
    return nothing
end

main()
