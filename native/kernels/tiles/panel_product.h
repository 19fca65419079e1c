// A panel of weights times a run of tokens.
#pragma once

#include "kernels/tiles/epilogue.h"
#include "kernels/tiles/float_product.h"

namespace nibble {

// Adds one block's products to the sums. `scales` and `codes` start at the tile's first row.
template <class Isa, class Codec, int Tokens, int Width>
NIBBLE_INLINE void add_block(const Half* scales, const uint8_t* codes, const Block* x,
                             ptrdiff_t stride, typename Isa::Floats (&sums)[Tokens][Width]) {
  using Floats = typename Isa::Floats;
  typename Isa::Ints dots[Tokens][Width];
  Isa::dot(Codec{}, codes, x, stride, dots);
  NIBBLE_UNROLL
  for (int v = 0; v < Width; ++v) {
    const Floats scale = Isa::load_halves(scales + v * Isa::kLanes);
    NIBBLE_UNROLL
    for (int t = 0; t < Tokens; ++t) {
      const Floats dot = __builtin_convertvector(dots[t][v], Floats);
      sums[t][v] = Isa::fma(dot, scale * x[t * stride].scale, sums[t][v]);
    }
  }
}

// `Tokens` tokens times the `Width` vectors of rows that start at `row`, over all the columns, in
// each of `Panels` panels that lie `apart` bytes apart. `out` has a row for each panel and token.
template <class Isa, class Codec, int Tokens, int Width, int Panels = 1>
NIBBLE_TILE void quantized_tile(const Matrix& matrix, const uint8_t* weights, ptrdiff_t apart,
                                int row, const Block* x, float (*out)[kPanelRows]) {
  const ptrdiff_t blocks = matrix.columns / kBlockColumns;
  const int group_blocks = matrix.group_size / kBlockColumns;

  // A panel that takes several passes has each fetch a part of the next, so that memory never
  // idles.
  constexpr int kPasses = kPanelRows / (Width * Isa::kLanes);
  constexpr int kFetched = (Codec::kScaleBytes + Codec::kBlockBytes) / kPasses;
  const ptrdiff_t ahead =
      kPasses == 1 ? kPrefetchBytes : matrix.panel_bytes + row * kPasses / kPanelRows * kFetched;

  typename Isa::Floats sums[Panels][Tokens][Width] = {};
  for (const Block* end = x + blocks; x < end;) {
    const Half* scales = reinterpret_cast<const Half*>(weights) + row;
    weights += Codec::kScaleBytes;

    for (int block = 0; block < group_blocks; ++block, ++x, weights += Codec::kBlockBytes) {
      NIBBLE_UNROLL
      for (int p = 0; p < Panels; ++p) {
        asm volatile("" : "+r"(x));  // or the first panel's inputs are spilled for the second
        prefetch<kFetched>(weights + p * apart + ahead);
        add_block<Isa, Codec>(scales + p * apart / 2, weights + p * apart + 4 * row, x, blocks,
                              sums[p]);
      }
    }
  }
  NIBBLE_UNROLL
  for (int i = 0; i < Panels * Tokens; ++i) {
    NIBBLE_UNROLL
    for (int v = 0; v < Width; ++v) {
      store(out[i] + row + v * Isa::kLanes, sums[i / Tokens][i % Tokens][v]);
    }
  }
}

template <class Isa, class Codec>
void quantized_sums(const PanelProduct& p, const uint8_t* weights, ptrdiff_t token, int tokens,
                    float (*sums)[kPanelRows]) {
  const Block* x = static_cast<const Block*>(p.inputs) + token * (p.matrix.columns / kBlockColumns);
  with_constant<Isa::kTileTokens>(tokens, [&](auto count) {
    // Few tokens leave registers enough to read the whole panel in one pass.
    constexpr int kWhole = kPanelRows / Isa::kLanes;
    constexpr bool kFits = count == 1 || count * kWhole <= Isa::kTileTokens * Isa::kTileWidth;
    constexpr int kWidth = kFits ? kWhole : Isa::kTileWidth;
    for (int row = 0; row < kPanelRows; row += kWidth * Isa::kLanes) {
      quantized_tile<Isa, Codec, count, kWidth>(p.matrix, weights, 0, row, x, sums);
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
                                 kPanelRows, tokens, kPanelRows, columns, kPrefetchBytes});
}

template <class Isa>
void multiply_panel(const PanelProduct& p) {
  const auto compute_sums = with_codec(p.matrix.encoding, [](auto codec) {
    if constexpr (codec.kQuantized) {
      return quantized_sums<Isa, decltype(codec)>;
    } else {
      return float_sums<Isa, typename decltype(codec)::Weight>;
    }
  });
  const uint8_t* weights = p.matrix.data + p.panel * p.matrix.panel_bytes;

  for (int token = 0; token < p.tokens; token += Isa::kTileTokens) {
    const int tokens = p.tokens - token < Isa::kTileTokens ? p.tokens - token : Isa::kTileTokens;
    alignas(64) float sums[Isa::kTileTokens][kPanelRows];
    compute_sums(p, weights, token, tokens, sums);
    for (int t = 0; t < tokens; ++t)
      finish<Isa>(p.epilogue, p.panel, p.first_token + token + t, sums[t]);
  }
}

template <class Isa>
void multiply_pair(const PanelProduct& p, int partner) {
  constexpr int kWidth = kPanelRows / Isa::kLanes;
  if constexpr (kWidth > 4) {
    // In vectors this narrow, two panels' sums would not fit the registers.
    multiply_panel<Isa>(p);
    multiply_panel<Isa>({p.matrix, p.inputs, p.epilogue, partner, p.first_token, p.tokens});
  } else {
    const auto tile = with_codec(p.matrix.encoding, [](auto codec) {
      decltype(&quantized_tile<Isa, Int4, 1, kWidth, 2>) tile = nullptr;
      if constexpr (codec.kQuantized) tile = quantized_tile<Isa, decltype(codec), 1, kWidth, 2>;
      return tile;
    });
    prefetch_outputs(p.epilogue, p.panel);
    prefetch_outputs(p.epilogue, partner);
    alignas(64) float sums[2][kPanelRows];
    tile(p.matrix, p.matrix.data + p.panel * p.matrix.panel_bytes,
         (partner - p.panel) * p.matrix.panel_bytes, 0, static_cast<const Block*>(p.inputs), sums);
    finish<Isa>(p.epilogue, p.panel, p.first_token, sums[0]);
    finish<Isa>(p.epilogue, partner, p.first_token, sums[1]);
  }
}

}  // namespace nibble
