#include "kernels/linear.h"

#include <algorithm>

namespace nibble {
namespace {

constexpr int kTokensPerPreparation = 8;
constexpr int kFewestToUnpack = 12;  // tokens

// Where a panel meets the tokens a tile at a time, a run's inputs should fit the L2 cache.
constexpr int64_t kRunBytes = 256 << 10;
constexpr int kRunMultiple = 12;  // whole tiles, whatever their shape

// A range's product, and the tokens in the form that it reads, cut into runs that pass all the
// panels together.
struct Part {
  const Matrix* matrix;
  const Product* product;
  int longest_run;
  int64_t run_bytes;
  int64_t inputs_at;   // in the call's inputs
  bool shares_inputs;  // with an earlier part
};

// One call of a linear.
class Linear {
 public:
  Linear(Executor& executor, int tokens, const Ranges& ranges)
      : executor_(executor), tokens_(tokens) {
    end_ = parts_;
    int64_t bytes = 0;
    for (const Matrix& matrix : ranges) {
      const Products& products = executor.tiles.products[matrix.encoding];
      const bool unpacked = products.unpacked.multiply && tokens >= kFewestToUnpack;
      const Product& product = unpacked ? products.unpacked : products.packed;
      const int64_t token_bytes = product.token_bytes(matrix.columns);
      const int longest =
          unpacked ? round_up(ceil_div(tokens, ceil_div(tokens, kLongestRun)), product.tile_tokens)
                   : round_up(ceil_div(kRunBytes, token_bytes), kRunMultiple);
      const Part* same = std::find_if(parts_, end_, [&](const Part& earlier) {
        return earlier.product->write_token == product.write_token;
      });
      const bool shares = same < end_;
      const int64_t inputs_at = shares ? same->inputs_at : bytes;
      *end_++ = {&matrix, &product, longest, longest * token_bytes, inputs_at, shares};
      if (!shares) bytes += round_up(round_up(tokens, product.tile_tokens) * token_bytes, 64);
    }
    inputs_ = executor.inputs.take<std::byte>(bytes);
  }

  // Normalizes and transforms each token, pads it to whole blocks, and hands it to the products.
  void prepare(const LinearInput& input) const {
    const Tiles& tiles = executor_.tiles;
    const int columns = parts_->matrix->columns;
    float* rows = executor_.working.take<float>(size_t{1} * executor_.pool.size() * columns);

    executor_.pool.run(ceil_div(tokens_, kTokensPerPreparation), [&](int task, int thread) {
      float* row = rows + int64_t{thread} * columns;
      const int end = std::min(tokens_, (task + 1) * kTokensPerPreparation);
      for (int token = task * kTokensPerPreparation; token < end; ++token) {
        const float* x = input.values + int64_t{token} * input.width;
        if (input.norm_gain) {
          tiles.rms_norm(x, input.norm_gain, input.norm_eps, input.width, row);
          x = row;
        }
        if (input.hadamard) {
          tiles.hadamard(x, input.width, input.hadamard, row);
        } else if (x != row) {
          std::copy_n(x, input.width, row);
        }
        std::fill(row + input.width, row + columns, 0.0f);
        for (const Part* part = parts_; part < end_; ++part) {
          if (part->shares_inputs) continue;
          const int run = token / part->longest_run;
          part->product->write_token(row, columns, token % part->longest_run, length(*part, run),
                                     inputs(*part, run));
        }
      }
    });
  }

  void multiply_runs(const Epilogue& epilogue) const {
    const Tasks tasks = count_tasks([&](const Part& part) {
      return ceil_div(tokens_, part.longest_run) * part.matrix->panels;
    });
    executor_.pool.run(tasks.total, [&](int task, int) {
      const Part& part = parts_[tasks.find_part(task)];
      const Matrix& matrix = *part.matrix;
      const int run = task / matrix.panels, panel = matrix.first_panel + task % matrix.panels;
      part.product->multiply(
          {matrix, inputs(part, run), epilogue, panel, run * part.longest_run, length(part, run)});
    });
  }

