// How weights lie in a file, the same for every CPU. docs/format.md is the specification.
//
// A matrix is cut into panels of 32 rows, each one stream of bytes. Within a panel, neighbouring
// 32-bit lanes belong to neighbouring rows, so no product ends in a horizontal sum.
#pragma once

#include <cstddef>
#include <cstdint>

#include "kernels/half.h"

namespace nibble {

inline constexpr int kPanelRows = 32;
inline constexpr int kBlockColumns = 32;
inline constexpr int kScaleBytes = kPanelRows * sizeof(Half);  // these open each group
inline constexpr int kQuadBytes = kPanelRows * 4;              // four bytes of each row

// The values are written in files.
enum class Encoding { kInt4 = 0, kInt8 = 1, kFp32 = 2, kFp16 = 3, kBf16 = 4 };

static constexpr bool is_quantized(Encoding encoding) {
  return encoding == Encoding::kInt4 || encoding == Encoding::kInt8;
}

static constexpr int bits_of(Encoding encoding) {
  if (is_quantized(encoding)) return encoding == Encoding::kInt4 ? 4 : 8;
  return encoding == Encoding::kFp32 ? 32 : 16;
}

static constexpr int64_t ceil_div(int64_t n, int64_t unit) { return (n + unit - 1) / unit; }
static constexpr int64_t round_up(int64_t n, int64_t unit) { return ceil_div(n, unit) * unit; }

struct Matrix {
  const uint8_t* data;
  Encoding encoding;
  int columns;     // padded to whole blocks
  int group_size;  // columns that share a scale; unused by float encodings
  int panels;
  int64_t panel_bytes;
};

static constexpr int64_t panel_bytes(Encoding encoding, int64_t columns, int64_t group_size) {
  const int64_t scales = is_quantized(encoding) ? columns / group_size * kScaleBytes : 0;
  return scales + columns * kPanelRows * bits_of(encoding) / 8;
}

// 32 activations of one token, rounded to int8.
struct Block {
  int8_t codes[kBlockColumns];
  float scale;
  int32_t offset;  // -8 * sum(codes): nibbles are stored plus 8, and this takes that back
};

}  // namespace nibble
