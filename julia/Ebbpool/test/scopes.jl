struct Factors{A}
    parts::A
end

"Has a docstring."
@scoped function doubled(input::PoolArray{T}, seen::Vector; early::Bool=false)::PoolArray{T} where {T}
    temporary = copy(input)
    push!(seen, temporary)
    early && return copy(temporary)
    return PoolArray(2 .* Array(temporary); input.pool)
end

@scoped second_of(pool::Pool) = (bytes(pool, 1), bytes(pool, 2))[2]

@testset "a scope frees what was made in it, but not what is kept or returned" begin
    pool, made = Pool(), []
    outside = bytes(pool, 1)
    result = scope() do
        push!(made, bytes(pool, 10), view(outside, :), keep(bytes(pool, 100)))
        cycle = Any[Dict(:a => Factors((; x=bytes(pool, 1000))))]
        (1, push!(cycle, cycle))
    end
    @test isalive.(made) == [false, false, true]
    GC.@preserve result outside made @test live(pool) == 1101
end

mutable struct Model
    @atomic weights::Any
    cycle::Model
    unset::Any
    Model(weights::Any) = (model = new(weights); model.cycle = model)
end

@testset "a result keeps its arrays, whatever holds them" begin
    pool = Pool()
    holders = (Model, Ref, Ref{Any}, Core.svec, array -> Set([Model(array)]), array -> IdDict(array => 1),
        array -> (() -> array), array -> (boxed = nothing; boxed = array; () -> boxed), array -> Task(() -> array),
        array -> (channel = Channel(1); put!(channel, array); channel), array -> (array for _ in 1:1),
        array -> unsafe_wrap(PoolArray, pointer(array), 1; owner=array, pool),
        array -> foldl((inner, _) -> Model(inner), 1:100_000; init=array))
    for hold in holders
        made = []
        result = scope(() -> hold(first(push!(made, bytes(pool, 1), bytes(pool, 1)))))
        @test isalive.(made) == [true, false]
    end
    scope(() -> (global only_in_a_module = bytes(pool, 1); (@__MODULE__, Model, methods(second_of))))
    @test !isalive(only_in_a_module)
end

@testset "a result is not searched where it can hold no array of the scope's" begin
    pool, models, numbers = Pool(), map(Model, 1:10^5), Vector{Union{Missing,Float64}}(ones(10^5))
    with_no_array() = scope(() -> models)
    with_scratch() = scope(() -> (bytes(pool, 1); numbers))
    for work in (with_no_array, with_scratch)
        work()
        @test @allocated(work()) < 10^5
    end
end

@testset "a producer's scope takes none of its consumer's arrays" begin
    pool, made = Pool(), []
    channel = Channel(channel -> scope(() -> foreach(_ -> put!(channel, push!(made, bytes(pool, 1))), 1:2)))
    consumers = [bytes(pool, 1) for _ in channel]
    @test isalive.([consumers; made]) == [true, true, false, false]
end

@testset "a task that is started in a scope does not retain it" begin
    @noinline function start()::Tuple{Task,WeakRef}
        return scope(() -> (Task(() -> nothing), WeakRef(Ebbpool.current_scope().references)))
    end
    task, weak = start()
    GC.gc()
    @test weak.value === nothing && !istaskstarted(task)
end

@testset "a scope frees on errors" begin
    pool, made = Pool(), []
    @test_throws "stop" scope(() -> (push!(made, bytes(pool, 1), keep(bytes(pool, 1))); error("stop")))
    @test isalive.(made) == [false, true]
end

@testset "what an inner scope keeps belongs to the outer one, unless it is always kept" begin
    pool, made = Pool(), []
    scope() do
        push!(made, scope(() -> bytes(pool, 1)), scope(() -> keep(bytes(pool, 1); always=true)))
        @test all(isalive, made)
        nothing
    end
    @test isalive.(made) == [false, true]
end

@testset "a scope belongs to its task, and not to finalizers that interrupt it" begin
    pool, made = Pool(), []
    @noinline leave_finalizer()::Nothing = (finalizer(_ -> push!(made, bytes(pool, 1)), Ref(0)); nothing)
    scope() do
        push!(made, fetch(Threads.@spawn bytes(pool, 1)), fetch(@async bytes(pool, 1)))
        leave_finalizer()
        GC.gc()
    end
    @test isalive.(made) == [true, true, true]
    @test all(on_threads(index -> all(1:500) do _
        scope(() -> (array = PoolArray([index]; pool); yield(); Array(array) == [index]))
    end))
    GC.@preserve made @test live(pool) == 3
end

@testset "a scope holds neither memory nor dead references" begin
    pool = Pool()
    scope() do
        litter(pool, 100)
        GC.gc()
        @test live(pool) == 0
        foreach(_ -> unsafe_free!(bytes(pool, 1)), 1:10_000)
        @test length(Ebbpool.current_scope().references.items) < 1000
    end
end

@testset "@scoped keeps what the function returns" begin
    pool, seen = Pool(), []
    input = PoolArray([1, 2]; pool)
    @test Array(doubled(input, seen)) == [2, 4]
    @test Array(doubled(input, seen; early=true)) == [1, 2]
    @test isalive.(seen) == [false, false]
    @test Docs.hasdoc(@__MODULE__, :doubled)
    other = Pool()
    result = second_of(other)
    @test live(other) == 2 && isalive(result)
    @test_throws "definition of a function" macroexpand(@__MODULE__, :(@scoped x = 1))
end

@testset "a workspace lasts for the call" begin
    pool = Pool()
    @test workspace(work -> (size(work), live(pool)), Float32, 2, 3; pool) == ((2, 3), 24)
    @test_throws "stop" workspace(_ -> error("stop"), Float32, (2, 3); pool)
    @test live(pool) == 0
end
