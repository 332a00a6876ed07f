// What cuda.core needs of the stand-in driver, beyond what the pool does.
#include <stdint.h>

typedef uint64_t u64;

int cuCtxGetCurrent(u64* context);
int cuCtxPushCurrent_v2(u64 context);
int cuCtxPopCurrent_v2(u64* context);
int cuStreamCreate(u64* stream, unsigned flags);

int cuCtxSetCurrent(u64 context) {
  u64 current;
  cuCtxGetCurrent(&current);
  if (current) cuCtxPopCurrent_v2(&current);
  return context ? cuCtxPushCurrent_v2(context) : 0;
}
int cuCtxGetStreamPriorityRange(int* least, int* greatest) { return *least = *greatest = 0; }
int cuStreamCreateWithPriority(u64* stream, unsigned flags, int priority) { return cuStreamCreate(stream, flags); }
int cuGetErrorName(int status, const char** name) { return *name = "CUDA_ERROR_OF_THE_STAND_IN", 0; }
