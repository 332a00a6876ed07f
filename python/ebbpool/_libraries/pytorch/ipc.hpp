// Tensors in the pool's pages that go to another process, or come from one. sharing.hpp has the legacy handles.
#pragma once

#include <c10/core/StorageImpl.h>
#include <c10/cuda/CUDAFunctions.h>

#include <map>
#include <memory>
#include <string>
#include <string_view>
#include <utility>

#include "memory.hpp"

// Python's, and null in a program that has none.
extern "C" {
[[gnu::weak]] int PyGILState_Check();
[[gnu::weak]] void *PyEval_SaveThread();
[[gnu::weak]] void PyEval_RestoreThread(void *state);
}

namespace ebbpool_torch {

// PyTorch's own allocator takes the first byte for a version, and refuses one as late as this.
constexpr std::string_view HANDLE_PREFIX = "\x7fp";

// The new owner of a storage's block, once that has been exported. The block is freed after this and the last import.
class ExportedBlock {
 public:
  ExportedBlock() = default;
  ExportedBlock(const ExportedBlock &) = delete;

  ~ExportedBlock() {
    for (const auto &entry : buffers_) ebbpool_buffer_free(entry.second, nullptr);
  }

  // The one that owns the block of `storage`, or null.
  static ExportedBlock *of(const c10::StorageImpl &storage) {
    return storage.data_ptr().cast_context<ExportedBlock>(destroy);
  }

  static void take_over(c10::StorageImpl &storage, std::unique_ptr<ExportedBlock> owner) {
    c10::DataPtr &block = *owner->block_;
    block = storage.set_data_ptr({storage.mutable_data(), owner.release(), destroy, storage.device()});
    if (block.get_deleter() == delete_block) memory().ledger.mark_exported(block.get());
  }

  // Each stream has its own, as a buffer would make one of PyTorch's streams wait for another.
  ebbpool_buffer buffer(Pool &pool, void *pointer, size_t size, cudaStream_t stream) {
    ebbpool_buffer &known = buffers_[{stream, size}];
    if (!known) {
      // It may run on the pool's thread, for which one that holds the GIL is waiting.
      const auto done = [](void *count) {
        const bool before = std::exchange(History::takes_stacks, false);
        delete static_cast<Count *>(count);
        History::takes_stacks = before;
      };
      check(ebbpool_buffer_wrap(pool.get(), pointer, size, stream, done, new Count(block_), &known), "share a tensor");
    }
    return known;
  }

 private:
  using Count = std::shared_ptr<c10::DataPtr>;

  // The free may come later, on another thread. The stream that is current now counts as recorded all the same.
  static void destroy(void *context) noexcept {
    if (Memory::is_abandoned()) return;
    const std::unique_ptr<ExportedBlock> self(static_cast<ExportedBlock *>(context));
    without_throwing([&] {
      const c10::cuda::CUDAStream current = c10::cuda::getCurrentCUDAStream(self->block_->device().index());
      if (!is_external(current)) memory().ledger.record(self->block_->get(), current);
    });
  }

  const Count block_ = std::make_shared<c10::DataPtr>();
  std::map<std::pair<cudaStream_t, size_t>, ebbpool_buffer> buffers_;
};

// A handle whose import waits for the work now queued on the current stream. It is empty if the storage is not in the
// pool's pages, and so is for PyTorch to share or to refuse.
inline std::string export_storage(c10::StorageImpl &storage) {
  if (!storage.device().is_cuda() || !storage.data() || storage.received_cuda()) return {};
  TORCH_CHECK(!Memory::is_abandoned(), "CUDA does not survive a fork or the exit: start processes with 'spawn'");
  Pool &pool = memory().device(storage.device().index()).pool;
  if (!pool.is_open() || pool.stats().chunked) return {};

  void *const pointer = storage.mutable_data();
  auto created = ExportedBlock::of(storage) ? nullptr : std::make_unique<ExportedBlock>();
  ExportedBlock &owner = created ? *created : *ExportedBlock::of(storage);
  const cudaStream_t stream = c10::cuda::getCurrentCUDAStream(pool.device());
  ebbpool_ipc_handle handle;
  const ebbpool_status status = ebbpool_ipc_export(owner.buffer(pool, pointer, storage.nbytes(), stream), stream, &handle);
  if (status == EBBPOOL_INVALID_ARGUMENT) return {};
  const std::string cause = status == EBBPOOL_OK ? "" : ebbpool_last_error();
  TORCH_CHECK(status == EBBPOOL_OK, "ebbpool could not share a tensor: ", cause,
              ". Otherwise set EBBPOOL_LEGACY_IPC=1 in this process, or send tensor.cpu()");
  if (created) ExportedBlock::take_over(storage, std::move(created));
  return std::string(HANDLE_PREFIX).append(reinterpret_cast<const char *>(handle.bytes), sizeof handle.bytes);
}

inline bool is_from_pool(const std::string &sent) {
  return sent.size() == HANDLE_PREFIX.size() + sizeof(ebbpool_ipc_handle) && sent.starts_with(HANDLE_PREFIX);
}

// Maps it for the current device. PyTorch lets go of it before it waits for its stream, so the pool's own wait matters.
inline std::shared_ptr<void> import_from_pool(const std::string &sent) {
  ebbpool_ipc_handle handle;
  sent.copy(reinterpret_cast<char *>(handle.bytes), sizeof handle.bytes, HANDLE_PREFIX.size());
  ebbpool_buffer buffer = 0;
  ebbpool_buffer_info info{};
  const ebbpool_pool *const pool = memory().device(c10::cuda::current_device()).pool.get();
  // PyTorch calls this with the GIL, and the sender's work may be waiting for another of this process's threads.
  void *const python = PyGILState_Check && PyGILState_Check() ? PyEval_SaveThread() : nullptr;
  const ebbpool_status status = ebbpool_ipc_import(pool, &handle, nullptr, &buffer);
  if (python) PyEval_RestoreThread(python);
  check(status, "open a tensor of another process");
  check(ebbpool_buffer_describe(buffer, &info, sizeof info), "open a tensor of another process");
  const auto close = [buffer](void *) {
    if (!Memory::is_abandoned()) ebbpool_buffer_free(buffer, nullptr);
  };
  return {reinterpret_cast<void *>(info.address), close};
}

}  // namespace ebbpool_torch
