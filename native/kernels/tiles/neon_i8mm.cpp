// smmla multiplies two tokens by two rows over eight columns, twice the work of an sdot. It needs
// the weights shuffled, which pays only where a block is unpacked once for many tokens. All else
// takes sdot: the sums are the same integers, so no bit changes.
#include "kernels/tiles/arm_dotprod.h"
#include "kernels/tiles/make_tiles.h"

namespace nibble {
namespace {

// Each vector of a result is two tokens by two rows. These take one token's four rows from two.
NIBBLE_INLINE int32x4_t token_of(int which, int32x4_t lower, int32x4_t upper) {
  const auto a = (int64x2_t)lower, b = (int64x2_t)upper;
  return (int32x4_t)(which ? vzip2q_s64(a, b) : vzip1q_s64(a, b));
}

// Four rows of two quads become two vectors, each of two rows by eight columns.
NIBBLE_INLINE void store_pairs(void* out, int8x16_t first, int8x16_t second) {
  int32x4_t lower = vzip1q_s32((int32x4_t)first, (int32x4_t)second);
  int32x4_t upper = vzip2q_s32((int32x4_t)first, (int32x4_t)second);
  asm("" : "+w"(lower), "+w"(upper));  // or clang zips with slow interleaving stores
  store(out, lower);
  store(static_cast<int32x4_t*>(out) + 1, upper);
}

// 8 tokens by 8 rows.
struct SmmlaStripTile {
  static constexpr int kTokens = 8, kTokenStep = 4, kDepth = 8, kInputOffset = 0;
  static constexpr int kSteps = kBlockColumns / kDepth, kRowPairs = kPanelRows / 2;
  using Weights = int8x16_t[kSteps][kRowPairs];

  template <class Codec, class Totals>
  static NIBBLE_INLINE void unpack(Codec codec, const uint8_t* indices, const uint8_t* codes,
                                   Weights& out, Totals&) {
    ArmFloats::multiply_out(codec, indices, codes,
                            [&](int quad, int v, int8x16_t first, int8x16_t second) {
                              store_pairs(&out[quad / 2][2 * v], first, second);
                            });
  }

  template <int Tokens>
  static NIBBLE_TILE void multiply(const Weights* weights, int blocks, const int8_t* inputs,
                                   IntegerSums* out) {
    if (blocks < 1) __builtin_unreachable();  // or the sums are kept twice
    for (int first = 0; first < kRowPairs; first += 4) {
      int32x4_t squares[Tokens / 2][4] = {};
      const int8_t* x = inputs;
      const auto* pairs = reinterpret_cast<const int8x16_t*>(weights) + first;
      for (int left = blocks; left > 0; --left) {
        NIBBLE_UNROLL
        for (int step = 0; step < kSteps; ++step, x += kDepth * kTokens, pairs += kRowPairs) {
          const int8x16x4_t tokens = vld1q_s8_x4(x), rows = vld1q_s8_x4((const int8_t*)pairs);
          NIBBLE_UNROLL
          for (int i = 0; i < 2 * Tokens; ++i) {
            int32x4_t& square = squares[i / 4][i % 4];
            square = vmmlaq_s32(square, tokens.val[i / 4], rows.val[i % 4]);
          }
          ArmFloats::pin(squares);
        }
      }
      NIBBLE_UNROLL
      for (int i = 0; i < 2 * Tokens; ++i) {
        const int t = i / 2, pair = i % 2 * 2;
        uint32_t* sums = out[t] + 2 * (first + pair);
        store(sums, vld1q_u32(sums) + (uint32x4_t)token_of(t % 2, squares[t / 2][pair],
                                                           squares[t / 2][pair + 1]));
      }
    }
  }
};

// 4 tokens, whose inputs stay in registers while the rows pass. The sums stay in smmla's order.
struct SmmlaBlockTile {
  static constexpr int kTokens = 4, kSteps = kBlockColumns / 8, kRowPairs = kPanelRows / 2;

  struct Weights {
    float32x4_t scales[kRowPairs];  // each pair's, twice
    int8x16_t codes[kSteps][kRowPairs];
  };

