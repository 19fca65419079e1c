// Loops over one row of floats.
#pragma once

#include "kernels/tiles/vector.h"

namespace nibble {

template <class Isa>
void rms_norm(const float* x, const float* gain, float eps, int count, float* __restrict out) {
  typename Isa::Floats squares{};
  int i = 0;
  for (; i + Isa::kLanes <= count; i += Isa::kLanes) {
    const auto values = load_floats<Isa>(x + i);
    squares = Isa::fma(values, values, squares);
  }
  float sum = reduce<Isa::kLanes>(squares, [](auto a, auto b) { return a + b; });
  for (; i < count; ++i) sum += x[i] * x[i];

  const float inverse = 1 / __builtin_sqrtf(sum / count + eps);
  for (i = 0; i < count; ++i) out[i] = x[i] * inverse * gain[i];
}

template <class Isa>
void quantize(const float* __restrict x, int blocks, Block* __restrict out, ptrdiff_t stride) {
  for (; blocks > 0; --blocks, x += kBlockColumns, out += stride) {
    const float largest = largest_magnitude(x, kBlockColumns);
    out->offset = -Block::kOffset * Isa::round_block(x, int8_factor(largest), out->codes);
    out->scale = largest / 127;
  }
}

template <class Isa>
void to_halves(const float* x, int count, Half* out) {
  const auto limit = splat<typename Isa::Floats>(kLargestHalf);
  for (int i = 0; i < count; i += Isa::kLanes) {
    auto values = load_floats<Isa>(x + i);
    values = values > limit ? limit : values;
    Isa::store_halves(out + i, values < -limit ? -limit : values);
  }
}

template <class Isa>
float maximum(const float* x, int count) {
  const auto larger = [](auto a, auto b) { return a > b ? a : b; };
  auto maxima = load_floats<Isa>(x);
  for (int i = Isa::kLanes; i < count; i += Isa::kLanes) {
    maxima = larger(maxima, load_floats<Isa>(x + i));
  }
  return reduce<Isa::kLanes>(maxima, larger);
}

template <class Isa>
float exponentiate(const float* x, int count, float shift, float scale, float* out) {
  typename Isa::Floats sums{};
  for (int i = 0; i < count; i += Isa::kLanes) {
    const auto weights = exp<Isa>((load_floats<Isa>(x + i) - shift) * scale);
    store(out + i, weights);
    sums += weights;
  }
  return reduce<Isa::kLanes>(sums, [](auto a, auto b) { return a + b; });
}

}  // namespace nibble
