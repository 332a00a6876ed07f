// The part of test_torch_host.cpp that tests PyTorch's allocator options. PyTorch reads them once, and some as it
// loads, so each case has a process of its own.

namespace options {

namespace compat = ebbpool_torch::compat;

constexpr const char *VARIABLE = "PYTORCH_CUDA_ALLOC_CONF", *NEWER_VARIABLE = "PYTORCH_ALLOC_CONF";
constexpr const char *EVERY_OTHER =
    "max_split_size_mb:64,max_non_split_rounding_mb:64,garbage_collection_threshold:0.5,expandable_segments:True,"
    "roundup_power2_divisions:[256:1,>:2],release_lock_on_cudamalloc:True,graph_capture_record_stream_reuse:True,"
    "pinned_use_cuda_host_register:True,pinned_use_background_threads:True,pinned_num_register_threads:4";

// What the CUDA runtime has been asked to open, and has not yet closed.
std::vector<std::string> opened;

template <class Config = caching::CUDAAllocatorConfig>
constexpr bool HAS_FRACTION = requires { Config::per_process_memory_fraction(); };

// As the pinned host allocator reads its options.
size_t register_threads() { return caching::CUDAAllocatorConfig::pinned_num_register_threads(); }

void install() {
  passes_for_gpu = true;
  EXPECT(!ebbpool_torch_install());
}

void expect_to_run_on_the_pool() {
  caching::init(1);
  const c10::DataPtr block = allocate(MIB);
  ebbpool_stats stats{};
  EXPECT(ebbpool_get_stats(pool, &stats, sizeof stats) == EBBPOOL_OK && stats.live_bytes == MIB);
  EXPECT(caching::name() == "ebbpool");
}

// The first is ebbpool's form of a handle, and the second that of PyTorch's allocator.
void expect_to_open_handles() {
  const std::string bare(CUDA_IPC_HANDLE_SIZE, 'h');
  for (const std::string &handle : {bare, "\1c" + bare}) {
    std::shared_ptr<void> memory = caching::getIpcDevPtr(handle);
    EXPECT(memory.get() == &opened && opened == std::vector{bare});
    memory.reset();
    EXPECT(opened.empty());
  }
}

void the_backend_is_accepted_whenever_it_is_parsed() {
  const std::string backend = "backend:" + caching::name(), variable = getenv(VARIABLE) ? VARIABLE : NEWER_VARIABLE;
  const std::string before = getenv(variable.c_str());
  install();
  EXPECT(register_threads() == 1);
  compat::setAllocatorSettings(backend);
  expect_to_run_on_the_pool();
  compat::setAllocatorSettings(backend);
  expect_to_open_handles();
  EXPECT(getenv(variable.c_str()) == before);
}

void the_backend_is_accepted_when_cuda_starts() {
  install();
  expect_to_run_on_the_pool();
  expect_to_open_handles();
}

void an_expandable_segment_is_refused_with_what_to_do() {
  install();
  expect_to_run_on_the_pool();
  EXPECT(fails_with("remove backend:cudaMallocAsync", [] { caching::getIpcDevPtr("\1e" + std::string(64, 'h')); }));
}

void options_may_be_set_after_the_install() {
  install();
  setenv(VARIABLE, (std::string("backend:native,") + EVERY_OTHER).c_str(), 1);
  expect_to_run_on_the_pool();
  EXPECT(register_threads() == 4);
  compat::setAllocatorSettings("pinned_num_register_threads:8,backend:native");
  EXPECT(register_threads() == 8);
  expect_to_open_handles();
}

// `set` hands PyTorch the option, with a fraction that comes to 100 MiB.
void expect_a_fraction_to_limit_pytorch(const std::function<void(const std::string &)> &set) {
  if (!HAS_FRACTION<>) return;
  ebbpool_pool *host = nullptr;
  ebbpool_pool_info info{};
  EXPECT(ebbpool_default_pool(0, &host) == EBBPOOL_OK && ebbpool_pool_describe(host, &info, sizeof info) == EBBPOOL_OK);
  const std::string fraction = std::to_string(100.0 * MIB / info.device_total_bytes);
  install();
  set("per_process_memory_fraction:" + fraction);
  caching::init(1);
  EXPECT(caching::getMemoryFraction(0) == std::stod(fraction) && !pool);
  EXPECT(allocate(90 * MIB));
  EXPECT(fails_with<c10::OutOfMemoryError>("CUDA out of memory.", [] { allocate(110 * MIB); }));
  caching::setMemoryFraction(1, 0);
  EXPECT(allocate(200 * MIB) && caching::getMemoryFraction(0) == 1);
}

void a_fraction_in_the_variable_limits_pytorch() {
  expect_a_fraction_to_limit_pytorch([](const std::string &text) { setenv(VARIABLE, text.c_str(), 1); });
}

void a_fraction_in_the_newer_variable_limits_pytorch() {
  expect_a_fraction_to_limit_pytorch([](const std::string &text) { setenv(NEWER_VARIABLE, text.c_str(), 1); });
}

void a_fraction_that_is_set_before_cuda_starts_limits_pytorch() {
  expect_a_fraction_to_limit_pytorch(compat::setAllocatorSettings);
}

struct Case {
  void (*test)();
  const char *variable = nullptr, *value = nullptr;
};

const Case CASES[] = {
    {the_backend_is_accepted_whenever_it_is_parsed, VARIABLE, "backend:cudaMallocAsync"},
    {the_backend_is_accepted_whenever_it_is_parsed, VARIABLE, "backend:native"},
    {the_backend_is_accepted_whenever_it_is_parsed, NEWER_VARIABLE, "backend:cudaMallocAsync"},
    {the_backend_is_accepted_whenever_it_is_parsed, NEWER_VARIABLE, "backend:native"},
    {the_backend_is_accepted_when_cuda_starts, VARIABLE, "backend:cudaMallocAsync"},
    {the_backend_is_accepted_when_cuda_starts, NEWER_VARIABLE, "backend:cudaMallocAsync"},
    {the_backend_is_accepted_when_cuda_starts, NEWER_VARIABLE, EVERY_OTHER},
    {the_backend_is_accepted_when_cuda_starts, "PYTORCH_NO_CUDA_MEMORY_CACHING", "1"},
    {an_expandable_segment_is_refused_with_what_to_do, VARIABLE, "backend:cudaMallocAsync"},
    {options_may_be_set_after_the_install},
    {a_fraction_in_the_variable_limits_pytorch},
    {a_fraction_in_the_newer_variable_limits_pytorch},
    {a_fraction_that_is_set_before_cuda_starts_limits_pytorch},
};

// Starts this program again for each case, with its index as the argument.
void test_all() {
  unsetenv(VARIABLE);
  unsetenv(NEWER_VARIABLE);
  for (const Case &each : CASES) {
    const std::string index = std::to_string(&each - CASES);
    if (fork() == 0) {
      if (each.variable) setenv(each.variable, each.value, 1);
      execl("/proc/self/exe", "test", index.c_str(), nullptr);
      _exit(1);
    }
    int status = -1;
    TORCH_CHECK(wait(&status) > 0 && status == 0, "case ", index, " of the options failed");
  }
}

}  // namespace options

extern "C" {

cudaError_t cudaDriverGetVersion(int *version) { return *version = CUDART_VERSION, cudaSuccess; }
cudaError_t cudaGetDeviceProperties(cudaDeviceProp *properties, int) { return *properties = {}, cudaSuccess; }

cudaError_t cudaIpcOpenMemHandle(void **pointer, cudaIpcMemHandle_t handle, unsigned) {
  options::opened.emplace_back(handle.reserved, sizeof handle.reserved);
  return *pointer = &options::opened, cudaSuccess;
}

cudaError_t cudaIpcCloseMemHandle(void *) { return options::opened.pop_back(), cudaSuccess; }

}  // extern "C"
