@testset "every public name is documented, and no method is ambiguous" begin
    @test isempty(Docs.undocumented_names(Ebbpool))
    @test isempty(detect_ambiguities(Ebbpool))
end

@testset "a library that cannot be found is explained" begin
    withenv("EBBPOOL_LIBRARY" => joinpath(mktempdir(), "missing.so")) do
        @test_throws ["EBBPOOL_LIBRARY=", "missing.so", "cargo build"] Ebbpool.open_library()
    end
    withenv("EBBPOOL_LIBRARY" => FOREIGN) do
        @test_throws ["foreign.so", "has no ebbpool_"] Ebbpool.load_library()
    end
end

@testset "the library is looked for in the target folder, and before that on the loader's path" begin
    target, folder = mktempdir(), mktempdir()
    for place in (mkdir(joinpath(target, "debug")), folder)
        cp(FOREIGN, joinpath(place, Ebbpool.LIBRARY_NAME))
    end
    # In a process that has the library, the loader finds it by its name alone.
    script = """
        include_string(Main, read(ARGS[1], String))
        try open_library(mktempdir()) catch error println(occursin("cargo build", error.msg)) end
        println(dirname(Libdl.dlpath(open_library(ARGS[2]))))"""
    source = joinpath(pkgdir(Ebbpool), "src", "library.jl")
    search(path::String) = in_process(`-e "using Libdl; $script" $source $target`, "EBBPOOL_LIBRARY" => "", "LD_LIBRARY_PATH" => path)
    @test search("").output == "true\n$target/debug\n"
    @test search(folder).output == "$folder\n"
end

@testset "the examples of the docstrings and the manual run" begin
    sources, manual = readdir(pkgdir(Ebbpool, "src"); join=true), pkgdir(Ebbpool, "..", "..", "docs", "julia.md")
    for file in filter(isfile, [sources; manual]), (example,) in eachmatch(r"^```julia\n(.*?)^```"ms, read(file, String))
        # CUDA.jl needs a GPU.
        occursin("CuArray", example) || @test_nowarn include_string(Module(), "using Ebbpool\n$example", file)
    end
end
