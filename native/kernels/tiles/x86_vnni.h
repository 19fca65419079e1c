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
    NIBBLE_UNROLL
    for (int v = 0; v < kWidth; ++v) {
      const auto factors = (Pairs)multiplier_pairs<Base>(codec, indices, v * Base::kLanes);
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
    NIBBLE_UNROLL
    for (int v = 0; v < Width; ++v) {
      Ints planes[Bits], uppers{};
      load_planes(codes + v * sizeof(Ints), planes);
      NIBBLE_UNROLL
      for (int quad = 0; quad < kBlockQuads; ++quad) {
        const auto inputs = splat<Ints>(load<int32_t>(x + 4 * quad));
        const auto [plane, shift, bits] = codec.kLayout.quads[quad][0];
        if (shift == Bits && bits == Bits) {
          uppers = Base::dot4(uppers, planes[plane] & byte_masks(shift, bits), inputs);
        } else {
          dots[0][v] = Base::dot4(dots[0][v], join_fields(planes, quad), inputs);
        }
      }
      dots[0][v] += uppers >> Bits;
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
