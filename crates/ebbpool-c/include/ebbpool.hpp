// ebbpool for C++17: owners for the objects of ebbpool.h, which has the rules, and exceptions for its status codes.
#ifndef EBBPOOL_HPP
#define EBBPOOL_HPP

#include <cstddef>
#include <cstdint>
#include <new>
#include <stdexcept>
#include <string>
#include <type_traits>
#include <utility>
#include <vector>

#include "ebbpool.h"

namespace ebbpool {

// Any failure but a lack of memory.
class error : public std::runtime_error {
 public:
  error(ebbpool_status status, const char* message) : std::runtime_error(message), status_(status) {}
  // What the C function returned.
  ebbpool_status status() const noexcept { return status_; }

 private:
  ebbpool_status status_;
};

// A request that does not fit.
class out_of_memory : public std::bad_alloc {
 public:
  out_of_memory(const ebbpool_out_of_memory& figures, const char* message) : figures_(figures), message_(message) {}
  const char* what() const noexcept override { return message_.what(); }
  // What was asked, and what was there.
  const ebbpool_out_of_memory& figures() const noexcept { return figures_; }

 private:
  ebbpool_out_of_memory figures_;
  std::runtime_error message_;  // A string whose copy cannot throw.
};

// Throws for a status that this thread has just been given, unless it is EBBPOOL_OK.
inline void check(ebbpool_status status) {
  if (status == EBBPOOL_OK) return;
  if (status != EBBPOOL_OUT_OF_MEMORY) throw error(status, ebbpool_last_error());
  ebbpool_out_of_memory figures;
  ebbpool_last_out_of_memory(&figures, sizeof figures);
  throw out_of_memory(figures, ebbpool_last_error());
}

// One reference to a pool. Copies share the pool.
class pool {
 public:
  // A new pool, with settings such as {"limit=4GiB", "release=never"}.
  static pool create(const std::vector<std::string>& settings = {}) {
    std::vector<const char*> list;
    for (const std::string& setting : settings) list.push_back(setting.c_str());
    list.push_back(nullptr);
    ebbpool_pool* made = nullptr;
    check(ebbpool_pool_create(list.data(), &made));
    return pool(made);
  }

  // The pool that the whole process shares on `device`.
  static pool get_default(std::int32_t device = EBBPOOL_CURRENT_DEVICE) {
    ebbpool_pool* found = nullptr;
    check(ebbpool_default_pool(device, &found));
    return pool(found);
  }

  // Takes over a reference.
  explicit pool(ebbpool_pool* counted) noexcept : pool_(counted) {}
  pool(const pool& other) noexcept : pool_(other.pool_) {
    if (pool_ != nullptr) ebbpool_pool_retain(pool_);
  }
  pool(pool&& other) noexcept : pool_(std::exchange(other.pool_, nullptr)) {}
  pool& operator=(pool other) noexcept {
    std::swap(pool_, other.pool_);
    return *this;
  }
  ~pool() { ebbpool_pool_release(pool_); }

  // For the C functions, some of which have no member here. It adds no count.
  ebbpool_pool* get() const noexcept { return pool_; }
  friend bool operator==(const pool& a, const pool& b) noexcept { return a.pool_ == b.pool_; }
  friend bool operator!=(const pool& a, const pool& b) noexcept { return a.pool_ != b.pool_; }

  // Makes it the default pool of its device.
  void set_default() const { check(ebbpool_set_default_pool(pool_)); }

  // Bytes for work on `on`, aligned to 256.
  [[nodiscard]] void* allocate(std::size_t size, ebbpool_stream on) const {
    void* pointer = nullptr;
    check(ebbpool_allocate(pool_, size, on, &pointer));
    return pointer;
  }

  // The same, at a multiple of `align`.
  [[nodiscard]] void* allocate_aligned(std::size_t size, std::size_t align, ebbpool_stream on) const {
    void* pointer = nullptr;
    check(ebbpool_allocate_aligned(pool_, size, align, on, &pointer));
    return pointer;
  }

