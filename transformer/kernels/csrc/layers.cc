// What lies around attention, forward and backward. N tokens, C and F widths.
#include "vectors.h"

namespace {

// Sums over rows. Each part has its own, and they are added in order, so that runs repeat.
class ColumnSums {
 public:
  ColumnSums(Size parts, Size width) : width_(width), sums_(parts * (width + kGap)) {}
  float* of(Size part) { return sums_.data() + part * (width_ + kGap); }
  void write(Tensor result) const {
    std::fill_n(result.floats(), result.size(), 0.0f);
    for (size_t at = 0; result && at < sums_.size(); at += width_ + kGap) {
      add_scaled(result.floats(), &sums_[at], 1, width_);
    }
  }

 private:
  static constexpr Size kGap = 32;  // so that no two parts share a cache line
  Size width_;
  std::vector<float> sums_;
};

// Writes the row with mean 0 (if `centres`) and mean square 1, and returns the factor.
float normalise(const float* row, float* normal, Size width, bool centres, float epsilon) {
  const float mean = centres ? sum(row, width) / width : 0;
#pragma omp simd
  for (Size at = 0; at < width; ++at) normal[at] = row[at] - mean;
  const float factor = 1 / std::sqrt(dot(normal, normal, width) / width + epsilon);
#pragma omp simd
  for (Size at = 0; at < width; ++at) normal[at] *= factor;
  return factor;
}

struct Activated {
  float value, slope;
};

// x * sigmoid(inner), given the derivative of inner
inline Activated sigmoid_weighted(float x, float inner, float inner_slope) {
  const float weight = 1 / (1 + exponential(-inner));
  return {x * weight, weight * (1 + x * inner_slope * (1 - weight))};
}

inline Activated gelu(float x) {  // erf by formula 7.1.26 of Abramowitz and Stegun
  const float t = 1 / (1 + 0.23164189f * std::fabs(x)), bell = exponential(-0.5f * x * x);
  const float series = 1.421413741f + t * (-1.453152027f + t * 1.061405429f);
  const float tail = 0.5f * bell * t * (0.254829592f + t * (-0.284496736f + t * series));
  const float below = x < 0 ? tail : 1 - tail;
  return {x * below, below + x * bell * 0.39894228f};
}

// Calls `use` with the function that has this place in ACTIVATIONS, in runtime/cpu_library.py.
template <typename Use>
void with_activation(Tensor kind, Use use) {
  switch (kind.ints()[0]) {
    case 0:
      return use([](float x) { return Activated{x < 0 ? 0 : x, x > 0 ? 1.0f : 0.0f}; });
    case 1:
      return use([](float x) { return gelu(x); });
    case 2:
      return use([](float x) {
        constexpr float kLinear = 1.59576912f, kCubic = 0.0713548163f;
        return sigmoid_weighted(x, x * (kLinear + kCubic * x * x), kLinear + 3 * kCubic * x * x);
      });
    case 3:
      return use([](float x) { return sigmoid_weighted(x, x, 1); });
    default:  // x - x is NaN after an overflow, which a sigmoid would hide
      return use([](float x) {
        const float value = 1 / (1 + exponential(-x));
        return Activated{value + (x - x), value * (1 - value)};
      });
  }
}

}  // namespace

// x [N, C], weight [F, C], bias [F]? -> y [N, F]
OPERATOR_ALSO_IN_BF16(Linear) {
  const Matrix x = arguments.next().matrix(), weight = arguments.next().matrix();
  const Tensor bias = arguments.next();
  const Matrix y = arguments.next().matrix();
  if (bias) {
    for_each_row(y.rows, y.columns,
                 [&](Size at) { std::copy_n(bias.floats(), y.columns, y.row(at)); });
  }
  multiply_on_threads({{x, weight.transposed(), y, 1, bias ? 1.0f : 0.0f}}, arguments.in_bf16);
}

// Linear's inputs, dy -> the gradient of each input
OPERATOR_ALSO_IN_BF16(LinearGrad) {
  const Matrix x = arguments.next().matrix(), weight = arguments.next().matrix();
  const Tensor bias = arguments.next();
  const Matrix dy = arguments.next().matrix();
  const Matrix dx = arguments.next().matrix(), dweight = arguments.next().matrix();
  const Size parts = std::min(dy.rows, parts_for(dy.rows * dy.columns));
  // If a part of a small weight's gradient is all that crosses cores, the rows stay where they are.
  const bool is_by_rows = parts * weight.rows * weight.columns <= x.rows * (x.columns + dy.columns);
  thread_local std::vector<float> room;
  const Matrix dweights = scratch(room, is_by_rows * parts * weight.rows, x.columns, x.columns);
  ColumnSums dbias(parts, dy.columns);
  run_shares(dy.rows, parts, [&](Size first, Size last, Size part) {
    const Matrix some = dy.some_rows(first, last - first);
    for (Size at = 0; bias && at < some.rows; ++at)
      add_scaled(dbias.of(part), some.row(at), 1, dy.columns);
    if (!is_by_rows) return;
    multiply({some.transposed(), x.some_rows(first, some.rows),
              dweights.some_rows(part * weight.rows, weight.rows)},
             arguments.in_bf16);
    multiply({some, weight, dx.some_rows(first, some.rows)}, arguments.in_bf16);
  });
  dbias.write(arguments.next());
  if (is_by_rows) return add_up(dweights, parts, dweight);
  multiply_on_threads({{dy, weight, dx}, {dy.transposed(), x, dweight}}, arguments.in_bf16);
}

