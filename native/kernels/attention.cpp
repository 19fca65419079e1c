#include "kernels/attention.h"

#include <algorithm>
#include <cmath>
#include <limits>

#include "kernels/cache_writer.h"

namespace nibble {
namespace {

// Softmax is taken over fixed spans of positions, which are then merged in order. So the result is
// the same whether one thread walks a query's spans or several share them.
constexpr int kSpanPages = 8, kSpanTokens = kSpanPages * kPageTokens;

// Each page of an int8 cache has two vectors in the basis of its reference key.
constexpr int kSpanBasis = 2 * kSpanPages;

// About this many queries read each key and value together.
constexpr int kTileQueries = 24;

constexpr float kMasked = -std::numeric_limits<float>::infinity();

// The queries of neighbouring tokens of one sequence that share a key-value head.
struct QueryTile {
  int kv_head, first_token, tokens;
  int begin, end;  // the positions that any of them sees

  // Spans before the window are left out, and the rest are numbered from 0.
  int spans() const { return ceil_div(end, kSpanTokens) - begin / kSpanTokens; }
  int span_start(int span) const { return (begin / kSpanTokens + span) * kSpanTokens; }
};

// An unnormalized softmax-weighted sum of values for each query of a tile.
struct Partial {
  float* sums;    // [queries, head_stride]
  float* maxima;  // [queries]: the score that the weights are relative to
  float* totals;  // [queries]: the sum of the weights
};

class AttentionKernel {
 public:
  AttentionKernel(Executor& executor, const Attention& attention)
      : executor_(executor),
        tiles_(executor.tiles),
        a_(attention),
        int8_(a_.cache.type == CacheType::kInt8),
        group_(a_.heads / a_.kv_heads),
        stride_(head_stride(a_.head_dim)),
        tile_tokens_(std::min(a_.tokens, std::max(1, kTileQueries / group_))),
        tile_queries_(tile_tokens_ * group_),
        partial_size_(round_up(tile_queries_ * (stride_ + 2), kWidestVector)),
        queries_(executor.inputs.take<float>(int64_t{a_.tokens} * a_.heads * stride_)),
        working_size_(tile_queries_ * kSpanTokens + 2 * partial_size_ +
                      kSpanBasis * (stride_ + tile_queries_)),
        working_(executor.working.take<float>(executor.pool.size() * working_size_)) {}

  void run() {
    write_tokens(executor_, a_, queries_);
    const std::vector<QueryTile> tiles = query_tiles();
    const bool few = static_cast<int>(tiles.size()) < 4 * executor_.pool.size();
    if (few && tiles.front().spans() > 1) {
      attend_by_span(tiles);
    } else {
      attend_by_tile(tiles);
    }
  }

 private:
  float* queries(int kv_head, int token) const {
    return queries_ + (int64_t{kv_head} * a_.tokens + token) * group_ * stride_;
  }
  int first_seen(int token) const {
    return a_.window ? std::max(0, a_.positions[token] + 1 - a_.window) : 0;
  }
  Partial partial_at(float* memory) const {
    return {memory, memory + tile_queries_ * stride_, memory + tile_queries_ * (stride_ + 1)};
  }
  float* scores_of(int thread) const { return working_ + thread * working_size_; }
  Partial partial_of(int thread, int which) const {
    return partial_at(scores_of(thread) + tile_queries_ * kSpanTokens + which * partial_size_);
  }

  std::vector<QueryTile> query_tiles() const {
    std::vector<QueryTile> tiles;
    for (int kv_head = 0; kv_head < a_.kv_heads; ++kv_head) {
      for (int token = 0; token < a_.tokens; ++token) {
        const bool joins = token > 0 && a_.sequences[token] == a_.sequences[token - 1] &&
                           tiles.back().tokens < tile_tokens_;
        if (!joins) tiles.push_back({kv_head, token, 0, first_seen(token), 0});
        QueryTile& tile = tiles.back();
        tile.tokens += 1;
        tile.begin = std::min(tile.begin, first_seen(token));
        tile.end = std::max(tile.end, a_.positions[token] + 1);
      }
    }
    return tiles;
  }

