// The operations of one row, as the `export` example of ebbpool-trace writes them.
#pragma once

#include <algorithm>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <fstream>
#include <stdexcept>
#include <string>
#include <vector>

namespace bench {

// Allocates `size` bytes into `slot`, or frees the slot's block if `size` is 0.
struct Op {
  std::uint64_t size;
  std::uint32_t slot;
  std::uint32_t stream;
};
static_assert(sizeof(Op) == 16 && std::endian::native == std::endian::little);

// Every free in `ops` names a live slot, and every allocation an empty one.
struct Input {
  std::vector<Op> ops;
  std::size_t slots = 0;
  std::size_t streams = 0;
  std::uint64_t peak_live_bytes = 0;
  std::uint64_t end_live_bytes = 0;
};

inline std::vector<Op> read_ops(const std::string& path) {
  const auto bytes = std::filesystem::file_size(path);
  if (bytes == 0 || bytes % sizeof(Op) != 0) {
    throw std::runtime_error(path + " is not a whole number of 16-byte operations");
  }
  std::vector<Op> ops(bytes / sizeof(Op));
  std::ifstream file(path, std::ios::binary);
  if (!file.read(reinterpret_cast<char*>(ops.data()), static_cast<std::streamsize>(bytes))) {
    throw std::runtime_error("cannot read " + path);
  }
  return ops;
}

inline Input read_input(const std::string& path) {
  Input input{read_ops(path)};
  for (const Op& op : input.ops) {
    input.slots = std::max(input.slots, std::size_t{op.slot} + 1);
    input.streams = std::max(input.streams, std::size_t{op.stream} + 1);
  }
  std::vector<std::uint64_t> sizes(input.slots);
  std::uint64_t live_bytes = 0;
  for (const Op& op : input.ops) {
    if ((op.size == 0) == (sizes[op.slot] == 0)) {
      throw std::runtime_error(path + " frees an empty slot or allocates into a live one");
    }
    live_bytes = live_bytes + op.size - sizes[op.slot];
    sizes[op.slot] = op.size;
    input.peak_live_bytes = std::max(input.peak_live_bytes, live_bytes);
  }
  input.end_live_bytes = live_bytes;
  return input;
}

}  // namespace bench
