// SME's matrix unit adds the product of 16 tokens and 16 rows, over four columns, to one of the
// four tiles of its ZA array. Only prefill with integer scales has sums long enough to repay the
// trip to that unit, so all else is neon-i8mm's.
//
// It is written in assembly because few compilers have the intrinsics, and for vectors of 64 bytes,
// which is what Apple's, Arm's and Qualcomm's units have.
#include "kernels/tiles/arm_floats.h"
#include "kernels/tiles/strip_product.h"

namespace nibble {
namespace {

// Assemblers that know only the first version of SME take later instructions as numbers.
// clang-format off
#define NIBBLE_PTRUE_PN8 ".inst 0x25207810\n"         // ptrue pn8.b
#define NIBBLE_LOAD_Z0_TO_Z3_X9 ".inst 0xa0408120\n"  // ld1b {z0.b - z3.b}, pn8/z, [x9]
#define NIBBLE_LOAD_Z4_TO_Z7_X10 ".inst 0xa0408144\n" // ld1b {z4.b - z7.b}, pn8/z, [x10]
#define NIBBLE_VECTOR_BYTES_X0 ".inst 0x04bf5820\n"   // rdsvl x0, #1

// za0 and za1 are tokens 0 to 15 by rows 0 to 15 and 16 to 31. za2 and za3 are the other tokens.
#define NIBBLE_MOVE_SUMS(move, predicate)                            \
  "mov x9, %[sums]\n"                                                \
  "mov w12, #0\n"                                                    \
  "1:\n"                                                             \
  "add x10, x9, #2048\n"                                             \
  move " {za0h.s[w12, 0]}, " predicate ", [x9]\n"                    \
  move " {za1h.s[w12, 0]}, " predicate ", [x9, %[half], lsl #2]\n"   \
  move " {za2h.s[w12, 0]}, " predicate ", [x10]\n"                   \
  move " {za3h.s[w12, 0]}, " predicate ", [x10, %[half], lsl #2]\n"  \
  "add x9, x9, #128\n"                                               \
  "add w12, w12, #1\n"                                               \
  "cmp w12, #16\n"                                                   \
  "b.ne 1b\n"

struct SmopaStripTile : ArmQuads {
  static constexpr int kTokens = 32, kTokenStep = 32;

  // This overwrites ZA, so a caller must not be keeping anything there.
  template <int Tokens>
  static NIBBLE_TILE void multiply(const Weights* weights, int blocks, const int8_t* inputs,
                                   IntegerSums* sums) {
    asm volatile(
        ".arch_extension sme\n"
        "smstart\n"
        "ptrue p0.b\n"
        NIBBLE_PTRUE_PN8
        NIBBLE_MOVE_SUMS("ld1w", "p0/z")
        "mov x9, %[inputs]\n"
        "mov x10, %[weights]\n"
        "2:\n"  // two quads a pass
        NIBBLE_LOAD_Z0_TO_Z3_X9
        NIBBLE_LOAD_Z4_TO_Z7_X10
        "smopa za0.s, p0/m, p0/m, z0.b, z4.b\n"
        "smopa za1.s, p0/m, p0/m, z0.b, z5.b\n"
        "smopa za2.s, p0/m, p0/m, z1.b, z4.b\n"
        "smopa za3.s, p0/m, p0/m, z1.b, z5.b\n"
        "smopa za0.s, p0/m, p0/m, z2.b, z6.b\n"
        "smopa za1.s, p0/m, p0/m, z2.b, z7.b\n"
        "smopa za2.s, p0/m, p0/m, z3.b, z6.b\n"
        "smopa za3.s, p0/m, p0/m, z3.b, z7.b\n"
        "add x9, x9, #256\n"
        "add x10, x10, #256\n"
        "cmp x10, %[end]\n"
        "b.ne 2b\n"
        NIBBLE_MOVE_SUMS("st1w", "p0")
        "smstop\n"
        :
        : [sums] "r"(sums), [inputs] "r"(inputs), [weights] "r"(weights),
          [end] "r"(weights + blocks), [half] "r"(int64_t{16})
        // Entering and leaving streaming mode clears every vector and predicate register.
        : "memory", "cc", "x9", "x10", "x12",
#if defined(__ARM_FEATURE_SVE)
          "p0", "p1", "p2", "p3", "p4", "p5", "p6", "p7",
          "p8", "p9", "p10", "p11", "p12", "p13", "p14", "p15",
#endif
          "v0", "v1", "v2", "v3", "v4", "v5", "v6", "v7",
          "v8", "v9", "v10", "v11", "v12", "v13", "v14", "v15",
          "v16", "v17", "v18", "v19", "v20", "v21", "v22", "v23",
          "v24", "v25", "v26", "v27", "v28", "v29", "v30", "v31");
  }
};
// clang-format on

struct Sme2 : ArmFloats {
  using StripTile = SmopaStripTile;
};

}  // namespace

extern const Tiles kNeonI8mmTiles;

const Tiles* sme2_tiles() {
  int64_t vector_bytes;
  asm volatile(NIBBLE_VECTOR_BYTES_X0 "mov %0, x0" : "=r"(vector_bytes) : : "x0");
  static const Tiles tiles = [] {
    Tiles tiles = kNeonI8mmTiles;
    tiles.name = "sme2";
    for (int index = 0; index < kEncodings; ++index) {
      if (has_integer_scales(Encoding{index}))
        tiles.products[index].unpacked = strip_product<Sme2>();
    }
    return tiles;
  }();
  return vector_bytes == 64 ? &tiles : nullptr;
}

}  // namespace nibble
