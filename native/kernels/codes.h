// Where the bits of integer codes lie in a block of a panel. docs/format.md is the specification.
//
// A block is one plane of kQuadBytes for each bit of a code, and a row has four bytes of every
// plane. Byte j of those serves column j of each quad of columns, so whole vectors unpack at once.
#pragma once

#include "kernels/matrix.h"

namespace nibble {
namespace {  // so that each set of tiles keeps its own copy of these functions

constexpr int kBlockQuads = kBlockColumns / 4;

// Some of a code's bits, which start at bit `shift` of a byte.
struct Field {
  int plane, shift, bits;
};

// Each quad's fields, the most significant first. As many codes as can be are one field. The others
// take the bytes' top bits, which NEON joins with one instruction each.
constexpr int kMaxFields = 3;
struct Layout {
  Field quads[kBlockQuads][kMaxFields];
};

// clang-format off
constexpr Layout k3BitLayout = {{
    {{0, 0, 3}}, {{0, 3, 3}},
    {{1, 0, 3}}, {{1, 3, 3}},
    {{2, 0, 3}}, {{2, 3, 3}},
    {{0, 6, 2}, {2, 7, 1}}, {{1, 6, 2}, {2, 6, 1}}}};
constexpr Layout k4BitLayout = {{
    {{0, 0, 4}}, {{0, 4, 4}},
    {{1, 0, 4}}, {{1, 4, 4}},
    {{2, 0, 4}}, {{2, 4, 4}},
    {{3, 0, 4}}, {{3, 4, 4}}}};
constexpr Layout k5BitLayout = {{
    {{0, 0, 5}}, {{1, 0, 5}}, {{0, 5, 3}, {1, 6, 2}},
    {{2, 0, 5}}, {{3, 0, 5}}, {{2, 5, 3}, {3, 6, 2}},
    {{4, 0, 5}}, {{4, 5, 3}, {1, 5, 1}, {3, 5, 1}}}};
constexpr Layout k6BitLayout = {{
    {{0, 0, 6}}, {{1, 0, 6}}, {{2, 0, 6}}, {{0, 6, 2}, {1, 6, 2}, {2, 6, 2}},
    {{3, 0, 6}}, {{4, 0, 6}}, {{5, 0, 6}}, {{3, 6, 2}, {4, 6, 2}, {5, 6, 2}}}};
// clang-format on

// Both kinds of codes have `code(row, column)`, which reads one from the first byte of its row in a
// block, and `kOffset`, which was added to each to store it.
template <int Bits>
struct NarrowCodes {
  static constexpr int kBits = Bits, kLowest = -(1 << (Bits - 1)), kOffset = -kLowest;
  static constexpr Layout kLayout =
      Bits == 3 ? k3BitLayout : (Bits == 4 ? k4BitLayout : (Bits == 5 ? k5BitLayout : k6BitLayout));

  // How many products of a stored code and an input add up in int16.
  static constexpr int kProductsInShort = Bits <= 4 ? 16 : 256 >> Bits;

  static int code(const uint8_t* row, int column, int plane_bytes = kQuadBytes) {
    int stored = 0;
    for (const Field field : kLayout.quads[column / 4]) {
      if (field.bits == 0) break;
      const int byte = row[field.plane * plane_bytes + column % 4];
      stored = stored << field.bits | (byte >> field.shift & ((1 << field.bits) - 1));
    }
    return stored - kOffset;
  }
};

struct ByteCodes {
  static constexpr int kBits = 8, kLowest = -128, kOffset = 0;
  int quad_bytes = kQuadBytes;  // only the KV cache's values, which have other than 32 rows, differ

  int code(const uint8_t* row, int column) const { return code(row, column, quad_bytes); }
  static int code(const uint8_t* row, int column, int plane_bytes) {
    return static_cast<int8_t>(row[column / 4 * plane_bytes + column % 4]);
  }
};

}  // namespace
}  // namespace nibble
