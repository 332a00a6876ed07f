// Libraries that use a pool in place of their own allocator.
#include "rig.hpp"

namespace {

struct Library {
  const Rig& rig;
  ebbpool_client client;

  Library(const Rig& on, const char* name, std::uint32_t flags = 0) : rig(on) {
    OK(ebbpool_client_open(rig.pool, name, flags, &client));
  }

  ebbpool_status allocate(std::size_t size, void** out) const {
    return ebbpool_client_allocate(rig.pool, client, size, 1, nullptr, 0, out);
  }

  ebbpool_status free(void* pointer) const { return ebbpool_client_free(rig.pool, client, pointer, nullptr, 0); }

  ebbpool_client_stats stats() const {
    ebbpool_client_stats stats;
    OK(ebbpool_client_get_stats(rig.pool, client, &stats, sizeof stats));
    return stats;
  }
};

}  // namespace

TEST(a_client_is_known_by_its_name) {
  const Rig rig;
  const Library first(rig, "first"), second(rig, "second", EBBPOOL_REUSE_AFTER_DEVICE);
  CHECK(first.client != second.client && Library(rig, "first").client == first.client);
  ebbpool_client other;
  void* pointer;
  INVALID(ebbpool_client_open(rig.pool, nullptr, 0, &other), "name");
  INVALID(ebbpool_client_open(rig.pool, "third", 8, &other), "0x8");
  INVALID(ebbpool_client_allocate(rig.pool, 9, 1, 1, nullptr, 0, &pointer), "no client 9");
  for (int count = 2; count < 64; ++count) Library(rig, std::to_string(count).c_str());
  FAILS(ebbpool_client_open(rig.pool, "one too many", 0, &other), UNAVAILABLE, "64 clients");
}

TEST(a_clients_blocks_are_rounded_and_aligned_and_freed_once) {
  const Rig rig;
  const Library library(rig, "library");
  void *odd = rig.allocate(256), *pointer, *wide;
  OK(library.allocate(0, &pointer));
  CHECK(pointer == nullptr);
  OK(library.free(pointer));
  OK(library.allocate(1, &pointer));
  OK(ebbpool_client_allocate(rig.pool, library.client, 513, 8192, rig.foreign_stream(), 0, &wide));
  CHECK(reinterpret_cast<std::uintptr_t>(pointer) % 512 == 0 && reinterpret_cast<std::uintptr_t>(wide) % 8192 == 0);
  CHECK(library.stats().live_bytes == 1536);
  OK(ebbpool_client_free(rig.pool, library.client, pointer, &rig.stream, 1));
  OK(ebbpool_client_free_after_device(rig.pool, library.client, wide));
  INVALID(library.free(pointer), "not a live pointer");
  OK(ebbpool_free(rig.pool, odd));
  OK(ebbpool_client_trim(rig.pool, library.client));
  CHECK(stats_of(rig.pool).held_bytes == 0 && library.stats().peak_held_bytes > 0);
  OK(ebbpool_client_reset_peak(rig.pool, library.client));
  CHECK(library.stats().peak_held_bytes == 0);
}

TEST(a_block_that_the_caller_keeps_is_freed_once_by_either_way) {
  const Rig rig;
  const Library library(rig, "library");
  // The first takes the slow path, which lists it.
  ebbpool_block blocks[4];
  static int blocked;
  blocked = 0;
  const ebbpool_blocking counting = [](void (*work)(void*), void* argument) { ++blocked, work(argument); };
  for (ebbpool_block& block : blocks) {
    OK(ebbpool_client_allocate_block(rig.pool, library.client, 1, nullptr, 0, counting, &block));
  }
  CHECK(blocked == 1);
  CHECK(!blocks[0].unlisted && blocks[1].unlisted && blocks[1].pointer != blocks[2].pointer);
  INVALID(library.free(blocks[1].pointer), "not a live pointer");
  OK(ebbpool_client_list_block(rig.pool, &blocks[1]));
  OK(library.free(blocks[1].pointer));
  OK(ebbpool_client_list_block(rig.pool, &blocks[2]));
  const Rig other;
  CHECK(ebbpool_client_free_block(other.pool, Library(other, "library").client, &blocks[3], nullptr) != EBBPOOL_OK);
  for (int index : {0, 2, 3}) OK(ebbpool_client_free_block(rig.pool, library.client, &blocks[index], counting));
  CHECK(blocked == 3);
  INVALID(ebbpool_client_free_block(rig.pool, library.client, &blocks[1], nullptr), "not a live pointer");
  for (int index : {0, 2, 3}) CHECK(blocks[index].pointer == nullptr);
  CHECK(library.stats().live_bytes == 0);
}

TEST(a_clients_limit_binds_it_alone) {
  const Rig rig({"limit=64MiB"});
  const Library capped(rig, "capped"), other(rig, "other");
  void *first, *second, *others;
  OK(ebbpool_client_set_limit(rig.pool, capped.client, 16 * MiB));
  OK(other.allocate(30 * MiB, &others));
  OK(capped.allocate(10 * MiB, &first));
  CHECK(capped.allocate(10 * MiB, &second) == EBBPOOL_OUT_OF_MEMORY);
  CHECK(capped.stats().held_bytes <= 16 * MiB && capped.stats().limit_bytes == 16 * MiB);
  OK(ebbpool_client_set_limit(rig.pool, capped.client, EBBPOOL_NONE));
  OK(capped.allocate(10 * MiB, &second));
  for (void* pointer : {first, second}) OK(capped.free(pointer));
  OK(other.free(others));
}

TEST(the_end_of_a_capture_that_nobody_began_is_an_error) {
  INVALID(ebbpool_capture_ended(reinterpret_cast<ebbpool_stream>(0x1000)), "no capture has been announced");
  INVALID(ebbpool_peer_access_enabled(0, -2), "not the number of a GPU");
}
