// x86 multiplies unsigned bytes by signed ones. For a vector of rows, these read one quad of
// columns as unsigned bytes: each code less its codec's lowest.
#pragma once

#include "kernels/tiles/vector.h"

namespace nibble {

// `count` ones from bit `first` of each byte.
static constexpr int32_t byte_masks(int first, int count) {
  return static_cast<int32_t>((((1u << count) - 1) << first) * 0x01010101);
}

// No field has to move up, and the mask removes what a shift brings in from the next byte.
template <class Ints, int Bits>
static NIBBLE_INLINE Ints unsigned_quad(NarrowCodes<Bits> codec, const uint8_t* codes, int quad,
                                        ptrdiff_t plane_bytes = kQuadBytes) {
  Ints joined{};
  int place = Bits;
  NIBBLE_UNROLL
  for (int i = 0; i < kMaxFields; ++i) {
    const auto [plane, shift, bits] = codec.kLayout.quads[quad][i];
    if (bits == 0) continue;
    place -= bits;
    joined |= load<Ints>(codes + plane * plane_bytes) >> (shift - place) & byte_masks(place, bits);
  }
  return joined;
}

// One vector of rows of a block, whose planes stay in registers. Quads are read in order.
template <class Ints, int Bits>
struct Planes {
  Ints loaded[Bits] = {};

  NIBBLE_INLINE Ints read_quad(const uint8_t* codes, int quad) {
    // A plane's lowest field is the first to be used.
    if (const Field field = NarrowCodes<Bits>::kLayout.quads[quad][0]; field.shift == 0) {
      Ints bytes = load<Ints>(codes + field.plane * kQuadBytes);
      asm("" : "+v"(bytes));  // or it is loaded again for each use
      loaded[field.plane] = bytes;
    }
    const auto* bytes = reinterpret_cast<const uint8_t*>(loaded);
    return unsigned_quad<Ints>(NarrowCodes<Bits>{}, bytes, quad, sizeof(Ints));
  }
};

template <class Ints>
static NIBBLE_INLINE Ints unsigned_quad(ByteCodes codec, const uint8_t* codes, int quad) {
  return load<Ints>(codes + quad * codec.quad_bytes) ^ ~0x7f7f7f7f;
}

// Each row's multiplier, in both 16-bit halves of its lane.
template <class Isa, class Codec, int Width>
NIBBLE_INLINE void load_multiplier_pairs(Codec codec, const uint8_t* indices,
                                         typename Isa::Ints (&out)[Width]) {
  Isa::load_multipliers(codec, indices, 0, out);
  NIBBLE_UNROLL
  for (auto& lanes : out) {
    const auto low = (typename Isa::Words)lanes & 0xffff;
    lanes = (typename Isa::Ints)(low | low << 16);
  }
}

}  // namespace nibble
