# Exits with everything still in use. Its argument is the path of `foreign.c`, built.

# Registered before the package's own handler, so it runs after it, and still needs collections.
atexit(() -> foreach(_ -> PoolArray{UInt8}(undef, 2 << 20; pool=small), 1:20))

using Ebbpool
using Libdl: Libdl

const FOREIGN = only(ARGS)
const small, busy, dropped = Ebbpool.Pool(limit="8MiB"), Ebbpool.Pool(), Ebbpool.Pool()
const orphan = PoolArray([1, 2, 3]; pool=dropped, stream=Ebbpool.Stream(dropped))
finalize(dropped)

const started = Threads.Atomic{Int}(0)
for _ in 1:3
    errormonitor(Threads.@spawn begin
        array = fill!(PoolArray{Int}(undef, 1000; pool=busy), 0)
        Threads.atomic_add!(started, 1)
        while true
            unsafe_free!(copy(array))
        end
    end)
end
while started[] < 3
    sleep(0.01)
end

const full = Ebbpool.Pool(limit="2MiB")
const filler = PoolArray{UInt8}(undef, 2 << 20; pool=full)
Ebbpool.on_out_of_memory(println, full)
const allocate = Libdl.dlsym(Ebbpool.open_library(), :ebbpool_allocate)
@ccall FOREIGN.fail_after_exit(allocate::Ptr{Cvoid}, full::Ptr{Cvoid}, (2 << 20)::Csize_t)::Cvoid
