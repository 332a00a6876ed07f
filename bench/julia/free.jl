# Times the ways to be rid of a temporary array, on the GPU if there is one, and prints Markdown tables.
#
#     cargo build --release -p ebbpool-c
#     julia --project=julia/Ebbpool bench/julia/free.jl

using Ebbpool
using Ebbpool: Pool, Stream, scope, stats, synchronize

const ARRAY_BYTES = 1 << 20
const LIMIT = "1GiB"
const ARRAYS = 50_000
const BATCH = 500
const RUNS = 7

temporary(pool::Pool)::PoolArray{UInt8,1} = PoolArray{UInt8}(undef, ARRAY_BYTES; pool)

const WAYS = (
    "`unsafe_free!`" => pool -> unsafe_free!(temporary(pool)),
    "a scope for each" => pool -> scope(() -> (temporary(pool); nothing)),
    "`finalize`" => pool -> finalize(temporary(pool)),
    "left to the collector" => temporary,
)

"One run, in a new pool that also has `others` small arrays which stay live."
function measure(turn::F, others::Int)::NamedTuple where {F}
    pool = Pool(limit=LIMIT)
    bystanders = [PoolArray{UInt8}(undef, 1; pool) for _ in 1:others]
    GC.gc()
    timed = @timed for _ in 1:ARRAYS
        turn(pool)
    end
    figures = stats(pool)
    foreach(unsafe_free!, bystanders)
    finalize(pool)
    return (; ns=timed.time * 1e9 / ARRAYS, figures.collections, all=timed.gcstats.pause, peak=figures.peak_held_bytes)
end

"The time of a free alone, just after each of `count` streams has been given work on the array."
function measure_free(count::Int)::Float64
    pool = Pool(limit=LIMIT)
    streams = [Stream(pool) for _ in 1:count]
    return minimum(1:RUNS) do _
        arrays = [PoolArray{UInt8}(undef, ARRAY_BYTES; pool, stream=first(streams)) for _ in 1:BATCH]
        for stream in streams, array in arrays
            fill!(array, 1; stream)
        end
        seconds = @elapsed foreach(unsafe_free!, arrays)
        foreach(synchronize, streams)
        seconds * 1e9 / BATCH
    end
end

function main()::Nothing
    println("Julia $VERSION, $(Sys.cpu_info()[1].model), $(Pool(limit=LIMIT)), best of $RUNS runs of $ARRAYS arrays\n")
    println("| way | other live arrays | ns an array | collections by the pool | all collections | peak held, MiB |")
    println("|---|--:|--:|--:|--:|--:|")
    for others in (0, 10_000), (name, turn) in WAYS
        best = argmin(run -> run.ns, [measure(turn, others) for _ in 1:RUNS])
        println("| ", join((name, others, round(Int, best.ns), best.collections, best.all, best.peak >> 20), " | "), " |")
    end
    println("\n| streams that wrote the array | ns an `unsafe_free!` |\n|--:|--:|")
    foreach(count -> println("| $count | $(round(Int, measure_free(count))) |"), 1:2)
    return nothing
end

main()
