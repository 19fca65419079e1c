// Measures the two ceilings on inference: bytes read a second, which bounds decode, and int8
// multiply-adds a second, which bounds prefill. Build it for the host: see limits.py.
//
//     limits THREADS BUFFER_BYTES

#include <sys/mman.h>

#include <algorithm>
#include <chrono>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <thread>
#include <vector>

#if defined(__AVX2__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#else
#error "The int8 peak is measured with AVX2, AVX-512 or NEON."
#endif

namespace {

// Each branch has the CPU's widest int8 product, and the multiply-adds in one call of it.
#if defined(__AVX512VNNI__)
#define VECTOR_REGISTER "+v"
using Vector = __m512i;
constexpr char kInstructions[] = "AVX-512 VNNI";
constexpr int kProducts = 64;
Vector multiply_add(Vector sum, Vector a, Vector b) { return _mm512_dpbusd_epi32(sum, a, b); }
#elif defined(__AVXVNNI__)
#define VECTOR_REGISTER "+x"
using Vector = __m256i;
constexpr char kInstructions[] = "AVX-VNNI";
constexpr int kProducts = 32;
Vector multiply_add(Vector sum, Vector a, Vector b) { return _mm256_dpbusd_avx_epi32(sum, a, b); }
#elif defined(__AVX2__)
#define VECTOR_REGISTER "+x"
using Vector = __m256i;
constexpr char kInstructions[] = "AVX2";
constexpr int kProducts = 32;
// A group of 4-bit products fits in 16 bits, so widening is no part of the peak.
Vector multiply_add(Vector sum, Vector a, Vector b) {
  return _mm256_add_epi16(sum, _mm256_maddubs_epi16(a, b));
}
#elif defined(__ARM_FEATURE_MATMUL_INT8)
#define VECTOR_REGISTER "+w"
using Vector = int8x16_t;
constexpr char kInstructions[] = "NEON i8mm";
constexpr int kProducts = 32;
Vector multiply_add(Vector sum, Vector a, Vector b) {
  return vreinterpretq_s8_s32(vmmlaq_s32(vreinterpretq_s32_s8(sum), a, b));
}
#elif defined(__ARM_FEATURE_DOTPROD)
#define VECTOR_REGISTER "+w"
using Vector = int8x16_t;
constexpr char kInstructions[] = "NEON dot product";
constexpr int kProducts = 16;
Vector multiply_add(Vector sum, Vector a, Vector b) {
  return vreinterpretq_s8_s32(vdotq_s32(vreinterpretq_s32_s8(sum), a, b));
}
#else
#define VECTOR_REGISTER "+w"
using Vector = int8x16_t;
constexpr char kInstructions[] = "NEON";
constexpr int kProducts = 8;
Vector multiply_add(Vector sum, Vector a, Vector b) {
  return vreinterpretq_s8_s16(vmlal_high_s8(vreinterpretq_s16_s8(sum), a, b));
}
#endif

constexpr int kTrials = 5;
constexpr int kChains = 12;  // independent sums: hides the latency, and fits in 16 registers
constexpr int64_t kRounds = 20'000'000;
constexpr size_t kBytesPerTrial = size_t{2} << 30;
constexpr size_t kHugePage = size_t{2} << 20;

// The compiler must produce the value here, and may assume nothing about it afterwards.
void keep(Vector& value) { asm volatile("" : VECTOR_REGISTER(value)); }

// Seconds for `work(thread)` to end on every thread, in the best trial: noise only slows it.
template <typename Work>
double best_seconds(int threads, Work work) {
  std::vector<double> seconds;
  for (int trial = 0; trial < kTrials; ++trial) {
    const auto start = std::chrono::steady_clock::now();
    std::vector<std::thread> pool;
    for (int thread = 0; thread < threads; ++thread) pool.emplace_back(work, thread);
    for (std::thread& thread : pool) thread.join();
    const std::chrono::duration<double> elapsed = std::chrono::steady_clock::now() - start;
    seconds.push_back(elapsed.count());
  }
  return *std::min_element(seconds.begin(), seconds.end());
}

double int8_macs_per_second(int threads) {
  const double seconds = best_seconds(threads, [](int) {
    Vector a{}, b{}, sums[kChains]{};
    keep(b);
    for (int64_t round = 0; round < kRounds; ++round) {
#pragma GCC unroll 12
      for (int chain = 0; chain < kChains; ++chain) {
        keep(a);
        Vector sum = multiply_add(sums[chain], a, b);
        keep(sum);
        sums[chain] = sum;
      }
    }
  });
  return 1.0 * threads * kRounds * kChains * kProducts / seconds;
}

// Reads `count` vectors as `streams` interleaved runs.
void read(const Vector* data, size_t count, size_t streams) {
  constexpr size_t kBurst = 256 / sizeof(Vector);
  const size_t run = count / streams;
  for (size_t offset = 0; offset < run; offset += kBurst) {
    for (size_t stream = 0; stream < streams; ++stream) {
      for (size_t index = 0; index < kBurst; ++index) {
        Vector value = data[stream * run + offset + index];
        keep(value);
      }
    }
  }
}

// Each thread reads its share of the buffer again and again, as decode reads the weights.
double bytes_per_second(int threads, size_t buffer_bytes) {
  const size_t share = (buffer_bytes / threads / 4096 + 1) * 4096;
  const size_t bytes = share * threads;
  const size_t allocated = (bytes / kHugePage + 1) * kHugePage;
  auto* buffer = static_cast<Vector*>(std::aligned_alloc(kHugePage, allocated));
  if (buffer == nullptr) {
    std::perror("allocating the buffer");
    std::exit(1);
  }
#ifdef MADV_HUGEPAGE
  madvise(buffer, allocated, MADV_HUGEPAGE);
#endif
  std::memset(buffer, 1, bytes);
  const size_t passes = kBytesPerTrial / bytes + 1;
  const size_t count = share / sizeof(Vector);
  double best = 0;
  for (size_t streams : {1, 2, 4, 8}) {  // prefetchers differ in how many they like
    const double seconds = best_seconds(threads, [&](int thread) {
      for (size_t pass = 0; pass < passes; ++pass) read(buffer + thread * count, count, streams);
    });
    best = std::max(best, passes * bytes / seconds);
  }
  std::free(buffer);
  return best;
}

}  // namespace

int main(int argc, char** argv) {
  if (argc != 3 || std::atoi(argv[1]) < 1 || std::atoll(argv[2]) < 1) {
    std::fprintf(stderr, "usage: %s THREADS BUFFER_BYTES\n", argv[0]);
    return 2;
  }
  const int threads = std::atoi(argv[1]);
  std::printf(R"({"instructions": "%s", "int8_macs_per_second": %.0f, "bytes_per_second": %.0f})",
              kInstructions, int8_macs_per_second(threads),
              bytes_per_second(threads, std::atoll(argv[2])));
  return 0;
}
