// Holds every set of tiles that this CPU runs to the portable one, on seeded random shapes, and
// checks that no output depends on those computed beside it. It needs only the kernels, so it runs
// in seconds under an emulator. Its arguments are the count of threads, and one set to compare in
// place of all. Exits with 1 on a difference.
#include <algorithm>
#include <cmath>
#include <complex>
#include <cstdio>
#include <limits>
#include <random>
#include <string>

#include "kernels/attention.h"
#include "kernels/linear.h"
#include "kernels/recurrent.h"

namespace nibble {
namespace {

using Floats = std::vector<float>;

constexpr float kInfinity = std::numeric_limits<float>::infinity();
constexpr int kSeeds = 60;
constexpr int kLinearKinds = kEncodings + 2;  // the last two have ranges

// Sets differ only in fusing multiply-adds and in the order of sums. Relative to the largest value.
constexpr float kTolerance = 2e-5f;

// A last bit can tip one of int8 attention's weights to the next of its 127 levels.
constexpr float kRoundedWeightTolerance = 1.0f / 127;

class Random {
 public:
  explicit Random(int seed) : engine_(seed) {}

  int between(int least, int most) { return least + engine_() % (most - least + 1); }
  float real(float bound) { return bound * (engine_() * 0x1p-31f - 1); }

  Floats reals(size_t count, float bound = 1) {
    Floats values(count);
    for (float& value : values) value = real(bound);
    return values;
  }

