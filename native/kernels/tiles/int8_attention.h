// Attention over a span of an int8 cache, with both of its products in integers. A page's keys and
// values lie as int8 weights do, so the linears' dot products serve here too. Queries come rounded
// to int8, and so are a query's weights, with a scale for every 64 positions.
#pragma once

#include "kernels/span.h"
#include "kernels/tiles/inputs.h"
#include "kernels/tiles/row_dots.h"
#include "kernels/tiles/rows.h"

namespace nibble {

template <class Isa>
class Int8Attention {
 public:
  explicit Int8Attention(const Span& span)
      : s_(span),
        pages_(ceil_div(s_.count, kPageTokens)),
        blocks_(ceil_div(s_.stride, kBlockColumns)),
        query_stride_(query_stride(s_.stride, CacheType::kInt8)),
        basis_(s_.working),
        projections_(basis_ + kBasis * s_.stride),
        steps_(projections_ + kBasis * s_.rows),
        weights_(reinterpret_cast<uint8_t*>(steps_ + round_up(s_.rows * kGroups, kWidestVector))) {}

  // All scores come before any value is read, so that keys and values take turns in the L1 cache.
  void run() {
    read_extras();
    dot_rows<Isa>({s_.queries, query_stride_, basis_, s_.stride, projections_, kBasis, s_.rows,
                   2 * pages_, s_.stride});
    for (int row = 0; row < s_.rows; row += Isa::kTileTokens) {
      with_constant<Isa::kTileTokens>(s_.rows - row, [&](auto rows) {
        alignas(64) float scores[rows][kSpanTokens];
        score<rows>(row, scores);
        for (int r = 0; r < rows; ++r) weigh(row + r, scores[r]);
      });
    }
    for (int row = 0; row < s_.rows; row += Isa::kTileTokens) {
      with_constant<Isa::kTileTokens>(s_.rows - row, [&](auto rows) { add_values<rows>(row); });
    }
  }

 private:
  using Floats = typename Isa::Floats;
  using Ints = typename Isa::Ints;
  static constexpr int kBasis = 2 * kSpanPages;  // vectors: two for each page's reference key
  static constexpr int kGroups = kSpanPages / kGroupPages;
  static constexpr int kFetched = kWidestVector * kPageTokens;  // bytes of a page at a time
  static_assert(kBasis <= kPageTokens &&
                    kBasis + kGroups + kWidestVector + kSpanTokens / 4 <= kSpanTokens,
                "Span::working_floats has too little room");

  int keys_bytes() const { return s_.stride * kPageTokens; }
  const Int8Extras& extras(int page) const {
    return *reinterpret_cast<const Int8Extras*>(s_.pages[page] + 2 * keys_bytes());
  }
  const Block* query(int row) const {
    return reinterpret_cast<const Block*>(s_.queries + row * query_stride_ +
                                          blocks_ * kBlockColumns);
  }

  // The first rows to read a page ask for its values, and for the next page's keys.
  NIBBLE_INLINE void fetch_after_keys(int page) const {
    for (int byte = 0; byte < keys_bytes(); byte += kFetched) {
      prefetch<kFetched>(s_.pages[page] + keys_bytes() + byte);
      if (page + 1 < pages_) prefetch<kFetched>(s_.pages[page + 1] + byte);
    }
  }

  // As they read a group's values, they ask for as much of the next span's keys, and its extras.
  template <int Channels>
  NIBBLE_INLINE void fetch_next_span(int page, int channel) const {
    const uint8_t* const* next = s_.pages + kSpanPages + page;
    for (int i = 0; i < kGroupPages && next[i]; ++i) {
      prefetch<Channels * kPageTokens>(next[i] + channel * kPageTokens);
      if (channel == 0) prefetch<kFetched>(next[i] + 2 * keys_bytes());
    }
  }

  void read_extras() {
    for (int page = 0; page < pages_; ++page) {
      const Int8Extras& stored = extras(page);
      read_basis(stored, s_.stride, basis_ + 2 * page * s_.stride);
      for (int i = 0; i < kPageTokens; i += Isa::kLanes) {
        const int at = page * kPageTokens + i;
        store(key_scales_ + at, load_floats<Isa>(stored.key_scales + i));
        store(value_scales_ + at, load_floats<Isa>(stored.value_scales + i));
        store(coefficients_[0] + at,
              load_floats<Isa>(stored.coefficients[0] + i) + Int8Extras::kRealOrigin);
        store(coefficients_[1] + at, load_floats<Isa>(stored.coefficients[1] + i));
      }
    }
    // The rest of the last page holds whatever was there before.
    for (int at = s_.count; at < round_up(s_.count, kGroupTokens); ++at) value_scales_[at] = 0;
  }