  template <class Codes>
  static NIBBLE_INLINE void unpack(Codes codec, const Half* scales, const uint8_t* codes,
                                   Weights& out) {
    const int8x16_t offset = vdupq_n_s8(Codes::kOffset);
    NIBBLE_UNROLL
    for (int v = 0; v < kPanelRows / 4; ++v) {
      const auto four = (int32x4_t)ArmFloats::load_halves(scales + 4 * v);
      for (int pair : {0, 1}) out.scales[2 * v + pair] = (float32x4_t)token_of(pair, four, four);
      NIBBLE_UNROLL
      for (int step = 0; step < kSteps; ++step) {
        int8x16_t quads[2][1];
        ArmFloats::load_step(codec, codes + 16 * v, 2 * step, quads);
        store_pairs(&out.codes[step][2 * v], quads[0][0] - offset, quads[1][0] - offset);
      }
    }
  }

  template <int Tokens>
  static NIBBLE_INLINE void multiply(const Weights& weights, const Block* x, FloatSums* sums) {
    constexpr int kTokenPairs = (Tokens + 1) / 2;
    int8x16_t inputs[kTokenPairs][kSteps];
    float32x4_t input_scales[kTokenPairs];
    NIBBLE_UNROLL
    for (int p = 0; p < kTokenPairs; ++p) {
      const Block &first = x[2 * p], &second = x[2 * p + (2 * p + 1 < Tokens)];  // or itself again
      input_scales[p] = vcombine_f32(vdup_n_f32(first.scale), vdup_n_f32(second.scale));
      NIBBLE_UNROLL
      for (int step = 0; step < kSteps; ++step) {
        inputs[p][step] =
            (int8x16_t)token_of(step % 2, load<int32x4_t>(first.codes + step / 2 * 16),
                                load<int32x4_t>(second.codes + step / 2 * 16));
      }
    }
    // A sum that starts at kRounder's bits is a float already, which spares a slow conversion.
    const float32x4_t rounder = vdupq_n_f32(kRounder);
    NIBBLE_UNROLL
    for (int first = 0; first < kRowPairs; first += 2) {
      int32x4_t squares[kTokenPairs][2];
      NIBBLE_UNROLL
      for (int i = 0; i < kSteps * kTokenPairs * 2; ++i) {
        const int step = i / (kTokenPairs * 2), p = i / 2 % kTokenPairs, v = i % 2;
        squares[p][v] = vmmlaq_s32(step ? squares[p][v] : (int32x4_t)rounder, inputs[p][step],
                                   weights.codes[step][first + v]);
      }
      float32x4_t added[kTokenPairs][2];
      NIBBLE_UNROLL
      for (int i = 0; i < kTokenPairs * 2; ++i) {
        const int p = i / 2, v = i % 2;
        added[p][v] = vfmaq_f32(load<float32x4_t>(squares_of(sums, p) + first + v),
                                (float32x4_t)squares[p][v] - rounder,
                                weights.scales[first + v] * input_scales[p]);
      }
      NIBBLE_UNROLL
      for (int i = 0; i < kTokenPairs * 2; ++i)
        store(squares_of(sums, i / 2) + first + i % 2, added[i / 2][i % 2]);
    }
  }

  static NIBBLE_INLINE void arrange(FloatSums* sums) {
    for (int t = 0; t < kTokens; t += 2) {
      int32x4_t squares[kRowPairs];
      std::memcpy(squares, sums + t, sizeof squares);
      NIBBLE_UNROLL
      for (int i = 0; i < kRowPairs; ++i) {
        const int v = i / 2, which = i % 2;
        store(sums[t + which] + 4 * v, token_of(which, squares[2 * v], squares[2 * v + 1]));
      }
    }
  }

  static NIBBLE_INLINE float32x4_t* squares_of(FloatSums* sums, int token_pair) {
    return reinterpret_cast<float32x4_t*>(sums + 2 * token_pair);
  }
};

struct I8mm : Dotprod {
  template <class Codes>
  using BlockTile = SmmlaBlockTile;
  using StripTile = SmmlaStripTile;
};

}  // namespace

extern const Tiles kNeonI8mmTiles = make_tiles<I8mm>("neon-i8mm");

}  // namespace nibble
