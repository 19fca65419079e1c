// Holds every set of tiles that this CPU runs to the portable one, on seeded random shapes, and
// checks that no output depends on those computed beside it. It needs only the kernels, so it runs
// in seconds under an emulator. Its argument is the count of threads. Exits with 1 on a difference.
#include <algorithm>
#include <cmath>
#include <cstdio>
#include <limits>
#include <random>
#include <string>

#include "kernels/attention.h"
#include "kernels/linear.h"

namespace nibble {
namespace {

using Floats = std::vector<float>;

constexpr float kInfinity = std::numeric_limits<float>::infinity();
constexpr int kSeeds = 60;

// Sets differ only in fusing multiply-adds and in the order of sums. Relative to the largest value.
constexpr float kTolerance = 2e-5f;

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

void append_float(std::vector<uint8_t>& bytes, float x, FloatCodec<float>) { append(bytes, x); }
void append_float(std::vector<uint8_t>& bytes, float x, FloatCodec<Half>) {
  append(bytes, to_half(x));
}
void append_float(std::vector<uint8_t>& bytes, float x, FloatCodec<BFloat16>) {
  append<uint16_t>(bytes, bit_cast<uint32_t>(x) >> 16);
}

// `extreme` gives the codes of largest magnitude, which would overflow a sum that is too narrow.
std::vector<uint8_t> random_weights(Random& random, const Matrix& m, bool extreme) {
  std::vector<uint8_t> bytes;
  while (static_cast<int64_t>(bytes.size()) < m.panels * m.panel_bytes) {
    with_codec(m.encoding, [&](auto codec) {
      if constexpr (codec.kQuantized) {
        for (float scale : random.reals(kPanelRows, 0.02f)) append(bytes, to_half(scale));
        const int extreme_byte = codec.kOffset ? 0xff : 0x80;
        for (int i = 0; i < m.group_size / kBlockColumns * codec.kBlockBytes; ++i) {
          bytes.push_back(extreme ? extreme_byte : random.between(0, 255));
        }
      } else {
        append_float(bytes, random.real(1), codec);
      }
    });
  }
  return bytes;
}

// Each case draws its problem from `seed`, and gives the kernel at most `chunk` tokens at a time.
Floats run_linear(Executor& executor, int seed, int chunk) {
  Random random(seed);
  const auto encoding = Encoding{seed % kEncodings};
  const bool extreme = seed < kEncodings, swiglu = random.between(0, 1);
  // Past 12 tokens, int4 is unpacked ahead, and past kLongestRun it takes several runs.
  const int tokens =
      seed == 2 * kEncodings ? kLongestRun + 3 : 1 + (seed / kEncodings * 7 + 14) % 20;
  const int group_size = kBlockColumns << random.between(0, 2);
  const int inputs = random.between(1, 300), outputs = random.between(1, 170);
  const int columns = round_up(inputs, group_size);
  const int panels = ceil_div(outputs, swiglu ? kPanelRows / 2 : kPanelRows);

  Matrix matrix{nullptr,    encoding, columns,
                group_size, panels,   panel_bytes(encoding, columns, group_size)};
  const std::vector<uint8_t> weights = random_weights(random, matrix, extreme);
  matrix.data = weights.data();
  const Floats x = extreme ? Floats(tokens * inputs, -1) : random.reals(tokens * inputs);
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

Floats run_attention(Executor& executor, int seed, int chunk) {
  Random random(seed);
  const int kv_heads = random.between(1, 2), heads = kv_heads * random.between(1, 7);
  const int head_dim = 2 * random.between(1, 40), tokens = random.between(1, 9);
  const int past = random.between(0, seed % 6 == 0 ? 600 : 40);
  const int pages = ceil_div(past + tokens, kPageTokens), width = (heads + 2 * kv_heads) * head_dim;

  const CacheType type = seed % 7 < 2 ? CacheType::kInt8 : CacheType::kFp16;
  const int64_t page_bytes = cache_layer_bytes(kv_heads, head_dim, type);
  std::vector<Half> memory(pages * page_bytes / sizeof(Half));
  for (Half& value : memory) value = to_half(random.real(1));
  const LayerCache cache{reinterpret_cast<uint8_t*>(memory.data()), page_bytes, head_dim, type};
  for (int i = 0; type == CacheType::kInt8 && i < pages * kv_heads; ++i) {
    const int page = i / kv_heads, head = i % kv_heads;
    for (uint8_t* codes : {cache.keys(page, head), cache.values(page, head)}) {
      std::generate_n(cache.scales(codes), kPageTokens, [&] { return random.real(0.01f); });
    }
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

Floats run_rms_norm(Executor& executor, int seed, int) {
  Random random(seed);
  const int count = random.between(1, 200);
  const Floats x = random.reals(count, 50), gain = random.reals(count);
  Floats y(count + kWidestVector);
  executor.tiles.rms_norm(x.data(), gain.data(), 1e-5f, count, y.data());
  return y;
}

Floats run_quantize(Executor& executor, int seed, int) {
  Random random(seed);
  std::vector<Block> blocks(random.between(1, 5));
  const float bound = seed == 0 ? 0 : std::ldexp(1.0f, random.between(-125, 100));
  Floats x = random.reals(blocks.size() * kBlockColumns, bound), y;
  if (seed % 10 == 1) x[random.between(0, kBlockColumns - 1)] = std::nanf("");
  executor.tiles.quantize(x.data(), blocks.size(), blocks.data(), 1);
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
};

constexpr Case kCases[] = {{"linear", run_linear, kTolerance},
                           {"attention", run_attention, kTolerance},
                           {"rms_norm", run_rms_norm, kTolerance},
                           {"softmax", run_softmax, kTolerance},
                           {"float products", run_float_products, kTolerance},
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
    for (int seed = 0; seed < kSeeds; ++seed) {
      const auto expect = [&](bool holds, const char* otherwise) {
        if (!holds) std::printf("%s: %s, seed %d: %s\n", name, c.name, seed, otherwise);
        differences += !holds;
      };
      const Floats whole = c.run(executor, seed, kAllTokens);
      expect(close(whole, c.run(portable, seed, kAllTokens), c.tolerance), "differs from portable");
      const int chunk = seed % 4 == 2 ? kAllTokens : 1 + seed % 3;
      expect(identical(whole, c.run(threaded, seed, chunk)), "depends on batch or threads");
    }
  }
  return differences;
}

}  // namespace
}  // namespace nibble

int main(int argc, char** argv) {
  const int threads = argc > 1 ? std::stoi(argv[1]) : 2;
  std::printf("chosen: %s\n", nibble::find_tiles("").name);
  int failed = 0;
  for (const nibble::Tiles* tiles : nibble::supported_tiles()) {
    const int differences = nibble::count_differences(tiles->name, threads);
    std::printf("compared %s: %d differences\n", tiles->name, differences);
    failed |= differences > 0;
  }
  return failed;
}
