// A stand-in for the NVIDIA driver, over host memory. Work runs as it is submitted.
//
// It aborts where the real one may crash or hang: on a stream or an event that is gone, on any call in a forked child,
// and on a call from the release thread once it has shut down.
//
// The STANDIN_* variables say how it starts and shuts down. The standin_* functions do the rest.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <fcntl.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

typedef uint64_t u64;

enum { OUT_OF_MEMORY = 2, DEINITIALIZED = 4, NOT_READY = 600, ILLEGAL_ADDRESS = 700, CONTEXT_IS_DESTROYED = 709 };
enum { OPERATING_SYSTEM = 304, NOT_FOUND = 500, PEER_ALREADY_ENABLED = 704, ILLEGAL_STATE = 401, CAPTURE_INVALIDATED = 901 };
enum { UNKNOWN = 999 };
// Each device's primary context is PRIMARY plus its number. They share all else.
enum { PRIMARY = 0x1000, OTHER = 0x2000, FIRST_OBJECT = 16, OBJECTS = 1 << 20 };
static const u64 TOTAL = 1ull << 30;

static _Atomic int owner, failure, stalled, holding, active, generation = 1;
static _Atomic(const char*) hold;
// Processes whose STANDIN_GPU names the same file have one device: they count its memory there, and its inode is the UUID.
static _Atomic int64_t used_alone, *used_by_all = &used_alone;
#define used (*used_by_all)
static struct stat gpu;
static _Atomic int64_t taken, things, calls_until_taken = -1, left_by_taker, calls_until_refusal = -1;
// The generation of the context that each live stream and event is in.
static _Atomic int objects[OBJECTS], next_object = FIRST_OBJECT;
static _Atomic int context_of[OBJECTS];
// The one stream that is capturing, whether its capture has been ended under it, and how many have been begun.
static _Atomic u64 capturing, captures;
static _Atomic int capture_failed, legacy_records;
// By bit, the devices that have been granted any mapping, and those that have enabled a peer.
static _Atomic int granted, enabled;
static _Thread_local u64 contexts[16];
static _Thread_local int depth;

static int setting(const char* name, int otherwise) { return getenv(name) ? atoi(getenv(name)) : otherwise; }

static void crash(const char* call, const char* why) {
  fprintf(stderr, "stand-in driver: %s %s\n", call, why);
  abort();
}

static int on_release_thread(void) {
  char name[16];
  return pthread_getname_np(pthread_self(), name, sizeof name) == 0 && strcmp(name, "ebbpool-release") == 0;
}

static void begin(const char* call) {
  if (owner && owner != getpid()) crash(call, "in a forked child");
  if (failure == DEINITIALIZED && on_release_thread()) crash(call, "on the release thread, after the shutdown");
  const char* held = hold;
  if (held && (strcmp(held, call) == 0 || (strcmp(held, "release thread") == 0 && on_release_thread()))) {
    for (holding = 1; hold;) usleep(1000);
    holding = 0;
  }
}

static int begin_in_context(const char* call, u64 first, u64 second) {
  begin(call);
  if (calls_until_taken >= 0 && calls_until_taken-- == 0) taken = TOTAL - used - left_by_taker;
  if (calls_until_refusal >= 0 && calls_until_refusal-- == 0) return UNKNOWN;
  if (failure) return failure;
  if (first >= FIRST_OBJECT && objects[first] != generation) crash(call, "on a stream or an event that is gone");
  if (second >= FIRST_OBJECT && objects[second] != generation) crash(call, "on a stream or an event that is gone");
  return active ? 0 : CONTEXT_IS_DESTROYED;
}

#define ON(first, second) for (int status = begin_in_context(__func__, first, second); status;) return status
#define IN_CONTEXT ON(0, 0)
#define ON_DEVICE for (int status = begin_in_context(__func__, 0, 0); status && status != CONTEXT_IS_DESTROYED;) return status
#define ANYWHERE begin(__func__)

// Longer than the release thread ever sleeps.
static void shut_down(void) {
  if (owner != getpid()) return;
  failure = DEINITIALIZED;
  if (setting("STANDIN_SLOW_SHUTDOWN", 0)) usleep(700000);
}

