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
inline constexpr int kQuadBytes = kPanelRows * 4;  // four bytes of each row

enum Encoding : int {};  // which of the formats in codecs.h

static constexpr int64_t ceil_div(int64_t n, int64_t unit) { return (n + unit - 1) / unit; }
static constexpr int64_t round_up(int64_t n, int64_t unit) { return ceil_div(n, unit) * unit; }

// A whole matrix, or a range of one's panels that has an encoding of its own.
struct Matrix {
  const uint8_t* data;
  Encoding encoding;
  int columns;     // padded to whole blocks
  int group_size;  // columns that share a scale; unused by float encodings
  int panels;
  int64_t panel_bytes;
  int first_panel = 0;  // of a range
};

static constexpr const uint8_t* panel_data(const Matrix& matrix, int panel) {
  return matrix.data + (panel - matrix.first_panel) * matrix.panel_bytes;
}

// 32 activations of one token, rounded to int8.
struct Block {
  static constexpr int kOffset = 8;
  int8_t codes[kBlockColumns];
  float scale;
  int32_t offset;  // -kOffset * sum(codes), which takes that offset back from the weights
};

}  // namespace nibble
