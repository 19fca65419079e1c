#pragma once

#include "kernels/tiles.h"

namespace nibble {

struct Sampling {
  float temperature;  // 0 is greedy
  int64_t top_k;      // 0 is off
  float top_p;
  float min_p;
};

inline constexpr int kNoToken = -1;

// Applies the settings in the order of their fields, and draws with `uniform`, in [0, 1).
// Returns kNoToken if a logit is NaN or +inf, or if all are -inf.
int sample(const Tiles& tiles, const float* logits, int count, const Sampling& sampling,
           double uniform);

}  // namespace nibble