__attribute__((constructor)) static void join_gpu(void) {
  if (!getenv("STANDIN_GPU")) return;
  const int file = open(getenv("STANDIN_GPU"), O_RDWR | O_CREAT, 0600);
  if (ftruncate(file, sizeof used) || fstat(file, &gpu)) crash("open", "failed on STANDIN_GPU");
  used_by_all = mmap(NULL, sizeof used, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
  close(file);
}

// What a test does to it.

void standin_fault(void) { failure = ILLEGAL_ADDRESS; }
// Streams and events say that they are not ready, until they are waited for.
void standin_stall(void) { stalled = 1; }
// Keeps threads in the call of this name, or the "release thread" in any. NULL lets them go.
void standin_hold(const char* call) { hold = call; }
int standin_is_holding(void) { return holding; }
// Another process takes all the free memory but `left` bytes, just before the call that follows `calls` more.
void standin_take_memory(int64_t calls, int64_t left) { taken = 0; left_by_taker = left; calls_until_taken = calls; }
int standin_has_taken_memory(void) { return taken > 0; }
// The call that follows `calls` more fails. It returns whether the one that was to fail before has.
int standin_refuse(int64_t calls) { return atomic_exchange(&calls_until_refusal, calls) < 0; }
// What a call in another file begins with.
int standin_enter(const char* call, u64 stream) { return begin_in_context(call, stream, 0); }
// The handles, reservations, allocations, streams and events that it has not had back.
int64_t standin_things(void) { return things; }
int standin_legacy_records(void) { return legacy_records; }
int standin_granted_devices(void) { return granted; }

// Where the last caller who asked for `cuMemAllocAsync` keeps it.
void** standin_looked_up;

// The driver.

int cuDriverGetVersion(int* version) { ANYWHERE; *version = setting("STANDIN_VERSION", 13000); return 0; }
int cuInit(unsigned flags) {
  if (!owner) owner = getpid(), atexit(shut_down);
  ANYWHERE;
  return setting("STANDIN_INIT", 0);
}
int cuGetErrorString(int status, const char** text) {
  *text = status == ILLEGAL_ADDRESS ? "an illegal memory access was encountered" : "the stand-in refuses";
  return 0;
}
int cuDeviceGetCount(int* count) { ANYWHERE; *count = setting("STANDIN_DEVICES", 1); return 0; }
int cuDeviceGet(int* device, int ordinal) { ANYWHERE; *device = ordinal; return 0; }
int cuDeviceGetName(char* name, int len, int device) { ANYWHERE; snprintf(name, len, "stand-in"); return 0; }
int cuDeviceGetUuid_v2(u64* uuid, int device) { ANYWHERE; uuid[0] = uuid[1] = gpu.st_ino; return gpu.st_ino ? 0 : NOT_FOUND; }
int cuDeviceGetAttribute(int* value, int attribute, int device) {
  ANYWHERE;
  *value = attribute != setting("STANDIN_LACKS_ATTRIBUTE", -1);
  return 0;
}
int cuDeviceCanAccessPeer(int* can, int device, int peer) { ANYWHERE; *can = setting("STANDIN_PEERS", 1); return 0; }
int cuThreadExchangeStreamCaptureMode(int* mode) { ANYWHERE; return 0; }

int cuDevicePrimaryCtxRetain(u64* context, int device) { ANYWHERE; *context = PRIMARY + device, active = 1; return 0; }
int cuDevicePrimaryCtxReset_v2(int device) { ANYWHERE; active = failure = capturing = 0; ++generation; return 0; }
int cuDevicePrimaryCtxRelease_v2(int device) { ANYWHERE; return 0; }
int cuDevicePrimaryCtxGetState(int device, unsigned* flags, int* is_active) { ANYWHERE; *is_active = active; return 0; }
int cuCtxGetId(u64 context, u64* id) {
  ANYWHERE;
  *id = (u64)generation << 16 | (context ? context : contexts[depth]);
  return !context && !depth ? 201 : active ? 0 : CONTEXT_IS_DESTROYED;
}
int cuCtxGetCurrent(u64* context) { ANYWHERE; *context = contexts[depth]; return 0; }
int cuCtxGetDevice(int* device) { ANYWHERE; *device = contexts[depth] % PRIMARY; return depth ? 0 : 201; }
int cuCtxPushCurrent_v2(u64 context) { ANYWHERE; contexts[++depth] = context; return 0; }
int cuCtxPopCurrent_v2(u64* context) { ANYWHERE; *context = contexts[depth--]; return 0; }
int cuCtxCreate_v2(u64* context, unsigned flags, int device) { return cuCtxPushCurrent_v2(*context = OTHER); }
int cuCtxDestroy_v2(u64 context) { return cuCtxPopCurrent_v2(&context); }
static int end_captures(void) { return capturing ? capture_failed = CAPTURE_INVALIDATED : 0; }
int cuCtxSynchronize(void) { IN_CONTEXT; stalled = 0; return end_captures(); }
int cuCtxRecordEvent(u64 context, u64 event) { ON(event, 0); return end_captures(); }
int cuCtxEnablePeerAccess(u64 owner, unsigned flags) {
  IN_CONTEXT;
  const int peer = 1 << contexts[depth] % PRIMARY;
  return atomic_fetch_or(&enabled, peer) & peer ? PEER_ALREADY_ENABLED : 0;
}

// As the real one, it gives the address that it exports, of the latest version, and of the per-thread variant for flag 2.
int cuGetProcAddress(const char* name, void** out, int version, u64 flags) {
  Dl_info own;
  dladdr((void*)setting, &own);
  const char* const endings[] = {"_v2_ptsz", "_ptsz", "_v2", ""};
  for (int i = flags == 2 ? 0 : 2; i < 4; ++i) {
    char symbol[99];
    snprintf(symbol, sizeof symbol, "%s%s", name, endings[i]);
    if (flags != 2 && strcmp(name, "cuMemAllocAsync") == 0) standin_looked_up = out;
    if ((*out = dlsym(dlopen(own.dli_fname, RTLD_LAZY), symbol))) return 0;
  }
  return NOT_FOUND;
}
int cuGetProcAddress_v2(const char* name, void** out, int version, u64 flags, int* status) {
  return cuGetProcAddress(name, out, version, flags);
}

static int take(u64 len) {
  if ((used += len) + taken > TOTAL) {
    used -= len;
    return OUT_OF_MEMORY;
  }
  ++things;
  return 0;
}
static void give(u64 len) { used -= len; --things; }
static u64 map(u64 at, u64 len, int protection, int flags, int file) {
  void* mapped = mmap((void*)at, len, protection, flags | MAP_NORESERVE | (at ? MAP_FIXED : 0), file, 0);
  if (mapped == MAP_FAILED) crash("mmap", "failed");
  return (u64)mapped;
}

int cuMemGetInfo_v2(u64* free, u64* total) { IN_CONTEXT; *free = TOTAL - used - taken, *total = TOTAL; return 0; }
int cuMemGetAllocationGranularity(u64* page, void* properties, int kind) { ANYWHERE; *page = 2 << 20; return 0; }
int cuMemAddressReserve(u64* at, u64 len, u64 align, u64 hint, u64 flags) {
  IN_CONTEXT;
  *at = (map(0, len + align, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1) + align - 1) / align * align;
  ++things;
  return 0;
}
int cuMemAddressFree(u64 at, u64 len) { ON_DEVICE; --things; return munmap((void*)at, len); }
// A handle is a file. One on the host takes none of the device, and is told apart by having no seal.
int cuMemCreate(u64* handle, u64 len, int* properties, u64 flags) {
  IN_CONTEXT;
  if (properties[2] != 1) return take(0), ftruncate(*handle = memfd_create("stand-in", MFD_ALLOW_SEALING), len);
  return take(len) ? OUT_OF_MEMORY : ftruncate(*handle = memfd_create("stand-in", 0), len);
}
int cuMemRelease(u64 handle) {
  ON_DEVICE;
  give(fcntl(handle, F_GET_SEALS) ? lseek(handle, 0, SEEK_END) : 0);
  return close(handle);
}
int cuMemExportToShareableHandle(int* file, u64 handle, int kind, u64 flags) {
  IN_CONTEXT;
  return (*file = dup(handle)) < 0 ? OPERATING_SYSTEM : 0;
}
// Unlike the real one, it keeps a descriptor for each handle, and counts the memory again.
int cuMemImportFromShareableHandle(u64* handle, u64 file, int kind) {
  IN_CONTEXT;
  return take(lseek(file, 0, SEEK_END)) ? OUT_OF_MEMORY : (*handle = dup(file), 0);
}
int cuMemMap(u64 at, u64 len, u64 offset, u64 handle, u64 flags) {
  IN_CONTEXT;
  map(at, len, PROT_NONE, MAP_SHARED, handle);
  return 0;
}
int cuMemSetAccess(u64 at, u64 len, int (*access)[3], u64 count) {
  IN_CONTEXT;
  while (count--) granted |= 1 << access[count][1];
  return mprotect((void*)at, len, PROT_READ | PROT_WRITE);
}
int cuMemUnmap(u64 at, u64 len) { ON_DEVICE; map(at, len, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1); return 0; }

// An allocation has its length on the page before it.
int cuMemAlloc_v2(u64* at, u64 len) {
  IN_CONTEXT;
  if (take(len)) return OUT_OF_MEMORY;
  *at = map(0, len + 4096, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1) + 4096;
  ((u64*)*at)[-1] = len;
  return 0;
}
int cuMemFree_v2(u64 at) {
  IN_CONTEXT;
  if (!at) return 0;
  const u64 len = ((u64*)at)[-1];
  give(len);
  return munmap((void*)(at - 4096), len + 4096);
}
// A memory pool is its attributes, by number. It counts nothing.
int cuMemPoolCreate(u64** pool, void* properties) { IN_CONTEXT; *pool = calloc(16, sizeof(u64)); return 0; }
int cuMemPoolDestroy(u64* pool) { IN_CONTEXT; free(pool); return 0; }
int cuMemPoolSetAttribute(u64* pool, int attribute, void* value) {
  IN_CONTEXT;
  memcpy(pool + attribute, value, attribute < 4 ? sizeof(int) : sizeof(u64));
  return 0;
}
int cuMemPoolGetAttribute(u64* pool, int attribute, u64* value) { IN_CONTEXT; *value = pool[attribute]; return 0; }
int cuMemAllocFromPoolAsync(u64* at, u64 len, u64 pool, u64 stream) { ON(stream, 0); return cuMemAlloc_v2(at, len); }
int cuMemFreeAsync(u64 at, u64 stream) { ON(stream, 0); return cuMemFree_v2(at); }
int cuMemsetD8Async(void* to, uint8_t byte, u64 len, u64 stream) { ON(stream, 0); memset(to, byte, len); return 0; }
int cuMemcpyAsync(void* to, void* from, u64 len, u64 stream) { ON(stream, 0); memcpy(to, from, len); return 0; }

static int create(u64* object) {
  if ((*object = next_object++) >= OBJECTS) crash("create", "has run out of objects");
  objects[*object] = generation;
  context_of[*object] = contexts[depth];
  ++things;
  return 0;
}
static int destroy(u64 object) { objects[object] = 0; --things; return 0; }

int cuStreamCreate(u64* stream, unsigned flags) { IN_CONTEXT; return create(stream); }
int cuStreamDestroy_v2(u64 stream) {
  ON(stream, 0);
  if (stream == capturing) capturing = 0;
  return destroy(stream);
}
int cuStreamGetCtx(u64 stream, u64* context) { ON(stream, 0); *context = stream < FIRST_OBJECT ? contexts[depth] : context_of[stream]; return 0; }

static int begin_capture(u64 stream) {
  if (stream < 2 || capturing) return ILLEGAL_STATE;
  capturing = stream, capture_failed = 0, ++captures;
  return 0;
}
static int end_capture(u64 stream) { return stream != capturing ? ILLEGAL_STATE : (capturing = 0, capture_failed); }
int cuStreamBeginCapture_v2(u64 stream, int mode) { ON(stream, 0); return begin_capture(stream); }
int cuStreamBeginCapture_v2_ptsz(u64 stream, int mode) { ON(stream, 0); return begin_capture(stream ? stream : 2); }
int cuStreamEndCapture(u64 stream, u64* graph) { ON(stream, 0); return end_capture(stream); }
int cuStreamEndCapture_ptsz(u64 stream, u64* graph) { ON(stream, 0); return end_capture(stream ? stream : 2); }
int cuStreamIsCapturing(u64 stream, int* status) { ON(stream, 0); *status = stream && stream == capturing; return 0; }
int cuStreamGetCaptureInfo_v2(u64 stream, int* status, u64* id) {
  *id = captures;
  return cuStreamIsCapturing(stream, status);
}
// No graph is ever destroyed.
int cuUserObjectCreate(void) { IN_CONTEXT; return 0; }
int cuUserObjectRelease(void) { IN_CONTEXT; return 0; }
int cuGraphRetainUserObject(void) { IN_CONTEXT; return 0; }

int cuStreamGetId(u64 stream, u64* id) { ON(stream, 0); *id = stream; return 0; }
int cuStreamGetFlags(u64 stream, unsigned* flags) { ON(stream, 0); *flags = 1; return 0; }
int cuStreamQuery(u64 stream) { ON(stream, 0); return stalled ? NOT_READY : 0; }
int cuStreamWaitEvent(u64 stream, u64 event, unsigned flags) { ON(stream, event); return 0; }
int cuStreamSynchronize(u64 stream) { ON(stream, 0); stalled = 0; return 0; }
int cuEventCreate(u64* event, unsigned flags) { IN_CONTEXT; return create(event); }
int cuEventDestroy_v2(u64 event) { ON(event, 0); return destroy(event); }
int cuEventRecord(u64 event, u64 stream) { ON(event, stream); legacy_records += stream < 2; return 0; }
int cuEventQuery(u64 event) { ON(event, 0); return stalled ? NOT_READY : 0; }
int cuEventSynchronize(u64 event) { ON(event, 0); stalled = 0; return 0; }
