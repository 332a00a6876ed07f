// Suspending, resuming, tags and spilling.
#include "rig.hpp"

TEST(tags_are_suspended_discarded_and_resumed_apart) {
  const Rig rig({"keep_host_memory=on"});
  const auto tagged = [&](const char* name) {
    ebbpool_tag_scope scope;
    OK(ebbpool_tag_begin(rig.pool, name, &scope));
    const ebbpool_buffer buffer = rig.filled(4 * MiB, *name);
    OK(ebbpool_tag_end(rig.pool, scope));
    INVALID(ebbpool_tag_end(rig.pool, scope), "no open tag");
    return buffer;
  };
  const ebbpool_buffer weights = tagged("weights"), cache = tagged("cache");
  const char *const kept[] = {"weights", nullptr}, *const dropped[] = {"cache", nullptr}, *const wrong[] = {"x", nullptr};
  INVALID(ebbpool_suspend(rig.pool, wrong, nullptr, nullptr, 0), "no tag \"x\"");
  OK(ebbpool_prepare_suspend(rig.pool, nullptr, dropped));
  CHECK(stats_of(rig.pool).spare_host_bytes == 4 * MiB);

  ebbpool_suspended suspended;
  OK(ebbpool_suspend(rig.pool, nullptr, dropped, &suspended, sizeof suspended));
  CHECK(suspended.copied_bytes == 4 * MiB && suspended.discarded_bytes == 4 * MiB && suspended.held_bytes == 0);
  CHECK(stats_of(rig.pool).suspended_bytes == 4 * MiB && rig.read(weights, 3 * MiB, 2) == "ww");
  ebbpool_resumed resumed;
  OK(ebbpool_resume(rig.pool, kept, &resumed, sizeof resumed));
  CHECK(resumed.held_bytes == 4 * MiB && stats_of(rig.pool).discarded_bytes == 4 * MiB);
  OK(ebbpool_resume(rig.pool, nullptr, &resumed, sizeof resumed));
  CHECK(resumed.zeroed_bytes == 4 * MiB && stats_of(rig.pool).spare_host_bytes == 4 * MiB);
  CHECK(rig.read(weights, 0, 2) == "ww" && rig.read(cache, 3 * MiB, 2) == std::string(2, 0));
  CHECK(returns(weights) && returns(cache));
}

TEST(a_registered_pointer_stays_on_the_device) {
  const Rig rig;
  void* const pointer = rig.allocate(MiB);
  OK(ebbpool_mark_registered(rig.pool, pointer, MiB));
  ebbpool_suspended suspended;
  OK(ebbpool_suspend(rig.pool, nullptr, nullptr, &suspended, sizeof suspended));
  CHECK(suspended.shared_bytes == MiB && suspended.held_bytes == 2 * MiB);
  OK(ebbpool_unmark_registered(rig.pool, pointer));
  OK(ebbpool_suspend(rig.pool, nullptr, nullptr, nullptr, 0));
  CHECK(stats_of(rig.pool).held_bytes == 0);
  OK(ebbpool_free(rig.pool, pointer));
  OK(ebbpool_trim(rig.pool, 0, true, nullptr, 0));
  CHECK(stats_of(rig.pool).suspended_bytes == 0);
}
