// Vector arithmetic, written once over an instruction set's `Isa`. See make_tiles.h.
#pragma once

#include <type_traits>
#include <utility>

#include "kernels/rounding.h"
#include "kernels/tiles.h"

// Tiles keep arrays of vectors in registers, which takes loops unrolled and helpers inlined.
#define NIBBLE_INLINE inline __attribute__((always_inline))
#define NIBBLE_UNROLL _Pragma("GCC unroll 32")
// A tile that is a function of its own has every register to itself.
#define NIBBLE_TILE __attribute__((noinline))

namespace nibble {

inline constexpr float kLog2E = 1.44269504f;

// How far ahead of the sums the weights are requested from memory.
inline constexpr int kPrefetchBytes = 4096;

template <int Lanes>
struct Vectors {
  static constexpr int kLanes = Lanes;
  // Whether the cores' own prefetchers keep up with one long stream, given a hint now and then.
  static constexpr bool kFollowsStreams = false;
  template <class Codes>
  using BlockTile = void;
  using StripTile = void;

  // By how much add_dots overstates each code.
  template <class Codes>
  static constexpr int kExcess = Codes::kOffset;
  typedef float Floats __attribute__((vector_size(4 * Lanes)));
  typedef int32_t Ints __attribute__((vector_size(4 * Lanes)));
  typedef uint32_t Words __attribute__((vector_size(4 * Lanes)));
  typedef uint16_t Shorts __attribute__((vector_size(2 * Lanes)));

  // The multipliers of the vectors of rows from `row` on, given their group's indices.
  template <class Codec, class Vector, int Width>
  static NIBBLE_INLINE void load_multipliers(Codec, const uint8_t* indices, int row,
                                             Vector (&out)[Width]) {
    int32_t values[Width * Lanes];
    for (int i = 0; i < Width * Lanes; ++i) values[i] = Codec::multiplier(indices, row + i);
    std::memcpy(out, values, sizeof values);
  }

  template <class Narrow, class Wide = Ints>  // GCC does not yet know the types above as vectors
  static NIBBLE_INLINE Wide widen_shorts(Narrow x) {
    return __builtin_convertvector(x, Wide);
  }

  template <class Vector>
  static NIBBLE_INLINE Vector at_least(Vector least, Vector x) {  // keeps a NaN in x
    return least > x ? least : x;
  }

  // sums += dots * each row's multiplier.
  template <class Isa, class Codec, class Sum, int Tokens, int Width>
  static NIBBLE_INLINE void add_multiples(Isa, Codec codec, const uint8_t* indices, int row,
                                          const Sum (&dots)[Tokens][Width],
                                          Sum (&sums)[Tokens][Width]) {
    Sum factors[Width];
    Isa::load_multipliers(codec, indices, row, factors);
    NIBBLE_UNROLL
    for (int i = 0; i < Width * Tokens; ++i) {
      const int v = i / Tokens, t = i % Tokens;
      sums[t][v] += dots[t][v] * factors[v];
    }
  }

