// Bare pointers, and the streams that they are allocated on.
#include "rig.hpp"

TEST(foreign_interior_and_second_frees_are_errors_that_lose_nothing) {
  const Rig rig, other;
  char* pointer = static_cast<char*>(rig.allocate(1000));
  const ebbpool_buffer buffer = rig.filled(24, 0);
  void* of_buffer;
  OK(ebbpool_buffer_use(buffer, rig.stream, false, &of_buffer));
  for (void* wrong : {static_cast<void*>(&pointer), static_cast<void*>(pointer + 256), of_buffer, other.allocate(1)}) {
    INVALID(ebbpool_free(rig.pool, wrong), "not a live pointer");
    INVALID(ebbpool_free_on(rig.pool, wrong, rig.stream), "not a live pointer");
  }
  CHECK(rig.live() == 1024);
  OK(ebbpool_free(rig.pool, pointer));
  INVALID(ebbpool_free(rig.pool, pointer), "freed already");
  CHECK(returns(buffer) && rig.live() == 0);
}

TEST(odd_sizes_and_alignments) {
  const Rig rig({"limit=64MiB"});
  CHECK(rig.allocate(0) == nullptr);
  OK(ebbpool_free(rig.pool, nullptr));
  OK(ebbpool_free_on(rig.pool, nullptr, rig.stream));
  void* pointer = nullptr;
  for (const std::size_t size : {65 * MiB, std::size_t{1} << 50, SIZE_MAX - 3, SIZE_MAX}) {
    CHECK(ebbpool_allocate(rig.pool, size, rig.stream, &pointer) == EBBPOOL_OUT_OF_MEMORY && pointer == nullptr);
  }
  INVALID(ebbpool_allocate_aligned(rig.pool, 1, 768, rig.stream, &pointer), "power of two");
  CHECK(reinterpret_cast<std::uintptr_t>(rig.allocate(1)) % 256 == 0);
  OK(ebbpool_allocate_aligned(rig.pool, 1, 65536, rig.stream, &pointer));
  CHECK(reinterpret_cast<std::uintptr_t>(pointer) % 65536 == 0);
  OK(ebbpool_free(rig.pool, pointer));
  CHECK(rig.live() == 1);
}

TEST(every_kind_of_stream_allocates_and_frees_for_every_other) {
  const Rig rig;
  const ebbpool_stream attached = rig.foreign_stream(), fenced = rig.new_stream(EBBPOOL_FENCE_EVERY_FREE);
  OK(ebbpool_stream_attach(rig.pool, attached, 0));
  const auto legacy = reinterpret_cast<ebbpool_stream>(1), per_thread = reinterpret_cast<ebbpool_stream>(2);
  const ebbpool_stream all[] = {nullptr, legacy, per_thread, rig.stream, attached, fenced, rig.foreign_stream()};
  for (const ebbpool_stream from : all) {
    void* pointer;
    for (const ebbpool_stream to : all) {
      OK(ebbpool_allocate(rig.pool, MiB, from, &pointer));
      OK(ebbpool_stream_synchronize(rig.pool, from));
      OK(ebbpool_free_on(rig.pool, pointer, to));
    }
    OK(ebbpool_allocate(rig.pool, MiB, from, &pointer));
    OK(ebbpool_free(rig.pool, pointer));
  }
  ebbpool_trimmed trimmed;
  OK(ebbpool_trim(rig.pool, 0, true, &trimmed, sizeof trimmed));
  CHECK(trimmed.held_bytes == 0 && trimmed.released_bytes > 0);
  INVALID(ebbpool_stream_attach(rig.pool, per_thread, 0), "per-thread");
}

TEST(attaching_is_counted_and_a_buffer_keeps_its_stream) {
  const Rig rig;
  const ebbpool_stream stream = rig.foreign_stream();
  INVALID(ebbpool_stream_release(rig.pool, stream), "not attached");
  INVALID(ebbpool_stream_attach(rig.pool, stream, 6), "0x6");
  OK(ebbpool_stream_attach(rig.pool, stream, 0));
  OK(ebbpool_stream_attach(rig.pool, stream, 0));
  ebbpool_buffer buffer;
  void* pointer;
  OK(ebbpool_buffer_create(rig.pool, 8, stream, &buffer));
  OK(ebbpool_allocate(rig.pool, 8, stream, &pointer));
  OK(ebbpool_stream_release(rig.pool, stream));
  INVALID(ebbpool_stream_release(rig.pool, stream), "free them first");
  CHECK(returns(buffer));
  OK(ebbpool_stream_release(rig.pool, stream));
  INVALID(ebbpool_stream_release(rig.pool, stream), "not attached");
  OK(ebbpool_free(rig.pool, pointer));

  const ebbpool_stream ours = rig.new_stream();
  OK(ebbpool_buffer_create(rig.pool, 2, ours, &buffer));
  OK(ebbpool_buffer_write(buffer, 0, "ab", 2, ours));
  OK(ebbpool_stream_release(rig.pool, ours));
  CHECK(rig.read(buffer, 0, 2) == "ab" && returns(buffer) && rig.live() == 0);
}

