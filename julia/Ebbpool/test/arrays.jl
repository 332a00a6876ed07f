struct Padded
    flag::Bool
    value::Float64
    small::Int16
end

@testset "any isbits type and dimensions make the round trip" begin
    for value in (1.5f0, 0x07, 2.0 + 3im, (0x01, 0x02, 0x03), Padded(true, 2.5, 3), nothing), dims in ((), (0,), (5,), (2, 3, 4))
        @test Array(PoolArray(fill(value, dims))) == fill(value, dims)
        @test Array(fill!(PoolArray{typeof(value)}(undef, dims), value)) == fill(value, dims)
    end
end

@testset "what cannot be an array is refused" begin
    @test_throws "isbits" PoolArray{String}(undef, 1)
    @test_throws "negative" PoolArray{Int}(undef, -2, -2)
    @test_throws "too large" PoolArray{Int}(undef, 1 << 61)
    @test_throws "too large" PoolArray{UInt8}(undef, 1 << 32, 1 << 32)
end

@testset "conversions and copies" begin
    array = convert(PoolArray{Float32}, 1:4)
    @test array isa PoolArray{Float32,1} && convert(PoolArray, array) === array
    @test convert(Vector{Int}, array) == collect(array) == [1, 2, 3, 4]
    twins = (copy(array), deepcopy(array), PoolArray(array))
    array[2] = 9
    @test array[2] === 9f0 && unsafe_free!(array)
    @test all(twin -> Array(twin) == 1:4, twins)
    @test similar(first(twins), Int8, 2, 2) isa PoolArray{Int8,2}
end

@testset "copyto! takes parts, overlapping ones too, and checks its bounds" begin
    array = PoolArray(1:6)
    @test Array(copyto!(array, 2, [7, 8, 9], 2, 2)) == [1, 8, 9, 4, 5, 6]
    @test copyto!(zeros(Int, 3), 2, array, 5, 2) == [0, 5, 6]
    @test Array(copyto!(view(array, 2:6), view(array, 1:5))) == [1, 8, 9, 4, 5]
    @test Array(copyto!(array, 1, array, 2, 5)) == [1, 8, 9, 4, 5, 5]
    @test_throws BoundsError copyto!(array, collect(1:7))
    @test_throws BoundsError copyto!(zeros(Int, 5), array)
    @test_throws BoundsError array[0]
    @test_throws ArgumentError copyto!(array, 1, [1], 1, -1)
end

@testset "views agree with Array's, and write through" begin
    host = reshape(collect(1:24), 2, 3, 4)
    array = PoolArray(host)
    for indices in ((:,), (5:9,), (:, :, 2), (:, 2:3, 4), (2, 3, 4), (:, :, 2:3), (:, :, 3:2), (CartesianIndex(1, 2, 3),))
        part = view(array, indices...)
        @test part isa PoolArray && Array(part) == view(host, indices...)
    end
    fill!(view(reshape(view(array, :, :, 2), :), 2:3), 0)
    @test findall(iszero, vec(Array(array))) == [8, 9]
    @test_throws "contiguous" view(array, 1, :, 1)
    @test_throws "contiguous" view(array, [1, 3, 2, 4])
    @test_throws BoundsError view(array, :, :, 5)
    @test_throws DimensionMismatch reshape(array, 5, 5)
end

@testset "an array is a pointer in a ccall, and can still be freed at once" begin
    array = PoolArray(zeros(UInt8, 4))
    foreign_copy!(view(array, 2:3), UInt8[1, 1], 2)
    @test Array(array) == [0, 1, 1, 0]
    text = PoolArray(b"abc")
    @test foreign_copy!(zeros(UInt8, 3), text, 3) == b"abc"
    @test unsafe_free!(text)
end

@testset "wrapped memory is never freed, and its owner lives as long as a view" begin
    pool, collected = Pool(), Ref(false)
    @noinline function wrap_and_view()::PoolArray
        owner = finalizer(_ -> collected[] = true, Ref(PoolArray([1, 2, 3])))
        whole = unsafe_wrap(PoolArray, pointer(owner[]), 3; owner, pool)
        part = view(whole, 2:3)
        @test !unsafe_free!(whole)
        return part
    end
    part = wrap_and_view()
    GC.gc()
    @test !collected[] && Array(part) == [2, 3]
    @test !unsafe_free!(part) && stats(pool).frees == 0
    @test_throws ArgumentError unsafe_wrap(PoolArray, Ptr{Int}(0), (2, 2))
end
