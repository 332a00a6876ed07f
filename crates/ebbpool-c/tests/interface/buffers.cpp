// Counted buffers, and compacting around them.
#include "rig.hpp"

TEST(a_freed_reference_stays_dead_when_its_memory_is_reused) {
  const Rig rig;
  ebbpool_buffer_info before, after;
  const ebbpool_buffer dead = rig.filled(100, 'a');
  OK(ebbpool_buffer_describe(dead, &before, sizeof before));
  CHECK(returns(dead));
  const ebbpool_buffer heir = rig.filled(100, 'b');
  OK(ebbpool_buffer_describe(heir, &after, sizeof after));
  CHECK(after.address == before.address && after.size == 100);
  char byte = 0;
  ebbpool_buffer view;
  FAILS(ebbpool_buffer_describe(dead, nullptr, 0), USE_AFTER_FREE, "EBBPOOL_TRACK=1");
  FAILS(ebbpool_buffer_view(dead, 0, 1, &view), USE_AFTER_FREE, "freed");
  FAILS(ebbpool_buffer_use(dead, rig.stream, true, nullptr), USE_AFTER_FREE, "freed");
  FAILS(ebbpool_buffer_export(dead, rig.stream, true, nullptr), USE_AFTER_FREE, "freed");
  FAILS(ebbpool_buffer_read(dead, 0, &byte, 1, rig.stream), USE_AFTER_FREE, "freed");
  FAILS(ebbpool_buffer_write(dead, 0, &byte, 1, rig.stream), USE_AFTER_FREE, "freed");
  FAILS(ebbpool_buffer_fill(dead, 0, 1, &byte, 1, rig.stream), USE_AFTER_FREE, "freed");
  FAILS(ebbpool_buffer_copy(heir, 0, dead, 0, 1, rig.stream), USE_AFTER_FREE, "freed");
  CHECK(!returns(dead) && !returns(0) && rig.read(heir, 0, 2) == "bb");
  INVALID(ebbpool_buffer_free(heir + 1000, nullptr), "not a buffer");
  INVALID(ebbpool_buffer_describe(0, nullptr, 0), "not a buffer");
  CHECK(returns(heir));
}

TEST(tracking_says_where_a_buffer_was_freed) {
  const Rig rig({"track=on"});
  const ebbpool_buffer buffer = rig.filled(1, 0);
  CHECK(returns(buffer));
  FAILS(ebbpool_buffer_describe(buffer, nullptr, 0), USE_AFTER_FREE, "freed at:");
  CHECK(error_says("tracking_says_where") || error_says("returns"));
}

TEST(the_memory_returns_with_the_last_view) {
  const Rig rig;
  ebbpool_buffer all = rig.filled(8, '-'), tail, end;
  OK(ebbpool_buffer_write(all, 4, "wxyz", 4, rig.stream));
  OK(ebbpool_buffer_view(all, 4, 4, &tail));
  INVALID(ebbpool_buffer_view(tail, 2, 3, &end), "not a range");
  INVALID(ebbpool_buffer_view(tail, 2, SIZE_MAX, &end), "not a range");
  OK(ebbpool_buffer_view(tail, 2, 2, &end));
  void *first, *last;
  OK(ebbpool_buffer_use(all, rig.stream, true, &first));
  OK(ebbpool_buffer_export(end, rig.stream, true, &last));
  CHECK(last == static_cast<char*>(first) + 6);
  CHECK(!returns(all) && !returns(tail) && rig.live() == 8);
  CHECK(rig.read(end, 0, 2) == "yz" && returns(end) && stats_of(rig.pool).frees == 1);
}

TEST(fills_and_copies_cross_streams_and_pools) {
  const Rig rig, other;
  const ebbpool_buffer from = rig.filled(8, '-'), to = other.filled(8, '.');
  OK(ebbpool_buffer_fill(from, 1, 6, "abc", 3, other.stream));
  OK(ebbpool_buffer_copy(to, 1, from, 2, 6, rig.foreign_stream()));
  INVALID(ebbpool_buffer_fill(to, 0, 8, "abc", 3, rig.stream), "whole number");
  INVALID(ebbpool_buffer_fill(to, 0, 8, "abc", 0, rig.stream), "whole number");
  INVALID(ebbpool_buffer_copy(to, 0, to, 1, 4, rig.stream), "overlaps");
  INVALID(ebbpool_buffer_write(to, 7, "ab", 2, rig.stream), "not a range");
  OK(ebbpool_buffer_read(to, 8, nullptr, 0, rig.stream));
  CHECK(rig.read(to, 0, 8) == ".bcabc-." && returns(from) && returns(to));
}

TEST(wrapped_memory_is_never_freed_and_its_owner_is_told_once) {
  const Rig rig;
  void* pointer = rig.allocate(16);
  int told = 0;
  ebbpool_buffer wrapped, view;
  OK(ebbpool_buffer_wrap(rig.pool, pointer, 16, rig.stream, count, &told, &wrapped));
  OK(ebbpool_buffer_view(wrapped, 0, 1, &view));
  CHECK(!returns(wrapped) && told == 0 && !returns(view) && !returns(view) && told == 1 && rig.live() == 16);
  INVALID(ebbpool_buffer_wrap(rig.pool, nullptr, 16, rig.stream, count, &told, &wrapped), "cannot be");
  INVALID(ebbpool_buffer_wrap(rig.pool, pointer, SIZE_MAX, rig.stream, count, &told, &wrapped), "cannot be");
  INVALID(ebbpool_buffer_wrap(nullptr, pointer, 16, rig.stream, count, &told, &wrapped), "`pool`");
  CHECK(told == 4);
}

