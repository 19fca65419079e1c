#include "kernels/sample.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <functional>
#include <limits>

namespace nibble {
namespace {

constexpr float kInfinity = std::numeric_limits<float>::infinity();
constexpr float kLowest = std::numeric_limits<float>::lowest();

struct Candidate {
  int token;
  float logit;
  float weight;  // its probability over the best token's
};

// The logits seen as rows of 1,024, with each column's maximum. One vectorized pass finds those,
// and after it only the few columns that can hold a candidate are read again.
class Columns {
 public:
  static constexpr int kCount = 1024;

  Columns(const float* logits, int count) : logits_(logits), count_(count) {
    maxima_.fill(-kInfinity);
    int broken = 0;
    for (int first = 0; first < count; first += kCount) {
      const float* __restrict row = logits + first;
      const int width = std::min(kCount, count - first);
      for (int i = 0; i < width; ++i) {
        maxima_[i] = row[i] > maxima_[i] ? row[i] : maxima_[i];
        broken |= !(row[i] < kInfinity);
      }
    }
    best = *std::max_element(maxima_.begin(), maxima_.end());
    sound = !broken && best > -kInfinity;
  }

  // A value that at least `k` logits reach.
  float floor_of_top(int k) const {
    if (k > kCount) return kLowest;
    std::array<float, kCount> maxima = maxima_;
    std::nth_element(maxima.begin(), maxima.begin() + k - 1, maxima.end(), std::greater());
    return maxima[k - 1];
  }

  std::vector<Candidate> at_least(float floor) const {
    floor = std::clamp(floor, kLowest, best);
    std::vector<Candidate> found;
    found.reserve(256);
    for (int column = 0; column < kCount; ++column) {
      if (maxima_[column] < floor) continue;
      for (int token = column; token < count_; token += kCount) {
        if (logits_[token] >= floor) found.push_back({token, logits_[token], 0});
      }
    }
    return found;
  }

  float best;
  bool sound;

 private:
  const float* logits_;
  int count_;
  std::array<float, kCount> maxima_;
};

bool more_likely(const Candidate& a, const Candidate& b) {
  return a.logit > b.logit || (a.logit == b.logit && a.token < b.token);
}

template <class Condition>
void drop(std::vector<Candidate>& candidates, const Condition& unwanted) {
  candidates.erase(std::remove_if(candidates.begin(), candidates.end(), unwanted),
                   candidates.end());
}

double weigh(std::vector<Candidate>& candidates, float best, float scale) {
  double total = 0;
  for (Candidate& c : candidates) total += c.weight = std::exp((c.logit - best) * scale);
  return total;
}

// Ties with the k-th stay, as in transformers.
void keep_top_k(std::vector<Candidate>& candidates, size_t k) {
  if (candidates.size() <= k) return;
  std::vector<Candidate> ranked = candidates;
  std::nth_element(ranked.begin(), ranked.begin() + k - 1, ranked.end(), more_likely);
  drop(candidates, [&](const Candidate& c) { return c.logit < ranked[k - 1].logit; });
}

// Keeps the likeliest until they weigh `mass`, and sorts no further than that takes.
void keep_nucleus(std::vector<Candidate>& candidates, double mass) {
  auto sorted = candidates.begin();
  for (auto next = sorted; next != candidates.end(); ++next) {
    if (next == sorted) {
      sorted += std::min(candidates.end() - next, 32 + 3 * (next - candidates.begin()));
      std::nth_element(next, sorted - 1, candidates.end(), more_likely);
      std::sort(next, sorted, more_likely);
    }
    if ((mass -= next->weight) <= 0) {
      candidates.erase(next + 1, candidates.end());
      return;
    }
  }
}

// Walks the weights until `target` is used up. Rounding may leave some: then the last one wins.
template <class Weight>
int locate(int count, const Weight& weight, double& target) {
  int last = 0;
  for (int i = 0; i < count; ++i) {
    if (weight(i) == 0) continue;
    if (target < weight(i)) return i;
    target -= weight(last = i);
  }
  return last;
}

// The weights of the whole vocabulary, summed in stretches so that a draw need not walk them all.
class Softmax {
 public:
  Softmax(const Tiles& tiles, const float* logits, int count, float best, float scale)
      : tiles_(tiles), logits_(logits), count_(count), best_(best), scale_(scale) {
    for (int stretch = 0; stretch * kStretch < count; ++stretch) {
      total += sums_.emplace_back(weigh(stretch));
    }
  }

  int draw(double uniform) {
    double target = uniform * total;
    const int stretch = locate(sums_.size(), [&](int i) { return sums_[i]; }, target);
    weigh(stretch);
    return stretch * kStretch + locate(kStretch, [&](int i) { return weights_[i]; }, target);
  }

  double total = 0;

 private:
  static constexpr int kStretch = 512;

  float weigh(int stretch) {
    const int width = std::min(kStretch, count_ - stretch * kStretch);
    std::copy_n(logits_ + stretch * kStretch, width, weights_);
    std::fill(weights_ + width, weights_ + kStretch, -kInfinity);
    return tiles_.exponentiate(weights_, kStretch, best_, scale_, weights_);
  }

  const Tiles& tiles_;
  const float* logits_;
  int count_;
  float best_, scale_;
  std::vector<float> sums_;
  float weights_[kStretch];
};

}  // namespace

int sample(const Tiles& tiles, const float* logits, int count, const Sampling& sampling,
           double uniform) {
  const Columns columns(logits, count);
  if (!columns.sound) return kNoToken;

  const float scale = 1 / sampling.temperature;
  if (!(scale > 0 && scale < kInfinity)) {
    const std::vector<Candidate> tied = columns.at_least(columns.best);
    return std::min_element(tied.begin(), tied.end(), more_likely)->token;
  }

  std::vector<Candidate> candidates;
  double total;
  if (sampling.top_k > 0 && sampling.top_k < count) {
    candidates = columns.at_least(columns.floor_of_top(sampling.top_k));
    keep_top_k(candidates, sampling.top_k);
    total = weigh(candidates, columns.best, scale);
  } else {
    Softmax softmax(tiles, logits, count, columns.best, scale);
    if (sampling.top_p >= 1 && sampling.min_p <= 0) return softmax.draw(uniform);
    // Tokens lighter than this cannot fill the mass outside the nucleus, even all together.
    total = softmax.total;
    const double lightest = std::max<double>((1 - sampling.top_p) * total / count, sampling.min_p);
    candidates = columns.at_least(columns.best + std::log(lightest / 2) / scale);
    weigh(candidates, columns.best, scale);
  }
  if (sampling.top_p < 1) keep_nucleus(candidates, sampling.top_p * total);
  drop(candidates, [&](const Candidate& c) { return c.weight < std::min(sampling.min_p, 1.0f); });

  double target = 0;
  for (const Candidate& c : candidates) target += c.weight;
  target *= uniform;
  const auto weight = [&](int i) { return candidates[i].weight; };
  return candidates[locate(candidates.size(), weight, target)].token;
}

}  // namespace nibble
