#pragma once

#include "kernels/executor.h"

namespace nibble {

struct LinearInput {
  const float* values;  // [tokens, width]
  int tokens;
  int width;
  const float* norm_gain;  // [width], or null for no RMSNorm
  float norm_eps;
  int hadamard = 0;  // the size of a Walsh-Hadamard transform after the norm, or 0 for none
};

// A matrix as consecutive ranges of its panels, with the same columns. Most have one, and those
// with more are quantized throughout.
using Ranges = std::vector<Matrix>;
inline constexpr int kMaxRanges = 64;

void linear(Executor& executor, const LinearInput& input, const Ranges& ranges,
            const Epilogue& epilogue);

// Writes the first `width` values of one row. A tied table serves as embedding and as head.
void read_row(const Ranges& ranges, int row, int width, float* out);

}  // namespace nibble
