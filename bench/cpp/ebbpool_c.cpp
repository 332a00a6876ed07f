// ebbpool itself, through libebbpool.so, with the default settings.
#include <ebbpool.hpp>

#include "harness.hpp"

namespace {

class EbbpoolC {
 public:
  explicit EbbpoolC(std::size_t limit) : pool_(ebbpool::pool::create(settings(limit))) {}

  void attach(cudaStream_t stream) { streams_.push_back(ebbpool::stream::attach(pool_, stream)); }

  void* allocate(std::size_t size, cudaStream_t stream) { return pool_.allocate(size, stream); }

  // On the stream that allocated it, as every free of the traces and the grid is.
  void free(void* pointer, std::size_t, cudaStream_t) { pool_.free(pointer); }

  // With no stream named, this would be a free after the whole device.
  void free_unattached(void* pointer, cudaStream_t stream) { pool_.free(pointer, stream); }

 private:
  static std::vector<std::string> settings(std::size_t limit) {
    if (limit == bench::kNoLimit) return {};
    return {"limit=" + std::to_string(limit)};
  }

  ebbpool::pool pool_;
  std::vector<ebbpool::stream> streams_;
};

}  // namespace

int main(int argc, char** argv) { bench::run_program(argc, argv, bench::run_rows<EbbpoolC>); }