  // See Int8Extras for what makes a key. A last half block reads on into the values, times zeros.
  template <int Rows>
  NIBBLE_TILE void score(int row, float (*__restrict scores)[kSpanTokens]) const {
    constexpr int kWidth = tile_width<Isa>(Rows);
    int32_t offsets[Rows] = {};
    for (int r = 0; r < Rows; ++r) {
      for (int block = 0; block < blocks_; ++block) offsets[r] += query(row + r)[block].offset;
    }
    for (int at = 0; at < pages_ * kPageTokens; at += kWidth * Isa::kLanes) {
      const int page = at / kPageTokens, slot = at % kPageTokens;
      if (row == 0 && slot == 0) fetch_after_keys(page);
      Ints dots[Rows][kWidth];
      start_dots<Isa, ByteCodes>([&](int r) { return offsets[r]; }, dots);
      for (int block = 0; block < blocks_; ++block) {
        const int first = block * Int8::kBlockBytes;
        Isa::add_dots(ByteCodes{}, s_.pages[page] + first + 4 * slot, query(row)[block].codes,
                      query_stride_ * sizeof(float), dots);
      }
      NIBBLE_UNROLL
      for (int r = 0; r < Rows; ++r) {
        const float* projection = projections_ + (row + r) * kBasis + 2 * page;
        const float scale = query(row + r)->scale;
        NIBBLE_UNROLL
        for (int v = 0; v < kWidth; ++v) {
          const int i = at + v * Isa::kLanes;
          const Floats shared =
              Isa::fma(load<Floats>(coefficients_[0] + i), splat<Floats>(projection[0]),
                       load<Floats>(coefficients_[1] + i) * projection[1]);
          store(scores[r] + i, Isa::fma(__builtin_convertvector(dots[r][v], Floats),
                                        load<Floats>(key_scales_ + i) * scale, shared));
        }
      }
    }
  }

  // Turns a query's scores into its rounded weights, with the values' scales folded in.
  NIBBLE_TILE void weigh(int row, float* __restrict scores) const {
    const int groups = ceil_div(pages_, kGroupPages), width = groups * kGroupTokens;
    const float shift = mask_scores<Isa>(scores, width, s_.seen[row], s_.out.maxima[row]);
    const float scale = s_.scale * kLog2E;
    Floats totals{};
    // Weights compare as integers, which carries a NaN through.
    typename Isa::Words peaks[kGroups] = {};
    for (int group = 0; group < groups; ++group) {
      typename Isa::Words peak{};
      NIBBLE_UNROLL
      for (int v = 0; v < kGroupTokens / Isa::kLanes; ++v) {
        const int i = group * kGroupTokens + v * Isa::kLanes;
        const Floats weights = rough_exp2<Isa>((load<Floats>(scores + i) - shift) * scale);
        const auto scaled = (typename Isa::Words)(weights * load<Floats>(value_scales_ + i));
        totals += weights;
        peak = peak > scaled ? peak : scaled;
        store(scores + i, scaled);
      }
      peaks[group] = peak;
    }
    s_.out.totals[row] = reduce<Isa::kLanes>(totals, [](auto a, auto b) { return a + b; });

    const auto largest = reduce_four(peaks, [](auto a, auto b) { return a > b ? a : b; });
    const auto factors = largest > kLeastRounded ? 127 / largest : 0;
    store(steps_ + row * kGroups, largest * (1.0f / 127));
    auto* __restrict codes = reinterpret_cast<int8_t*>(weights_ + row * kSpanTokens);
    for (int page = 0, pages = pages_; page < pages; ++page) {
      Isa::round_block(scores + page * kPageTokens, factors[page / kGroupPages],
                       codes + page * kPageTokens);
    }
  }

  // A tile that is wider than what is left of a head reads on into the extras, and drops that part.
  template <int Rows>
  NIBBLE_TILE void add_values(int row) const {
    constexpr int kWidth = tile_width<Isa>(Rows), kChannels = kWidth * Isa::kLanes;
    const ByteCodes values{4 * s_.stride};
    for (int channel = 0; channel < s_.stride; channel += kChannels) {
      Floats sums[Rows][kWidth] = {};
      for (int page = 0, group = 0; page < pages_; ++group) {
        if (row == 0) fetch_next_span<kChannels>(page, channel);
        Ints dots[Rows][kWidth] = {};
        do {
          Isa::add_dots(values, s_.pages[page] + keys_bytes() + 4 * channel,
                        weights_ + row * kSpanTokens + page * kPageTokens, kSpanTokens, dots);
        } while (++page % kGroupPages != 0 && page < pages_);
        NIBBLE_UNROLL
        for (int i = 0; i < Rows * kWidth; ++i) {
          const int r = i / kWidth, v = i % kWidth;
          const auto step = splat<Floats>(steps_[(row + r) * kGroups + group]);
          sums[r][v] = Isa::fma(__builtin_convertvector(dots[r][v], Floats), step, sums[r][v]);
        }
      }
      NIBBLE_UNROLL
      for (int i = 0; i < Rows * kWidth; ++i) {
        const int r = i / kWidth, v = i % kWidth;
        if (v * Isa::kLanes >= kWidestVector && channel + v * Isa::kLanes >= s_.stride) continue;
        store(s_.out.sums + (row + r) * s_.stride + channel + v * Isa::kLanes, sums[r][v]);
      }
    }
  }

  const Span& s_;
  const int pages_, blocks_;
  const ptrdiff_t query_stride_;
  float* const basis_;        // [kBasis, stride]
  float* const projections_;  // [rows, kBasis]: each query on each vector of the basis
  float* const steps_;        // [rows, kGroups]: what one level of the weights is worth
  uint8_t* const weights_;    // [rows, kSpanTokens]
  alignas(64) float key_scales_[kSpanTokens], value_scales_[kSpanTokens],
      coefficients_[2][kSpanTokens];
};

template <class Isa>
void attend_int8(const Span& span) {
  Int8Attention<Isa>(span).run();
}

}  // namespace nibble
