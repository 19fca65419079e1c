// A panel of narrow codes with float scales, times many tokens: each block of weights is unpacked
// once, and stays in place while the tokens pass it. That saves the unpacking, and on AMD's cores
// loads from a fixed address are also much cheaper than ones that stride. The integer sums are
// exact and the float ones keep their order, so the result is the packed product's to the bit.
//
// An instruction set's BlockTile<Codes> has:
//
//   kTokens            how many it multiplies at a time
//   Weights            one block of a panel, unpacked
//   unpack             (codes' format, scales, codes, Weights& out)
//   multiply<Tokens>   (weights, x, sums), which adds to the tile's sums in an order of its choice
//   arrange            (sums), which puts a tile's sums in the order [kTokens][kPanelRows]
#pragma once

#include "kernels/tiles/epilogue.h"
#include "kernels/tiles/inputs.h"

namespace nibble {

using FloatSums = float[kPanelRows];

template <class Tile>
NIBBLE_TILE void pass_tokens(const typename Tile::Weights* weights, const Block* x, int tokens,
                             FloatSums* sums) {
  constexpr int kTokens = Tile::kTokens;
  for (const Block* end = x + tokens / kTokens * kTokens; x < end; x += kTokens, sums += kTokens) {
    asm volatile("" : "+r"(weights));  // or the compiler lifts the loads out, only to spill them
    Tile::template multiply<kTokens>(*weights, x, sums);
  }
  if (tokens % kTokens == 0) return;
  with_constant<kTokens - 1>(tokens % kTokens,
                             [&](auto rest) { Tile::template multiply<rest>(*weights, x, sums); });
}

template <class Isa, class Codec>
NIBBLE_TILE void multiply_blocks(const PanelProduct& p) {
  using Tile = typename Isa::template BlockTile<typename Codec::Codes>;
  static_assert(kLongestRun % Tile::kTokens == 0);
  const uint8_t* packed = panel_data(p.matrix, p.panel);
  const Block* x = static_cast<const Block*>(p.inputs);
  alignas(64) typename Tile::Weights weights;
  alignas(64) FloatSums sums[kLongestRun];
  std::memset(sums, 0, round_up(p.tokens, Tile::kTokens) * sizeof *sums);

  for (int column = 0; column < p.matrix.columns; column += p.matrix.group_size) {
    prefetch<Codec::kScaleBytes>(packed + kPrefetchBytes);
    const auto* scales = reinterpret_cast<const Half*>(packed);
    packed += Codec::kScaleBytes;
    for (int done = 0; done < p.matrix.group_size; done += kBlockColumns) {
      prefetch<Codec::kBlockBytes>(packed + kPrefetchBytes);
      Tile::unpack(typename Codec::Codes{}, scales, packed, weights);
      pass_tokens<Tile>(&weights, x, p.tokens, sums);
      packed += Codec::kBlockBytes;
      x += p.tokens;
    }
  }
  for (int t = 0; t < p.tokens; ++t) {
    if (t % Tile::kTokens == 0) Tile::arrange(sums + t);
    finish<Isa>(p.epilogue, p.panel, p.first_token + t, sums[t]);
  }
}

template <class Isa, class Codec>
constexpr Product block_product() {
  return {1, block_bytes, write_blocks<Isa, false, true>, multiply_blocks<Isa, Codec>, nullptr};
}

}  // namespace nibble