  // Frees after the work now queued on the stream that allocated it, or on `on`.
  void free(void* pointer) const { check(ebbpool_free(pool_, pointer)); }
  void free(void* pointer, ebbpool_stream on) const { check(ebbpool_free_on(pool_, pointer, on)); }

  // As ebbpool_pool_describe, ebbpool_get_stats, ebbpool_trim and ebbpool_compact.
  ebbpool_pool_info describe() const { return report<ebbpool_pool_info>(ebbpool_pool_describe); }
  ebbpool_stats stats() const { return report<ebbpool_stats>(ebbpool_get_stats); }
  ebbpool_trimmed trim(std::uint64_t keep = 0, bool wait = true) const {
    return report<ebbpool_trimmed>(ebbpool_trim, keep, wait);
  }
  ebbpool_compacted compact(bool force = false) const { return report<ebbpool_compacted>(ebbpool_compact, force); }

  // As ebbpool_suspend and ebbpool_resume, whose lists of tags end with nullptr.
  ebbpool_suspended suspend(const char* const* tags = nullptr, const char* const* discard = nullptr) const {
    return report<ebbpool_suspended>(ebbpool_suspend, tags, discard);
  }
  ebbpool_resumed resume(const char* const* tags = nullptr) const { return report<ebbpool_resumed>(ebbpool_resume, tags); }

  // Registers `collector(ebbpool_collection)`, which any thread may call. What it throws is dropped. A copy of this
  // pool inside it keeps the pool alive until the hook is removed.
  template <class Collector>
  ebbpool_hook on_collect(Collector collector) const {
    const auto run = [](ebbpool_collection collection, void* user) noexcept { call<Collector>(user, collection); };
    ebbpool_hook hook = 0;
    check(ebbpool_on_collect(pool_, run, destroy<Collector>, new Collector(std::move(collector)), &hook));
    return hook;
  }

  // Registers `callback(const ebbpool_out_of_memory&)`, under the same rules.
  template <class Callback>
  ebbpool_hook on_out_of_memory(Callback callback) const {
    const auto run = [](const ebbpool_out_of_memory* lack, void* user) noexcept { call<Callback>(user, *lack); };
    ebbpool_hook hook = 0;
    check(ebbpool_on_out_of_memory(pool_, run, destroy<Callback>, new Callback(std::move(callback)), &hook));
    return hook;
  }

  // A run that another thread has begun may still finish.
  void remove_hook(ebbpool_hook hook) const { check(ebbpool_remove_hook(pool_, hook)); }

 private:
  template <class Report, class Function, class... Arguments>
  Report report(Function function, Arguments... arguments) const {
    Report out;
    check(function(pool_, arguments..., &out, sizeof out));
    return out;
  }

  template <class Hook, class Argument>
  static void call(void* user, const Argument& argument) noexcept {
    try {
      (*static_cast<Hook*>(user))(argument);
    } catch (...) {
      // The next hook may still help, and if none does, the request fails.
    }
  }

  template <class Hook>
  static void destroy(void* user) noexcept {
    delete static_cast<Hook*>(user);
  }

  ebbpool_pool* pool_;
};

// A stream on which the pools of one device are fast. It converts to an ebbpool_stream.
class stream {
 public:
  // Creates one. `flags` is 0 or EBBPOOL_FENCE_EVERY_FREE.
  explicit stream(pool owner, std::uint32_t flags = 0) : pool_(std::move(owner)) {
    check(ebbpool_stream_create(pool_.get(), flags, &stream_));
  }

  // Attaches a stream of yours. Free the buffers that have used it, then end the result, and then destroy the stream.
  [[nodiscard]] static stream attach(pool owner, ebbpool_stream yours, std::uint32_t flags = 0) {
    check(ebbpool_stream_attach(owner.get(), yours, flags));
    return stream(yours, std::move(owner));
  }

