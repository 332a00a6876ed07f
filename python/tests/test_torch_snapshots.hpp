// The part of test_torch_host.cpp that tests snapshots, their history, and the statistics of segments.

#include <map>
#include <random>

// Only callers with such a name are shown the pool's segments.
[[gnu::noinline]] caching::SnapshotInfo test_memory_snapshot_pickled(c10::MempoolId_t id) {
  caching::SnapshotInfo info = caching::get()->snapshot(id);
  // So that this is no tail call.
  asm volatile("");
  return info;
}

namespace snapshots {

using Entry = caching::TraceEntry;
using Level = caching::RecordContext;

struct Stack : c10::GatheredContext {
  int line;
};

int current_line = 0;

int line_of(const std::shared_ptr<c10::GatheredContext> &context) {
  return context ? static_cast<const Stack &>(*context).line : 0;
}

void record(Level level, size_t entries = SIZE_MAX, const std::vector<std::string> &skipped = {}) {
  const auto gather = []() -> std::shared_ptr<c10::GatheredContext> {
    const auto stack = std::make_shared<Stack>();
    stack->line = current_line;
    return stack;
  };
  ours().recordHistory(true, gather, entries, level, false, skipped);
}

void stop() { ours().recordHistory(false, nullptr, 1, Level::NEVER, false, {}); }

// Each action with its stack, other than those of segments and snapshots.
std::vector<std::pair<Entry::Action, int>> events() {
  std::vector<std::pair<Entry::Action, int>> all;
  for (const caching::SnapshotInfo info = snapshot(); const Entry &entry : info.device_traces.at(0)) {
    const bool is_wanted = entry.action_ <= Entry::FREE_COMPLETED || entry.action_ == Entry::OOM;
    if (is_wanted) all.emplace_back(entry.action_, line_of(entry.context_));
  }
  return all;
}

// What PyTorch's own tests ask of the statistics and a snapshot.
void expect_statistics_to_agree() {
  const caching::DeviceStats stats = caching::getDeviceStats(0);
  const caching::SnapshotInfo info = snapshot();
  for (size_t type = 0; type < 3; ++type) {
    int64_t segments = 0, reserved = 0, allocated = 0, active = 0, requested = 0, blocks = 0, split = 0;
    for (const caching::SegmentInfo &segment : info.segments) {
      if (type != 0 && segment.is_large != (type == 2)) continue;
      size_t sum = 0;
      for (const auto &block : segment.blocks) {
        sum += block.size, blocks += block.allocated;
        split += !block.active && segment.blocks.size() > 1 ? block.size : 0;
      }
      EXPECT(sum == segment.total_size);
      ++segments, reserved += sum, allocated += segment.allocated_size;
      active += segment.active_size, requested += segment.requested_size;
    }
    EXPECT(stats.segment[type].current == segments && stats.reserved_bytes[type].current == reserved);
    EXPECT(stats.allocated_bytes[type].current == allocated && stats.active_bytes[type].current == active);
    EXPECT(stats.requested_bytes[type].current == requested && stats.allocation[type].current == blocks);
    EXPECT(stats.inactive_split_bytes[type].current == split);
  }
}

// Goes back from the end, as PyTorch's viewer does, and asks what that needs at each step. Gives what is left mapped.
size_t undo_all(const caching::SnapshotInfo &info) {
  struct Segment {
    size_t end;
    const void *stream;
  };
  std::map<size_t, Segment> segments;
  std::set<size_t> blocks;
  for (const caching::SegmentInfo &segment : info.segments) {
    segments[segment.address] = {segment.address + segment.total_size, segment.stream};
    size_t address = segment.address;
    for (const auto &block : segment.blocks) {
      if (block.active) blocks.insert(address);
      address += block.size;
    }
  }
  const auto segment_at = [&](size_t address) {
    const auto after = segments.upper_bound(address);
    return after != segments.begin() && std::prev(after)->second.end > address ? std::prev(after) : segments.end();
  };
  const auto join = [&](size_t address) {
    const auto low = segment_at(address - 1), high = segments.find(address);
    if (low == segments.end() || high == segments.end() || low->second.stream != high->second.stream) return;
    low->second.end = high->second.end;
    segments.erase(high);
  };
  const auto &trace = info.device_traces.at(0);
  for (auto entry = trace.rbegin(); entry != trace.rend(); ++entry) {
    const size_t start = entry->addr_, end = start + entry->size_;
    if (entry->action_ == Entry::ALLOC) EXPECT(blocks.erase(start) == 1);
    if (entry->action_ == Entry::FREE_REQUESTED) EXPECT(blocks.count(start) == 1);
    if (entry->action_ == Entry::FREE_COMPLETED) EXPECT(blocks.insert(start).second);
    if (entry->action_ == Entry::SEGMENT_UNMAP) {
      EXPECT(segment_at(start) == segments.end() && segment_at(end - 1) == segments.end());
      segments[start] = {end, entry->stream_};
      join(end), join(start);
    } else if (entry->action_ == Entry::SEGMENT_MAP) {
      const auto found = segment_at(start);
      EXPECT(found != segments.end() && end <= found->second.end);
      if (end < found->second.end) segments[end] = found->second;
      found->first == start ? void(segments.erase(found)) : void(found->second.end = start);
    }
    for (const size_t block : blocks) EXPECT(segment_at(block) != segments.end());
  }
  size_t mapped = 0;
  for (const auto &[start, segment] : segments) mapped += segment.end - start;
  return mapped;
}

void events_have_the_stacks_that_were_asked_for() {
  using Events = decltype(events());
  for (const auto &[level, at_allocation, at_free] :
       {std::tuple{Level::NEVER, 0, 0}, {Level::STATE, 0, 0}, {Level::ALLOC, 1, 1}, {Level::ALL, 1, 2}}) {
    record(level);
    current_line = 1;
    c10::DataPtr block = allocate(1000);
    EXPECT(line_of(ours().getContextForPointer(static_cast<char *>(block.get()) + 999)) == (level != Level::NEVER));
    current_line = 2;
    block.clear();
    const Events expected{
        {Entry::ALLOC, at_allocation}, {Entry::FREE_REQUESTED, at_free}, {Entry::FREE_COMPLETED, at_free}};
    EXPECT(caching::isHistoryEnabled() && events() == expected);
    stop();
    EXPECT(!caching::isHistoryEnabled() && snapshot().device_traces.at(0).empty());
  }
}

void a_block_keeps_its_stack_when_recording_stops_and_its_successor_has_none() {
  const auto line_in_snapshot = [] {
    int line = 0;
    for (const caching::SnapshotInfo info = snapshot(); const auto &segment : info.segments) {
      for (const auto &block : segment.blocks) line += line_of(block.context_when_allocated);
    }
    return line;
  };
  record(Level::STATE);
  current_line = 7;
  void *const first = caching::raw_alloc(1000);
  stop();
  EXPECT(line_in_snapshot() == 7);
  caching::raw_delete(first);
  const c10::DataPtr second = allocate(1000);
  EXPECT(second.get() == first && line_in_snapshot() == 0);
}

void only_the_last_events_are_kept_and_some_may_be_skipped() {
  record(Level::ALLOC, 2, {"free_requested", "free_completed", "segment_alloc", "segment_free", "snapshot"});
  for (current_line = 1; current_line <= 9; ++current_line) allocate(current_line * MIB);
  EXPECT((events() == decltype(events()){{Entry::ALLOC, 8}, {Entry::ALLOC, 9}}));
  EXPECT(fails_with("no such action", [] { record(Level::ALL, 1, {"malloc"}); }));
  stop();
}

void an_observer_finds_the_failure_in_its_snapshot() {
  static std::optional<Entry> last;
  caching::attachOutOfMemoryObserver([](int64_t, size_t, size_t, size_t) {
    if (caching::isHistoryEnabled()) last = snapshot().device_traces.at(0).back();
  });
  record(Level::ALL);
  current_line = 3;
  const int64_t retries = caching::getDeviceStats(0).num_alloc_retries;
  EXPECT(fails_with("CUDA out of memory. Tried to allocate 300.00 MiB. GPU 0 has a total capacity of 1024.00 MiB",
                    [] { allocate(300 * MIB); }));
  EXPECT(last->action_ == Entry::OOM && last->size_ == 300 * MIB && last->addr_ == 1024 * MIB);
  EXPECT(line_of(last->context_) == 3);
  EXPECT(caching::getDeviceStats(0).num_alloc_retries == retries + 1);
  EXPECT(fails_with("Tried to allocate more than 1EB memory", [] { allocate(SIZE_MAX); }));
  stop();
}

void a_trim_ends_the_history_with_what_it_unmapped() {
  record(Level::ALL);
  allocate(100 * MIB);
  current_line = 4;
  caching::emptyCache();
  const Entry last = snapshot().device_traces.at(0).back();
  EXPECT(last.action_ == Entry::SEGMENT_UNMAP && line_of(last.context_) == 4 && snapshot().segments.empty());
  const auto now = std::chrono::system_clock::now().time_since_epoch() / std::chrono::microseconds(1);
  EXPECT(last.time_.t_ <= now && last.time_.t_ > now - 3'600'000'000);
  stop();
}

template <class Marked = Entry, class Allocator = caching::CUDAAllocator>
void events_carry_the_marks_of_their_thread() {
  std::string graph = "graph 0";
  record(Level::NEVER);
  ours().pushCompileContext(graph);
  ours().setUserMetadata("step 1");
  ours().recordAnnotation({{"name", "forward"}});
  const c10::DataPtr block = allocate(1);
  ours().popCompileContext();
  ours().setUserMetadata("");
  const caching::SnapshotInfo info = snapshot();
  const Marked &last = info.device_traces.at(0).back();
  EXPECT(last.compile_context_ == graph && info.external_annotations.at(0).metadata_.at("name") == "forward");
  if constexpr (requires { last.user_metadata_; }) EXPECT(last.user_metadata_ == "step 1");
  if constexpr (Allocator &allocator = ours(); requires { allocator.annotateMemory(nullptr, ""); }) {
    allocator.annotateMemory(block.get(), "weights");
    const Marked annotation = snapshot().device_traces.at(0).back();
    EXPECT(annotation.action_ == Marked::ANNOTATE && annotation.user_metadata_ == "weights");
  }
  stop();
}

// At the limit, so that pages move. Another library, a private pool and side streams have memory too.
void segments_and_their_history_stay_true_as_pages_move() {
  caching::emptyCache();
  std::mt19937 dice(1);
  const std::array streams{c10::cuda::getDefaultCUDAStream(), c10::cuda::getStreamFromPool()};
  void *other = nullptr;
  EXPECT(ebbpool_allocate(pool, 9 * MIB, nullptr, &other) == EBBPOOL_OK);
  std::vector<c10::DataPtr> blocks(24);
  blocks[0] = allocate(5 * MIB);
  ebbpool_stats before{}, after{};
  ebbpool_get_stats(pool, &before, sizeof before);
  const size_t at_start = reserved().current;
  bool is_private = true;
  caching::beginAllocateToPool(0, {0, 20}, [&](cudaStream_t) { return is_private; });
  record(Level::ALL);
  for (int step = 0; step < 600; ++step) {
    const c10::cuda::CUDAStreamGuard guard(streams[dice() % 2]);
    c10::DataPtr &block = blocks[dice() % blocks.size()];
    if (dice() % 4 == 0) caching::recordStream(block, streams[dice() % 2]);
    is_private = dice() % 20 == 0;
    const size_t most = is_private || dice() % 3 == 0 ? MIB : 40 * MIB;
    fails_with("out of memory", [&] { block = allocate(1 + dice() % most); });
    if (step % 97 == 0) caching::emptyCache();
    if (step % 50 == 0) expect_statistics_to_agree();
  }
  ebbpool_get_stats(pool, &after, sizeof after);
  EXPECT(after.pages_moved > before.pages_moved && undo_all(snapshot()) == at_start);
  stop();
  expect_statistics_to_agree();
  EXPECT(!snapshot({0, 20}).segments.empty() && caching::snapshot().segments.empty());
  caching::endAllocateToPool(0, {0, 20});
  caching::releasePool(0, {0, 20});
  EXPECT(ebbpool_free(pool, other) == EBBPOOL_OK);
}

void threads_leave_one_consistent_history() {
  record(Level::ALL);
  const auto work = [](unsigned seed) {
    std::mt19937 dice(seed);
    std::array<c10::DataPtr, 4> blocks;
    for (int step = 0; step < 300; ++step) blocks[dice() % 4] = allocate(1 + dice() % (8 * MIB));
  };
  {
    const std::jthread first(work, 1), second(work, 2);
    for (int turn = 0; turn < 10; ++turn) caching::emptyCache(), undo_all(snapshot());
  }
  undo_all(snapshot());
  stop();
}

}  // namespace snapshots
