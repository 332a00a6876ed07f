// Sharing buffers with other processes. They are forks, so the pools are on the host.
#include <csignal>

#include "rig.hpp"

TEST(another_process_writes_to_a_buffer_that_its_export_keeps) {
  const Rig rig({"backend=host"});
  const ebbpool_buffer whole = rig.filled(4 * MiB, 'p');
  ebbpool_buffer part;
  ebbpool_ipc_handle handle, unused;
  OK(ebbpool_buffer_view(whole, 1, 2, &part));
  OK(ebbpool_ipc_export(part, rig.stream, &handle));
  OK(ebbpool_ipc_export(part, rig.stream, &unused));
  CHECK(!returns(part) && succeeds_in_a_child([&] {
    const Rig own({"backend=host"});
    ebbpool_buffer import;
    OK(ebbpool_ipc_import(own.pool, &handle, own.stream, &import));
    CHECK(own.read(import, 0, 2) == "pp" && own.live() == 0);
    OK(ebbpool_buffer_fill(import, 0, 2, "c", 1, own.stream));
    INVALID(ebbpool_ipc_export(import, own.stream, &handle), "copy it");
    CHECK(!returns(import));
  }));
  CHECK(rig.read(whole, 0, 4) == "pccp" && !returns(whole));
  OK(ebbpool_ipc_collect());
  bool cancelled = false;
  CHECK(rig.live() == 4 * MiB);
  OK(ebbpool_ipc_cancel(&unused, &cancelled));
  CHECK(cancelled && rig.live() == 0);
  INVALID(ebbpool_ipc_import(rig.pool, &handle, rig.stream, &part), "stale");
}

TEST(a_wrapped_pointer_is_freed_once_its_importer_is_killed) {
  static const Rig* const rig = new Rig({"backend=host"});
  void* const pointer = rig->allocate(MiB);
  const auto done = [](void* block) { OK(ebbpool_free(rig->pool, block)); };
  ebbpool_buffer buffer;
  ebbpool_ipc_handle handle;
  OK(ebbpool_buffer_wrap(rig->pool, pointer, MiB, rig->stream, done, pointer, &buffer));
  OK(ebbpool_ipc_export(buffer, rig->stream, &handle));
  CHECK(!returns(buffer) && rig->live() == MiB);
  CHECK(!succeeds_in_a_child([&] {
    const Rig own({"backend=host"});
    OK(ebbpool_ipc_import(own.pool, &handle, own.stream, &buffer));
    raise(SIGKILL);
  }));
  while (rig->live() > 0) std::this_thread::yield();
}

TEST(a_bad_ipc_argument_is_refused) {
  const Rig rig;
  ebbpool_buffer buffer = rig.filled(1, 0);
  ebbpool_ipc_handle handle{};
  INVALID(ebbpool_ipc_export(buffer, rig.stream, nullptr), "`out` is NULL");
  INVALID(ebbpool_ipc_import(rig.pool, nullptr, rig.stream, &buffer), "`handle` is NULL");
  INVALID(ebbpool_ipc_import(rig.pool, &handle, rig.stream, &buffer), "not an IPC handle");
  INVALID(ebbpool_ipc_cancel(&handle, nullptr), "not an IPC handle");
  CHECK(returns(buffer));
  FAILS(ebbpool_ipc_export(buffer, rig.stream, &handle), USE_AFTER_FREE, "freed");
}