 private:
  std::mt19937 engine_;
};

template <class T>
void append(std::vector<uint8_t>& bytes, T value) {
  bytes.resize(bytes.size() + sizeof value);
  std::memcpy(&bytes[bytes.size() - sizeof value], &value, sizeof value);
}

// `extreme` gives the codes of largest magnitude, which would overflow a sum that is too narrow.
void append_panel(std::vector<uint8_t>& bytes, Random& random, const Matrix& m, bool extreme) {
  const size_t start = bytes.size();
  const auto append_scales = [&] {
    for (float scale : random.reals(kPanelRows, 0.02f)) append(bytes, to_half(scale));
  };
  with_codec(m.encoding, [&](auto codec) {
    using Codec = decltype(codec);
    if constexpr (Codec::kIntegerScales) {  // every index, in or past the table's values
      append_scales();
      while (bytes.size() < start + Codec::header_bytes(m.columns, m.group_size))
        bytes.push_back(random.between(0, 255));
    }
    while (bytes.size() < start + m.panel_bytes) {
      if constexpr (Codec::kQuantized) {
        if (!Codec::kIntegerScales) append_scales();
        // A narrow code is largest with all its bits set, or as a signed one with none.
        const int extreme_byte = !Codec::Codes::kOffset ? 0x80 : random.between(0, 1) * 0xff;
        for (int i = 0; i < m.group_size / kBlockColumns * Codec::kBlockBytes; ++i) {
          bytes.push_back(extreme ? extreme_byte : random.between(0, 255));
        }
      } else {
        const float x = random.real(1);
        append(bytes, std::get<typename Codec::Weight>(std::tuple{x, to_half(x), to_bfloat16(x)}));
      }
    }
  });
}

// Cuts the panels at random, into ranges of any quantized encoding.
Ranges random_ranges(Random& random, int panels, int columns, int largest_group) {
  Ranges ranges;
  for (int first = 0; first < panels;) {
    const auto encoding = Encoding{random.between(0, kEncodings - 1)};
    if (!is_quantized(encoding)) continue;
    const int group_size = random.between(0, 1) ? kBlockColumns : largest_group;
    const int count = std::min(panels - first, random.between(1, 5));
    ranges.push_back({nullptr, encoding, columns, group_size, count,
                      panel_bytes(encoding, columns, group_size), first});
    first += count;
  }
  return ranges;
}

Floats extreme_inputs(int tokens, int width) {
  Floats x;
  for (int token = 0; token < tokens; ++token) x.insert(x.end(), width, token % 2 ? 1 : -1);
  return x;
}

// Each case draws its problem from `seed`, and gives the kernel at most `chunk` tokens at a time.
Floats run_linear(Executor& executor, int seed, int chunk) {
  Random random(seed);
  const int kind = seed % kLinearKinds, round = seed / kLinearKinds;
  const auto encoding = Encoding{kind};
  const bool is_ranged = kind >= kEncodings;
  const bool extreme = round < 2, swiglu = !is_ranged && random.between(0, 1);
  // From 12 tokens, weights may be unpacked ahead. Past kLongestRun that takes several runs.
  constexpr int kTokenCounts[] = {15, 2, kLongestRun + 1, 33, 1, 12, 11, kLongestRun, 19, 6};
  const int tokens = kTokenCounts[round];
  const bool is_long = tokens >= kLongestRun;
  const int group_size = kBlockColumns << random.between(0, 2);
  // Past 768 inputs, a panel with integer scales takes several strips.
  const bool is_wide = (is_ranged || has_integer_scales(encoding)) && (is_long || round == 3);
  const int inputs = random.between(1, is_long ? 100 : 300) + is_wide * 800;
  const int outputs = random.between(1, is_long ? 40 : 170) + is_ranged * 160;
  const int columns = round_up(inputs, group_size);
  const int panels = ceil_div(outputs, swiglu ? kPanelRows / 2 : kPanelRows);

  Ranges matrix = is_ranged ? random_ranges(random, panels, columns, group_size)
                            : Ranges{{nullptr, encoding, columns, group_size, panels,
                                      panel_bytes(encoding, columns, group_size)}};
  std::vector<std::vector<uint8_t>> weights(matrix.size());
  for (size_t i = 0; i < matrix.size(); ++i) {
    for (int panel = 0; panel < matrix[i].panels; ++panel)
      append_panel(weights[i], random, matrix[i], extreme);
    matrix[i].data = weights[i].data();
  }
  const Floats x = extreme ? extreme_inputs(tokens, inputs) : random.reals(tokens * inputs);
  const Floats bias = random.reals(panels * kPanelRows), residual = random.reals(tokens * outputs);
  const bool biased = random.between(0, 1), adds = random.between(0, 1);

  // RMSNorm is tried apart: its last bit can flip a rounding to int8, which no tolerance covers.
  Floats y(tokens * outputs + kWidestVector);  // the surplus shows a write past the end
  for (int at = 0; at < tokens; at += chunk) {
    linear(executor, {&x[at * inputs], std::min(chunk, tokens - at), inputs, nullptr, 0}, matrix,
           {biased ? bias.data() : nullptr, swiglu, adds ? &residual[at * outputs] : nullptr,
            &y[at * outputs], outputs});
  }
  return y;
}

template <CacheType type>
Floats run_attention(Executor& executor, int seed, int chunk) {
  Random random(seed);
  const int kv_heads = random.between(1, 2),
            heads = kv_heads * (seed == 3 ? 50 : random.between(1, 7));
  const int head_dim = seed == 2 ? kMaxHeadDim : 2 * random.between(1, 40),
            tokens = random.between(1, seed % 7 == 1 ? 40 : 9);
  const int past = random.between(0, seed % 6 == 0 ? 600 : 40);
  const int pages = ceil_div(past + tokens, kPageTokens), width = (heads + 2 * kv_heads) * head_dim;

  const int64_t page_bytes = cache_layer_bytes(kv_heads, head_dim, type);
  std::vector<Half> memory(pages * page_bytes / sizeof(Half));
  for (Half& value : memory) value = to_half(random.real(1));
  const LayerCache cache{reinterpret_cast<uint8_t*>(memory.data()), page_bytes, head_dim, type};
  for (int i = 0; type == CacheType::kInt8 && i < pages * kv_heads; ++i) {
    Int8Extras& extras = cache.extras(i / kv_heads, i % kv_heads);
    for (BFloat16* scales : {extras.key_scales, extras.value_scales}) {
      std::generate_n(scales, kPageTokens,
                      [&] { return to_bfloat16(std::abs(random.real(0.01f))); });
    }
    std::generate_n(reinterpret_cast<BFloat16*>(&extras + 1), head_stride(head_dim),
                    [&] { return to_bfloat16(random.real(1)); });
  }
  std::vector<int32_t> table(pages), positions(tokens), sequences(tokens);
  for (int page = 0; page < pages; ++page) table[page] = pages - 1 - page;
  for (int token = 0; token < tokens; ++token) positions[token] = past + token;
  const Floats qkv = random.reals(tokens * width), rope = random.reals(tokens * head_dim);

  const int window = seed % 4 == 0 ? random.between(1, past + 1) : 0;
  const Floats gains = random.reals(2 * head_dim);
  const bool normalized = seed % 5 == 0;

  Floats y(tokens * heads * head_dim);
  for (int at = 0; at < tokens; at += chunk) {
    attend(executor, {std::min(chunk, tokens - at), heads, kv_heads, head_dim, &qkv[at * width],
                      &rope[at * head_dim], &positions[at], &sequences[at], table.data(), pages,
                      cache, 0.5f, window, normalized ? &gains[0] : nullptr,
                      normalized ? &gains[head_dim] : nullptr, 1e-5f, &y[at * heads * head_dim]});
  }
  return y;
}

// Keys with biases of hundreds in a few slowly rotating channels, far into a sequence. Returns how
// far attention over an int8 cache is from the exact result, relative to the size of that.
double error_under_key_bias(Executor& executor, int chunk) {
  constexpr int kDim = 64, kHalf = kDim / 2, kFirst = 4096, kTokens = 70;
  constexpr float kScale = 0.125f;
  Random random(0);
  Floats qkv = random.reals(kTokens * 3 * kDim), rope(kTokens * kDim), frequencies(kHalf);
  for (int i = 0; i < kHalf; ++i) frequencies[i] = std::pow(1e6f, -1.0f * i / kHalf);
  std::vector<int32_t> positions(kTokens), sequences(kTokens), table(kFirst / kPageTokens);
  table.insert(table.end(), {2, 0, 1});
  for (int t = 0; t < kTokens; ++t) {
    float *query = &qkv[t * 3 * kDim], *key = query + kDim;
    for (int i : {kHalf - 4, kHalf - 1, kDim - 2}) query[i] += 10, key[i] += 300;
    positions[t] = kFirst + t;
    rope_angles(positions[t], frequencies.data(), kHalf, &rope[t * kDim]);
  }
  const int64_t page_bytes = cache_layer_bytes(1, kDim, CacheType::kInt8);
  std::vector<uint8_t> memory(3 * page_bytes);
  const LayerCache cache{memory.data(), page_bytes, kDim, CacheType::kInt8};
  Floats y(kTokens * kDim);
  constexpr int kWindow = 40;
  for (int at = 0; at < kTokens; at += chunk) {
    attend(executor, {std::min(chunk, kTokens - at), 1, 1, kDim, &qkv[at * 3 * kDim],
                      &rope[at * kDim], &positions[at], &sequences[at], table.data(), 0, cache,
                      kScale, kWindow, nullptr, nullptr, 0, &y[at * kDim]});
  }

  const auto rotated = [&](int token, int head, int pair) {
    const float *x = &qkv[(token * 3 + head) * kDim + pair], *angle = &rope[token * kDim + pair];
    return std::complex<double>(x[0], x[kHalf]) * std::complex<double>(angle[0], angle[kHalf]);
  };
  double errors = 0, squares = 0;
  for (int t = kWindow - 1; t < kTokens; ++t) {  // whose windows hold only these tokens
    double total = 0, sums[kDim] = {};
    for (int seen = t + 1 - kWindow; seen <= t; ++seen) {
      double score = 0;
      for (int i = 0; i < kHalf; ++i)
        score += (rotated(t, 0, i) * conj(rotated(seen, 1, i) - rotated(t, 1, i))).real();
      const double weight = std::exp(score * kScale);
      total += weight;
      for (int i = 0; i < kDim; ++i) sums[i] += weight * qkv[(seen * 3 + 2) * kDim + i];
    }
    for (int i = 0; i < kDim; ++i) {
      errors += std::pow(y[t * kDim + i] - sums[i] / total, 2);
      squares += std::pow(sums[i] / total, 2);
    }
  }
  return std::sqrt(errors / squares);
}

// The two products of attention over a float cache: scores, then weighted values.
Floats run_float_products(Executor& executor, int seed, int chunk) {
  Random random(seed);
  const int rows = random.between(1, 13), depth = random.between(1, 70);
  const int keys = random.between(1, 30), columns = kWidestVector * random.between(1, 5);
  const Floats queries = random.reals(rows * depth), right = random.reals(keys * depth);
  const Floats values = random.reals(keys * columns);

  const int stride = keys + 3;  // dot_rows may spoil three columns
  Floats scores(rows * stride), y = random.reals(rows * columns);
  for (int at = 0; at < rows; at += chunk) {
    const int count = std::min(chunk, rows - at);
    executor.tiles.dot_rows({&queries[at * depth], depth, right.data(), depth, &scores[at * stride],
                             stride, count, keys, depth});
    executor.tiles.multiply_floats({&scores[at * stride], stride, values.data(), columns,
                                    &y[at * columns], columns, count, columns, keys});
  }
  return y;
}

// Gives `layer` the inputs of one sequence, whose state goes back and forth between two slots.
template <class Layer, class Kernel>
Floats run_recurrence(Executor& executor, Random& random, int chunk, Layer layer, Kernel kernel,
                      int inputs, int outputs, int64_t floats) {
  const int tokens = random.between(1, 9);
  const Floats x = random.reals(tokens * inputs, 2);
  Floats y(tokens * outputs), slots(2 * floats);
  for (int at = 0, step = 0; at < tokens; at += chunk, ++step) {
    const int count = std::min(chunk, tokens - at);
    States states{slots.data(), floats, {{0, count, step ? 1 - step % 2 : -1}}, {}};
    states.targets.assign(count, -1);
    states.targets.back() = step % 2;
    layer.inputs = &x[at * inputs], layer.output = &y[at * outputs];
    kernel(executor, layer, states);
  }
  return y;
}

Floats run_short_conv(Executor& executor, int seed, int chunk) {
  Random random(seed);
  const int taps = random.between(2, 4), channels = random.between(1, 300);
  const Floats weights = random.reals(taps * channels), bias = random.reals(channels);
  const ShortConv layer{nullptr, {weights.data(), taps, channels}, bias.data(), nullptr};
  return run_recurrence(executor, random, chunk, layer, short_conv, 3 * channels, channels,
                        layer.convolution.state_floats());
}

Floats run_gated_delta(Executor& executor, int seed, int chunk) {
  Random random(seed);
  GatedDelta d{};
  d.key_heads = random.between(1, 2), d.value_heads = d.key_heads * random.between(1, 2);
  d.key_dim = 16 * random.between(1, 2), d.value_dim = 16 * random.between(1, 2);
  const int taps = random.between(1, 4), channels = 2 * d.keys() + d.values();
  const Floats weights = random.reals(taps * channels), gain = random.reals(d.value_dim);
  const Floats rates{0.01f, 0.3f, 2, 90}, time_bias = random.reals(d.value_heads);
  d.convolution = {weights.data(), taps, channels};
  d.rates = rates.data(), d.time_bias = time_bias.data();
  d.gain = gain.data(), d.norm_eps = 0.01f;
  return run_recurrence(executor, random, chunk, d, gated_delta, d.input_width(), d.values(),
                        d.state_floats());
}

Floats run_activation(Executor& executor, int seed, int chunk) {
  Random random(seed);
  Floats x = random.reals(random.between(1, 50), 12);
  for (int at = 0, size = x.size(); at < size; at += chunk) {
    executor.tiles.activate(Activation(seed % 3), &x[at], std::min(chunk, size - at), &x[at]);
  }
  return x;
}

Floats run_rms_norm(Executor& executor, int seed, int) {
  Random random(seed);
  const int count = random.between(1, 200);
  const Floats x = random.reals(count, 50), gain = random.reals(count);
  Floats y(count + kWidestVector);
  executor.tiles.rms_norm(x.data(), gain.data(), 1e-5f, count, y.data());
  return y;
}

Floats run_hadamard(Executor& executor, int seed, int) {
  Random random(seed);
  const int size = kWidestVector << seed % 5;
  Floats x = random.reals(size * random.between(1, 3));
  executor.tiles.hadamard(x.data(), x.size(), size, x.data());
  return x;
}

Floats run_quantize(Executor& executor, int seed, int) {
  Random random(seed);
  std::vector<Block> blocks(random.between(1, 5));
  const float bound = seed == 0 ? 0 : std::ldexp(1.0f, random.between(-125, 100));
  Floats x = random.reals(blocks.size() * kBlockColumns, bound), y;
  if (seed % 10 == 1) x[random.between(0, kBlockColumns - 1)] = std::nanf("");
  const Product& product =
      executor.tiles.products[seed % 3 ? encoding_of<Int4>() : encoding_of<Int4i>()].packed;
  product.write_token(x.data(), x.size(), 0, 1, reinterpret_cast<std::byte*>(blocks.data()));
  for (const Block& block : blocks) {
    y.push_back(block.scale);
    if (std::isnan(block.scale)) continue;  // its codes mean nothing
    y.insert(y.end(), block.codes, block.codes + kBlockColumns);
    y.push_back(block.offset);
  }
  return y;
}

// From subnormal halves to values that saturate.
Floats run_to_halves(Executor& executor, int seed, int) {
  Random random(seed);
  Floats x(kWidestVector * random.between(1, 4));
  for (float& value : x) value = random.real(std::ldexp(1.0f, random.between(-26, 20)));
  std::vector<Half> halves(x.size());
  executor.tiles.to_halves(x.data(), x.size(), halves.data());
  std::transform(halves.begin(), halves.end(), x.begin(), [](Half h) { return to_float(h); });
  return x;
}

Floats run_softmax(Executor& executor, int seed, int) {
  Random random(seed);
  Floats x = random.reals(kWidestVector * random.between(1, 8), random.between(1, 200));
  std::fill(x.begin() + random.between(1, x.size()), x.end(), -kInfinity);
  const float maximum = executor.tiles.maximum(x.data(), x.size());
  const float total = executor.tiles.exponentiate(x.data(), x.size(), maximum, 0.7f, x.data());
  x.push_back(total);
  return x;
}

struct Case {
  const char* name;
  Floats (*run)(Executor&, int seed, int chunk);
  float tolerance;
  int seeds = kSeeds;
};

constexpr Case kCases[] = {
    {"linear", run_linear, kTolerance, 10 * kLinearKinds},
    {"fp16 attention", run_attention<CacheType::kFp16>, kTolerance},
    {"int8 attention", run_attention<CacheType::kInt8>, kRoundedWeightTolerance},
    {"short convolution", run_short_conv, kTolerance},
    {"gated delta rule", run_gated_delta, kTolerance},
    {"activation", run_activation, kTolerance},
    {"rms_norm", run_rms_norm, kTolerance},
    {"softmax", run_softmax, kTolerance},
    {"float products", run_float_products, kTolerance},
    {"hadamard", run_hadamard, 0},
    {"quantize", run_quantize, 0},
    {"to_halves", run_to_halves, 0}};

bool close(const Floats& actual, const Floats& expected, float tolerance) {
  float largest = 0;
  for (float value : expected) largest = std::max(largest, std::abs(value));
  return std::equal(actual.begin(), actual.end(), expected.begin(), expected.end(),
                    [&](float a, float b) {
                      return std::isnan(b) ? std::isnan(a) : std::abs(a - b) <= tolerance * largest;
                    });
}

bool identical(const Floats& a, const Floats& b) {
  return a.size() == b.size() && std::memcmp(a.data(), b.data(), a.size() * sizeof(float)) == 0;
}

int count_differences(const char* name, int threads) {
  constexpr int kAllTokens = 256;
  Executor portable(1, "portable"), executor(1, name), threaded(threads, name);
  int differences = 0;
  for (const Case& c : kCases) {
    for (int seed = 0; seed < c.seeds; ++seed) {
      const auto expect = [&](bool holds, const char* otherwise) {
        if (!holds) std::printf("%s: %s, seed %d: %s\n", name, c.name, seed, otherwise);
        differences += !holds;
      };
      const Floats whole = c.run(executor, seed, kAllTokens);
      expect(close(whole, c.run(portable, seed, kAllTokens), c.tolerance), "differs from portable");
      constexpr int kChunks[] = {1, 3,  1, 2, kAllTokens,
                                 1, 13, 1, 5};  // out of step with the encodings
      const int chunk = kChunks[seed % std::size(kChunks)];
      expect(identical(whole, c.run(threaded, seed, chunk)), "depends on batch or threads");
    }
  }
  const double error = error_under_key_bias(executor, kAllTokens);
  if (!(error < 0.02) || error != error_under_key_bias(threaded, 7)) {
    std::printf("%s: an int8 cache under key biases is off by %g, or depends on batch or threads\n",
                name, error);
    ++differences;
  }
  return differences;
}

}  // namespace
}  // namespace nibble

int main(int argc, char** argv) {
  const int threads = argc > 1 ? std::stoi(argv[1]) : 2;
  std::printf("chosen: %s\n", nibble::find_tiles("").name);
  int failed = 0;
  const auto sets =
      argc > 2 ? std::vector{&nibble::find_tiles(argv[2])} : nibble::supported_tiles();
  for (const nibble::Tiles* tiles : sets) {
    const int differences = nibble::count_differences(tiles->name, threads);
    std::printf("compared %s: %d differences\n", tiles->name, differences);
    failed |= differences > 0;
  }
  return failed;
}
