// Announcements and graph pools, with no stream capturing.
#include "rig.hpp"

TEST(announcements_are_counted_and_keep_hooks_from_running) {
  const Rig rig({"limit=8MiB"});
  int runs = 0;
  OK(ebbpool_on_out_of_memory(
      rig.pool, [](const ebbpool_out_of_memory*, void* user) { count(user); }, nullptr, &runs, nullptr));
  void *live = rig.allocate(6 * MiB), *more;
  OK(ebbpool_announce_capture(rig.pool));
  OK(ebbpool_announce_capture(rig.pool));
  for (int left = 2; left > 0; --left) {
    CHECK(ebbpool_allocate(rig.pool, 6 * MiB, rig.stream, &more) == EBBPOOL_OUT_OF_MEMORY && runs == 0);
    OK(ebbpool_end_announcement(rig.pool));
  }
  CHECK(ebbpool_allocate(rig.pool, 6 * MiB, rig.stream, &more) == EBBPOOL_OUT_OF_MEMORY && runs == 1);
  INVALID(ebbpool_end_announcement(rig.pool), "no capture has been announced");
  OK(ebbpool_free(rig.pool, live));
}

TEST(a_listener_hears_both_ends_of_each_later_announcement) {
  static std::string heard;
  const Rig rig;
  const auto listen = [](bool begins, void* user) { *static_cast<std::string*>(user) += begins ? '(' : ')'; };
  INVALID(ebbpool_on_capture(nullptr, nullptr), "`listener`");
  OK(ebbpool_announce_capture(rig.pool));
  OK(ebbpool_on_capture(listen, &heard));
  OK(ebbpool_end_announcement(rig.pool));
  OK(ebbpool_announce_capture(rig.pool));
  OK(ebbpool_capture_begins(0, rig.stream));
  CHECK(heard == "((");
  OK(ebbpool_capture_ended(rig.stream));
  INVALID(ebbpool_capture_ended(rig.stream), "no capture");
  OK(ebbpool_end_announcement(rig.pool));
  CHECK(heard == "(())");
  ebbpool_pool* released;
  OK(ebbpool_pool_create(nullptr, &released));
  OK(ebbpool_announce_capture(released));
  OK(ebbpool_pool_release(released));
  CHECK(heard == "(())()");
}

TEST(a_graph_pool_keeps_its_memory_until_it_is_released_and_empty) {
  const Rig rig({"limit=8MiB"});
  ebbpool_graph_pool shared;
  void *pointer, *other;
  OK(ebbpool_graph_pool_create(rig.pool, &shared));
  OK(ebbpool_graph_allocate(rig.pool, shared, 6 * MiB, rig.stream, &pointer));
  OK(ebbpool_free(rig.pool, pointer));
  CHECK(ebbpool_allocate(rig.pool, 6 * MiB, rig.stream, &other) == EBBPOOL_OUT_OF_MEMORY);
  OK(ebbpool_graph_allocate(rig.pool, shared, 6 * MiB, rig.stream, &other));
  CHECK(other == pointer);
  OK(ebbpool_graph_pool_release(rig.pool, shared));
  CHECK(ebbpool_allocate(rig.pool, 6 * MiB, rig.stream, &other) == EBBPOOL_OUT_OF_MEMORY);
  OK(ebbpool_free_on(rig.pool, pointer, rig.stream));
  OK(ebbpool_free(rig.pool, rig.allocate(8 * MiB)));
  INVALID(ebbpool_graph_allocate(rig.pool, shared, 1, rig.stream, &other), "has released it");
  INVALID(ebbpool_graph_pool_release(rig.pool, shared), "has released it");
}

TEST(a_freed_pointer_of_a_graph_pool_can_be_made_live_again) {
  const Rig rig;
  ebbpool_graph_pool shared;
  void* pointer;
  OK(ebbpool_graph_pool_create(rig.pool, &shared));
  INVALID(ebbpool_graph_allocate(rig.pool, shared, MiB, rig.foreign_stream(), &pointer), "attached");
  OK(ebbpool_graph_allocate(rig.pool, shared, MiB, rig.stream, &pointer));
  INVALID(ebbpool_graph_allocate_at(rig.pool, shared, pointer, MiB, rig.stream), "not free");
  OK(ebbpool_free(rig.pool, pointer));
  OK(ebbpool_graph_allocate_at(rig.pool, shared, pointer, MiB, rig.stream));
  OK(ebbpool_free(rig.pool, pointer));
  INVALID(ebbpool_free(rig.pool, pointer), "not a live pointer");
  OK(ebbpool_graph_pool_release(rig.pool, shared));
}