  // Rounds a block of x * inverse to codes, and returns their sum.
  static NIBBLE_INLINE int32_t round_block(const float* x, float inverse, int8_t* codes) {
    int32_t sum = 0;
    for (int i = 0; i < kBlockColumns; ++i) {
      codes[i] = round_to_int8(x[i] * inverse);
      sum += codes[i];
    }
    return sum;
  }
};

// With memcpy, GCC for ARM would move some vectors through integer registers and the stack.
template <class Value>
struct __attribute__((packed, may_alias)) Unaligned {
  Value value;
};

template <class Value>
static NIBBLE_INLINE Value load(const void* address) {
  return static_cast<const Unaligned<Value>*>(address)->value;
}

template <class Value>
static NIBBLE_INLINE void store(void* address, Value value) {
  static_cast<Unaligned<Value>*>(address)->value = value;
}

// Into the L2 cache, which can wait for more lines at a time than the L1.
template <int Bytes>
static NIBBLE_INLINE void prefetch(const void* address) {
  NIBBLE_UNROLL
  for (int at = 0; at < Bytes; at += 64)
    __builtin_prefetch(static_cast<const char*>(address) + at, 0, 2);
}

template <class Vector, class Scalar>
static NIBBLE_INLINE Vector splat(Scalar value) {
  return value - Vector{};
}

template <class Isa, class Element>
NIBBLE_INLINE typename Isa::Floats load_floats(const Element* address) {
  using Floats = typename Isa::Floats;
  if constexpr (std::is_same_v<Element, Half>) {
    return Isa::load_halves(address);
  } else if constexpr (std::is_same_v<Element, BFloat16>) {
    return (Floats)(Isa::widen_shorts(load<typename Isa::Shorts>(address)) << 16);
  } else {
    return load<Floats>(address);
  }
}

// Folds the lanes pairwise, halving the vector each time.
template <int Lanes, class Vector, class Combine>
static NIBBLE_INLINE float reduce(Vector vector, Combine combine) {
  if constexpr (Lanes == 2) {
    return combine(vector[0], vector[1]);
  } else {
    using Narrower = typename Vectors<Lanes / 2>::Floats;
    struct Halves {
      Narrower low, high;
    };
    const auto halves = bit_cast<Halves>(vector);
    return reduce<Lanes / 2>(combine(halves.low, halves.high), combine);
  }
}

// Of two vectors that are cut in runs of `Run` lanes, the first or second half of every run.
template <int Run, int Which, class Vector, size_t... Lanes>
static NIBBLE_INLINE Vector halves_of(Vector a, Vector b, std::index_sequence<Lanes...>) {
  constexpr int kHalf = Run / 2;
#if defined(__clang__)
  return __builtin_shufflevector(a, b, (Lanes / kHalf * Run + Which * kHalf + Lanes % kHalf)...);
#else
  using Indices = typename Vectors<sizeof...(Lanes)>::Ints;
  return __builtin_shuffle(a, b, Indices{(Lanes / kHalf * Run + Which * kHalf + Lanes % kHalf)...});
#endif
}

// Folds each of four vectors as `reduce` would, but side by side, in a third of the instructions.
template <class Vector, class Combine>
static NIBBLE_INLINE Vectors<4>::Floats reduce_four(const Vector (&x)[4], Combine combine) {
  constexpr int kLanes = sizeof(Vector) / 4;
  const auto fold = [&](auto run, Vector a, Vector b) {
    constexpr std::make_index_sequence<kLanes> lanes;
    return combine(halves_of<run, 0>(a, b, lanes), halves_of<run, 1>(a, b, lanes));
  };
  constexpr std::integral_constant<int, kLanes> whole;
  Vector all = fold(std::integral_constant<int, kLanes / 2>{}, fold(whole, x[0], x[1]),
                    fold(whole, x[2], x[3]));
  if constexpr (kLanes == 16) all = fold(std::integral_constant<int, 4>{}, all, all);
  if constexpr (kLanes >= 8) all = fold(std::integral_constant<int, 2>{}, all, all);
  return load<Vectors<4>::Floats>(&all);
}

// Calls `function` with `count`, which is 1 to Most, as a compile-time constant.
template <int Most, class Function>
static NIBBLE_INLINE void with_constant(int count, const Function& function) {
  if constexpr (Most > 1) {
    if (count < Most) return with_constant<Most - 1>(count, function);
  }
  function(std::integral_constant<int, Most>{});
}

// How many vectors of a panel's rows a tile takes. Fewer tokens leave registers for more of them.
template <class Isa>
constexpr int tile_width(int tokens) {
  int width = kPanelRows / Isa::kLanes;
  while (tokens > 1 && tokens * width > Isa::kTileTokens * Isa::kTileWidth) width /= 2;
  return width;
}

// 2^x for x <= 0, to about 1e-4: 0 from -127 down. A NaN with no payload stays one.
template <class Isa>
NIBBLE_INLINE typename Isa::Floats rough_exp2(typename Isa::Floats x) {
  using Floats = typename Isa::Floats;
  using Words = typename Isa::Words;
  x = Isa::at_least(splat<Floats>(-127.0f), x);
  const Floats rounded = x + kRounder, r = x - (rounded - kRounder);
  Floats series = splat<Floats>(0.05500893f);
  NIBBLE_UNROLL
  for (const float term : {0.24221097f, 0.69328293f, 1.0f})
    series = Isa::fma(series, r, splat<Floats>(term));
  return (Floats)((Words)series + ((Words)rounded << 23));
}

// exp(x) to about 2e-7: 0 below -87, finite above 88, and NaN for NaN.
template <class Isa>
NIBBLE_INLINE typename Isa::Floats exp(typename Isa::Floats x) {
  using Floats = typename Isa::Floats;
  using Ints = typename Isa::Ints;
  constexpr float kLn2High = 0.693359375f, kLn2Low = -2.12194440e-4f;
  const auto constant = [](float value) { return splat<Floats>(value); };

  // exp(x) = 2^n * exp(r), with |r| <= ln(2) / 2
  const Ints vanishes = x < -87.0f;
  x = x > 88.0f ? constant(88.0f) : x;
  const Floats rounded = Isa::fma(x, constant(kLog2E), constant(kRounder));
  const Floats n = rounded - kRounder;
  const Floats r = Isa::fma(n, constant(-kLn2Low), Isa::fma(n, constant(-kLn2High), x));

  Floats series = constant(1.0f / 720);
  NIBBLE_UNROLL
  for (const float term : {1.0f / 120, 1.0f / 24, 1.0f / 6, 1.0f / 2, 1.0f, 1.0f}) {
    series = Isa::fma(series, r, constant(term));
  }
  const Floats power = (Floats)((((typename Isa::Words)rounded + 127) & 255) << 23);
  return (Floats)((Ints)(series * power) & ~vanishes);
}

}  // namespace nibble
