const QUIET = (succeeded=true, output="")
const PROGRAMS = joinpath(@__DIR__, "programs")

@testset "the process ends quietly with live arrays, busy threads and C callers" begin
    @test in_process(`--threads=4 $(joinpath(PROGRAMS, "exit.jl")) $FOREIGN`) == QUIET
end

@testset "a forked child drops its inherited arrays, and harms nobody" begin
    @test in_process(`--threads=1,0 --gcthreads=1 $(joinpath(PROGRAMS, "fork.jl"))`) == QUIET
end

@testset "Ctrl-C reaches the program from a hook, and leaves no scope open and no memory lost" begin
    @test in_process(`--threads=1,0 $(joinpath(PROGRAMS, "interrupt.jl"))`) == QUIET
end
