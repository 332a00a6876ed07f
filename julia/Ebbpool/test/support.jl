# What the tests share.

const MiB = 1 << 20
const LIBRARY = Ebbpool.open_library()

"The path of `foreign.c`, built."
const FOREIGN = joinpath(mktempdir(), "foreign.so")
run(`cc -shared -fPIC -pthread -Wall -Werror -o $FOREIGN $(joinpath(@__DIR__, "foreign.c"))`)

live(pool::Pool)::Int = stats(pool).live_bytes
bytes(pool::Pool, count::Int)::PoolArray{UInt8,1} = PoolArray{UInt8}(undef, count; pool)

"Leaves an array that only a collection can find to be dead."
@noinline function litter(pool::Pool, count::Int)::Nothing
    cycle = Any[bytes(pool, count)]
    push!(cycle, cycle)
    return nothing
end

"Runs `work(index)` on all threads at once, and returns the results."
on_threads(work::Function)::Vector = fetch.([Threads.@spawn work(index) for index in 1:Threads.nthreads()])

function thrown(work::Function)::Any
    try
        work()
    catch error
        return error
    end
    return nothing
end

"Runs Julia on `arguments`, with this package in reach."
function in_process(arguments::Cmd, variables::Pair...)::@NamedTuple{succeeded::Bool, output::String}
    output = IOBuffer()
    command = addenv(`$(Base.julia_cmd()) --startup-file=no --project=$(Base.active_project()) $arguments`, variables...)
    succeeded = success(run(pipeline(ignorestatus(command); stdout=output, stderr=output)))
    return (; succeeded, output=String(take!(output)))
end
