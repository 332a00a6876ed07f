# Times the ways to be rid of a temporary array, and prints a Markdown table.
#
#     cargo build --release -p ebbpool-c
#     julia --project=julia/Ebbpool bench/julia/free.jl

using Ebbpool
using Ebbpool: Pool, scope, stats

const ARRAY_BYTES = 1 << 20
const LIMIT = "1GiB"
const ARRAYS = 50_000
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
    return (; ns=timed.time * 1e9 / ARRAYS, figures.collections, all=timed.gcstats.pause, peak=figures.peak_held_bytes)
end

function main()::Nothing
    println("Julia $VERSION, $(Sys.cpu_info()[1].model), $(Pool(limit=LIMIT)), best of $RUNS runs of $ARRAYS arrays\n")
    println("| way | other live arrays | ns an array | collections by the pool | all collections | peak held, MiB |")
    println("|---|--:|--:|--:|--:|--:|")
    for others in (0, 10_000), (name, turn) in WAYS
        best = argmin(run -> run.ns, [measure(turn, others) for _ in 1:RUNS])
        println("| ", join((name, others, round(Int, best.ns), best.collections, best.all, best.peak >> 20), " | "), " |")
    end
    return nothing
end

main()