TEST(a_new_stream_on_the_host_never_has_the_value_of_an_attached_one) {
  const Rig rig({"backend=host"});
  const ebbpool_stream next = static_cast<char*>(rig.stream) + 1;
  OK(ebbpool_stream_attach(rig.pool, next, 0));
  CHECK(rig.new_stream() != next);
}

TEST(each_of_many_attached_streams_is_warm) {
  const Rig rig({"release=never"});
  std::vector<ebbpool_stream> streams(1200);
  for (ebbpool_stream& stream : streams) stream = rig.new_stream();
  for (const ebbpool_stream stream : streams) {
    const auto turn = [&] {
      void* pointer;
      OK(ebbpool_allocate(rig.pool, 256, stream, &pointer));
      OK(ebbpool_free_on(rig.pool, pointer, stream));
      return stats_of(rig.pool).driver_calls;
    };
    const std::uint64_t calls = turn();
    CHECK(turn() == calls);
    OK(ebbpool_stream_release(rig.pool, stream));
  }
}

TEST(threads_on_their_own_streams_never_share_memory) {
  const Rig rig;
  on_threads(16, [&](int thread) {
    const ebbpool_stream stream = rig.new_stream();
    for (int turn = 0; turn < 200; ++turn) {
      void* pointer;
      ebbpool_buffer buffer;
      int mark = thread * 1000 + turn, seen = -1;
      OK(ebbpool_allocate(rig.pool, 4 + turn * 100, stream, &pointer));
      OK(ebbpool_buffer_wrap(rig.pool, pointer, 4, stream, nullptr, nullptr, &buffer));
      OK(ebbpool_buffer_write(buffer, 0, &mark, 4, stream));
      std::this_thread::yield();
      OK(ebbpool_buffer_read(buffer, 0, &seen, 4, stream));
      CHECK(seen == mark && !returns(buffer));
      OK(ebbpool_free(rig.pool, pointer));
    }
    OK(ebbpool_stream_release(rig.pool, stream));
  });
  CHECK(rig.live() == 0);
}

TEST(of_threads_that_race_to_free_the_pointers_of_others_exactly_one_succeeds) {
  const Rig rig;
  std::vector<void*> pointers(600);
  for (std::size_t i = 0; i < pointers.size(); i += 2) {
    std::thread([&] { pointers[i] = rig.allocate(256), pointers[i + 1] = rig.allocate(256); }).join();
  }
  std::atomic<std::size_t> freed{0};
  on_threads(4, [&](int) {
    for (void* pointer : pointers) freed += ebbpool_free(rig.pool, pointer) == EBBPOOL_OK;
  });
  CHECK(freed == pointers.size() && rig.live() == 0);
}

TEST(a_pointer_can_be_freed_after_several_streams_or_the_device) {
  const Rig rig({"limit=8MiB"});
  const ebbpool_stream streams[] = {rig.stream, rig.new_stream(), rig.foreign_stream(), nullptr};
  for (std::size_t count = 1; count <= 4; ++count) {
    void* pointer = rig.allocate(8 * MiB);
    INVALID(ebbpool_free_after(rig.pool, pointer, streams, 0), "`count`");
    INVALID(ebbpool_free_after(rig.pool, pointer, nullptr, count), "`streams`");
    OK(ebbpool_free_after(rig.pool, pointer, streams, count));
    INVALID(ebbpool_free_after_device(rig.pool, pointer), "not a live pointer");
    OK(ebbpool_free_after_device(rig.pool, rig.allocate(8 * MiB)));
  }
  OK(ebbpool_free_after(rig.pool, nullptr, streams, 1));
  OK(ebbpool_free_after_device(rig.pool, nullptr));
  CHECK(rig.live() == 0);
}