  // sums += left * a page's keys or values, while those that are read `next` are fetched.
  void multiply(const float* left, int left_stride, const uint8_t* right, const uint8_t* next,
                float* sums, int sums_stride, int rows, int columns, int depth) const {
    if (int8_) {
      tiles_.multiply_bytes({left, left_stride, reinterpret_cast<const int8_t*>(right), columns,
                             sums, sums_stride, rows, columns, depth, next - right});
    } else {
      tiles_.multiply_halves({left, left_stride, reinterpret_cast<const Half*>(right), columns,
                              sums, sums_stride, rows, columns, depth, next - right});
    }
  }

  // Each position of an int8 page has a scale, which goes into its column of the scores.
  static void apply_scales(const BFloat16* stored, float* scores, int rows, int width) {
    float scales[kPageTokens];
    for (int i = 0; i < kPageTokens; ++i) scales[i] = to_float(stored[i]);
    for (; rows > 0; --rows, scores += width) {
      for (int i = 0; i < kPageTokens; ++i) scores[i] *= scales[i];
    }
  }

  // Turns the products with a span's int8 codes into products with its keys. See Int8Extras.
  void restore_scores(const QueryTile& tile, const int32_t* pages, int width, int thread) const {
    const int count = width / kPageTokens, rows = tile.tokens * group_;
    float* basis = scores_of(thread) + tile_queries_ * kSpanTokens + 2 * partial_size_;
    float* dots = basis + kSpanBasis * stride_;  // [rows, kSpanBasis]
    for (int i = 0; i < count; ++i) {
      a_.cache.extras(pages[i], tile.kv_head).read_basis(stride_, basis + 2 * i * stride_);
    }
    tiles_.dot_rows({queries(tile.kv_head, tile.first_token), stride_, basis, stride_, dots,
                     kSpanBasis, rows, 2 * count, stride_});
    for (int i = 0; i < count; ++i) {
      const Int8Extras& extras = a_.cache.extras(pages[i], tile.kv_head);
      float* scores = scores_of(thread) + i * kPageTokens;
      apply_scales(extras.key_scales, scores, rows, width);
      tiles_.multiply_halves({dots + 2 * i, kSpanBasis, extras.coefficients[0], kPageTokens, scores,
                              width, rows, kPageTokens, 2});
    }
  }

  // Turns a span's scores into weights.
  void softmax(const QueryTile& tile, int first, int count, float* scores,
               const Partial& out) const {
    const int width = round_up(count, kPageTokens);
    for (int row = 0; row < tile.tokens * group_; ++row, scores += width) {
      const int token = tile.first_token + row / group_;
      const int begin = std::clamp(first_seen(token) - first, 0, count);
      const int end = std::clamp(a_.positions[token] + 1 - first, 0, count);
      std::fill_n(scores, begin, kMasked);
      std::fill(scores + end, scores + width, kMasked);
      out.maxima[row] = tiles_.maximum(scores, width);
      const float shift = begin < end ? out.maxima[row] : 0.0f;
      out.totals[row] = tiles_.exponentiate(scores, width, shift, a_.scale, scores);
    }
  }

  void attend_span(const QueryTile& tile, int span, int thread, const Partial& out) const {
    float* scores = scores_of(thread);
    const int first = tile.span_start(span), count = std::min(kSpanTokens, tile.end - first);
    const int width = round_up(count, kPageTokens), rows = tile.tokens * group_;
    const int32_t* pages = a_.pages(tile.first_token) + first / kPageTokens;
    const auto keys = [&](int at) { return a_.cache.keys(pages[at / kPageTokens], tile.kv_head); };
    const auto values = [&](int at) {
      return a_.cache.values(pages[at / kPageTokens], tile.kv_head);
    };
    const auto extras = [&](int at) {
      return &a_.cache.extras(pages[at / kPageTokens], tile.kv_head);
    };

    std::fill_n(scores, rows * width, 0.0f);
    for (int at = 0, after = kPageTokens; at < count; at = after, after += kPageTokens) {
      uint8_t* next = after < count ? keys(after) : values(0);
      for (int byte = 0; int8_ && byte < Int8Extras::bytes(stride_); byte += 64) {
        __builtin_prefetch(reinterpret_cast<const char*>(extras(at)) + byte);
      }
      multiply(queries(tile.kv_head, tile.first_token), stride_, keys(at), next, scores + at, width,
               rows, kPageTokens, stride_);
    }
    if (int8_) restore_scores(tile, pages, width, thread);
    softmax(tile, first, count, scores, out);
    std::fill_n(out.sums, rows * stride_, 0.0f);
    for (int at = 0, after = kPageTokens; at < count; at = after, after += kPageTokens) {
      // After the last values come the next span's keys, if there is one.
      uint8_t* next = after < count ? values(after) : keys(first + after < tile.end ? after : at);
      if (int8_) apply_scales(extras(at)->value_scales, scores + at, rows, width);
      multiply(scores + at, width, values(at), next, out.sums, stride_, rows, stride_,
               std::min(kPageTokens, count - at));
    }
  }

