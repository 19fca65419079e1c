#include "rounding/column_rounding.h"

#include <algorithm>
#include <cmath>

namespace nibble {
namespace {

constexpr int kTrials = 8;                    // scales, for each group
constexpr int kLanes = kTrials * kPanelRows;  // every trial of a panel's rows runs side by side
constexpr int kDepthStep = 256;               // columns whose errors fit the L1 cache

// Ties go to even, in a form that vectorizes on every CPU. `x` must be small.
float nearest_integer(float x) { return (x + 0x1.8p23f) - 0x1.8p23f; }

// Rounds one panel of rows. Its arrays are [columns, rows], so that its loops run along rows.
class PanelRounder {
 public:
  PanelRounder(const Tiles& tiles, const ColumnRounding& job, const RoundingGrid& grid)
      : tiles_(tiles),
        job_(job),
        grid_(grid),
        errors_(size_t{1} * job.columns * kPanelRows),
        targets_(size_t{1} * grid.group_size * kPanelRows),
        trials_(size_t{1} * grid.group_size * kLanes),
        codes_(trials_.size()) {}

  void round(int first_row) {
    const int rows = std::min(kPanelRows, job_.rows - first_row), size = grid_.group_size;
    for (int column = 0; column < job_.columns; ++column) {
      for (int row = 0; row < kPanelRows; ++row) {
        const int64_t source = first_row + std::min(row, rows - 1);
        errors_[column * kPanelRows + row] = job_.weights[source * job_.columns + column];
      }
    }
    for (int start = 0; start < job_.columns; start += size) {
      std::copy_n(&errors_[start * kPanelRows], targets_.size(), targets_.data());
      take_over(errors_.data(), kPanelRows, 0, start, targets_.data(), start, size);
      choose_scales();
      run_trials(start);
      for (int row = 0; row < rows; ++row) keep_best(start, row, first_row + row);
    }
  }

 private:
  // Adds the `errors` of `depth` columns from `first` on to the `targets` of `count` later ones.
  void take_over(const float* errors, int lanes, int first, int depth, float* targets, int later,
                 int count) const {
    const float* feedback = job_.feedback + int64_t{later} * job_.columns + first;
    for (int done = 0; done < depth; done += kDepthStep) {
      tiles_.multiply_floats({feedback + done, job_.columns, errors + done * lanes, lanes, targets,
                              lanes, count, lanes, std::min(kDepthStep, depth - done)});
    }
  }

  // For each row, the scales nearest to the one that would just hold its targets.
  void choose_scales() {
    const std::vector<float>& all = grid_.scales;
    const int negatives = std::lower_bound(all.begin(), all.end(), 0.0f) - all.begin();
    // The longer a group, the rarer its largest weight, and the more it pays to clip it.
    const float clipping = std::pow(static_cast<float>(kBlockColumns) / grid_.group_size, 0.05f);
    const float down = clipping / (0.5f - grid_.lowest), up = clipping / (0.5f + grid_.highest);

    for (int row = 0; row < kPanelRows; ++row) {
      float low = 0, high = 0;
      for (int column = 0; column < grid_.group_size; ++column) {
        low = std::min(low, targets_[column * kPanelRows + row]);
        high = std::max(high, targets_[column * kPanelRows + row]);
      }
      const auto fill = [&](int trial, int count, int begin, int end, float likely) {
        const int at = std::lower_bound(&all[begin], all.data() + end, likely) - all.data();
        const int from = std::max(begin, std::min(at - count / 2, end - count));
        for (int i = 0; i < count; ++i) {
          scales_[(trial + i) * kPanelRows + row] = all[std::min(from + i, end - 1)];
        }
      };
      const int flipped = negatives ? kTrials / 2 : 0;
      fill(flipped, kTrials - flipped, negatives, all.size(), std::max(-low * down, high * up));
      if (flipped) fill(0, flipped, 0, negatives, -std::max(high * down, -low * up));
    }
  }

  // Each column of `trials_` holds its targets until it is rounded, and then its errors.
  void run_trials(int start) {
    const float lowest = grid_.lowest, highest = grid_.highest;
    float inverses[kLanes];
    for (int lane = 0; lane < kLanes; ++lane) inverses[lane] = 1 / scales_[lane], costs_[lane] = 0;
    for (int column = 0; column < grid_.group_size; ++column) {
      for (int lane = 0; lane < kLanes; lane += kPanelRows) {
        std::copy_n(&targets_[column * kPanelRows], kPanelRows, &trials_[column * kLanes + lane]);
      }
    }

    for (int column = 0; column < grid_.group_size; ++column) {
      float* __restrict values = &trials_[column * kLanes];
      float* __restrict codes = &codes_[column * kLanes];
      const int in_block = column % kBlockColumns, at = start + column;
      if (in_block == 0)
        take_over(trials_.data(), kLanes, start, column, values, at, kBlockColumns);
      take_over(values - in_block * kLanes, kLanes, at - in_block, in_block, values, at, 1);

      const float pivot = job_.pivots[at], *weights = &errors_[at * kPanelRows];
      for (int first = 0; first < kLanes; first += kPanelRows) {
        for (int row = 0, lane = first; row < kPanelRows; ++row, ++lane) {
          const float steps = std::min(highest, std::max(lowest, values[lane] * inverses[lane]));
          codes[lane] = nearest_integer(steps);
          const float rounded = codes[lane] * scales_[lane], miss = values[lane] - rounded;
          costs_[lane] += pivot * miss * miss;
          values[lane] = weights[row] - rounded;
        }
      }
    }
  }

  void keep_best(int start, int row, int64_t matrix_row) {
    int best = row;
    for (int lane = row; lane < kLanes; lane += kPanelRows) {
      if (costs_[lane] < costs_[best]) best = lane;
    }
    const int64_t first = matrix_row * job_.columns + start;
    job_.scales[first / grid_.group_size] = scales_[best];
    for (int column = 0; column < grid_.group_size; ++column) {
      job_.codes[first + column] = static_cast<int8_t>(codes_[column * kLanes + best]);
      errors_[(start + column) * kPanelRows + row] = trials_[column * kLanes + best];
    }
  }

  const Tiles& tiles_;
  const ColumnRounding& job_;
  const RoundingGrid& grid_;
  std::vector<float> errors_;   // a column's weights, until it is rounded
  std::vector<float> targets_;  // of one group: its weights, and what they take over from others
  std::vector<float> trials_, codes_;  // of one group
  float scales_[kLanes] = {}, costs_[kLanes] = {};
};

}  // namespace

void round_columns(Executor& executor, const ColumnRounding& job, const RoundingGrid& grid) {
  std::vector<PanelRounder> rounders(executor.pool.size(), {executor.tiles, job, grid});
  executor.pool.run(ceil_div(job.rows, kPanelRows),
                    [&](int panel, int thread) { rounders[thread].round(panel * kPanelRows); });
}

}  // namespace nibble
