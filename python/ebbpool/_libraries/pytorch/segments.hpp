// What is reserved on one device, as PyTorch's segments.
//
// As with its expandable segments, one is a run of mapped addresses. A run also ends where its private pool, its stream
// or its blocks' size class changes, and around handles that are wholly free. What other libraries have is in none. A
// block whose pages have been moved is at its own address, and those pages are not shown a second time.
#pragma once

#include <vector>

#include "ledger.hpp"
#include "pool.hpp"
#include "private_pools.hpp"
#include "ranges.hpp"

namespace ebbpool_torch {

using SegmentList = std::vector<caching::SegmentInfo>;

class Segments {
 public:
  Segments(Pool &pool, Ledger &ledger, PrivatePools &private_pools)
      : pool_(pool), ledger_(ledger), private_pools_(private_pools) {}

  c10::DeviceIndex device() const { return pool_.device(); }

  c10::MempoolId_t id_of(Source source) { return private_pools_.id_of(source); }

  // The pool merges pending blocks. If they are known, as they are to a history, they are shown in place of its ranges.
  [[gnu::cold]] SegmentList all(const std::vector<Block> *pending = nullptr) {
    std::vector<Block> blocks = ledger_.on_device(device());
    const size_t live = blocks.size();
    if (pending) blocks.insert(blocks.end(), pending->begin(), pending->end());
    // The state of each is the index of its block.
    Ranges taken;
    for (size_t index = 0; index < blocks.size(); ++index) {
      const Block &block = blocks[index];
      if (!block.source.custom) taken.push_back({block.address(), block.size(), index, block.source.graph_pool});
    }
    sort(taken);
    // Another thread may have freed a block just now, which is then in both.
    const Ranges rest = without(pool_.ranges(false), taken);

    Runs runs{*this};
    auto next = rest.begin();
    const auto add_rest = [&](uint64_t end) {
      for (; next != rest.end() && next->address < end; ++next) {
        runs.add(*next, next->state == EBBPOOL_RANGE_PENDING && !pending ? PENDING : FREE, nullptr);
      }
    };
    for (const Range &range : taken) {
      add_rest(range.address);
      runs.add(range, range.state < live ? LIVE : PENDING, &blocks[range.state]);
    }
    add_rest(UINT64_MAX);
    add_custom(runs.segments);
    return std::move(runs.segments);
  }

  void add_custom(SegmentList &segments) {
    for (const auto &custom : private_pools_.custom_pools()) custom->list_segments(segments);
  }

  Ranges pending() {
    Ranges ranges = pool_.ranges(true);
    for (const auto &custom : private_pools_.custom_pools()) custom->list_pending(ranges);
    sort(ranges);
    return ranges;
  }

 private:
  // Joins ranges, which come in ascending order.
  struct Runs {
    Segments &owner;
    SegmentList segments{};
    // Of the last segment.
    ebbpool_graph_pool graph_pool = 0;
    bool is_idle = false, has_block = false;

    void add(const Range &range, BlockState state, const Block *block) {
      const bool idle = !block && range.state == EBBPOOL_RANGE_IDLE;
      if (!continues(range, block) || idle != is_idle) {
        caching::SegmentInfo &segment = segments.emplace_back();
        segment.device = owner.device();
        segment.address = range.address;
        segment.is_expandable = segment.is_large = true;
        segment.owner_private_pool_id = owner.id_of({range.graph_pool, nullptr});
        graph_pool = range.graph_pool, is_idle = idle, has_block = false;
      }
      if (block) {
        segments.back().stream = block->stream.stream();
        segments.back().is_large = block->is_large();
        has_block = true;
      }
      add_block(segments.back(), range.size, block ? block->requested : 0, state);
    }

    bool continues(const Range &range, const Block *block) const {
      if (segments.empty() || range.graph_pool != graph_pool) return false;
      const caching::SegmentInfo &last = segments.back();
      const bool is_alike =
          !block || !has_block || (last.stream == block->stream.stream() && last.is_large == block->is_large());
      return is_alike && last.address + last.total_size == range.address;
    }
  };

  Pool &pool_;
  Ledger &ledger_;
  PrivatePools &private_pools_;
};

// Where each of `segments` is. The state of each range is the index of its segment.
inline Ranges ranges_of(const SegmentList &segments) {
  Ranges ranges;
  for (const auto &segment : segments) ranges.push_back({segment.address, segment.total_size, ranges.size(), 0});
  sort(ranges);
  return ranges;
}

}  // namespace ebbpool_torch
