// Block products from VNNI's one instruction, at either vector width.
#pragma once

#include "kernels/tiles/strip_product.h"
#include "kernels/tiles/x86_quads.h"

namespace nibble {

// Tokens by two vectors of rows. `Base::kStripTokens` is as many as the registers hold.
template <class Base>
struct VnniStripTile {
  using Ints = typename Base::Ints;
  using Words = typename Base::Words;
  static constexpr int kTokens = Base::kStripTokens, kTokenStep = kTokens / 3;
  static constexpr int kDepth = kBlockColumns, kInputOffset = 128;
  static constexpr int kQuads = kBlockColumns / 4, kWidth = kPanelRows / Base::kLanes;
  using Weights = Ints[kQuads][kWidth];

  // x86 multiplies no bytes, so two go together in 16 bits. With 128 added, neither goes below 0 or
  // above 255, so they do not disturb each other.
  template <class Codec>
  static NIBBLE_INLINE void unpack(Codec codec, const uint8_t* indices,
                                   const uint8_t* __restrict codes, Weights& out,
                                   Words (&totals)[kWidth]) {
    using Codes = typename Codec::Codes;
    using Pairs = typename Vectors<2 * Base::kLanes>::Shorts;
    Ints multipliers[kWidth];
    load_multiplier_pairs<Base>(codec, indices, multipliers);
    NIBBLE_UNROLL
    for (int v = 0; v < kWidth; ++v) {
      const auto factors = (Pairs)multipliers[v];
      const Pairs offsets = (128 - factors * Codes::kOffset) * 0x0101;
      Ints total{};
      NIBBLE_UNROLL
      for (int quad = 0; quad < kQuads; ++quad) {
        const auto stored = (Pairs)unsigned_quad<Ints>(Codes{}, codes + v * sizeof(Ints), quad);
        const auto weights = (Ints)((stored * factors + offsets) ^ 0x8080);
        total = Base::dot4(total, splat<Ints>(0x01010101), weights);
        out[quad][v] = weights;
      }
      totals[v] += (Words)total;
    }
  }

  template <int Tokens>
  static NIBBLE_TILE void multiply(const Weights* weights, int blocks, const int8_t* inputs,
                                   IntegerSums* out) {
    for (int first = 0; first < kWidth; first += 2) {
      Ints sums[Tokens][2];
      load_sums(out, first, sums);
      const int8_t* x = inputs;
      for (const Weights* block = weights; block < weights + blocks;
           ++block, x += kDepth * kTokens) {
        NIBBLE_UNROLL
        for (int quad = 0; quad < kQuads; ++quad) {
          NIBBLE_UNROLL
          for (int t = 0; t < Tokens; ++t) {
            const auto four = splat<Ints>(load<int32_t>(x + t * kDepth + 4 * quad));
            sums[t][0] = Base::dot4(sums[t][0], four, (*block)[quad][first]);
            sums[t][1] = Base::dot4(sums[t][1], four, (*block)[quad][first + 1]);
          }
        }
      }
      store_sums(out, first, sums);
    }
  }
};

// Base::dot4(sums, a, b) adds to each lane its four unsigned bytes of a times the signed ones of b.
template <class Base>
struct Vnni : Base {
  using Ints = typename Base::Ints;
  using StripTile = VnniStripTile<Base>;

  template <class Codes>
  static constexpr int kExcess = -Codes::kLowest;

  // A lone token has registers to spare, so the upper of a byte's two codes add up where they lie,
  // times 2^Bits. That saves their shifts, and shortens the chain of dependent additions.
  template <int Bits, int Width>
  static NIBBLE_INLINE void add_dots(NarrowCodes<Bits> codec, const uint8_t* codes, const int8_t* x,
                                     ptrdiff_t, Ints (&dots)[1][Width]) {
    // Planes that several quads share leave narrow vectors the registers for only two at a time.
    constexpr int kStep = Bits == 4 ? Width : 2;
    NIBBLE_UNROLL
    for (int first = 0; first < Width; first += kStep) {
      if (first) asm volatile("" : "+r"(x));  // or the first step's inputs are spilled for this one
      Planes<Ints, Bits> planes[kStep];
      Ints uppers[kStep] = {};
      NIBBLE_UNROLL
      for (int step = 0; step < kBlockQuads / 2; ++step) {
        const Ints inputs[] = {splat<Ints>(load<int32_t>(x + 8 * step)),
                               splat<Ints>(load<int32_t>(x + 8 * step + 4))};
        NIBBLE_UNROLL
        for (int i = 0; i < 2 * kStep; ++i) {
          const int v = i / 2, quad = 2 * step + i % 2;
          const auto [plane, shift, bits] = codec.kLayout.quads[quad][0];
          if (shift == Bits && bits == Bits) {
            const Ints weights = planes[v].loaded[plane] & byte_masks(shift, bits);
            uppers[v] = Base::dot4(uppers[v], weights, inputs[i % 2]);
          } else {
            const Ints weights = planes[v].read_quad(codes + (first + v) * sizeof(Ints), quad);
            dots[0][first + v] = Base::dot4(dots[0][first + v], weights, inputs[i % 2]);
          }
        }
      }
      NIBBLE_UNROLL
      for (int v = 0; v < kStep; ++v) dots[0][first + v] += uppers[v] >> Bits;
    }
  }

  template <class Codes, class Input, int Tokens, int Width>
  static NIBBLE_INLINE void add_dots(Codes codec, const uint8_t* codes, const Input* x,
                                     ptrdiff_t stride, Ints (&dots)[Tokens][Width]) {
    constexpr bool kSigned = std::is_signed_v<Input>;
    NIBBLE_UNROLL
    for (int quad = 0; quad < kBlockColumns / 4; ++quad) {
      Ints weights[Width];
      NIBBLE_UNROLL
      for (int v = 0; v < Width; ++v) {
        const uint8_t* rows = codes + v * sizeof(Ints);
        if constexpr (kSigned) {
          weights[v] = unsigned_quad<Ints>(codec, rows, quad);
        } else {
          weights[v] = load<Ints>(rows + quad * codec.quad_bytes);
        }
      }
      NIBBLE_UNROLL
      for (int t = 0; t < Tokens; ++t) {
        const auto inputs = splat<Ints>(load<int32_t>(x + t * stride + 4 * quad));
        NIBBLE_UNROLL
        for (int v = 0; v < Width; ++v) {
          dots[t][v] = kSigned ? Base::dot4(dots[t][v], weights[v], inputs)
                               : Base::dot4(dots[t][v], inputs, weights[v]);
        }
      }
    }
  }
};

}  // namespace nibble
