// The inner loop of GPTQ, which export runs. nibblelm/quant/gptq.py has the mathematics.
#pragma once

#include <vector>

#include "kernels/executor.h"

namespace nibble {

// A weight becomes a code from `lowest` to `highest`, times one of `scales` for each group.
struct RoundingGrid {
  int lowest, highest;
  int group_size;             // a multiple of kBlockColumns that divides the row
  std::vector<float> scales;  // in rising order, without 0
};

struct ColumnRounding {
  int rows, columns;
  const float* weights;   // [rows, columns]
  const float* feedback;  // [columns, columns]: how much of each earlier error a column takes over
  const float* pivots;    // [columns]: what a column's squared miss costs
  int8_t* codes;          // [rows, columns]
  float* scales;          // [rows, groups]
};

// Rounds each group under several scales, and keeps the cheapest. Rows do not affect each other.
void round_columns(Executor& executor, const ColumnRounding& job, const RoundingGrid& grid);

}  // namespace nibble
