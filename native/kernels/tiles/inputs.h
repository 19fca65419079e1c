// A token's inputs in the forms that the packed and the unpacked products read.
#pragma once

#include "kernels/tiles/vector.h"

namespace nibble {

static constexpr int64_t float_bytes(int columns) { return columns * sizeof(float); }
static constexpr int64_t block_bytes(int columns) {
  return columns / kBlockColumns * sizeof(Block);
}

// A run is [tokens, columns].
static inline void write_floats(const float* x, int columns, int token, int, std::byte* run) {
  std::memcpy(run + token * float_bytes(columns), x, float_bytes(columns));
}

// A run is [tokens, blocks], or [blocks, tokens] if `Transposed`.
template <class Isa, bool OneScale, bool Transposed>
void write_blocks(const float* __restrict x, int columns, int token, int tokens, std::byte* run) {
  const ptrdiff_t blocks = columns / kBlockColumns, stride = Transposed ? tokens : 1;
  Block* __restrict out = reinterpret_cast<Block*>(run) + (Transposed ? token : token * blocks);
  float largest = OneScale ? largest_magnitude(x, columns) : 0;
  for (const float* end = x + columns; x < end; x += kBlockColumns, out += stride) {
    if (!OneScale) largest = largest_magnitude(x, kBlockColumns);
    out->offset = -Block::kOffset * Isa::round_block(x, int8_factor(largest), out->codes);
    out->scale = largest / 127;
  }
}

template <class Isa>
void round_row(const float* x, int count, Block* out) {
  write_blocks<Isa, true, false>(x, count, 0, 1, reinterpret_cast<std::byte*>(out));
}

// Starts each token's dots at what takes back the excess of add_dots, given its Block::offset.
template <class Isa, class Codes, class Offset, int Tokens, int Width>
NIBBLE_INLINE void start_dots(const Offset& offset, typename Isa::Ints (&dots)[Tokens][Width]) {
  constexpr int kExcess = Isa::template kExcess<Codes>;
  constexpr bool kHalf = 2 * kExcess == Block::kOffset;
  static_assert(kHalf || kExcess % Block::kOffset == 0);
  NIBBLE_UNROLL
  for (int t = 0; t < Tokens; ++t) {
    const auto offsets = splat<typename Isa::Ints>(offset(t));
    const auto start = kHalf ? offsets >> 1 : offsets * (kExcess / Block::kOffset);
    NIBBLE_UNROLL
    for (int v = 0; v < Width; ++v) dots[t][v] = start;
  }
}

}  // namespace nibble
