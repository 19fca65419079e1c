// smmla multiplies two tokens by two rows over eight columns, twice the work of an sdot. It needs
// the weights shuffled, which pays only where a block is unpacked once for many tokens. All else
// takes sdot: the sums are the same integers, so no bit changes.
#include "kernels/tiles/arm_dotprod.h"
#include "kernels/tiles/make_tiles.h"

namespace nibble {
namespace {

struct I8mm : Dotprod {
  static constexpr bool kUnpacks = true;
  static constexpr int kRowPairs = kPanelRows / 2;

  // Each vector of `out` is two rows by eight columns.
  static NIBBLE_INLINE void unpack(Int4, const uint8_t* codes, uint8_t* __restrict out) {
    NIBBLE_UNROLL
    for (int at = 0; at < Int4::kBlockBytes; at += sizeof(Ints)) {
      const auto bytes = load<uint8x16_t>(codes + at);
      const auto low = (int32x4_t)low_nibbles(bytes), high = (int32x4_t)high_nibbles(bytes);
      int32x4_t lower = vzip1q_s32(low, high), upper = vzip2q_s32(low, high);
      asm("" : "+w"(lower), "+w"(upper));  // or clang zips with slow interleaving stores
      store(out + 2 * at, lower);
      store(out + 2 * at + sizeof(Ints), upper);
    }
  }

  // A lone token is paired with itself.
  template <int Tokens, int Width>
  static NIBBLE_INLINE void dot_unpacked(const uint8_t* codes, const Block* x,
                                         Ints (&dots)[Tokens][Width]) {
    static_assert(Tokens <= 2 && 2 * Width == kRowPairs);
    const Block &first = x[0], &second = x[Tokens - 1];
    const int32x4_t offsets = vcombine_s32(vdup_n_s32(first.offset), vdup_n_s32(second.offset));

    int32x4_t squares[Width][2];  // each is two tokens by two rows
    NIBBLE_UNROLL
    for (int column = 0; column < kBlockColumns; column += 8) {
      const auto inputs =
          vcombine_s8(vld1_s8(first.codes + column), vld1_s8(second.codes + column));
      NIBBLE_UNROLL
      for (int pair = 0; pair < kRowPairs; ++pair, codes += sizeof(Ints)) {
        int32x4_t& square = squares[pair / 2][pair % 2];
        square = vmmlaq_s32(column == 0 ? offsets : square, inputs, load<int8x16_t>(codes));
      }
      pin(squares);
    }
    NIBBLE_UNROLL
    for (int v = 0; v < Width; ++v) {
      const auto lower = (int64x2_t)squares[v][0], upper = (int64x2_t)squares[v][1];
      dots[0][v] = (Ints)vzip1q_s64(lower, upper);
      if constexpr (Tokens == 2) dots[1][v] = (Ints)vzip2q_s64(lower, upper);
    }
  }
};

}  // namespace

extern const Tiles kNeonI8mmTiles = make_tiles<I8mm>("neon-i8mm");

}  // namespace nibble
