// Lists of ranges of addresses. Each is in ascending order, and none of its ranges overlap.
#pragma once

#include <ebbpool.h>

#include <algorithm>
#include <cstdint>
#include <vector>

namespace ebbpool_torch {

using Range = ebbpool_range;
using Ranges = std::vector<Range>;

inline Range range_of(uint64_t address, uint64_t size) { return {address, size, 0, 0}; }

inline uint64_t end_of(const Range &range) { return range.address + range.size; }

inline void sort(Ranges &ranges) {
  std::sort(ranges.begin(), ranges.end(), [](const Range &a, const Range &b) { return a.address < b.address; });
}

// The first that ends after `address`.
inline Ranges::const_iterator first_past(const Ranges &ranges, uint64_t address) {
  return std::partition_point(ranges.begin(), ranges.end(), [&](const Range &it) { return end_of(it) <= address; });
}

// Calls `visit(part, over)` for each part of `range`. `over` is the one of `cuts` that covers it, or `cuts.end()`.
template <class Visit>
void cut(Range range, const Ranges &cuts, Visit visit) {
  for (auto next = first_past(cuts, range.address); range.size > 0;) {
    const bool is_covered = next != cuts.end() && next->address <= range.address;
    Range part = range;
    if (next != cuts.end()) {
      part.size = std::min(range.size, (is_covered ? end_of(*next) : next->address) - range.address);
    }
    visit(part, is_covered ? next++ : cuts.end());
    range.address += part.size;
    range.size -= part.size;
  }
}

inline Ranges without(const Ranges &ranges, const Ranges &cuts) {
  Ranges rest;
  for (const Range &range : ranges) {
    cut(range, cuts, [&](const Range &part, auto over) {
      if (over == cuts.end()) rest.push_back(part);
    });
  }
  return rest;
}

inline bool covers(const Ranges &ranges, const Range &range) {
  bool is_covered = true;
  cut(range, ranges, [&](const Range &, auto over) { is_covered &= over != ranges.end(); });
  return is_covered;
}

// Adds `range`, which lies past all of `ranges`, and joins it to the last if they touch.
inline void append(Ranges &ranges, const Range &range) {
  if (ranges.empty() || end_of(ranges.back()) != range.address) return ranges.push_back(range);
  ranges.back().size += range.size;
}

}  // namespace ebbpool_torch
