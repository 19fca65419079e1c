// The lookup in an embedding table, and the linears.
#include "kernels/linear.h"
#include "operators/operands.h"
#include "operators/operators.h"

namespace nibble {
namespace {

using namespace operands;

Matrix checked_matrix(const uint8_t* data, std::pair<Encoding, int> format, int panels, int width) {
  const auto [encoding, group_size] = format;
  const int columns = round_up(width, kBlockColumns);
  require(!has_integer_scales(encoding) || columns <= IntegerScales::kMaxColumns, "weight",
          "is too wide for integer scales");
  return {data, encoding, columns, group_size, panels, panel_bytes(encoding, columns, group_size)};
}

// Reads `weight, encoding, group_size`, which are one range.
Ranges read_matrix(Reader& in, int rows, int width) {
  const int panels = ceil_div(rows, kPanelRows);
  const auto weight = in.array<uint8_t>("weight", {panels, kAny});
  const Matrix matrix = checked_matrix(weight.data, read_encoding(in, width), panels, width);
  require(weight.sizes[1] == matrix.panel_bytes, "weight",
          "has the wrong size for its encoding, group size and width");
  return {matrix};
}

// Reads `weight, ranges`.
Ranges read_ranges(Reader& in, int rows, int width) {
  const auto weight = in.array<uint8_t>("weight", {kAny});
  const auto table = in.array<int32_t>("ranges", {kAny, 3});
  Ranges ranges(Reader::in_range("the range count", table.sizes[0], 1, kMaxRanges));
  const int32_t* entry = table.data;
  int64_t panels = 0, bytes = 0;
  for (Matrix& range : ranges) {
    const int count = Reader::in_range("a range's panel count", entry[0], 1, kMaxRows / kPanelRows);
    range = checked_matrix(weight.data + bytes, checked_encoding(entry[1], entry[2], width), count,
                           width);
    require(is_quantized(range.encoding), "a range", "is not quantized");
    range.first_panel = panels;
    panels += count, bytes += count * range.panel_bytes, entry += 3;
    require(bytes <= weight.sizes[0], "weight", "is too short for its ranges");
  }
  require(panels == ceil_div(rows, kPanelRows), "the ranges", "do not add up to the rows");
  require(bytes == weight.sizes[0], "weight", "is too long for its ranges");
  return ranges;
}

void run_embedding(Arguments& arguments, Executor& executor, int version) {
  Reader in(arguments);
  const int rows = in.integer("rows", 1, kMaxRows);
  const int width = in.integer("width", 1, kMaxColumns);
  const Indices tokens = in.indices("a token", kAny, rows);
  const Ranges table = (version == 2 ? read_ranges : read_matrix)(in, rows, width);
  const float scale = in.number();

  float* out = arguments.output({tokens.count(), width});
  executor.pool.run(tokens.count(), [&](int token, int) {
    float* row = out + int64_t{token} * width;
    read_row(table, tokens.values[token], width, row);
    for (int i = 0; i < width; ++i) row[i] *= scale;
  });
}

// Versions 2 and 3 each take one more argument than the last. Version 4 is 2 with ranges, and so
// with no gate.
void run_linear(Arguments& arguments, Executor& executor, int version) {
  Reader in(arguments);
  const auto x = read_activations(in, "x");
  const int tokens = x.sizes[0], width = x.sizes[1];
  const int outputs = in.integer("outputs", 1, kMaxRows);
  const bool swiglu = version < 4 && in.flag();
  const int rows = swiglu ? 2 * outputs : outputs;
  const Ranges matrix = (version == 4 ? read_ranges : read_matrix)(in, rows, width);
  const float* gain = in.optional_array<float>("norm_gain", {width}).data;
  const float eps = in.number();
  const float* bias = in.optional_array<float>("bias", {round_up(rows, kPanelRows)}).data;
  const float* residual = in.optional_array<float>("residual", {tokens, outputs}).data;
  const int size = version >= 2 ? in.integer("hadamard", 0, width) : 0;
  require(size == 0 || (size >= kBlockColumns && (size & (size - 1)) == 0 && width % size == 0),
          "hadamard", "is not a power of two, from 32 up, that divides the width");
  const bool gelu = version == 3 && in.flag();

  linear(executor, {x.data, tokens, width, gain, eps, size}, matrix,
         {bias, swiglu, residual, arguments.output({tokens, outputs}), outputs, gelu});
}

}  // namespace

void embedding_v1(Arguments& arguments, Executor& executor) {
  run_embedding(arguments, executor, 1);
}
void embedding_v2(Arguments& arguments, Executor& executor) {
  run_embedding(arguments, executor, 2);
}

void linear_v1(Arguments& arguments, Executor& executor) { run_linear(arguments, executor, 1); }
void linear_v2(Arguments& arguments, Executor& executor) { run_linear(arguments, executor, 2); }
void linear_v3(Arguments& arguments, Executor& executor) { run_linear(arguments, executor, 3); }
void linear_v4(Arguments& arguments, Executor& executor) { run_linear(arguments, executor, 4); }

}  // namespace nibble
