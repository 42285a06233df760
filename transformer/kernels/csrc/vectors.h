// Arithmetic that compilers turn into vector code on any processor. All of it passes NaN on.
#pragma once

#include <cmath>
#include <cstring>

#include "operator.h"

constexpr Size kLanes = 8;
typedef float Lanes __attribute__((vector_size(kLanes * sizeof(float)), aligned(4), may_alias));

inline const Lanes& lanes_at(const float* values) {
  return *reinterpret_cast<const Lanes*>(values);
}

inline float lane_sum(const Lanes& v) {
  typedef float Half __attribute__((vector_size(sizeof(Lanes) / 2)));
  Half halves[2];
  std::memcpy(halves, &v, sizeof halves);
  const Half four = halves[0] + halves[1], two = four + Half{four[2], four[3], four[2], four[3]};
  return two[0] + two[1];
}

inline float sum(const float* values, Size count) {
  Lanes sums = {};
  Size at = 0;
  for (; at + kLanes <= count; at += kLanes) sums += lanes_at(values + at);
  float total = lane_sum(sums);
  for (; at < count; ++at) total += values[at];
  return total;
}

inline float dot(const float* left, const float* right, Size count) {
  Lanes sums = {};
  Size at = 0;
  for (; at + kLanes <= count; at += kLanes) sums += lanes_at(left + at) * lanes_at(right + at);
  float total = lane_sum(sums);
  for (; at < count; ++at) total += left[at] * right[at];
  return total;
}

// The exception: it skips NaN, which then shows in the exponentials that follow it.
inline float largest(const float* values, Size count) {
  Lanes best = Lanes{} - INFINITY;
  Size at = 0;
  for (; at + kLanes <= count; at += kLanes) {
    const Lanes next = lanes_at(values + at);
    best = next > best ? next : best;
  }
  float most = -INFINITY;
  for (Size lane = 0; lane < kLanes; ++lane) most = std::max(most, float{best[lane]});
  for (; at < count; ++at) most = std::max(most, values[at]);
  return most;
}

inline bool any_above(const float* values, Size count, float bar) {
  int above = 0;
#pragma GCC unroll 1
  for (Size at = 0; at < count; ++at) above |= -(values[at] > bar);
  return above;
}

inline void add_scaled(float* __restrict sums, const float* values, float scale, Size count) {
#pragma omp simd
  for (Size at = 0; at < count; ++at) sums[at] += scale * values[at];
}

// `result` becomes the sum of the `count` equal blocks of rows in `stacked`, in their order.
inline void add_up(const Matrix& stacked, Size count, const Matrix& result) {
  for_each_row(result.rows, count * result.columns, [&](Size row) {
    std::copy_n(stacked.row(row), result.columns, result.row(row));
    for (Size block = 1; block < count; ++block) {
      add_scaled(result.row(row), stacked.row(block * (stacked.rows / count) + row), 1,
                 result.columns);
    }
  });
}

// Within 3e-7 of e^x up to x = 88, and 0 below -87. The C library's does not vectorise.
inline float exponential(float x) {
  constexpr float kRounder = 12582912.0f + 127;  // leaves an exponent field in the low bits
  const float bounded = x > 88.0f ? 88.0f : x;
  const float rounded = bounded * 1.44269504f + kRounder, twos = rounded - kRounder;
  const float r = bounded - twos * 0.693359375f + twos * 2.12194440e-4f;  // ln 2, in two parts
  const float tail = 1.0f / 6 + r * (1.0f / 24 + r * (1.0f / 120 + r * (1.0f / 720)));
  uint32_t bits;
  std::memcpy(&bits, &rounded, sizeof bits);
  bits <<= 23;
  float power;
  std::memcpy(&power, &bits, sizeof power);
  return x < -87.0f ? 0.0f : power * (1 + r * (1 + r * (0.5f + r * tail)));
}

inline float sum_of_exponentials(const float* values, float shift, Size count) {
  float total = 0;
#pragma omp simd reduction(+ : total)
  for (Size at = 0; at < count; ++at) total += exponential(values[at] - shift);
  return total;
}

inline void softmax(float* values, Size count) {
  const float most = largest(values, count);
#pragma omp simd
  for (Size at = 0; at < count; ++at) values[at] = exponential(values[at] - most);
  const float inverse = 1 / sum(values, count);
#pragma omp simd
  for (Size at = 0; at < count; ++at) values[at] *= inverse;
}

// Logits are multiplied by `scale`, and then become cap * tanh(logit / cap) unless `cap` is 0.
struct LogitShape {
  float scale, cap;

  void apply(float* logits, Size count) const {
    const float factor = cap ? scale / cap : scale, bound = cap;
    if (cap) {
#pragma omp simd
      for (Size at = 0; at < count; ++at) {
        const float x = logits[at] * factor, square = x * x;
        const float near_0 =
            x * (1 + square * (-1.0f / 3 + square * (2.0f / 15 - square * (17.0f / 315))));
        // x - x is NaN after an overflow, which tanh would hide.
        logits[at] = bound * (square < 0.04f ? near_0 : 1 - 2 / (exponential(2 * x) + 1) + (x - x));
      }
    } else if (scale != 1) {
      for (Size at = 0; at < count; ++at) logits[at] *= factor;
    }
  }
  float capped_slope(float logit) const { return scale * (1 - logit * logit * (1 / (cap * cap))); }
};

// The masks of `HashedDropout`. `keys` holds an odd number for each column, then the threshold.
struct Dropout {
  const uint32_t* odd_numbers;
  int32_t threshold;
  float scale;

  explicit Dropout(Tensor keys)
      : odd_numbers(static_cast<const uint32_t*>(keys.data)),
        threshold(keys ? keys.ints()[keys.size() - 1] : INT32_MIN),
        scale(static_cast<float>(4294967296.0 / (2147483648.0 - threshold))) {}

  float factor(int32_t noise, Size column) const {
    const uint32_t hashed = static_cast<uint32_t>(noise) * odd_numbers[column];
    return static_cast<int32_t>(hashed) >= threshold ? scale : 0.0f;
  }
};
