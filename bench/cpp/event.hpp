// Tells peerbench/peer_runs.py what happened: one JSON object a line, flushed at once, so that
// whatever was measured before a crash is kept.
#pragma once

#include <cstdint>
#include <cstdio>
#include <string>
#include <string_view>

namespace bench {

class Event {
 public:
  explicit Event(std::string_view name) : line_("{\"event\":" + quoted(name)) {}

  Event& number(std::string_view key, std::int64_t value) {
    line_ += "," + quoted(key) + ":" + std::to_string(value);
    return *this;
  }

  Event& text(std::string_view key, std::string_view value) {
    line_ += "," + quoted(key) + ":" + quoted(value);
    return *this;
  }

  void send() const {
    std::printf("%s}\n", line_.c_str());
    std::fflush(stdout);
  }

 private:
  // Texts are names and error messages, so a space may stand for anything that needs an escape.
  static std::string quoted(std::string_view text) {
    std::string out = "\"";
    for (const char c : text) out += (c < ' ' || c > '~' || c == '"' || c == '\\') ? ' ' : c;
    return out + '"';
  }

  std::string line_;
};

}  // namespace bench
