@testset "a tag belongs to its task, and what is discarded comes back as zeros" begin
    pool = Pool()
    cache, other = Ebbpool.tag(:cache; pool) do
        fill!(bytes(pool, 4MiB), 1), fetch(@async fill!(bytes(pool, 4MiB), 2))
    end
    Ebbpool.prepare_suspend!(pool; discard=:cache)
    @test stats(pool).spare_host_bytes == 4MiB
    @test_throws ArgumentError Ebbpool.suspend!(pool; tags=["weights"])
    Ebbpool.mark_registered!(pool, pointer(other), 4MiB)
    @test Ebbpool.suspend!(pool; discard=["cache"]).shared_bytes == 4MiB
    Ebbpool.unmark_registered!(pool, pointer(other))
    @test Ebbpool.suspend!(pool).held_bytes == 0
    @test Ebbpool.resume!(pool; tags="cache").zeroed_bytes == stats(pool).suspended_bytes == 4MiB
    @test Ebbpool.resume!(pool).held_bytes == 8MiB
    @test all(==(0), Array(cache)) && all(==(2), Array(other))
end
