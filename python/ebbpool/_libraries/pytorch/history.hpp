// What `_record_memory_history` keeps: the last events of each device, and the stack of each live block.
//
// PyTorch's viewer undoes the events from the last one back, and fails at a block that is in no segment. So while this
// is on, the ledger changes only under its lock, and the mapped ranges are brought up to date before a block lies
// outside them. The pool does not say when it releases memory, so that shows at the next such update.
//
// Taking a stack needs the GIL, and so comes before the lock.
#pragma once

#include <algorithm>
#include <array>
#include <atomic>
#include <chrono>
#include <deque>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "compat.hpp"
#include "ledger.hpp"
#include "ranges.hpp"
#include "segments.hpp"

namespace ebbpool_torch {

class History {
  using Entry = caching::TraceEntry;
  using Level = caching::RecordContext;

 public:
  using Context = std::shared_ptr<c10::GatheredContext>;

  // Off where this thread must not wait for the GIL, which a Python stack needs.
  static inline thread_local bool takes_stacks = true;

  struct Settings {
    bool enabled = false;
    caching::CreateContextFn recorder = nullptr;
    size_t most_entries = 1;
    Level level = Level::NEVER;
    // A bit for each action that is left out.
    unsigned skipped = 0;
  };

  // What this thread's events are marked with.
  static inline thread_local std::vector<std::string> compile_contexts;
  static inline thread_local std::string user_metadata;

  static unsigned actions_named(const std::vector<std::string> &names) {
    // In the order of their numbers.
    constexpr std::array ALL{"alloc",       "free_requested", "free_completed", "segment_alloc", "segment_free",
                             "segment_map", "segment_unmap",  "snapshot",       "oom",           "annotate"};
    static_assert(Entry::SEGMENT_MAP == 5 && Entry::OOM == 8);
    unsigned actions = 0;
    for (const std::string &name : names) {
      const auto found = std::find(ALL.begin(), ALL.end(), name);
      TORCH_CHECK(found != ALL.end(), "cannot skip '", name, "', as a memory history has no such action");
      actions |= 1 << (found - ALL.begin());
    }
    // Every segment is mapped and unmapped here.
    if (actions >> Entry::SEGMENT_ALLOC & 1) actions |= 1 << Entry::SEGMENT_MAP;
    if (actions >> Entry::SEGMENT_FREE & 1) actions |= 1 << Entry::SEGMENT_UNMAP;
    return actions;
  }

  explicit History(Ledger &ledger) : ledger_(ledger) {}

  [[gnu::always_inline]] bool is_on() const { return is_on_.load(std::memory_order_relaxed); }

  // Live blocks keep their stacks after it is turned off.
  [[gnu::cold]] void configure(const Settings &settings, bool clears, const std::vector<Segments *> &devices) {
    TORCH_CHECK(settings.level == Level::NEVER || settings.recorder, "a memory history with stacks needs a recorder");
    const std::lock_guard lock(mutex_);
    const bool starts = settings.enabled && !is_on();
    settings_ = settings;
    is_on_ = settings.enabled;
    if (starts || !settings.enabled) traces_.clear();
    if (clears || !settings.enabled) annotations_.clear();
    for (Segments *segments : devices) {
      if (starts) traces_[segments->device()] = {segments, {}, joined(segments->all()), {}};
      if (clears && is_on()) traces_[segments->device()].entries.clear();
    }
    for (auto entry = contexts_.begin(); entry != contexts_.end();) {
      entry = context_at(entry->first) ? std::next(entry) : contexts_.erase(entry);
    }
  }

  // In place of `Ledger::add`.
  [[gnu::cold]] void add(Block block, Segments &segments) {
    const Context context = gather(Level::STATE);
    const std::lock_guard lock(mutex_);
    block.has_context = context != nullptr;
    // First, as a pending block may have had this address.
    if (is_on()) complete_pending(segments);
    if (context) contexts_[block.address()] = context;
    ledger_.add(block);
    if (!is_on()) return;
    if (!covers(traces_[block.device()].mapped, range_of(block.address(), block.size()))) update(segments, context);
    record(Entry::ALLOC, block, context);
  }

