// Draws a token from each row of logits, as kernels/portable.py describes. Nothing is sorted.
#pragma once
#include <algorithm>
#include <cmath>
#include <cstdint>
#include <functional>
#include <numeric>

#include "api.h"
#include "parallel.h"
#include "support.h"
#include "target.h"
#include "team.h"
#include "vectors.h"

PQ_BEGIN_TARGET
namespace {

// One row, on one thread. A token's weight is its probability over that of the likeliest.
class RowSampler {
 public:
  static int64_t scratch_size(int64_t width) { return 3 * round_up(width, kRun); }

  RowSampler(const Sampling& sampling, const float* logits, int64_t width, float* scratch)
      : sampling_(sampling),
        logits_(logits),
        width_(width),
        runs_(divide_up(width, kRun)),
        weights_(scratch),
        peaks_(weights_ + runs_ * kRun),
        candidates_(peaks_ + runs_ * kRun) {}

  void run(Draw& draw) {
    weigh();
    draw.token = -1;
    if (!(plain_total_ >= 1)) return;  // there is a NaN
    draw.token = pick(least_kept_weight(), draw.uniform);
    draw.log_probability = logits_[draw.token] - highest_ - std::log(plain_total_);
  }

 private:
  static constexpr int64_t kRun = 64;  // tokens under one peak. Most runs hold no candidate, and are skipped.

  PQ_INLINE Floats logits_at(int64_t first) const {
    if (first + kLanes <= width_) return load<Floats>(logits_ + first);
    const int64_t count = std::max<int64_t>(width_ - first, 0);
    return first_lanes(count) ? load_some(logits_ + width_ - count, count) : splat(-__builtin_inff());
  }

  void weigh() {
    Floats highest = logits_at(0);
    for (int64_t first = 0; first < width_; first += kLanes) {
      highest = larger(logits_at(first), highest);
    }
    highest_ = lane_max(highest);

    constexpr double kColdest = 1e30;  // an infinite one would make a NaN of the highest logit's gap of 0
    const float coldness = static_cast<float>(std::min(1 / sampling_.temperature, kColdest));
    for (int64_t run = 0; run < runs_; ++run) {
      Floats plain_sums = {};
      Floats sums = {};
      Floats peaks = {};
      for (int64_t first = run * kRun; first < (run + 1) * kRun; first += kLanes) {
        const Floats gap = logits_at(first) - highest_;
        const Floats weight = exponential(gap * coldness);
        store(weights_ + first, weight);
        plain_sums += exponential(gap);
        sums += weight;
        peaks = larger(weight, peaks);
      }
      plain_total_ += lane_sum(plain_sums);
      total_ += lane_sum(sums);
      peaks_[run] = lane_max(peaks);
    }
  }

  // Calls visit(token) for each with at least this weight, in order, until that returns false.
  template <class Visit>
  PQ_INLINE void each_from(float least, const Visit& visit) const {
    for (int64_t run = 0; run < runs_; ++run) {
      if (peaks_[run] < least) continue;
      for (int64_t token = run * kRun; token < (run + 1) * kRun; ++token) {
        if (weights_[token] >= least && !visit(token)) return;
      }
    }
  }

  // Moves the `rank`th greatest of some values, counted from 1, to its place, with the greater ones before it.
  static float ranked(float* values, int64_t count, int64_t rank) {
    std::nth_element(values, values + rank - 1, values + count, std::greater<>());
    return values[rank - 1];
  }

  float least_kept_weight() const {
    const int64_t top_k = sampling_.top_k;
    float least = __FLT_MIN__;
    // All that lie under this weigh less together than what top-p drops.
    if (sampling_.top_p < 1) least = std::clamp<float>((1 - sampling_.top_p) * total_ / (2 * width_), least, 1);
    if (0 < top_k && top_k <= runs_) {
      std::copy_n(peaks_, runs_, candidates_);
      least = std::max(least, ranked(candidates_, runs_, top_k));
    }
    if (top_k == 0 && sampling_.top_p >= 1) return least;

    int64_t count = 0;
    each_from(least, [&](int64_t token) {
      candidates_[count++] = weights_[token];
      return true;
    });
    if (0 < top_k && top_k < count) {
      least = ranked(candidates_, count, top_k);
      count = top_k;
    }
    return sampling_.top_p < 1 ? std::max(least, last_of_nucleus(count)) : least;
  }

  // The least candidate whose betters weigh no more than top-p. Each turn halves those that it may be.
  float last_of_nucleus(int64_t count) const {
    float* values = candidates_;
    double room = sampling_.top_p * total_;
    while (count > 1) {
      const int64_t half = count / 2;
      ranked(values, count, half);
      const double better = std::accumulate(values, values + half, 0.0);
      if (better <= room) {
        room -= better;
        values += half;
        count -= half;
      } else {
        count = half;
      }
    }
    return values[0];
  }

  int64_t pick(float least, double uniform) const {
    double kept = 0;
    each_from(least, [&](int64_t token) {
      kept += weights_[token];
      return true;
    });
    double left = uniform * kept;
    int64_t chosen = 0;
    each_from(least, [&](int64_t token) {
      chosen = token;
      left -= weights_[token];
      return left >= 0;
    });
    return chosen;
  }

  const Sampling& sampling_;
  const float* logits_;
  const int64_t width_;
  const int64_t runs_;
  float* const weights_;
  float* const peaks_;
  float* const candidates_;
  float highest_ = 0;
  double total_ = 0;
  double plain_total_ = 0;  // at a temperature of 1
};

inline void run_sample(const Sampling& sampling, const float* logits, int64_t rows, int64_t width, Draw* draws) {
  Buffer<float> memory;
  const int64_t size = RowSampler::scratch_size(width);
  const Rows scratch{memory.reserve(team::size() * size), size};
  parallel(rows, [&](int64_t row, int64_t thread) {
    RowSampler(sampling, logits + row * width, width, scratch[thread]).run(draws[row]);
  });
}

}  // namespace
PQ_END_TARGET
