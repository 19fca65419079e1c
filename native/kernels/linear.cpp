#include "kernels/linear.h"

#include <algorithm>

namespace nibble {
namespace {

constexpr int kTokensPerPreparation = 8;
constexpr int kFewestToUnpack = 12;  // tokens

// Where a panel meets the tokens a tile at a time, a run's inputs should fit the L2 cache.
constexpr int64_t kRunBytes = 256 << 10;
constexpr int kRunMultiple = 12;  // whole tiles, whatever their shape

// The tokens in the form that the tiles read, cut into runs that pass all the panels together.
struct Runs {
  Runs(Executor& executor, int tokens, const Matrix& matrix)
      : tokens(tokens),
        unpacked(executor.tiles.multiply_unpacked && tokens >= kFewestToUnpack &&
                 with_codec(matrix.encoding, [](auto codec) { return codec.kWorthUnpacking; })),
        token_bytes(is_quantized(matrix.encoding) ? matrix.columns / kBlockColumns * sizeof(Block)
                                                  : matrix.columns * sizeof(float)),
        longest(unpacked ? ceil_div(tokens, ceil_div(tokens, kLongestRun))
                         : round_up(ceil_div(kRunBytes, token_bytes), kRunMultiple)),
        data(executor.inputs.take<std::byte>(tokens * token_bytes)) {}

  int count() const { return ceil_div(tokens, longest); }
  int length(int run) const { return std::min(longest, tokens - run * longest); }
  std::byte* row(int token) const { return data + token * token_bytes; }

  const int tokens;
  const bool unpacked;
  const int64_t token_bytes;
  const int longest;
  std::byte* const data;
};

void quantize(const Tiles& tiles, const float* row, int blocks, int token, const Runs& runs) {
  // A run is [tokens, blocks], or [blocks, tokens] for the unpacked product.
  const int place = runs.unpacked ? token % runs.longest : 0;
  const int stride = runs.unpacked ? runs.length(token / runs.longest) : 1;
  tiles.quantize(row, blocks, reinterpret_cast<Block*>(runs.row(token - place)) + place, stride);
}

// Normalizes each token, pads it to the matrix's width, and rounds it if the matrix is quantized.
void prepare(Executor& executor, const LinearInput& input, const Matrix& matrix, const Runs& runs) {
  const Tiles& tiles = executor.tiles;
  const bool quantized = is_quantized(matrix.encoding);
  float* rows = executor.working.take<float>(size_t{1} * executor.pool.size() * matrix.columns);

  executor.pool.run(ceil_div(input.tokens, kTokensPerPreparation), [&](int task, int thread) {
    const int end = std::min(input.tokens, (task + 1) * kTokensPerPreparation);
    for (int token = task * kTokensPerPreparation; token < end; ++token) {
      const float* x = input.values + int64_t{token} * input.width;
      float* row = quantized ? rows + int64_t{thread} * matrix.columns
                             : reinterpret_cast<float*>(runs.row(token));
      if (input.norm_gain) {
        tiles.rms_norm(x, input.norm_gain, input.norm_eps, input.width, row);
      } else {
        std::copy_n(x, input.width, row);
      }
      std::fill(row + input.width, row + matrix.columns, 0.0f);
      if (quantized) quantize(tiles, row, matrix.columns / kBlockColumns, token, runs);
    }
  });
}

void multiply_runs(Executor& executor, const Matrix& matrix, const Runs& runs,
                   const Epilogue& epilogue) {
  const Tiles& tiles = executor.tiles;
  const auto multiply = runs.unpacked ? tiles.multiply_unpacked : tiles.multiply_panel;
  executor.pool.run(runs.count() * matrix.panels, [&](int task, int) {
    const int run = task / matrix.panels, first = run * runs.longest;
    multiply({matrix, runs.row(first), epilogue, task % matrix.panels, first, runs.length(run)});
  });
}

// A lone token waits for memory, which serves a core two streams faster than one. So each thread's
// share of the panels is cut in two, and a task takes a panel from either half.
void multiply_token(Executor& executor, const Matrix& matrix, const std::byte* inputs,
                    const Epilogue& epilogue) {
  const int shares = executor.pool.size(), steps = ceil_div(matrix.panels, 2 * shares);
  executor.pool.run(shares * steps, [&](int task, int) {
    const int64_t share = task / steps;
    const int end = matrix.panels * (share + 1) / shares;
    const int panel = matrix.panels * share / shares + task % steps, partner = panel + steps;
    const PanelProduct product{matrix, inputs, epilogue, panel, 0, 1};
    if (partner < end) {
      executor.tiles.multiply_pair(product, partner);
    } else if (panel < end) {
      executor.tiles.multiply_panel(product);
    }
  });
}

}  // namespace

void linear(Executor& executor, const LinearInput& input, const Matrix& matrix,
            const Epilogue& epilogue) {
  const Runs runs(executor, input.tokens, matrix);
  prepare(executor, input, matrix, runs);
  if (input.tokens == 1 && is_quantized(matrix.encoding)) {
    multiply_token(executor, matrix, runs.data, epilogue);
  } else {
    multiply_runs(executor, matrix, runs, epilogue);
  }
}

void read_row(const Matrix& matrix, int row, int width, float* out) {
  const uint8_t* panel = matrix.data + row / kPanelRows * matrix.panel_bytes;
  const int lane = row % kPanelRows;
  with_codec(matrix.encoding, [&](auto codec) {
    if constexpr (codec.kQuantized) {
      for (int first = 0; first < width; first += matrix.group_size) {
        const uint8_t* group = panel + codec.panel_bytes(first, matrix.group_size);
        const float scale = to_float(reinterpret_cast<const Half*>(group)[lane]);
        for (int i = 0; i < std::min(matrix.group_size, width - first); ++i) {
          out[first + i] = codec.code(group + codec.kScaleBytes + 4 * lane, i) * scale;
        }
      }
    } else {
      const auto* weights = reinterpret_cast<const typename decltype(codec)::Weight*>(panel) + lane;
      for (ptrdiff_t i = 0; i < width; ++i) out[i] = to_float(weights[i * kPanelRows]);
    }
  });
}

}  // namespace nibble