  // In place of `Ledger::remove`. The block is then pending, until `complete` or until the pool says that it is not.
  [[gnu::cold]] std::optional<Block> remove(void *pointer, Users &users) {
    Context context = gather(Level::ALL);
    const std::lock_guard lock(mutex_);
    const std::optional<Block> block = ledger_.remove(pointer, users);
    if (!block || !is_on()) return block;
    if (context) contexts_[block->address()] = context;
    if (!context && !block->has_context) contexts_.erase(block->address());
    record(Entry::FREE_REQUESTED, *block, stored(block->address()));
    traces_[block->device()].pending.push_back(*block);
    return block;
  }

  [[gnu::cold]] void complete(const Block &freed) {
    const std::lock_guard lock(mutex_);
    if (is_on()) complete_if(freed.device(), [&](const Block &block) { return block.pointer() == freed.pointer(); });
  }

  // Follows a trim.
  [[gnu::cold]] void trimmed(Segments &segments) {
    const Context context = gather(Level::ALL);
    const std::lock_guard lock(mutex_);
    if (is_on()) update(segments, context);
  }

  [[gnu::cold]] void failed(const Block &request, size_t device_free, Segments &segments) {
    const Context context = gather(Level::STATE);
    const std::lock_guard lock(mutex_);
    if (!is_on()) return;
    update(segments, context);
    record(Entry::OOM, request.device(), range_of(device_free, request.requested), request.stream.stream(), context);
  }

  // For `record_function`.
  [[gnu::cold]] void annotate(const std::vector<std::pair<std::string, std::string>> &metadata) {
    Annotation annotation(c10::cuda::current_device(), 0);
    for (const auto &[name, value] : metadata) annotation.recordUserMetadata(name, value);
    const std::lock_guard lock(mutex_);
    push(annotations_, std::move(annotation));
  }

  [[gnu::cold]] void annotate(const Block &block, Entry::Action action, const std::string &metadata) {
    const Context context = gather(Level::ALLOC);
    const std::lock_guard lock(mutex_);
    std::string before = std::exchange(user_metadata, metadata);
    if (is_on()) record(action, block, context);
    user_metadata = std::move(before);
  }

  // The stack of the live block that has this address.
  Context context_of(const void *pointer) {
    const std::lock_guard lock(mutex_);
    const auto address = reinterpret_cast<uintptr_t>(pointer);
    auto found = contexts_.upper_bound(address);
    while (found != contexts_.begin()) {
      if (const auto block = ledger_.try_find(reinterpret_cast<void *>((--found)->first))) {
        return address < block->address() + block->size() ? context_at(found->first) : nullptr;
      }
    }
    return nullptr;
  }

  // Adds one device's segments to `snapshot`, and its events if they are `wanted`.
  [[gnu::cold]] void describe(Segments &device, bool wanted, caching::SnapshotInfo &snapshot) {
    const std::lock_guard lock(mutex_);
    SegmentList segments = is_on() ? update(device, nullptr) : device.all();
    size_t active = 0;
    for (caching::SegmentInfo &segment : segments) {
      uintptr_t address = segment.address;
      for (auto &block : segment.blocks) {
        if (block.allocated) block.context_when_allocated = context_at(address);
        if (!segment.context_when_allocated) segment.context_when_allocated = block.context_when_allocated;
        address += block.size;
      }
      active += segment.active_size;
    }
    if (is_on() && wanted) {
      snapshot.device_traces.at(device.device()) = entries_along(segments, traces_[device.device()].entries);
      snapshot.external_annotations.assign(annotations_.begin(), annotations_.end());
    }
    if (is_on() && !segments.empty()) record(Entry::SNAPSHOT, device.device(), range_of(0, active), nullptr, nullptr);
    for (caching::SegmentInfo &segment : segments) snapshot.segments.push_back(std::move(segment));
  }

 private:
  using Annotation = decltype(caching::SnapshotInfo::external_annotations)::value_type;

  struct Trace {
    Segments *segments = nullptr;
    std::deque<Entry> entries;
    // What the entries say is mapped.
    Ranges mapped;
    // Blocks whose free has been requested, and has not been seen to complete.
    std::vector<Block> pending;
  };

  Context gather(Level level) {
    std::unique_lock lock(mutex_);
    const Settings settings = settings_;
    lock.unlock();
    Context context;
    if (!takes_stacks) return context;
    if (settings.enabled && settings.level >= level) without_throwing([&] { context = settings.recorder(); });
    return context;
  }

