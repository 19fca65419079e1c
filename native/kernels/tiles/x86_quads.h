// x86 multiplies unsigned bytes by signed ones. For a vector of rows, these read one quad of
// columns as unsigned bytes: each code less its codec's lowest.
#pragma once

#include "kernels/tiles/vector.h"

namespace nibble {

// `count` ones from bit `first` of each byte.
static constexpr int32_t byte_masks(int first, int count) {
  return static_cast<int32_t>((((1u << count) - 1) << first) * 0x01010101);
}

// Loads the plane that a quad is the first to use, if any. That is where a byte's lowest field is.
template <class Ints, int Bits>
static NIBBLE_INLINE void load_new_plane(const uint8_t* codes, int quad, Ints (&planes)[Bits]) {
  const Field field = NarrowCodes<Bits>::kLayout.quads[quad][0];
  if (field.shift > 0) return;
  Ints bytes = load<Ints>(codes + field.plane * kQuadBytes);
  asm("" : "+v"(bytes));  // or it is loaded again for each use
  planes[field.plane] = bytes;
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
