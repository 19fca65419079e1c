// The kinds of argument that several operators of a `fused` program take, and their limits.
#pragma once

#include <utility>

#include "kernels/codecs.h"
#include "operators/reader.h"

namespace nibble::operands {

// Far above any real model, and low enough that no count of tasks overflows an int.
inline constexpr int64_t kMaxTokens = 1 << 13;
inline constexpr int64_t kMaxRows = 1 << 21;
inline constexpr int64_t kMaxColumns = 1 << 18;
inline constexpr int64_t kMaxHeads = 1 << 10;
inline constexpr int64_t kMaxPositions = 1 << 24;
inline constexpr int64_t kMaxTaps = 64;
inline constexpr int64_t kAny = Reader::kAny;

// Activations, [tokens, width].
inline Array<float> read_activations(Reader& in, const char* name, int64_t width = kAny) {
  const auto x = in.array<float>(name, {kAny, width});
  Reader::in_range("the token count", x.sizes[0], 0, kMaxTokens);
  Reader::in_range("the width", x.sizes[1], 1, width == kAny ? kMaxColumns : width);
  return x;
}

// An encoding and a group size, for rows of `width` before padding.
static inline std::pair<Encoding, int> checked_encoding(int64_t index, int64_t size, int width) {
  const int columns = round_up(width, kBlockColumns);
  const auto encoding = Encoding{Reader::in_range("encoding", index, 0, kEncodings - 1)};
  const int group_size = Reader::in_range("group_size", size, 0, columns);
  if (is_quantized(encoding)) {
    require(group_size > 0 && group_size % kBlockColumns == 0 && columns % group_size == 0,
            "group_size", "is not a multiple of 32 that divides the width");
  }
  return {encoding, group_size};
}

// Reads `encoding, group_size`.
static inline std::pair<Encoding, int> read_encoding(Reader& in, int width) {
  const int64_t index = in.any_integer();
  return checked_encoding(index, in.any_integer(), width);
}

}  // namespace nibble::operands
