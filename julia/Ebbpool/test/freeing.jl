@testset "a free returns the memory once, and the finalizer then does nothing" begin
    pool = Pool()
    array = bytes(pool, 100)
    @test unsafe_free!(array) && live(pool) == 0
    successor = bytes(pool, 100)
    @test !unsafe_free!(array)
    finalize(array)
    @test live(pool) == 100
    finalize(successor)
    @test !isalive(successor) && live(pool) == 0
end

@testset "of several threads that free an array, one succeeds" begin
    pool = Pool()
    arrays = [bytes(pool, 100) for _ in 1:20_000]
    @test all(==(1), sum(on_threads(_ -> unsafe_free!.(arrays))))
    @test stats(pool).frees == length(arrays)
end

@testset "every use of a dead array throws, but it can be shown" begin
    other = PoolArray([1, 2])
    uses = (Array, collect, copy, deepcopy, similar, vec, pointer, export_pointer, synchronize, a -> fill!(a, 0),
        a -> view(a, :), a -> reshape(a, 1, :), a -> copyto!(a, Int[]), a -> copyto!(other, a), a -> copyto!([0, 0], a),
        a -> (@ccall strlen(a::Ptr{Cvoid})::Csize_t))
    full, empty = PoolArray([1, 2]), PoolArray(Int[])
    @test repr(full) == "2-element PoolArray{Int64, 1}"
    foreach(unsafe_free!, (full, empty))
    for use in uses, dead in (full, empty)
        @test_throws UseAfterFreeError use(dead)
    end
    @test_throws UseAfterFreeError full[1]
    @test_throws UseAfterFreeError full[1] = 1
    @test_throws "EBBPOOL_TRACK" sum(full)
    @test repr(full) == repr("text/plain", full) == "2-element PoolArray{Int64, 1} (freed)"
end

@testset "with tracking, the error says where the free was" begin
    array = bytes(Pool(track=true), 1)
    @noinline the_culprit()::Bool = !unsafe_free!(array)
    the_culprit()
    @test_throws ["the_culprit", "freeing.jl"] Array(array)
end

@testset "a read that races with a free never sees the next owner's data" begin
    pool = Pool()
    for _ in 1:200
        array = fill!(bytes(pool, 4096), 1)
        reader = Threads.@spawn thrown(() -> while all(==(1), Array(array)) yield() end)
        yield()
        unsafe_free!(array)
        successor = fill!(bytes(pool, 4096), 2)
        @test fetch(reader) isa UseAfterFreeError
        unsafe_free!(successor)
    end
end

@testset "each view and reshape is a reference of its own" begin
    pool = Pool()
    for derive in (a -> view(a, :), vec, a -> reshape(a, :), a -> reshape(a, (:,)), a -> reshape(a, Val(1)), a -> reshape(a, 3))
        array = PoolArray([1, 2, 3]; pool)
        derived = derive(array)
        @test !unsafe_free!(array)
        @test Array(derived) == [1, 2, 3]
        @test unsafe_free!(derived)
    end
end

@testset "a view and an export outlast the free, and the memory returns once" begin
    pool = Pool()
    @noinline function free_while_shared()::Nothing
        array = PoolArray([1, 2, 3]; pool)
        part, address = view(array, 2:3), export_pointer(array)
        GC.@preserve array begin
            @test !unsafe_free!(array)
            @test Array(part) == [2, 3]
            @test !unsafe_free!(part)
            GC.gc()
            unsafe_free!(PoolArray([7, 7, 7]; pool))
            @test foreign_copy!(zeros(Int, 3), address, 3 * sizeof(Int)) == [1, 2, 3]
        end
        return nothing
    end
    free_while_shared()
    @test stats(pool).frees == 1
    GC.gc()
    @test stats(pool).frees == 2 && live(pool) == 0
end
