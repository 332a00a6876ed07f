@testset "dead temporaries of 20 times the limit are collected" begin
    pool = Pool(limit=32MiB)
    foreach(_ -> litter(pool, 2MiB), 1:320)
    @test stats(pool).early_collections > 0 && stats(pool).failed_allocations == 0
end

@testset "with a free or a scope they need no collection" begin
    for turn in (pool -> unsafe_free!(bytes(pool, 2MiB)), pool -> scope(() -> litter(pool, 2MiB)))
        pool = Pool(limit=32MiB)
        foreach(_ -> turn(pool), 1:320)
        @test stats(pool).collections == 0 && stats(pool).peak_live_bytes == 2MiB
    end
end

@testset "with the collector off, no finalizer runs" begin
    pool, ran = Pool(limit=8MiB), Ref(false)
    @noinline leave_finalizer()::Nothing = (finalizer(_ -> ran[] = true, Base.inferencebarrier(Ref(0))); nothing)
    GC.enable(false)
    try
        leave_finalizer()
        foreach(_ -> litter(pool, 2MiB), 1:4)
        @test !ran[] && live(pool) == 8MiB
    finally
        GC.enable(true)
    end
end

@testset "old garbage takes a quick collection and then a full one" begin
    pool = Pool(limit=8MiB, pressure="100%")
    @noinline function grow_old()::Nothing
        array = bytes(pool, 8MiB)
        GC.@preserve array foreach(GC.gc, (true, false, false))
    end
    grow_old()
    @test unsafe_free!(bytes(pool, 8MiB))
    @test stats(pool).collections == 2
end

@testset "garbage is freed where Julia puts finalizers off" begin
    pool, done = Pool(limit=8MiB), Ref(false)
    churn()::Bool = thrown(() -> foreach(_ -> litter(pool, 2MiB), 1:20)) === nothing
    @test lock(churn, ReentrantLock())
    @noinline leave_finalizer()::Nothing = (finalizer(_ -> done[] = churn(), Ref(0)); nothing)
    leave_finalizer()
    GC.gc()
    @test done[]
end

@testset "finalizers that free and allocate inside an allocation do not deadlock" begin
    pool, ran = Pool(limit=64MiB), Threads.Atomic{Int}(0)
    # Keeps a page in which the finalizers always find room.
    anchor = bytes(pool, 256)
    @noinline function leave_holder()::Nothing
        finalizer(Ref(bytes(pool, 2MiB))) do holder
            unsafe_free!(holder[])
            unsafe_free!(bytes(pool, 256))
            Threads.atomic_add!(ran, 1)
        end
        return nothing
    end
    foreach(_ -> leave_holder(), 1:100)
    @test ran[] > 0
    on_threads(_ -> foreach(_ -> leave_holder(), 1:200))
    GC.gc()
    @test ran[] == 900 && unsafe_free!(anchor) && live(pool) == 0
end

@testset "a thread that Julia does not know can collect" begin
    pool, allocate = Pool(limit=8MiB), Libdl.dlsym(LIBRARY, :ebbpool_allocate)
    litter(pool, 8MiB)
    @test 0 == @ccall gc_safe = true FOREIGN.allocate_on_new_thread(
        allocate::Ptr{Cvoid}, pool::Ptr{Cvoid}, (8MiB)::Csize_t)::Cint
    @test stats(pool).collections > 0
end

@testset "a thread that waits inside the library does not hold up a collection" begin
    pool, stall = Pool(limit=2MiB), Libdl.dlsym(Libdl.dlopen(FOREIGN), :stall)
    add = Libdl.dlsym(LIBRARY, :ebbpool_on_out_of_memory)
    @test 0 == ccall(add, Cint, (Ptr{Cvoid}, Ptr{Cvoid}, Ptr{Cvoid}, Ptr{Cvoid}, Ptr{Cvoid}), pool, stall, C_NULL, C_NULL, C_NULL)
    waiter = Threads.@spawn thrown(() -> bytes(pool, 4MiB))
    while (@ccall FOREIGN.read_gate()::Cint) == 0 && !istaskdone(waiter)
        GC.safepoint()
        yield()
    end
    GC.gc()
    @test (@ccall FOREIGN.open_gate()::Cint) == 1
    @test fetch(waiter) isa OutOfDeviceMemoryError
end

@testset "callbacks run in order, may fail or yield, and can be removed" begin
    pool, asked = Pool(limit=8MiB), Int[]
    cache = bytes(pool, 8MiB)
    failing = on_out_of_memory(_ -> error("no help"), pool)
    on_out_of_memory(pool) do error
        push!(asked, error.requested_bytes)
        yield()
        unsafe_free!(cache)
    end
    GC.gc()
    array = @test_logs (:error, r"out-of-memory callback") bytes(pool, 6MiB)
    @test asked == [6MiB]
    @test remove_hook!(failing) && !remove_hook!(failing)
    @test (@test_logs thrown(() -> bytes(pool, 4MiB))) isa OutOfDeviceMemoryError
    @test asked == [6MiB, 4MiB] && unsafe_free!(array)
end

@testset "a callback that mentions its pool does not keep it open" begin
    @noinline function abandoned()::WeakRef
        pool = Pool()
        on_out_of_memory(_ -> trim!(pool), pool)
        return WeakRef(pool)
    end
    weak = abandoned()
    GC.gc()
    @test weak.value === nothing
end
