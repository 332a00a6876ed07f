// ebbpool itself, through libebbpool.so, with the default settings and every stream attached.
#include <ebbpool.hpp>

#include "harness.hpp"

namespace {

class EbbpoolC {
 public:
  void attach(cudaStream_t stream) { streams_.push_back(ebbpool::stream::attach(pool_, stream)); }

  void* allocate(std::size_t size, cudaStream_t stream) { return pool_.allocate(size, stream); }

  // On the stream that allocated it, as every free of the traces and the grid is.
  void free(void* pointer, std::size_t, cudaStream_t) { pool_.free(pointer); }

 private:
  ebbpool::pool pool_ = ebbpool::pool::create();
  std::vector<ebbpool::stream> streams_;
};

}  // namespace

int main(int argc, char** argv) { bench::run_program(argc, argv, bench::run_rows<EbbpoolC>); }
