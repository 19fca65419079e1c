// What happens to activations between the matrices, a token at a time.
#include <sys/mman.h>
#include <unistd.h>

#include <cmath>
#include <cstring>
#include <numeric>
#include <utility>

#include "kernels/row_table.h"
#include "operators/operands.h"
#include "operators/operators.h"

namespace nibble {
namespace {

using namespace operands;

constexpr int kTaskValues = 1 << 13;

// Reads `table, encoding, group_size`.
RowTable read_table(Reader& in, int width) {
  const auto table = in.array<uint8_t>("table", {kAny, kAny});
  const auto [encoding, group_size] = read_encoding(in, width);
  require(!has_integer_scales(encoding), "table", "has integer scales");
  const int64_t bytes = panel_bytes(encoding, round_up(width, kBlockColumns), group_size);
  require(table.sizes[1] == bytes / kPanelRows, "table",
          "has the wrong size for its encoding, group size and width");
  return {table.data, encoding, group_size, table.sizes[1]};
}

// Or each new token would bring in megabytes of its neighbours' rows.
void page_in_sparsely(Executor& executor, const RowTable& table, int64_t rows) {
  if (std::exchange(executor.sparse_table, table.data) == table.data) return;
  const int64_t page = sysconf(_SC_PAGESIZE),
                skipped = -reinterpret_cast<uintptr_t>(table.data) % page;
  const int64_t size = (rows * table.row_bytes - skipped) / page * page;
  if (size <= 0) return;
  void* start = const_cast<uint8_t*>(table.data) + skipped;
  madvise(start, size, MADV_RANDOM);
#ifdef MADV_NOHUGEPAGE
  madvise(start, size, MADV_NOHUGEPAGE);
#endif
}

}  // namespace

void select_rows_v1(Arguments& arguments, Executor&) {
  Reader in(arguments);
  const auto x = in.array<float>("x", {kAny, kAny});
  const int width = Reader::in_range("the width", x.sizes[1], 1, kMaxColumns);
  const Indices rows = in.indices("a row", kAny, x.sizes[0]);

  float* out = arguments.output({rows.count(), width});
  for (const int64_t row : rows.values) {
    std::memmove(out, x.data + row * width, width * sizeof(float));
    out += width;
  }
}

void add_normed_v1(Arguments& arguments, Executor& executor) {
  Reader in(arguments);
  const auto x = read_activations(in, "x");
  const int tokens = x.sizes[0], width = x.sizes[1];
  const float* residual = in.array<float>("residual", {tokens, width}).data;
  const float* gain = in.array<float>("norm_gain", {width}).data;
  const float eps = in.number(), scale = in.number();

  float* out = arguments.output({tokens, width});
  executor.pool.run(tokens, [&](int token, int) {
    const int64_t at = int64_t{token} * width;
    executor.tiles.rms_norm(x.data + at, gain, eps, width, out + at);
    for (int64_t i = at; i < at + width; ++i) out[i] = (residual[i] + out[i]) * scale;
  });
}

void layer_input_v1(Arguments& arguments, Executor& executor) {
  Reader in(arguments);
  const auto gates = read_activations(in, "gates"), projected = read_activations(in, "projected");
  const int width = gates.sizes[1], table_width = projected.sizes[1];
  const int first = width * in.integer("layer", 0, table_width / width - 1);
  const int table_rows = in.integer("table_rows", 1, kMaxRows);
  const Indices tokens = in.indices("a token", projected.sizes[0], table_rows);
  require(in.peek("table").sizes[0] == table_rows, "table", "has the wrong number of rows");
  const RowTable table = read_table(in, table_width);
  const float* gain = in.array<float>("norm_gain", {width}).data;
  const float eps = in.number(), table_scale = std::sqrt(static_cast<float>(width));
  Indices rows{std::vector<int32_t>(tokens.count())};
  std::iota(rows.values.begin(), rows.values.end(), 0);
  if (!in.skip_none()) rows = in.indices("a row", kAny, tokens.count());
  require(rows.count() == gates.sizes[0], "gates", "has the wrong number of tokens");

  page_in_sparsely(executor, table, table_rows);
  float* out = arguments.output({rows.count(), width});
  float* working = executor.working.take<float>(size_t{2} * executor.pool.size() * width);
  executor.pool.run(rows.count(), [&](int at, int thread) {
    const int64_t row = rows.values[at];
    float *normed = working + int64_t{2} * thread * width, *looked_up = normed + width;
    float* own = out + int64_t{at} * width;
    executor.tiles.rms_norm(projected.data + row * table_width + first, gain, eps, width, normed);
    table.read(tokens.values[row], first, width, looked_up);
    executor.tiles.activate(Activation::kGelu, gates.data + int64_t{at} * width, width, own);
    for (int i = 0; i < width; ++i)
      own[i] *= (normed[i] + looked_up[i] * table_scale) * static_cast<float>(M_SQRT1_2);
  });
}

void soft_cap_v1(Arguments& arguments, Executor& executor) {
  Reader in(arguments);
  const auto x = in.array<float>("x", {kAny, kAny});
  const int64_t size = int64_t{Reader::in_range("the token count", x.sizes[0], 0, kMaxTokens)} *
                       Reader::in_range("the width", x.sizes[1], 1, kMaxRows);
  const float cap = in.number();
  require(cap > 0, "cap", "is not positive");

  // tanh(u) = 2 sigmoid(2u) - 1
  float* out = arguments.output({x.sizes[0], x.sizes[1]});
  executor.pool.run(ceil_div(size, kTaskValues), [&](int task, int) {
    const int64_t first = int64_t{task} * kTaskValues;
    const int count = std::min<int64_t>(kTaskValues, size - first);
    const float factor = 2 / cap;
    float* own = out + first;
    for (int i = 0; i < count; ++i) own[i] = x.data[first + i] * factor;
    executor.tiles.activate(Activation::kSigmoid, own, count, own);
    for (int i = 0; i < count; ++i) own[i] = (2 * own[i] - 1) * cap;
  });
}

}  // namespace nibble
