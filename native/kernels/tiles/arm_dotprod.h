// Block products from sdot, whose by-lane form takes a quad of inputs with no broadcast.
#pragma once

#include "kernels/tiles/arm_floats.h"
#include "kernels/tiles/strip_product.h"

namespace nibble {
namespace {

// The intrinsic wants its lane as a literal. Unrolling leaves one case.
NIBBLE_INLINE int32x4_t dot4(int32x4_t sums, int8x16_t weights, int8x16_t inputs, int lane) {
  if (lane == 0) return vdotq_laneq_s32(sums, weights, inputs, 0);
  if (lane == 1) return vdotq_laneq_s32(sums, weights, inputs, 1);
  if (lane == 2) return vdotq_laneq_s32(sums, weights, inputs, 2);
  return vdotq_laneq_s32(sums, weights, inputs, 3);
}

// 12 tokens by 8 rows: five vectors are loaded for 24 products.
struct SdotStripTile : ArmQuads {
  static constexpr int kTokens = 12, kTokenStep = 4;

  template <int Tokens>
  static NIBBLE_TILE void multiply(const Weights* weights, int blocks, const int8_t* inputs,
                                   IntegerSums* out) {
    if (blocks < 1) __builtin_unreachable();  // or the sums are kept twice
    for (int first = 0; first < kPanelRows / 4; first += 2) {
      int32x4_t sums[Tokens][2];
      load_sums(out, first, sums);
      const int8_t* x = inputs;
      const auto* rows = reinterpret_cast<const int8x16_t*>(weights) + first;
      for (int left = blocks; left > 0; --left) {
        NIBBLE_UNROLL
        for (int quad = 0; quad < kBlockColumns / 4;
             ++quad, x += 4 * kTokens, rows += kPanelRows / 4) {
          NIBBLE_UNROLL
          for (int i = 0; i < 2 * Tokens; ++i) {
            const int t = i / 2, v = i % 2;
            sums[t][v] = dot4(sums[t][v], rows[v], load<int8x16_t>(x + t / 4 * 16), t % 4);
          }
        }
      }
      store_sums(out, first, sums);
    }
  }
};

struct Dotprod : ArmFloats {
  // 12 vectors of integer products and 12 of float sums, out of 32 registers.
  static constexpr int kTileTokens = 6, kTileWidth = 2;
  using StripTile = SdotStripTile;

  // A lone token's inputs stay in two registers, while a few vectors of rows at a time pass them:
  // few enough to hold their planes, and enough to hide the latency of sdot.
  template <class Codes, class Input, int Width>
  static NIBBLE_INLINE void add_dots(Codes codec, const uint8_t* codes, const Input* x, ptrdiff_t,
                                     Ints (&dots)[1][Width]) {
    constexpr int kStep = Width < 4 ? Width : 4;
    const int8x16_t inputs[] = {load<int8x16_t>(x), load<int8x16_t>(x + 16)};
    NIBBLE_UNROLL
    for (int first = 0; first < Width; first += kStep) {
      NIBBLE_UNROLL
      for (int quad = 0; quad < kBlockQuads; quad += 2) {
        int8x16_t weights[2][kStep];
        load_step(codec, codes + first * sizeof(Ints), quad, weights);
        NIBBLE_UNROLL
        for (int i = 0; i < 2 * kStep; ++i) {
          const int which = i / kStep, v = i % kStep;
          Ints& dot = dots[0][first + v];
          dot = dot4(dot, weights[which][v], inputs[quad / 4], quad % 4 + which);
        }
        pin(dots, first, kStep);
      }
    }
  }

  template <class Codes, class Input, int Tokens, int Width>
  static NIBBLE_INLINE void add_dots(Codes codec, const uint8_t* codes, const Input* x,
                                     ptrdiff_t stride, Ints (&dots)[Tokens][Width]) {
    const auto inputs_of = [&](int i) {
      return load<int8x8_t>(x + i % Tokens * stride + i / Tokens * 8);
    };
    int8x8_t next = inputs_of(0);
    NIBBLE_UNROLL
    for (int step = 0; step < kBlockColumns / 8; ++step) {
      int8x16_t weights[2][Width];
      load_step(codec, codes, 2 * step, weights);
      NIBBLE_UNROLL
      for (int t = 0; t < Tokens; ++t) {
        // Inputs are loaded a turn early, since an in-order core would wait for them.
        const int8x8_t inputs = next;
        if (const int i = step * Tokens + t + 1; i < 4 * Tokens) next = inputs_of(i);
        Ints* sums = dots[t];
        NIBBLE_UNROLL
        for (int v = 0; v < Width; ++v) sums[v] = vdotq_lane_s32(sums[v], weights[0][v], inputs, 0);
        NIBBLE_UNROLL
        for (int v = 0; v < Width; ++v) sums[v] = vdotq_lane_s32(sums[v], weights[1][v], inputs, 1);
      }
      pin(dots);
    }
  }
};

}  // namespace
}  // namespace nibble
