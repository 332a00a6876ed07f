// Times PyTorch's CUDA allocator, whichever is installed, through the interface that its tensors use.

#include <c10/core/Allocator.h>

#include <chrono>
#include <thread>
#include <vector>

namespace {

using Clock = std::chrono::steady_clock;

// As many blocks as a layer has temporaries, and as a backward pass frees.
constexpr size_t FEW = 8, MANY = 2000;

template <class Work>
double nanoseconds(Work work) {
  const auto start = Clock::now();
  work();
  return std::chrono::duration<double, std::nano>(Clock::now() - start).count();
}

void allocate(std::vector<c10::DataPtr> &blocks) {
  c10::Allocator *const allocator = c10::GetAllocator(c10::kCUDA);
  // From 512 bytes to 4 MiB.
  for (size_t index = 0; index < blocks.size(); ++index) blocks[index] = allocator->allocate(512 << index * 5 % 14);
}

void release(std::vector<c10::DataPtr> &blocks) {
  for (c10::DataPtr &block : blocks) block.clear();
}

}  // namespace

// The nanoseconds for one allocation and its free on the current stream, over about `count` of them.
extern "C" [[gnu::visibility("default")]] double time_pairs(size_t count, bool frees_on_another_thread) {
  std::vector<c10::DataPtr> blocks(frees_on_another_thread ? MANY : FEW);
  const size_t rounds = count / blocks.size();
  double total = 0;
  if (frees_on_another_thread) {
    for (size_t round = 0; round < rounds; ++round) {
      total += nanoseconds([&] { allocate(blocks); });
      std::thread([&] { total += nanoseconds([&] { release(blocks); }); }).join();
    }
  } else {
    total = nanoseconds([&] {
      for (size_t round = 0; round < rounds; ++round) allocate(blocks), release(blocks);
    });
  }
  return total / (rounds * blocks.size());
}
