// The part of test_torch_host.cpp that sends storages. This process is also the receiver, at other addresses.
#pragma once

bool has_gil = false;
int imports_with_gil = 0;

extern "C" {

int PyGILState_Check() { return has_gil; }
void *PyEval_SaveThread() { return has_gil = false, &has_gil; }
void PyEval_RestoreThread(void *state) { has_gil = state == &has_gil; }

decltype(ebbpool_ipc_import) __real_ebbpool_ipc_import;

ebbpool_status __wrap_ebbpool_ipc_import(const ebbpool_pool *owner, const ebbpool_ipc_handle *handle,
                                         ebbpool_stream stream, ebbpool_buffer *out) {
  imports_with_gil += has_gil;
  return __real_ebbpool_ipc_import(owner, handle, stream, out);
}

}  // extern "C"

namespace ipc {

c10::intrusive_ptr<c10::StorageImpl> storage_of(c10::DataPtr data, size_t size) {
  return c10::make_intrusive<c10::StorageImpl>(c10::StorageImpl::use_byte_size_t(), size, std::move(data), nullptr, false);
}

std::string send(c10::StorageImpl &storage) {
  char answer[1024];
  const int size = ebbpool_torch_export(&storage, answer, sizeof answer);
  TORCH_CHECK(size >= 0, answer);
  return {answer, static_cast<size_t>(size)};
}

int64_t collected() {
  EXPECT(ebbpool_ipc_collect() == EBBPOOL_OK);
  return allocated().current;
}

void a_block_lasts_until_its_storage_and_its_imports_are_gone() {
  auto storage = storage_of(allocate(40 * MIB), 40 * MIB);
  char *const bytes = static_cast<char *>(storage->mutable_data());
  std::string first = send(*storage), second;
  {
    const c10::cuda::CUDAStreamGuard guard(c10::cuda::getStreamFromPool());
    second = send(*storage);
  }
  static_cast<char *>(caching::getIpcDevPtr(first).get())[40 * MIB - 1] = 7;
  EXPECT(storage->data() == bytes && bytes[40 * MIB - 1] == 7 && collected() == 40 * MIB);
  std::shared_ptr<void> import = caching::getIpcDevPtr(first);

  // As `resize_(0)` does, which FSDP calls.
  storage->set_data_ptr_noswap(allocate(0));
  std::memset(allocate(200 * MIB).get(), 9, 200 * MIB);
  caching::emptyCache();
  EXPECT(static_cast<char *>(import.get())[40 * MIB - 1] == 7);
  import.reset();
  EXPECT(collected() == 40 * MIB);
  EXPECT(caching::getIpcDevPtr(second) != nullptr);
  EXPECT(collected() == 0 && fails_with("stale", [&] { caching::getIpcDevPtr(first); }));
}

void a_late_free_still_waits_for_the_stream_that_was_current_at_the_storages_end() {
  auto storage = storage_of(allocate(MIB), MIB);
  std::shared_ptr<void> import = caching::getIpcDevPtr(send(*storage));
  const c10::cuda::CUDAStream side = c10::cuda::getStreamFromPool();
  const c10::cuda::CUDAStreamGuard guard(side);
  storage.reset();
  awaited.clear();
  import.reset();
  EXPECT(collected() == 0 && awaited == std::set<ebbpool_stream>{side.stream()});
}

void a_checkpoint_frees_no_block_that_an_importer_has() {
  const c10::cuda::CUDAStreamGuard guard(c10::cuda::getStreamFromPool());
  caching::beginAllocateToPool(0, PRIVATE, [](cudaStream_t) { return true; });
  const auto checkpoint = caching::getCheckpointState(0, PRIVATE);
  c10::DataPtr unshared = allocate(512);
  std::shared_ptr<void> import = caching::getIpcDevPtr(send(*storage_of(allocate(MIB), MIB)));
  caching::endAllocateToPool(0, PRIVATE);
  EXPECT(fails_with("clone()", [&] { caching::setCheckpointPoolState(0, checkpoint); }) && collected() == MIB + 512);
  import.reset();
  EXPECT(caching::setCheckpointPoolState(0, checkpoint).ptrs_freed == std::vector{unshared.release_context()});
  caching::releasePool(0, PRIVATE);
}

void an_import_gives_up_the_gil_and_takes_it_back_even_if_it_fails() {
  const std::string sent = send(*storage_of(allocate(MIB), MIB));
  has_gil = true;
  EXPECT(caching::getIpcDevPtr(sent) != nullptr);
  EXPECT(collected() == 0 && fails_with("stale", [&] { caching::getIpcDevPtr(sent); }));
  EXPECT(std::exchange(has_gil, false) && imports_with_gil == 0);
}

void other_memory_is_left_to_pytorch() {
  char foreign[8];
  const auto outside = storage_of({foreign, c10::Device(c10::kCUDA, 0)}, sizeof foreign), own = storage_of(allocate(8), 8);
  own->set_received_cuda(true);
  EXPECT(send(*outside).empty() && send(*own).empty() && send(*storage_of(allocate(0), 0)).empty());
  EXPECT(!ebbpool_torch::ExportedBlock::of(*outside));
}

}  // namespace ipc
