const PLACE = ON_GPU ? "GPU 0" : "host"

@testset "settings are keywords, and a bad one is named" begin
    @test repr(Pool(limit="64MiB", backend=:host, release=:never)) == "Ebbpool.Pool(host, limit 64.000 MiB)"
    @test limit_bytes(Pool(limit=8MiB, slack=nothing)) == 8MiB
    @test_throws ArgumentError Pool(colour=:red)
    @test_throws "colour" Pool(colour=:red)
    @test_throws "limit" Pool(limit="lots")
    @test_throws "EBBPOOL_LIMIT" withenv(Pool, "EBBPOOL_LIMIT" => "lots")
end

@testset "a limit that C code changes is seen" begin
    pool = Pool(limit=8MiB)
    set_limit(bytes) = ccall(Libdl.dlsym(LIBRARY, :ebbpool_set_limit), Cint, (Ptr{Cvoid}, UInt64), pool, bytes)
    @test set_limit(4MiB) == 0 && limit_bytes(pool) == 4MiB
    @test set_limit(typemax(UInt64)) == 0 && limit_bytes(pool) === nothing
    @test repr(pool) == "Ebbpool.Pool($PLACE)"
end

@testset "the default pool is the library's" begin
    first_pool, other = default_pool(), Pool()
    @test default_pool() === first_pool
    set_default_pool!(other)
    array = PoolArray{UInt8}(undef, 100)
    @test default_pool() === other && stats().live_bytes == 100
    @test ccall(Libdl.dlsym(LIBRARY, :ebbpool_set_default_pool), Cint, (Ptr{Cvoid},), first_pool) == 0
    @test Base.unsafe_convert(Ptr{Cvoid}, default_pool()) == Base.unsafe_convert(Ptr{Cvoid}, first_pool)
    @test unsafe_free!(array)
end

@testset "running out of memory gives the figures, and harms nothing" begin
    pool = Pool(limit=8MiB)
    held = bytes(pool, 6MiB)
    error = thrown(() -> bytes(pool, 4MiB))
    @test error isa OutOfDeviceMemoryError
    @test (error.requested_bytes, error.live_bytes, error.limit_bytes) == (4MiB, 6MiB, 8MiB)
    @test startswith(sprint(showerror, error), "OutOfDeviceMemoryError: ")
    @test unsafe_free!(held) && unsafe_free!(bytes(pool, 8MiB))
    @test stats(pool)[(:allocations, :frees, :failed_allocations, :chunked)] ==
          (allocations=2, frees=2, failed_allocations=1, chunked=false)
    @test thrown(() -> bytes(Pool(), 1 << 50)).limit_bytes === nothing
end

@testset "trim gives memory back" begin
    pool = Pool(release=:never)
    foreach(unsafe_free!, [bytes(pool, 16MiB) for _ in 1:8])
    @test 0 < trim!(pool; keep="64MiB").held_bytes <= 64MiB
    # A device passes a fence only some time after it was recorded.
    @test timedwait(() -> trim!(pool; wait=false).held_bytes == 0, 60) === :ok
    @test stats(pool).held_bytes == 0
    @test_throws ArgumentError trim!(pool; keep=-1)
end

@testset "compact keeps the contents, and leaves exports alone unless forced" begin
    for exported in (false, true)
        pool = Pool(release=:never, initial_size=64MiB)
        array = fill!(bytes(pool, MiB), 7)
        exported && export_pointer(array)
        @test (compact!(pool).held_bytes == 2MiB) == !exported
        @test compact!(pool; force=true).held_bytes == 2MiB
        @test all(==(7), Array(array))
    end
end

@testset "an array is used on several streams" begin
    pool = Pool()
    own, other = Stream(pool), Stream(pool)
    foreign = Stream(pool, foreign_stream())
    array = PoolArray([1, 2, 3]; pool, stream=own)
    @test Array(fill!(array, 5; stream=other); stream=foreign) == [5, 5, 5]
    synchronize(other)
    synchronize(array)
    finalize(own)
    @test_throws "stream has been finalized" Array(array)
    @test Array(array; stream=nothing) == [5, 5, 5]
    @test unsafe_free!(array)
end

@testset "arrays and streams outlive a finalized pool" begin
    pool = Pool()
    array, stream = PoolArray([1, 2]; pool), Stream(pool)
    finalize(pool)
    @test_throws "pool has been finalized" stats(pool)
    @test repr(pool) == "Ebbpool.Pool($PLACE)"
    @test Array(array; stream) == [1, 2]
    @test unsafe_free!(array)
    finalize(stream)
end
