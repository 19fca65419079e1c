// A panel with integer scales times many tokens. A strip of the panel is unpacked once, each code
// times its multiplier, and what is left is a plain product of int8 matrices. Its sums are exact,
// so the result is the packed product's to the bit.
//
// An instruction set's StripTile has:
//
//   kTokens, kDepth    a tile of inputs is [columns / kDepth, kTokens, kDepth], then its scales
//   kTokenStep         a last tile is multiplied up to a multiple of this, stale inputs and all
//   kInputOffset       added to each input, where the instructions want them unsigned
//   Weights            one block of a panel, unpacked
//   unpack             (codec, indices, codes, Weights& out, Words (&totals)[]), which also adds
//                      each row's weights to its total if kInputOffset is not 0
//   multiply<Tokens>   (weights, blocks, inputs, sums), which adds to sums[Tokens][kPanelRows]
#pragma once

#include "kernels/tiles/epilogue.h"

namespace nibble {

inline constexpr int kStripBlocks = 24;  // so that a strip fits the L1 cache

using IntegerSums = uint32_t[kPanelRows];

// A tile's sums, from its vector of rows `first` on, to and from registers.
template <class Vector, int Tokens, int Width>
static NIBBLE_INLINE void load_sums(const IntegerSums* from, int first,
                                    Vector (&sums)[Tokens][Width]) {
  NIBBLE_UNROLL
  for (int i = 0; i < Tokens * Width; ++i) {
    sums[i / Width][i % Width] =
        load<Vector>(from[i / Width] + (first + i % Width) * sizeof(Vector) / 4);
  }
}

template <class Vector, int Tokens, int Width>
static NIBBLE_INLINE void store_sums(IntegerSums* to, int first,
                                     const Vector (&sums)[Tokens][Width]) {
  NIBBLE_UNROLL
  for (int i = 0; i < Tokens * Width; ++i) {
    store(to[i / Width] + (first + i % Width) * sizeof(Vector) / 4, sums[i / Width][i % Width]);
  }
}

// GCC would make a memset of this size `rep stos`, which takes long to start.
template <class Isa, int Tokens>
NIBBLE_INLINE void clear_sums(IntegerSums* sums) {
  for (int t = 0; t < Tokens; ++t) {
    asm("" : "+r"(sums));
    NIBBLE_UNROLL
    for (int row = 0; row < kPanelRows; row += Isa::kLanes)
      store(sums[t] + row, typename Isa::Words{});
  }
}

static constexpr int64_t strip_input_bytes(int columns) { return columns + sizeof(float); }

template <class Isa>
void write_strip_inputs(const float* __restrict x, int columns, int token, int, std::byte* run) {
  using Tile = typename Isa::StripTile;
  const int place = token % Tile::kTokens;
  std::byte* __restrict out = run + (token - place) * strip_input_bytes(columns);

  const float largest = largest_magnitude(x, columns), factor = int8_factor(largest);
  store(out + Tile::kTokens * columns + place * sizeof(float), largest / 127);
  out += place * Tile::kDepth;
  for (const float* end = x + columns; x < end; x += kBlockColumns) {
    int8_t codes[kBlockColumns];
    Isa::round_block(x, factor, codes);
    for (int8_t& code : codes) code ^= Tile::kInputOffset;
    NIBBLE_UNROLL
    for (int at = 0; at < kBlockColumns; at += Tile::kDepth, out += Tile::kTokens * Tile::kDepth) {
      std::memcpy(out, codes + at, Tile::kDepth);
    }
  }
}

// Walks along a panel, and unpacks it a strip at a time.
template <class Isa>
class StripReader {
 public:
  using Tile = typename Isa::StripTile;
  static constexpr int kWidth = kPanelRows / Isa::kLanes;

  StripReader(const Matrix& matrix, int panel)
      : encoding_(matrix.encoding),
        panel_(panel_data(matrix, panel)),
        indices_(panel_ + IntegerScales::kRowScaleBytes),
        packed_(panel_ + IntegerScales::header_bytes(matrix.columns, matrix.group_size)),
        group_blocks_(matrix.group_size / kBlockColumns),
        left_in_group_(group_blocks_) {}

