// The weight formats. Each is one struct, which the shared loops take as a parameter.
#pragma once

#include <tuple>
#include <type_traits>

#include "kernels/codes.h"

namespace nibble {
namespace {  // so that each set of tiles keeps its own copy of these functions

template <class StoredCodes>
struct IntegerCodec {
  using Codes = StoredCodes;
  static constexpr bool kQuantized = true;
  static constexpr int kBlockBytes = Codes::kBits * kQuadBytes;
};

// A weight is a code times its group's scale. Each group of a panel opens with its scales.
template <class Codes>
struct FloatScaleCodec : IntegerCodec<Codes> {
  static constexpr bool kIntegerScales = false;
  static constexpr int kScaleBytes = kPanelRows * sizeof(Half);

  static constexpr int64_t panel_bytes(int64_t columns, int64_t group_size) {
    return columns / group_size * kScaleBytes + columns * kPanelRows * Codes::kBits / 8;
  }
};

// What a group's four bits of scale stand for. nibblelm/quant/codecs.py has the same tables.
struct Multipliers {
  int8_t values[16];
};
constexpr Multipliers multipliers_of(int bits) {
  if (bits <= 4) return {-15, -13, -11, -10, -9, -8, -7, -5, 4, 6, 8, 9, 10, 12, 14, 16};
  if (bits == 5) return {-7, -6, -5, -4, -3, -2, -1, 1, 2, 3, 4, 5, 6, 7, 8};
  return {-3, -2, -1, 1, 2, 3, 4};
}

constexpr bool products_fit_bytes(int lowest_code, Multipliers multipliers) {
  for (const int multiplier : multipliers.values) {
    if (lowest_code * multiplier < -128 || lowest_code * multiplier > 127) return false;
  }
  return true;
}

// A weight is a code, times its group's multiplier, times its row's scale. With one scale for a
// token's inputs too, a row adds up as integers. A panel has its rows' scales, the indices of all
// its multipliers, and then its blocks, which so stay aligned.
struct IntegerScales {
  static constexpr bool kIntegerScales = true;
  static constexpr int kRowScaleBytes = kPanelRows * sizeof(Half);
  static constexpr int kScaleBytes = kPanelRows / 2;  // byte r serves row r, and then row r + 16
  static constexpr int kMaxColumns = 1 << 17;         // 128 * 127 for each, within an int32

  static constexpr int64_t header_bytes(int columns, int group_size) {
    return kRowScaleBytes + round_up(columns / group_size, 2) * kScaleBytes;
  }
};

template <class Codes>
struct IntegerScaleCodec : IntegerCodec<Codes>, IntegerScales {
  static constexpr Multipliers kMultipliers = multipliers_of(Codes::kBits);
  static_assert(products_fit_bytes(Codes::kLowest, kMultipliers));

  static int multiplier(const uint8_t* indices, int row) {
    return kMultipliers.values[indices[row % kScaleBytes] >> (row / kScaleBytes * 4) & 15];
  }

  static constexpr int64_t panel_bytes(int64_t columns, int64_t group_size) {
    return header_bytes(columns, group_size) + columns * kPanelRows * Codes::kBits / 8;
  }
};

template <class Element>
struct FloatCodec {
  using Weight = Element;
  static constexpr bool kQuantized = false, kIntegerScales = false;

  static constexpr int64_t panel_bytes(int64_t columns, int64_t) {
    return columns * kPanelRows * sizeof(Weight);
  }
};

using Int3 = FloatScaleCodec<NarrowCodes<3>>;
using Int4 = FloatScaleCodec<NarrowCodes<4>>;
using Int5 = FloatScaleCodec<NarrowCodes<5>>;
using Int6 = FloatScaleCodec<NarrowCodes<6>>;
using Int8 = FloatScaleCodec<ByteCodes>;
using Int3i = IntegerScaleCodec<NarrowCodes<3>>;
using Int4i = IntegerScaleCodec<NarrowCodes<4>>;
using Int5i = IntegerScaleCodec<NarrowCodes<5>>;
using Int6i = IntegerScaleCodec<NarrowCodes<6>>;

// An Encoding is an index into this list. Files hold it, so a new format goes at the end.
using Codecs = std::tuple<Int4, Int8, FloatCodec<float>, FloatCodec<Half>, FloatCodec<BFloat16>,
                          Int4i, Int3, Int5, Int6, Int3i, Int5i, Int6i>;
constexpr int kEncodings = std::tuple_size_v<Codecs>;

template <class Codec, int Index = 0>
constexpr Encoding encoding_of() {
  if constexpr (std::is_same_v<Codec, std::tuple_element_t<Index, Codecs>>) {
    return Encoding{Index};
  } else {
    return encoding_of<Codec, Index + 1>();
  }
}

// Calls `function` with the encoding's codec.
template <int Index = 0, class Function>
constexpr auto with_codec(Encoding encoding, const Function& function) {
  if constexpr (Index + 1 < kEncodings) {
    if (encoding != Encoding{Index}) return with_codec<Index + 1>(encoding, function);
  }
  return function(std::tuple_element_t<Index, Codecs>{});
}

constexpr bool is_quantized(Encoding encoding) {
  return with_codec(encoding, [](auto codec) { return codec.kQuantized; });
}

constexpr bool has_integer_scales(Encoding encoding) {
  return with_codec(encoding, [](auto codec) { return codec.kIntegerScales; });
}

constexpr int64_t panel_bytes(Encoding encoding, int64_t columns, int64_t group_size) {
  return with_codec(encoding, [&](auto codec) { return codec.panel_bytes(columns, group_size); });
}

}  // namespace
}  // namespace nibble
