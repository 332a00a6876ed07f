# Runs the topics that the arguments name, or all, on the GPU if there is one.

using Ebbpool
using Ebbpool: LibraryError, OutOfDeviceMemoryError, Pool, Stream, UseAfterFreeError, compact!, default_pool,
    export_pointer, isalive, keep, limit_bytes, on_out_of_memory, remove_hook!, scope, set_default_pool!, stats,
    synchronize, trim!, workspace
using Libdl: Libdl
using Test

const TOPICS = ["package", "pools", "arrays", "freeing", "scopes", "collector", "suspend", "process"]
const ON_GPU = get(ENV, "EBBPOOL_TEST_GPU", "") == "required" || Pool().device !== nothing

ENV["EBBPOOL_BACKEND"] = ON_GPU ? "cuda" : "host"
Threads.nthreads() >= 4 || error("these tests need 4 threads: start Julia with --threads=4")

include("support.jl")
include("other_library.jl")

@testset "Ebbpool on $(ENV["EBBPOOL_BACKEND"])" verbose = true begin
    @testset "$topic" for topic in (isempty(ARGS) ? TOPICS : ARGS)
        include("$topic.jl")
    end
end