  // All of the product that depends on the codec.
  void unpack(int blocks, typename Tile::Weights* out) {
    with_codec(encoding_, [&](auto codec) {
      if constexpr (codec.kIntegerScales) unpack_as<decltype(codec)>(blocks, out);
    });
  }

  // What lies after the last strip: the next one, or the next panel.
  const uint8_t* next() const { return packed_; }

  // A token's outputs, once all strips are in its sums.
  NIBBLE_INLINE void scale(const IntegerSums& sums, float token_scale, float* out) const {
    NIBBLE_UNROLL
    for (int v = 0; v < kWidth; ++v) {
      const int row = v * Isa::kLanes;
      const auto exact = load<typename Isa::Words>(sums + row) - totals_[v] * Tile::kInputOffset;
      const auto scales = Isa::load_halves(reinterpret_cast<const Half*>(panel_) + row);
      store(out + row, scaled<Isa>((typename Isa::Ints)exact, scales, token_scale));
    }
  }

 private:
  template <class Codec>
  NIBBLE_TILE void unpack_as(int blocks, typename Tile::Weights* __restrict out) {
    for (const auto* end = out + blocks; out < end; ++out) {
      Tile::unpack(Codec{}, indices_, packed_, *out, totals_);
      packed_ += Codec::kBlockBytes;
      if (--left_in_group_ == 0) indices_ += Codec::kScaleBytes, left_in_group_ = group_blocks_;
    }
  }

  Encoding encoding_;
  const uint8_t *panel_, *indices_, *packed_;
  int group_blocks_, left_in_group_;
  typename Isa::Words totals_[kWidth] = {};
};

template <class Isa>
void multiply_strips(const PanelProduct& p) {
  using Tile = typename Isa::StripTile;
  const int columns = p.matrix.columns, blocks = columns / kBlockColumns;
  const int strips = ceil_div(blocks, kStripBlocks), tiles = ceil_div(p.tokens, Tile::kTokens);
  const Epilogue epilogue = p.epilogue;  // which the stores then cannot alias
  StripReader<Isa> reader(p.matrix, p.panel);
  alignas(64) typename Tile::Weights weights[kStripBlocks];
  alignas(64) IntegerSums run_sums[round_up(kLongestRun, Tile::kTokens)];

  for (int strip = 0; strip < strips; ++strip) {
    const int first = blocks * strip / strips, count = blocks * (strip + 1) / strips - first;
    reader.unpack(count, weights);
    const uint8_t* ahead = reader.next();
    const int lines = ceil_div(p.matrix.panel_bytes * count, 64 * tiles * blocks);

    for (int token = 0; token < p.tokens; token += Tile::kTokens) {
      // Each tile fetches its part of the next strip, so that unpacking never waits for memory.
      for (int line = 0; line < lines; ++line, ahead += 64) prefetch<64>(ahead);
      const int tokens = p.tokens - token < Tile::kTokens ? p.tokens - token : Tile::kTokens;
      const auto* x = static_cast<const int8_t*>(p.inputs) + token * strip_input_bytes(columns);
      const int finished = strip + 1 == strips ? tokens : 0;
      for (int t = 0; t < finished; ++t)
        prefetch_outputs(epilogue, p.panel, p.first_token + token + t);
      IntegerSums* sums = run_sums + (strips > 1 ? token : 0);
      with_constant<Tile::kTokens / Tile::kTokenStep>(
          ceil_div(tokens, Tile::kTokenStep), [&](auto steps) {
            constexpr int kTokens = steps * Tile::kTokenStep;
            if (strip == 0) clear_sums<Isa, kTokens>(sums);
            Tile::template multiply<kTokens>(weights, count,
                                             x + first * kBlockColumns * Tile::kTokens, sums);
          });
      for (int t = 0; t < finished; ++t) {
        alignas(64) float outputs[kPanelRows];
        reader.scale(sums[t], load<float>(x + Tile::kTokens * columns + t * sizeof(float)),
                     outputs);
        finish<Isa>(epilogue, p.panel, p.first_token + token + t, outputs);
      }
    }
  }
}

template <class Isa>
constexpr Product strip_product() {
  return {Isa::StripTile::kTokens, strip_input_bytes, write_strip_inputs<Isa>, multiply_strips<Isa>,
          nullptr};
}

}  // namespace nibble