  static Ranges joined(const SegmentList &segments) {
    Ranges runs;
    for (const Range &range : ranges_of(segments)) append(runs, range);
    return runs;
  }

  // The viewer can undo only a mapping that lies within one segment, and joins only segments of one stream. So mappings
  // are cut where the last `segments` begin and end, and have their streams.
  static std::vector<Entry> entries_along(const SegmentList &segments, const std::deque<Entry> &entries) {
    const Ranges cuts = ranges_of(segments);
    std::vector<Entry> all;
    for (const Entry &entry : entries) {
      if (entry.action_ != Entry::SEGMENT_MAP && entry.action_ != Entry::SEGMENT_UNMAP) {
        all.push_back(entry);
        continue;
      }
      cut(range_of(entry.addr_, entry.size_), cuts, [&](const Range &part, auto over) {
        all.push_back(entry);
        all.back().addr_ = part.address;
        all.back().size_ = part.size;
        if (over != cuts.end()) all.back().stream_ = segments[over->state].stream;
      });
    }
    return all;
  }

  // The rest need the lock.

  Context stored(uintptr_t address) const {
    const auto found = contexts_.find(address);
    return found == contexts_.end() ? nullptr : found->second;
  }

  // What is stored may be that of an earlier block, which was freed while this was off.
  Context context_at(uintptr_t address) const {
    if (contexts_.empty()) return nullptr;
    const std::optional<Block> block = ledger_.try_find(reinterpret_cast<void *>(address));
    return block && block->has_context ? stored(address) : nullptr;
  }

  // Records what has been mapped and unmapped since the last time.
  SegmentList update(Segments &device, const Context &context) {
    complete_pending(device);
    Trace &trace = traces_[device.device()];
    SegmentList segments = device.all(&trace.pending);
    const Ranges before = std::exchange(trace.mapped, joined(segments));
    for (const Range &gone : without(before, trace.mapped)) {
      record(Entry::SEGMENT_UNMAP, device.device(), gone, nullptr, context);
    }
    for (const Range &added : without(trace.mapped, before)) {
      record(Entry::SEGMENT_MAP, device.device(), added, nullptr, context);
    }
    return segments;
  }

  void complete_pending(Segments &device) {
    if (traces_[device.device()].pending.empty()) return;
    const Ranges pending = device.pending();
    complete_if(device.device(),
                [&](const Block &block) { return !covers(pending, range_of(block.address(), block.size())); });
  }

  template <class IsOver>
  void complete_if(c10::DeviceIndex device, IsOver is_over) {
    std::erase_if(traces_[device].pending, [&](const Block &block) {
      if (!is_over(block)) return false;
      record(Entry::FREE_COMPLETED, block, stored(block.address()));
      contexts_.erase(block.address());
      return true;
    });
  }

  void record(Entry::Action action, const Block &block, const Context &context) {
    const auto id = traces_[block.device()].segments->id_of(block.source);
    record(action, block.device(), range_of(block.address(), block.requested), block.stream.stream(), context, id);
  }

  [[gnu::noinline]] void record(Entry::Action action, c10::DeviceIndex device, Range range, cudaStream_t stream,
                                const Context &context, c10::MempoolId_t id = {0, 0}) {
    if (settings_.skipped >> action & 1) return;
    Entry entry(action, device, range.address, range.size, stream, id, 0,
                settings_.level >= Level::ALLOC ? context : nullptr,
                compile_contexts.empty() ? "N/A" : compile_contexts.back());
    compat::set_user_metadata(entry, user_metadata);
    push(traces_[device].entries, std::move(entry));
  }

  template <class Item>
  void push(std::deque<Item> &items, Item item) {
    const auto now = std::chrono::system_clock::now().time_since_epoch();
    item.time_.t_ = std::chrono::duration_cast<std::chrono::microseconds>(now).count();
    items.push_back(std::move(item));
    while (items.size() > std::max<size_t>(settings_.most_entries, 1)) items.pop_front();
  }

  std::atomic<bool> is_on_{false};
  Ledger &ledger_;
  std::mutex mutex_;
  Settings settings_;
  std::map<c10::DeviceIndex, Trace> traces_;
  std::deque<Annotation> annotations_;
  // By address: the stack of a live block's allocation, or what a pending block's last event will have.
  std::map<uintptr_t, Context> contexts_;
};

}  // namespace ebbpool_torch
