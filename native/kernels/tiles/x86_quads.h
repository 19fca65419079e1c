// x86 multiplies unsigned bytes by signed ones. For a vector of rows, these read one quad of
// columns as unsigned bytes: each code less its codec's lowest.
#pragma once

#include "kernels/tiles/vector.h"

namespace nibble {

// `count` ones from bit `first` of each byte.
static constexpr int32_t byte_masks(int first, int count) {
  return static_cast<int32_t>((((1u << count) - 1) << first) * 0x01010101);
}

template <class Ints, int Bits>
static NIBBLE_INLINE void load_planes(const uint8_t* codes, Ints (&planes)[Bits]) {
  NIBBLE_UNROLL
  for (int plane = 0; plane < Bits; ++plane) {
    Ints bytes = load<Ints>(codes + plane * kQuadBytes);
    asm("" : "+v"(bytes));  // or it is loaded again for each use
    planes[plane] = bytes;
  }
}

// No field has to move up, and the mask removes what a shift brings in from the next byte.
template <class Ints, int Bits>
static NIBBLE_INLINE Ints join_fields(const Ints (&planes)[Bits], int quad) {
  Ints joined{};
  int place = Bits;
  NIBBLE_UNROLL
  for (int i = 0; i < kMaxFields; ++i) {
    const auto [plane, shift, bits] = NarrowCodes<Bits>::kLayout.quads[quad][i];
    if (bits == 0) continue;
    place -= bits;
    joined |= planes[plane] >> (shift - place) & byte_masks(place, bits);
  }
  return joined;
}

template <class Ints, int Bits>
static NIBBLE_INLINE Ints unsigned_quad(NarrowCodes<Bits>, const uint8_t* codes, int quad) {
  Ints planes[Bits];  // of which the compiler loads only those that are used
  NIBBLE_UNROLL
  for (int plane = 0; plane < Bits; ++plane) planes[plane] = load<Ints>(codes + plane * kQuadBytes);
  return join_fields(planes, quad);
}

template <class Ints>
static NIBBLE_INLINE Ints unsigned_quad(ByteCodes codec, const uint8_t* codes, int quad) {
  return load<Ints>(codes + quad * codec.quad_bytes) ^ ~0x7f7f7f7f;
}

// Each of a vector's rows' multipliers, in both 16-bit halves of its lane.
template <class Isa, class Codec>
NIBBLE_INLINE typename Isa::Words multiplier_pairs(Codec codec, const uint8_t* indices, int row) {
  const auto low = (typename Isa::Words)Isa::load_multipliers(codec, indices, row) & 0xffff;
  return low | low << 16;
}

}  // namespace nibble
