// A panel of weights times a run of tokens, and the epilogue that follows.
#pragma once

#include "kernels/tiles/float_product.h"

namespace nibble {

// How far ahead of the sums the weights are requested from memory.
inline constexpr int kPrefetchBytes = 4096;

// `Tokens` tokens times the `Width` vectors of rows that start at `row`, over all the columns.
template <class Isa, int Bits, int Tokens, int Width>
NIBBLE_TILE void quantized_tile(const Matrix& matrix, const uint8_t* weights, int row,
                                const Block* x, float (*out)[kPanelRows]) {
  using Floats = typename Isa::Floats;
  constexpr int kBlockBytes = kPanelRows * kBlockColumns * Bits / 8;
  const ptrdiff_t blocks = matrix.columns / kBlockColumns;
  const int group_blocks = matrix.group_size / kBlockColumns;

  Floats sums[Tokens][Width] = {};
  for (const Block* end = x + blocks; x < end;) {
    const Half* scales = reinterpret_cast<const Half*>(weights) + row;
    __builtin_prefetch(weights + kPrefetchBytes);
    weights += kScaleBytes;

    for (int block = 0; block < group_blocks; ++block, ++x, weights += kBlockBytes) {
      NIBBLE_UNROLL
      for (int at = 0; at < kBlockBytes; at += 64)
        __builtin_prefetch(weights + kPrefetchBytes + at);

      typename Isa::Ints dots[Tokens][Width];
      if constexpr (Bits == 4) {
        Isa::dot_int4(weights + 4 * row, x, blocks, dots);
      } else {
        Isa::dot_int8(weights + 4 * row, x, blocks, dots);
      }
      NIBBLE_UNROLL
      for (int v = 0; v < Width; ++v) {
        const Floats scale = Isa::load_halves(scales + v * Isa::kLanes);
        NIBBLE_UNROLL
        for (int t = 0; t < Tokens; ++t) {
          const Floats dot = __builtin_convertvector(dots[t][v], Floats);
          sums[t][v] = Isa::fma(dot, scale * x[t * blocks].scale, sums[t][v]);
        }
      }
    }
  }
  NIBBLE_UNROLL
  for (int t = 0; t < Tokens; ++t) {
    NIBBLE_UNROLL
    for (int v = 0; v < Width; ++v) store(out[t] + row + v * Isa::kLanes, sums[t][v]);
  }
}

template <class Isa, int Bits>
void quantized_sums(const PanelProduct& p, const uint8_t* weights, ptrdiff_t token, int tokens,
                    float (*sums)[kPanelRows]) {
  const Block* x = static_cast<const Block*>(p.inputs) + token * (p.matrix.columns / kBlockColumns);
  with_constant<Isa::kTileTokens>(tokens, [&](auto count) {
    // A lone token is bound by memory, so it reads the whole panel in one pass.
    constexpr int kWidth = count == 1 ? kPanelRows / Isa::kLanes : Isa::kTileWidth;
    for (int row = 0; row < kPanelRows; row += kWidth * Isa::kLanes) {
      quantized_tile<Isa, Bits, count, kWidth>(p.matrix, weights, row, x, sums);
    }
  });
}

template <class Isa, class Element>
void float_sums(const PanelProduct& p, const uint8_t* weights, ptrdiff_t token, int tokens,
                float (*sums)[kPanelRows]) {
  const int columns = p.matrix.columns;
  std::memset(sums, 0, tokens * sizeof *sums);
  multiply_floats<Isa, Element>({static_cast<const float*>(p.inputs) + token * columns, columns,
                                 reinterpret_cast<const Element*>(weights), kPanelRows, sums[0],
                                 kPanelRows, tokens, kPanelRows, columns});
}

template <class Isa>
NIBBLE_INLINE void finish(const Epilogue& e, ptrdiff_t panel, ptrdiff_t token, float* sums) {
  if (e.bias) {
    for (int i = 0; i < kPanelRows; ++i) sums[i] += e.bias[panel * kPanelRows + i];
  }
  const int outputs = e.swiglu ? kPanelRows / 2 : kPanelRows;
  if (e.swiglu) {
    for (int i = 0; i < kPanelRows / 2; i += Isa::kLanes) {
      const auto gate = load_floats<Isa>(sums + i), up = load_floats<Isa>(sums + outputs + i);
      store(sums + i, gate / (1.0f + exp<Isa>(-gate)) * up);
    }
  }
  const ptrdiff_t left = e.width - panel * outputs;
  const ptrdiff_t count = left < outputs ? left : outputs;
  const ptrdiff_t at = token * e.width + panel * outputs;
  int i = 0;
  for (; i + Isa::kLanes <= count; i += Isa::kLanes) {
    const auto values = load_floats<Isa>(sums + i);
    store(e.output + at + i, e.residual ? values + load_floats<Isa>(e.residual + at + i) : values);
  }
  for (; i < count; ++i) e.output[at + i] = e.residual ? sums[i] + e.residual[at + i] : sums[i];
}

template <class Isa>
void multiply_panel(const PanelProduct& p) {
  // In the order of Encoding.
  static constexpr decltype(&float_sums<Isa, float>) kSums[] = {
      quantized_sums<Isa, 4>, quantized_sums<Isa, 8>, float_sums<Isa, float>, float_sums<Isa, Half>,
      float_sums<Isa, BFloat16>};
  const uint8_t* weights = p.matrix.data + p.panel * p.matrix.panel_bytes;
  const int end = p.first_token + p.tokens;

  for (int token = p.first_token; token < end; token += Isa::kTileTokens) {
    const int tokens = end - token < Isa::kTileTokens ? end - token : Isa::kTileTokens;
    alignas(64) float sums[Isa::kTileTokens][kPanelRows];
    kSums[static_cast<int>(p.matrix.encoding)](p, weights, token, tokens, sums);
    for (int t = 0; t < tokens; ++t) finish<Isa>(p.epilogue, p.panel, token + t, sums[t]);
  }
}

}  // namespace nibble