TEST(a_long_chain_of_wrappers_is_undone_on_a_short_stack) {
  static int depth, deepest, told;
  const Rig rig;
  void* pointer = rig.allocate(16);
  const auto free_previous = [](void* previous) {
    if (++depth > deepest) deepest = depth;
    OK(ebbpool_buffer_free(reinterpret_cast<uintptr_t>(previous), nullptr));
    --depth;
    ++told;
  };
  ebbpool_buffer last = 0;
  for (int i = 0; i < 10000; ++i) {
    OK(ebbpool_buffer_wrap(rig.pool, pointer, 16, rig.stream, free_previous, reinterpret_cast<void*>(last), &last));
  }
  CHECK(!returns(last) && told == 10000 && deepest == 8);
}

TEST(a_buffer_keeps_its_pool) {
  const Rig rig;
  const ebbpool_buffer buffer = Rig().filled(4, 'k');
  CHECK(rig.read(buffer, 0, 4) == "kkkk" && returns(buffer));
}

// A small buffer in the place of a large one, so that it pins a large piece of physical memory.
static ebbpool_buffer survivor(const Rig& rig) {
  OK(ebbpool_free(rig.pool, rig.allocate(64 * MiB)));
  return rig.filled(2 * MiB, 's');
}

static ebbpool_compacted compact(const Rig& rig, bool force) {
  ebbpool_compacted compacted;
  OK(ebbpool_compact(rig.pool, force, &compacted, sizeof compacted));
  return compacted;
}

TEST(compacting_copies_a_buffer_that_was_never_exported) {
  const Rig rig({"release=never"});
  const ebbpool_buffer buffer = survivor(rig);
  ebbpool_trimmed trimmed;
  OK(ebbpool_stream_synchronize(rig.pool, rig.stream));
  OK(ebbpool_trim(rig.pool, 0, false, &trimmed, sizeof trimmed));
  CHECK(trimmed.pinned_bytes > 0);
  const ebbpool_compacted compacted = compact(rig, false);
  CHECK(compacted.copied_bytes == 2 * MiB && compacted.held_bytes == 2 * MiB);
  CHECK(rig.read(buffer, 0, 2 * MiB) == std::string(2 * MiB, 's') && returns(buffer));
}

TEST(compacting_copies_exports_and_pointers_only_by_force) {
  for (const bool exported : {true, false}) {
    const Rig rig({"release=never"});
    const ebbpool_buffer buffer = survivor(rig);
    if (exported) OK(ebbpool_buffer_export(buffer, rig.stream, false, nullptr));
    if (!exported) rig.allocate(2 * MiB);
    const ebbpool_compacted gentle = compact(rig, false);
    CHECK(gentle.copied_bytes == 0 && gentle.skipped_bytes > 0);
    CHECK(compact(rig, true).held_bytes == rig.live());
    CHECK(rig.read(buffer, 2 * MiB - 2, 2) == "ss" && returns(buffer));
  }
}

TEST(buffers_keep_their_contents_while_another_thread_compacts) {
  const Rig rig;
  on_threads(4, [&](int thread) {
    for (int turn = 0; turn < 20; ++turn) {
      if (thread == 0) compact(rig, false);
      OK(ebbpool_free(rig.pool, rig.allocate(16 * MiB)));
      const char byte = static_cast<char>('a' + thread);
      const ebbpool_buffer from = rig.filled(2 * MiB, byte), to = rig.filled(64, '?');
      OK(ebbpool_buffer_copy(to, 0, from, MiB, 64, rig.stream));
      CHECK(rig.read(to, 0, 64) == std::string(64, byte));
      OK(ebbpool_buffer_free(from, nullptr));
      OK(ebbpool_buffer_free(to, nullptr));
    }
  });
  CHECK(rig.live() == 0);
}

TEST(only_what_may_block_goes_through_the_blocking_function) {
  static int blocked;
  const ebbpool_blocking counting = [](void (*work)(void*), void* argument) { ++blocked, work(argument); };
  ebbpool_pool* pool;
  ebbpool_stream stream;
  OK(create({"release=never"}, &pool));
  OK(ebbpool_stream_create(pool, 0, &stream));
  const auto make = [&](ebbpool_stream on) {
    ebbpool_buffer buffer;
    OK(ebbpool_buffer_create_with(pool, 256, on, counting, &buffer));
    return buffer;
  };
  const auto free_blocks = [&](ebbpool_buffer buffer) {
    bool returned = false;
    blocked = 0;
    OK(ebbpool_buffer_free_with(buffer, counting, &returned));
    CHECK(returned);
    return blocked == 1;
  };
  const ebbpool_buffer last_of_pool = make(nullptr), last_of_stream = make(stream);
  CHECK(blocked == 2);
  const ebbpool_buffer warm = make(stream), on_two_streams = make(stream);
  CHECK(blocked == 2 && !free_blocks(warm));
  OK(ebbpool_buffer_use(on_two_streams, nullptr, false, nullptr));
  CHECK(free_blocks(on_two_streams));
  ebbpool_buffer none;
  INVALID(ebbpool_buffer_create_with(pool, 64 * MiB, stream, [](void (*)(void*), void*) {}, &none), "`blocking`");
  OK(ebbpool_stream_release(pool, stream));
  CHECK(free_blocks(last_of_stream) && stats_of(pool).live_bytes == 256);
  OK(ebbpool_pool_release(pool));
  CHECK(free_blocks(last_of_pool));
}