// For a frozen weight: weight [F, C], dy [N, F] -> dx [N, C]
OPERATOR_ALSO_IN_BF16(LinearInputGrad) {
  const Matrix weight = arguments.next().matrix(), dy = arguments.next().matrix();
  multiply_on_threads({{dy, weight, arguments.next().matrix()}}, arguments.in_bf16);
}

// x [N, C], gamma [C], beta [C]?, epsilon [1] -> y [N, C], which may be x itself
// With no beta, it is the RMS norm.
OPERATOR(Norm) {
  const Matrix x = arguments.next().matrix();
  const float* gamma = arguments.next().floats();
  const Tensor beta = arguments.next();
  const float epsilon = arguments.next().floats()[0];
  const Matrix y = arguments.next().matrix();
  const Size width = x.columns;
  for_each_row(x.rows, 4 * width, [&](Size row) {
    float* out = y.row(row);
    normalise(x.row(row), out, width, bool(beta), epsilon);
#pragma omp simd
    for (Size at = 0; at < width; ++at) out[at] *= gamma[at];
    if (beta) add_scaled(out, beta.floats(), 1, width);
  });
}

// Norm's inputs, dy -> dx, dgamma, dbeta
OPERATOR(NormGrad) {
  const Matrix x = arguments.next().matrix();
  const float* gamma = arguments.next().floats();
  const bool centres = bool(arguments.next());
  const float epsilon = arguments.next().floats()[0];
  const Matrix dy = arguments.next().matrix(), dx = arguments.next().matrix();
  const Size width = x.columns, parts = parts_for(8 * x.rows * width);
  ColumnSums dgamma(parts, width), dbeta(parts, width);
  run_shares(x.rows, parts, [&](Size first, Size last, Size part) {
    std::vector<float> memory(width);
    float *normal = memory.data(), *of_gamma = dgamma.of(part), *of_beta = dbeta.of(part);
    for (Size row = first; row < last; ++row) {
      const float factor = normalise(x.row(row), normal, width, centres, epsilon);
      const float* in = dy.row(row);
      float* out = dx.row(row);
#pragma omp simd
      for (Size at = 0; at < width; ++at) {
        of_gamma[at] += in[at] * normal[at];
        of_beta[at] += in[at];
        out[at] = in[at] * gamma[at];
      }
      const float mean = centres ? sum(out, width) / width : 0;
      const float along = dot(out, normal, width) / width;
#pragma omp simd
      for (Size at = 0; at < width; ++at) out[at] = (out[at] - mean - normal[at] * along) * factor;
    }
  });
  dgamma.write(arguments.next());
  dbeta.write(arguments.next());
}

// x [N, F], kind [1] -> y [N, F], which may be x itself
OPERATOR(Activate) {
  const Matrix x = arguments.next().matrix();
  const Tensor kind = arguments.next();
  const Matrix y = arguments.next().matrix();
  with_activation(kind, [&](auto activation) {
    for_each_row(x.rows, 2 * x.columns, [&](Size row) {
      const float* in = x.row(row);
      float* out = y.row(row);
      for (Size at = 0; at < x.columns; ++at) out[at] = activation(in[at]).value;
    });
  });
}

// Activate's inputs, dy -> dx
OPERATOR(ActivateGrad) {
  const Matrix x = arguments.next().matrix();
  const Tensor kind = arguments.next();
  const Matrix dy = arguments.next().matrix(), dx = arguments.next().matrix();
  with_activation(kind, [&](auto activation) {
    for_each_row(x.rows, 3 * x.columns, [&](Size row) {
      const float *in = x.row(row), *above = dy.row(row);
      float* out = dx.row(row);
      for (Size at = 0; at < x.columns; ++at) out[at] = above[at] * activation(in[at]).slope;
    });
  });
}

// x [N, F] -> y [N, F], which is multiplied by x
OPERATOR(Gate) {
  const Matrix x = arguments.next().matrix(), y = arguments.next().matrix();
  for_each_row(x.rows, 2 * x.columns, [&](Size row) {
    for (Size at = 0; at < x.columns; ++at) y.row(row)[at] *= x.row(row)[at];
  });
}

// x [N, C], residual [N, C]?, noise [N, 1], keys [C + 1] -> residual + dropout(x)
// With no residual, it is its own gradient.
OPERATOR(DropAndAdd) {
  const Matrix x = arguments.next().matrix();
  const Tensor residual = arguments.next();
  const int32_t* noise = arguments.next().ints();
  const Tensor keys = arguments.next();
  const Matrix y = arguments.next().matrix();
  const Size width = x.columns;
  for_each_row(x.rows, 3 * width, [&, shared = Dropout(keys)](Size row) {
    const Dropout dropout = shared;  // a copy, which no store can change
    const float* in = x.row(row);
    float* out = y.row(row);
    const int32_t own = noise[row];
#pragma omp simd
    for (Size at = 0; at < width; ++at) out[at] = in[at] * dropout.factor(own, at);
    if (residual) add_scaled(out, residual.floats() + row * width, 1, width);
  });
}
