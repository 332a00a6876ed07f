// Allocates through a real CUDA runtime, and prints how many bytes the pool then has live.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <ebbpool.h>
#include <stdio.h>

int cudaMallocAsync(void** block, size_t size, void* stream);
int cudaDeviceReset(void);

#define FOUND(name) ((__typeof__(&name))dlsym(RTLD_DEFAULT, #name))

int main(void) {
  void *block, *context;
  ebbpool_pool* pool;
  void*** const looked_up = dlsym(RTLD_DEFAULT, "standin_looked_up");
  if (looked_up) {
    // A runtime does not start on the stand-in, which lacks the driver's private tables. It has got its functions by then.
    cudaMallocAsync(&block, 4096, NULL);
    ((int (*)(void**, int))dlsym(RTLD_DEFAULT, "cuDevicePrimaryCtxRetain"))(&context, 0);
    ((int (*)(void*))dlsym(RTLD_DEFAULT, "cuCtxPushCurrent_v2"))(context);
    if (((__typeof__(&cudaMallocAsync))**looked_up)(&block, 4096, NULL)) return 1;
  } else {
    // The pool ends with the reset, and not at some later call.
    bool is_default;
    if (cudaMallocAsync(&block, 512, NULL) || FOUND(ebbpool_find_default_pool)(0, &pool) || cudaDeviceReset()) return 3;
    if (FOUND(ebbpool_is_default_of_its_device)(pool, &is_default) || is_default) return 4;
    if (cudaMallocAsync(&block, 4096, NULL)) return 5;
  }
  ebbpool_stats stats;
  if (FOUND(ebbpool_find_default_pool)(0, &pool) || FOUND(ebbpool_get_stats)(pool, &stats, sizeof stats)) return 2;
  printf("%lu\n", stats.live_bytes);
}
