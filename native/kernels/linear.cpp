#include "kernels/linear.h"

#include <algorithm>

namespace nibble {
namespace {

constexpr int kTokensPerPreparation = 8;

// Tokens pass all the panels in runs whose inputs fit the L2 cache. A run is whole tiles.
constexpr int64_t kRunBytes = 256 << 10;
constexpr int kRunMultiple = 12;

// Normalizes each token, pads it to the matrix's width, and rounds it if the matrix is quantized.
void prepare(Executor& executor, const LinearInput& input, const Matrix& matrix,
             int64_t token_bytes, std::byte* prepared) {
  const Tiles& tiles = executor.tiles;
  float* rows = executor.working.take<float>(size_t{1} * executor.pool.size() * matrix.columns);

  executor.pool.run(ceil_div(input.tokens, kTokensPerPreparation), [&](int task, int thread) {
    const int end = std::min(input.tokens, (task + 1) * kTokensPerPreparation);
    for (int64_t token = task * kTokensPerPreparation; token < end; ++token) {
      const float* x = input.values + token * input.width;
      std::byte* target = prepared + token * token_bytes;
      float* row = is_quantized(matrix.encoding) ? rows + int64_t{thread} * matrix.columns
                                                 : reinterpret_cast<float*>(target);
      if (input.norm_gain) {
        tiles.rms_norm(x, input.norm_gain, input.norm_eps, input.width, row);
      } else {
        std::copy_n(x, input.width, row);
      }
      std::fill(row + input.width, row + matrix.columns, 0.0f);
      if (is_quantized(matrix.encoding)) {
        tiles.quantize(row, matrix.columns / kBlockColumns, reinterpret_cast<Block*>(target));
      }
    }
  });
}

template <class Element>
void read_floats(const uint8_t* panel, int lane, int width, float* out) {
  const Element* values = reinterpret_cast<const Element*>(panel) + lane;
  for (ptrdiff_t column = 0; column < width; ++column) {
    out[column] = to_float(values[column * kPanelRows]);
  }
}

void read_codes(const Matrix& matrix, const uint8_t* group, int lane, int width, float* out) {
  const int64_t group_bytes = panel_bytes(matrix.encoding, matrix.group_size, matrix.group_size);
  for (int first = 0; first < width; first += matrix.group_size, group += group_bytes) {
    const float scale = to_float(reinterpret_cast<const Half*>(group)[lane]);
    const uint8_t* codes = group + kScaleBytes + lane * 4;
    for (int i = 0; i < std::min(matrix.group_size, width - first); ++i) {
      const int code = matrix.encoding == Encoding::kInt4
                           ? (codes[i / 8 * kQuadBytes + i % 4] >> (i & 4) & 15) - 8
                           : static_cast<int8_t>(codes[i / 4 * kQuadBytes + i % 4]);
      out[first + i] = code * scale;
    }
  }
}

}  // namespace

void linear(Executor& executor, const LinearInput& input, const Matrix& matrix,
            const Epilogue& epilogue) {
  const int64_t token_bytes = is_quantized(matrix.encoding)
                                  ? matrix.columns / kBlockColumns * sizeof(Block)
                                  : matrix.columns * sizeof(float);
  std::byte* prepared = executor.inputs.take<std::byte>(input.tokens * token_bytes);
  prepare(executor, input, matrix, token_bytes, prepared);

  const int run = round_up(ceil_div(kRunBytes, token_bytes), kRunMultiple);
  executor.pool.run(ceil_div(input.tokens, run) * matrix.panels, [&](int task, int) {
    const int first = task / matrix.panels * run;
    executor.tiles.multiply_panel({matrix, prepared, epilogue, task % matrix.panels, first,
                                   std::min(run, input.tokens - first)});
  });
}

void read_row(const Matrix& matrix, int row, int width, float* out) {
  const uint8_t* panel = matrix.data + row / kPanelRows * matrix.panel_bytes;
  const int lane = row % kPanelRows;
  switch (matrix.encoding) {
    case Encoding::kInt4:
    case Encoding::kInt8:
      return read_codes(matrix, panel, lane, width, out);
    case Encoding::kFp32:
      return read_floats<float>(panel, lane, width, out);
    case Encoding::kFp16:
      return read_floats<Half>(panel, lane, width, out);
    case Encoding::kBf16:
      return read_floats<BFloat16>(panel, lane, width, out);
  }
}

}  // namespace nibble