  // A lone token waits for memory, which serves a core two streams faster than one. So each
  // thread's share of a range is cut in two, and a task takes a panel from either half.
  void multiply_token(const Epilogue& epilogue) const {
    const int shares = executor_.pool.size();
    const Tasks steps =
        count_tasks([&](const Part& part) { return ceil_div(part.matrix->panels, 2 * shares); });
    executor_.pool.run(shares * steps.total, [&](int task, int) {
      const int64_t share = task / steps.total;
      int step = task % steps.total;
      const int index = steps.find_part(step);
      const Part& part = parts_[index];
      const Matrix& matrix = *part.matrix;
      const int end = matrix.first_panel + matrix.panels * (share + 1) / shares;
      const int panel = matrix.first_panel + matrix.panels * share / shares + step;
      const PanelProduct product{matrix, inputs(part, 0), epilogue, panel, 0, 1};
      if (const int partner = panel + steps.of_part[index]; partner < end) {
        part.product->multiply_pair(product, partner);
      } else if (panel < end) {
        part.product->multiply(product);
      }
    });
  }

 private:
  // The tasks of all the parts, which are one job for the pool.
  struct Tasks {
    int total;
    int of_part[kMaxRanges];

    // Leaves `task` counted from the start of that part.
    int find_part(int& task) const {
      int part = 0;
      while (task >= of_part[part]) task -= of_part[part++];
      return part;
    }
  };

  template <class Count>
  Tasks count_tasks(const Count& count) const {
    Tasks tasks;
    tasks.total = 0;
    for (int i = 0; i < end_ - parts_; ++i) tasks.total += tasks.of_part[i] = count(parts_[i]);
    return tasks;
  }

  int length(const Part& part, int run) const {
    return std::min(part.longest_run, tokens_ - run * part.longest_run);
  }
  std::byte* inputs(const Part& part, int run) const {
    return inputs_ + part.inputs_at + run * part.run_bytes;
  }

  Executor& executor_;
  const int tokens_;
  std::byte* inputs_;
  Part* end_;
  Part parts_[kMaxRanges];
};

template <class Codec>
void read_quantized_row(const Matrix& matrix, const uint8_t* panel, int lane, int width,
                        float* out) {
  for (int first = 0; first < width; first += kBlockColumns) {
    const int group = first / matrix.group_size;
    const uint8_t* codes = panel + first / kBlockColumns * Codec::kBlockBytes + 4 * lane;
    float scale;
    if constexpr (Codec::kIntegerScales) {
      scale = Codec::multiplier(panel + Codec::kRowScaleBytes + group * Codec::kScaleBytes, lane) *
              to_float(reinterpret_cast<const Half*>(panel)[lane]);
      codes += Codec::header_bytes(matrix.columns, matrix.group_size);
    } else {
      const uint8_t* scales =
          panel + Codec::panel_bytes(group * matrix.group_size, matrix.group_size);
      scale = to_float(reinterpret_cast<const Half*>(scales)[lane]);
      codes += (group + 1) * Codec::kScaleBytes;
    }
    for (int i = 0; i < std::min(kBlockColumns, width - first); ++i)
      out[first + i] = typename Codec::Codes{}.code(codes, i) * scale;
  }
}

}  // namespace

void linear(Executor& executor, const LinearInput& input, const Ranges& ranges,
            const Epilogue& epilogue) {
  const Linear call(executor, input.tokens, ranges);
  call.prepare(input);
  if (input.tokens == 1 && is_quantized(ranges[0].encoding)) {
    call.multiply_token(epilogue);
  } else {
    call.multiply_runs(epilogue);
  }
}

void read_row(const Ranges& ranges, int row, int width, float* out) {
  const Matrix* range = ranges.data();
  while (row / kPanelRows >= range->first_panel + range->panels) ++range;
  const uint8_t* panel = panel_data(*range, row / kPanelRows);
  const int lane = row % kPanelRows;
  with_codec(range->encoding, [&](auto codec) {
    using Codec = decltype(codec);
    if constexpr (Codec::kQuantized) {
      read_quantized_row<Codec>(*range, panel, lane, width, out);
    } else {
      const auto* weights = reinterpret_cast<const typename Codec::Weight*>(panel) + lane;
      for (ptrdiff_t i = 0; i < width; ++i) out[i] = to_float(weights[i * kPanelRows]);
    }
  });
}

}  // namespace nibble
