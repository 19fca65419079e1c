// Reads a flatbuffer that has been verified. ExecuTorch's wheel ships no reader for its programs.
#pragma once

#include <cstdint>
#include <cstring>
#include <stdexcept>
#include <string_view>
#include <type_traits>
#include <vector>

namespace nibble {

// Fields go by their place in the schema. A union takes two places: its kind, then its table.
class FlatTable {
 public:
  static FlatTable root(const void* buffer) {
    return FlatTable(follow(static_cast<const uint8_t*>(buffer)));
  }

  bool has(int field) const { return offset(field) != 0; }

  template <class T>
  T scalar(int field) const {
    return has(field) ? read<T>(start_ + offset(field)) : T{};
  }

  // These throw std::runtime_error if the field is absent.
  FlatTable table(int field) const { return FlatTable(target(field)); }
  std::string_view string(int field) const {
    return reinterpret_cast<const char*>(target(field) + 4);
  }

  template <class T>
  std::vector<T> vector(int field) const {
    const uint8_t* length = target(field);
    std::vector<T> items;
    for (size_t index = 0; index < read<uint32_t>(length); ++index) {
      if constexpr (std::is_same_v<T, FlatTable>) {
        items.push_back(FlatTable(follow(length + 4 + 4 * index)));
      } else {
        items.push_back(read<T>(length + 4 + sizeof(T) * index));
      }
    }
    return items;
  }

 private:
  explicit FlatTable(const uint8_t* start) : start_(start) {}

  template <class T>
  static T read(const uint8_t* at) {
    T value;
    std::memcpy(&value, at, sizeof value);
    return value;
  }
  static const uint8_t* follow(const uint8_t* at) { return at + read<uint32_t>(at); }

  uint16_t offset(int field) const {
    const uint8_t* layout = start_ - read<int32_t>(start_);  // its size, the table's, the offsets
    const int entry = 4 + 2 * field;
    return entry < read<uint16_t>(layout) ? read<uint16_t>(layout + entry) : 0;
  }

  const uint8_t* target(int field) const {
    if (!has(field)) throw std::runtime_error("the program lacks a field that it needs");
    return follow(start_ + offset(field));
  }

  const uint8_t* start_;
};

}  // namespace nibble