  stream(stream&& other) noexcept : pool_(std::move(other.pool_)), stream_(std::exchange(other.stream_, nullptr)) {}
  stream& operator=(stream other) noexcept {
    std::swap(pool_, other.pool_);
    std::swap(stream_, other.stream_);
    return *this;
  }
  ~stream() {
    if (stream_ != nullptr) ebbpool_stream_release(pool_.get(), stream_);
  }

  // Ends it as the destructor does, but throws if a live buffer keeps it attached.
  void release() {
    if (stream_ != nullptr) check(ebbpool_stream_release(pool_.get(), stream_));
    stream_ = nullptr;
  }

  // Its cudaStream_t.
  ebbpool_stream get() const noexcept { return stream_; }
  operator ebbpool_stream() const noexcept { return stream_; }

  // Blocks until all the work queued so far has run.
  void synchronize() const { check(ebbpool_stream_synchronize(pool_.get(), stream_)); }

 private:
  stream(ebbpool_stream attached, pool owner) noexcept : pool_(std::move(owner)), stream_(attached) {}

  pool pool_;
  ebbpool_stream stream_ = nullptr;
};

// One reference to counted memory. Offsets and sizes are in bytes.
class buffer {
 public:
  // No buffer, or a new one for work on `on`.
  buffer() noexcept = default;
  buffer(const pool& from, std::size_t size, ebbpool_stream on) {
    check(ebbpool_buffer_create(from.get(), size, on, &buffer_));
  }

  // Takes over a reference.
  explicit buffer(ebbpool_buffer reference) noexcept : buffer_(reference) {}
  buffer(buffer&& other) noexcept : buffer_(std::exchange(other.buffer_, 0)) {}
  buffer& operator=(buffer other) noexcept {
    std::swap(buffer_, other.buffer_);
    return *this;
  }
  ~buffer() {
    if (buffer_ != 0) ebbpool_buffer_free(buffer_, nullptr);
  }

  // For the C functions, such as ebbpool_buffer_export. It stays the owner.
  ebbpool_buffer get() const noexcept { return buffer_; }

  // Kills this reference now, and says whether the memory went back. Any later use throws.
  bool free() {
    bool returned = false;
    check(ebbpool_buffer_free(buffer_, &returned));
    return returned;
  }

  // Its bytes.
  std::size_t size() const {
    ebbpool_buffer_info info;
    check(ebbpool_buffer_describe(buffer_, &info, sizeof info));
    return info.size;
  }

  // Another reference, to a part of it.
  [[nodiscard]] buffer view(std::size_t offset, std::size_t bytes) const {
    buffer part;
    check(ebbpool_buffer_view(buffer_, offset, bytes, &part.buffer_));
    return part;
  }

  // Its address, for kernels on `on`. They may write it unless T is const.
  template <class T = void>
  T* use(ebbpool_stream on) const {
    void* pointer = nullptr;
    check(ebbpool_buffer_use(buffer_, on, !std::is_const_v<T>, &pointer));
    return static_cast<T*>(pointer);
  }

  // Copies from the host, and is done with `from` on return.
  void write(std::size_t offset, const void* from, std::size_t bytes, ebbpool_stream on) const {
    check(ebbpool_buffer_write(buffer_, offset, from, bytes, on));
  }

  // Copies to the host. Waits for `on`.
  void read(std::size_t offset, void* to, std::size_t bytes, ebbpool_stream on) const {
    check(ebbpool_buffer_read(buffer_, offset, to, bytes, on));
  }

  // Queues the setting of all of it to `value`, repeated.
  template <class T>
  void fill(const T& value, ebbpool_stream on) const {
    static_assert(std::is_trivially_copyable_v<T>, "a buffer holds plain data");
    check(ebbpool_buffer_fill(buffer_, 0, size(), &value, sizeof value, on));
  }

  // Copies all of `from` to the start of this one.
  void copy_from(const buffer& from, ebbpool_stream on) const {
    check(ebbpool_buffer_copy(buffer_, 0, from.buffer_, 0, from.size(), on));
  }

 private:
  ebbpool_buffer buffer_ = 0;
};

}  // namespace ebbpool

#endif  // EBBPOOL_HPP
