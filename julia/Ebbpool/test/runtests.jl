using Ebbpool
using Ebbpool: LibraryError, OutOfDeviceMemoryError, Pool, Stream, UseAfterFreeError, compact!, default_pool,
    export_pointer, isalive, keep, limit_bytes, on_out_of_memory, remove_hook!, scope, set_default_pool!, stats,
    synchronize, trim!, workspace
using Libdl: Libdl
using Test

ENV["EBBPOOL_BACKEND"] = "host"
Threads.nthreads() >= 4 || error("these tests need 4 threads: start Julia with --threads=4")

include("support.jl")

@testset "Ebbpool" verbose = true begin
    @testset "$topic" for topic in ("package", "pools", "arrays", "freeing", "scopes", "collector", "suspend", "process")
        include("$topic.jl")
    end
end
