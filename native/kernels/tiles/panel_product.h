// The packed product: a panel of weights, as it lies in the file, times a run of tokens.
#pragma once

#include "kernels/tiles/epilogue.h"
#include "kernels/tiles/float_product.h"
#include "kernels/tiles/inputs.h"

namespace nibble {

// Adds one block's products to the sums. The tile starts at the panel's `row`.
template <class Isa, class Codec, class Sum, int Tokens, int Width>
NIBBLE_INLINE void add_block(const uint8_t* scales, const uint8_t* codes, int row, const Block* x,
                             ptrdiff_t stride, Sum (&sums)[Tokens][Width]) {
  using Floats = typename Isa::Floats;
  typename Isa::Ints dots[Tokens][Width];
  start_dots<Isa, typename Codec::Codes>([&](int t) { return x[t * stride].offset; }, dots);
  Isa::add_dots(typename Codec::Codes{}, codes + 4 * row, x->codes, stride * sizeof(Block), dots);
  if constexpr (Codec::kIntegerScales) {
    Isa::add_multiples(Isa{}, Codec{}, scales, row, dots, sums);
  } else {
    NIBBLE_UNROLL
    for (int v = 0; v < Width; ++v) {
      const Floats scale =
          Isa::load_halves(reinterpret_cast<const Half*>(scales) + row + v * Isa::kLanes);
      NIBBLE_UNROLL
      for (int t = 0; t < Tokens; ++t) {
        const Floats dot = __builtin_convertvector(dots[t][v], Floats);
        sums[t][v] = Isa::fma(dot, scale * x[t * stride].scale, sums[t][v]);
      }
    }
  }
}

// `Tokens` tokens times the `Width` vectors of rows that start at `row`, over all the columns, in
// each of `Panels` panels that lie `apart` bytes apart. `out` has a row for each panel and token.
template <class Isa, class Codec, int Tokens, int Width, int Panels = 1,
          bool OneBlockGroups = false>
NIBBLE_TILE void quantized_tile(const Matrix& matrix, const uint8_t* weights, ptrdiff_t apart,
                                int row, const Block* x, float (*out)[kPanelRows]) {
  const size_t blocks = size_t(matrix.columns) / kBlockColumns;
  const size_t group_blocks = OneBlockGroups ? 1 : size_t(matrix.group_size) / kBlockColumns;

  // A panel that takes several passes has each fetch a part of the next, so that memory never
  // idles.
  constexpr int kPasses = kPanelRows / (Width * Isa::kLanes);
  if (kPasses == 1) row = 0;  // as it must be, but then every address is a constant offset
  constexpr bool kOnlyHints = kPasses == 1 && Isa::kFollowsStreams;
  constexpr int kInlineScales = Codec::kIntegerScales ? 0 : Codec::kScaleBytes;
  constexpr int kFetched = (kInlineScales + Codec::kBlockBytes) / kPasses;
  const ptrdiff_t ahead =
      kPasses == 1 ? kPrefetchBytes : matrix.panel_bytes + row * kPasses / kPanelRows * kFetched;

  const uint8_t* const panel = weights;
  const uint8_t* group = nullptr;  // the scales in use
  if constexpr (Codec::kIntegerScales) {
    group = panel + Codec::kRowScaleBytes;
    weights += Codec::header_bytes(matrix.columns, matrix.group_size);
    // The loop skips the header, so its prefetches would skip as much.
    for (int p = 0; p < Panels && row == 0 && !kOnlyHints; ++p) {
      for (const uint8_t* line = panel; line < weights; line += 64)
        prefetch<64>(line + p * apart + ahead);
    }
  }
  using Sum = std::conditional_t<Codec::kIntegerScales, typename Isa::Ints, typename Isa::Floats>;
  Sum sums[Panels][Tokens][Width] = {};
  const Block* const end = x + blocks;
  do {
    if (kInlineScales) group = weights;
    weights += kInlineScales;

    const Block* const group_end = x + group_blocks;
    do {
      NIBBLE_UNROLL
      for (int p = 0; p < Panels; ++p) {
        const uint8_t* codes = weights + p * apart;
        // Or the first panel's inputs are spilled for the second, and each load gets a pointer.
        if (Tokens == 1) asm volatile("" : "+r"(x), "+r"(codes));
        prefetch<kOnlyHints ? 1 : kFetched>(codes + ahead);
        const uint8_t* scales =
            OneBlockGroups && kInlineScales ? codes - kInlineScales : group + p * apart;
        add_block<Isa, Codec>(scales, codes, row, x, blocks, sums[p]);
      }
      weights += Codec::kBlockBytes;
      ++x;
    } while (!OneBlockGroups && x < group_end);
    group += Codec::kScaleBytes;
  } while (x < end);

  NIBBLE_UNROLL
  for (int i = 0; i < Panels * Tokens; ++i) {
    const int p = i / Tokens, t = i % Tokens;
    [[maybe_unused]] const float token_scale = (x - 1)[t * blocks].scale;
    NIBBLE_UNROLL
    for (int v = 0; v < Width; ++v) {
      const int at = row + v * Isa::kLanes;
      if constexpr (Codec::kIntegerScales) {
        const auto scales = Isa::load_halves(reinterpret_cast<const Half*>(panel + p * apart) + at);
        store(out[i] + at, scaled<Isa>(sums[p][t][v], scales, token_scale));
      } else {
        store(out[i] + at, sums[p][t][v]);
      }
    }
  }
}

template <class Isa, class Codec>
void quantized_sums(const PanelProduct& p, const uint8_t* weights, ptrdiff_t token, int tokens,
                    float (*sums)[kPanelRows]) {
  const Block* x = static_cast<const Block*>(p.inputs) + token * (p.matrix.columns / kBlockColumns);
  with_constant<Isa::kTileTokens>(tokens, [&](auto count) {
    constexpr int kWidth = tile_width<Isa>(count);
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

template <class Isa, auto ComputeSums>
void multiply_panel(const PanelProduct& p) {
  const uint8_t* weights = panel_data(p.matrix, p.panel);
  for (int token = 0; token < p.tokens; token += Isa::kTileTokens) {
    const int tokens = p.tokens - token < Isa::kTileTokens ? p.tokens - token : Isa::kTileTokens;
    alignas(64) float sums[Isa::kTileTokens][kPanelRows];
    ComputeSums(p, weights, token, tokens, sums);
    for (int t = 0; t < tokens; ++t)
      finish<Isa>(p.epilogue, p.panel, p.first_token + token + t, sums[t]);
  }
}

template <class Isa, class Codec>
void multiply_pair(const PanelProduct& p, int partner) {
  constexpr int kWidth = kPanelRows / Isa::kLanes;
  const uint8_t* weights = panel_data(p.matrix, p.panel);
  const ptrdiff_t apart = (partner - p.panel) * p.matrix.panel_bytes;
  const auto* x = static_cast<const Block*>(p.inputs);
  alignas(64) float sums[2][kPanelRows];
  // In narrow vectors, two panels' sums would not fit the registers, so they take turns.
  constexpr int kPanels = kWidth <= 4 ? 2 : 1;
  // Most files have groups of one block, and then a loop over each group's blocks is a waste.
  const auto tile = p.matrix.group_size == kBlockColumns
                        ? quantized_tile<Isa, Codec, 1, kWidth, kPanels, true>
                        : quantized_tile<Isa, Codec, 1, kWidth, kPanels>;
  if (kPanels == 2) {
    for (int panel : {p.panel, partner}) prefetch_outputs(p.epilogue, panel, p.first_token);
  }
  for (int i = 0; i < 2; i += kPanels) tile(p.matrix, weights + i * apart, apart, 0, x, sums + i);
  finish<Isa>(p.epilogue, p.panel, p.first_token, sums[0]);
  finish<Isa>(p.epilogue, partner, p.first_token, sums[1]);
}

template <class Isa, class Codec>
constexpr Product packed_product() {
  if constexpr (Codec::kQuantized) {
    return {1, block_bytes, write_blocks<Isa, Codec::kIntegerScales, false>,
            multiply_panel<Isa, quantized_sums<Isa, Codec>>, multiply_pair<Isa, Codec>};
  } else {
    return {1, float_bytes, write_floats,
            multiply_panel<Isa, float_sums<Isa, typename Codec::Weight>>, nullptr};
  }
}

}  // namespace nibble