  void merge(const QueryTile& tile, const Partial& next, const Partial& into) const {
    for (int row = 0; row < tile.tokens * group_; ++row) {
      if (next.totals[row] == 0) continue;  // this query sees nothing of the span
      const float maximum = std::max(into.maxima[row], next.maxima[row]);
      const float kept = std::exp((into.maxima[row] - maximum) * a_.scale);
      const float added = std::exp((next.maxima[row] - maximum) * a_.scale);
      into.maxima[row] = maximum;
      into.totals[row] = into.totals[row] * kept + next.totals[row] * added;
      float* __restrict sums = into.sums + row * stride_;
      const float* more = next.sums + row * stride_;
      for (int i = 0; i < stride_; ++i) sums[i] = sums[i] * kept + more[i] * added;
    }
  }

  void write_output(const QueryTile& tile, const Partial& merged) const {
    for (int row = 0; row < tile.tokens * group_; ++row) {
      const int64_t token = tile.first_token + row / group_;
      const int head = tile.kv_head * group_ + row % group_;
      float* __restrict out = a_.output + (token * a_.heads + head) * a_.head_dim;
      const float* sums = merged.sums + row * stride_;
      const float inverse = 1 / merged.totals[row];
      for (int i = 0; i < a_.head_dim; ++i) out[i] = sums[i] * inverse;
    }
  }

  void attend_by_tile(const std::vector<QueryTile>& tiles) const {
    executor_.pool.run(tiles.size(), [&](int task, int thread) {
      const QueryTile& tile = tiles[task];
      const Partial merged = partial_of(thread, 0), next = partial_of(thread, 1);
      attend_span(tile, 0, thread, merged);
      for (int span = 1; span < tile.spans(); ++span) {
        attend_span(tile, span, thread, next);
        merge(tile, next, merged);
      }
      write_output(tile, merged);
    });
  }

  // Decoding one long sequence has too few tiles to keep the threads busy.
  void attend_by_span(const std::vector<QueryTile>& tiles) const {
    int spans = 0;
    for (const QueryTile& tile : tiles) spans = std::max(spans, tile.spans());
    float* memory = executor_.partials.take<float>(tiles.size() * spans * partial_size_);
    const auto partial = [&](size_t tile, int span) {
      return partial_at(memory + (tile * spans + span) * partial_size_);
    };

    executor_.pool.run(tiles.size() * spans, [&](int task, int thread) {
      const int tile = task / spans, span = task % spans;
      if (span >= tiles[tile].spans()) return;
      attend_span(tiles[tile], span, thread, partial(tile, span));
    });
    for (size_t tile = 0; tile < tiles.size(); ++tile) {
      for (int span = 1; span < tiles[tile].spans(); ++span) {
        merge(tiles[tile], partial(tile, span), partial(tile, 0));
      }
      write_output(tiles[tile], partial(tile, 0));
    }
  }

  Executor& executor_;
  const Tiles& tiles_;
  const Attention& a_;
  const bool int8_;
  const int group_;  // query heads to a key-value head
  const int stride_;
  const int tile_tokens_;
  const int tile_queries_;
  const int64_t partial_size_;
  float* const queries_;  // [kv_heads, tokens, group, stride]
  const int64_t working_size_;
  float* const working_;  // for each thread, a span's scores, two partials, a basis and its dots
};

}  // namespace

void attend(Executor& executor, const Attention& attention) {
  AttentionKernel(executor, attention).run();
}

void rope_angles(int position, const float* frequencies, int count, float* out) {
  for (int i = 0; i < count; ++i) {
    const float angle = position * frequencies[i];
    out[i] = std::cos(angle);
    out[count + i] = std::sin(angle);
  }
}

}  // namespace nibble
