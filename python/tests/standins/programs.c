// What the programs under `ebbpool run` need of the stand-in driver, beyond what the pool does.
#include <stdint.h>

typedef uint64_t u64;

enum { INVALID_VALUE = 1, BUFFER_ID = 7, PAGE = 2 << 20, PER_THREAD = 2 };

int standin_enter(const char* call, u64 stream);
int cuMemAllocFromPoolAsync(u64* at, u64 len, void* pool, u64 stream);
int cuMemFreeAsync(u64 at, u64 stream);

#define ON(stream) for (int status = standin_enter(__func__, stream); status;) return status

static u64 default_pools[4][16], *current_pools[4];

int cuDeviceGetDefaultMemPool(u64** pool, int device) { ON(0); *pool = default_pools[device]; return 0; }
int cuDeviceGetMemPool(u64** pool, int device) {
  return current_pools[device] ? *pool = current_pools[device], 0 : cuDeviceGetDefaultMemPool(pool, device);
}
int cuDeviceSetMemPool(int device, u64* pool) { ON(0); current_pools[device] = pool; return 0; }
int cuMemPoolTrimTo(u64* pool, u64 keep) { ON(0); return 0; }
int cuMemPoolSetAccess(u64* pool, void* access, u64 count) { ON(0); return 0; }

int cuMemAllocAsync(u64* at, u64 len, u64 stream) { return len ? cuMemAllocFromPoolAsync(at, len, 0, stream) : (*at = 0); }
int cuMemAllocAsync_ptsz(u64* at, u64 len, u64 stream) { return cuMemAllocAsync(at, len, stream ? stream : PER_THREAD); }
int cuMemFreeAsync_ptsz(u64 at, u64 stream) { return cuMemFreeAsync(at, stream ? stream : PER_THREAD); }

// As the real one does for mapped memory, it knows nothing of blocks.
int cuMemGetAddressRange_v2(u64* start, u64* len, u64 at) { ON(0); *start = at / PAGE * PAGE, *len = PAGE; return 0; }
int cuPointerGetAttribute(int* value, int attribute, u64 at) { ON(0); *value = attribute == BUFFER_ID ? at / PAGE : 0; return 0; }
int cuPointerGetAttributes(unsigned count, int* attributes, void** values, u64 at) { ON(0); return 0; }
int cuIpcGetMemHandle(void* handle, u64 at) { return INVALID_VALUE; }
