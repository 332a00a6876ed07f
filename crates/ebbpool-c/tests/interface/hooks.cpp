// Collectors and out-of-memory callbacks.
#include "rig.hpp"

namespace {

struct Story {
  const Rig& rig;
  void* garbage = nullptr;
  std::string told = "";
  ebbpool_hook hook = 0;
};

Story& story_of(void* user) { return *static_cast<Story*>(user); }
void note_collection(ebbpool_collection collection, void* user) { story_of(user).told += "EQF"[collection]; }

template <char name>
void note_callback(const ebbpool_out_of_memory* lack, void* user) {
  CHECK(lack->requested_bytes == 40 * MiB && lack->limit_bytes == 64 * MiB);
  story_of(user).told += name;
}

}  // namespace

TEST(hooks_run_in_order_until_they_are_removed) {
  const Rig rig({"limit=64MiB", "pressure=100%"});
  Story story{rig, rig.allocate(40 * MiB)};
  OK(ebbpool_on_out_of_memory(rig.pool, note_callback<'1'>, nullptr, &story, &story.hook));
  OK(ebbpool_on_collect(rig.pool, note_collection, nullptr, &story, nullptr));
  OK(ebbpool_on_out_of_memory(rig.pool, note_callback<'2'>, nullptr, &story, nullptr));
  void* pointer;
  CHECK(ebbpool_allocate(rig.pool, 40 * MiB, rig.stream, &pointer) == EBBPOOL_OUT_OF_MEMORY && story.told == "QF12");
  OK(ebbpool_remove_hook(rig.pool, story.hook));
  INVALID(ebbpool_remove_hook(rig.pool, story.hook), "no hook");
  CHECK(ebbpool_allocate(rig.pool, 40 * MiB, rig.stream, &pointer) == EBBPOOL_OUT_OF_MEMORY && story.told == "QF12QF2");
  CHECK(stats_of(rig.pool).collections == 4);
}

TEST(pressure_asks_for_an_early_collection) {
  const Rig rig({"limit=64MiB", "pressure=50%"});
  Story story{rig};
  OK(ebbpool_on_collect(rig.pool, note_collection, nullptr, &story, nullptr));
  for (int i = 0; i < 15; ++i) rig.allocate(4 * MiB);
  CHECK(!story.told.empty() && story.told.find_first_not_of('E') == std::string::npos);
}

TEST(a_hook_may_free_allocate_fail_compact_and_remove_itself) {
  const Rig rig({"limit=64MiB", "pressure=100%"});
  Story story{rig, rig.allocate(40 * MiB)};
  const auto collect = [](ebbpool_collection, void* user) {
    Story& it = story_of(user);
    void* pointer;
    CHECK(ebbpool_allocate(it.rig.pool, 40 * MiB, it.rig.stream, &pointer) == EBBPOOL_OUT_OF_MEMORY);
    OK(ebbpool_free(it.rig.pool, it.garbage));
    CHECK(returns(it.rig.filled(MiB, 0)));
    OK(ebbpool_compact(it.rig.pool, false, nullptr, 0));
    OK(ebbpool_remove_hook(it.rig.pool, it.hook));
    it.told += "ran ";
  };
  OK(ebbpool_on_collect(rig.pool, collect, [](void* user) { story_of(user).told += "done"; }, &story, &story.hook));
  CHECK(returns(rig.filled(40 * MiB, 0)) && story.told == "ran done");
}

TEST(user_data_is_given_up_once_on_failure_on_removal_and_with_the_last_count) {
  ebbpool_pool* pool;
  OK(ebbpool_pool_create(nullptr, &pool));
  int done = 0;
  ebbpool_hook hook;
  INVALID(ebbpool_on_collect(pool, nullptr, count, &done, &hook), "`collector`");
  INVALID(ebbpool_on_out_of_memory(pool, nullptr, count, &done, &hook), "`callback`");
  CHECK(done == 2);
  OK(ebbpool_on_collect(pool, note_collection, count, &done, &hook));
  OK(ebbpool_on_out_of_memory(pool, note_callback<'1'>, count, &done, nullptr));
  OK(ebbpool_remove_hook(pool, hook));
  OK(ebbpool_pool_retain(pool));
  OK(ebbpool_pool_release(pool));
  CHECK(done == 3);
  OK(ebbpool_pool_release(pool));
  CHECK(done == 4);
}
