// The update, over all K weight tensors in one call. Weights and state change in place.
#include "vectors.h"

namespace {

constexpr Size kStretch = 16384;

struct Stretch {
  Size tensor, first, count;
};

std::vector<Stretch> stretches_of(const std::vector<Tensor>& tensors) {
  std::vector<Stretch> stretches;
  for (Size tensor = 0; tensor < static_cast<Size>(tensors.size()); ++tensor) {
    for (Size first = 0, size = tensors[tensor].size(); first < size; first += kStretch) {
      stretches.push_back({tensor, first, std::min(kStretch, size - first)});
    }
  }
  return stretches;
}

// Pushes the singular values of `x` towards 1 by Keller Jordan's quintic. `spare` is as large.
Matrix orthogonalise(Matrix x, Matrix spare, Size iterations) {
  thread_local std::vector<float> gram_room, mix_room;
  const Size side = std::min(x.rows, x.columns), size = x.rows * x.columns;
  const Matrix gram = scratch(gram_room, side, side, side),
               mix = scratch(mix_room, side, side, side);
  double square = 0;
  for (Size row = 0; row < x.rows; ++row) square += dot(x.row(row), x.row(row), x.columns);
  const float shrink = 1 / std::max(std::sqrt(square), 1e-7);
  for (Size at = 0; at < size; ++at) x.data[at] *= shrink;
  const bool is_tall = x.rows > x.columns;
  while (iterations--) {
    multiply(is_tall ? Product{x.transposed(), x, gram} : Product{x, x.transposed(), gram});
    std::copy_n(gram.data, side * side, mix.data);
    multiply({gram, gram, mix, 2.0315f, -4.7750f});
    for (Size at = 0; at < side; ++at) mix.row(at)[at] += 3.4445f;
    multiply(is_tall ? Product{x, mix, spare} : Product{mix, x, spare});
    std::swap(x, spare);
  }
  return x;
}

}  // namespace

// K tensors -> the sum of the squares of each [K]
OPERATOR(SquaredNorms) {
  const std::vector<Tensor> tensors = arguments.next(arguments.count - 1);
  const std::vector<Stretch> stretches = stretches_of(tensors);
  std::vector<float> parts(stretches.size());
  for_each_row(stretches.size(), kStretch, [&](Size at) {
    const float* values = tensors[stretches[at].tensor].floats() + stretches[at].first;
    parts[at] = dot(values, values, stretches[at].count);
  });
  std::vector<double> totals(tensors.size());
  for (size_t at = 0; at < parts.size(); ++at) totals[stretches[at].tensor] += parts[at];
  std::copy(totals.begin(), totals.end(), arguments.next().floats());
}

// options [3] (beta1, beta2, epsilon), rates [K], decays [K], the gradients' factors [K],
// K gradients, K weights, K means, K squares -> done [1]
OPERATOR(AdamStep) {
  const float* options = arguments.next().floats();
  const float *rates = arguments.next().floats(), *decays = arguments.next().floats();
  const Tensor factors = arguments.next();
  const Size count = factors.size();
  const std::vector<Tensor> gradients = arguments.next(count), weights = arguments.next(count);
  const std::vector<Tensor> means = arguments.next(count), squares = arguments.next(count);
  const std::vector<Stretch> stretches = stretches_of(weights);
  for_each_row(stretches.size(), kStretch, [&](Size index) {
    const Stretch own = stretches[index];
    const auto part = [&](const std::vector<Tensor>& all) {
      return all[own.tensor].floats() + own.first;
    };
    float *gradient = part(gradients), *weight = part(weights), *mean = part(means),
          *square = part(squares);
    const float rate = rates[own.tensor], beta1 = options[0], beta2 = options[1],
                epsilon = options[2];
    const float factor = factors.floats()[own.tensor], decay = decays[own.tensor];
#pragma omp simd
    for (Size at = 0; at < own.count; ++at) {
      const float slope = gradient[at] * factor;
      mean[at] = mean[at] * beta1 + slope * (1 - beta1);
      square[at] = square[at] * beta2 + slope * slope * (1 - beta2);
      weight[at] -= rate * (mean[at] / (std::sqrt(square[at]) + epsilon) + decay * weight[at]);
    }
  });
  arguments.next().floats()[0] = 0;
}

// options [2] (momentum, iterations), rates [K], decays [K], the gradients' factors [K],
// the matrices that are stacked in the tensors [any, 3] (tensor, first row, rows),
// K gradients, K weights, K velocities -> done [1]
OPERATOR(MuonStep) {
  const float* options = arguments.next().floats();
  const float *rates = arguments.next().floats(), *decays = arguments.next().floats();
  const Tensor factors = arguments.next();
  const Tensor stacked = arguments.next();
  const Size count = factors.size();
  const std::vector<Tensor> gradients = arguments.next(count), weights = arguments.next(count);
  const std::vector<Tensor> velocities = arguments.next(count);
  std::vector<Stretch> matrices;
  for (const int32_t* at = stacked.ints(); at < stacked.ints() + stacked.size(); at += 3) {
    matrices.push_back({at[0], at[1] * weights[at[0]].shape[1], at[2] * weights[at[0]].shape[1]});
  }
  run_tasks(matrices.size(), [&](Size index) {
    thread_local std::vector<float> room;
    const Stretch own = matrices[index];
    const auto part = [&](const std::vector<Tensor>& all) {
      return all[own.tensor].floats() + own.first;
    };
    float *gradient = part(gradients), *weight = part(weights), *velocity = part(velocities);
    const float rate = rates[own.tensor], momentum = options[0],
                factor = factors.floats()[own.tensor];
    const Size columns = weights[own.tensor].shape[1], rows = own.count / columns;
    const Matrix both = scratch(room, 2 * rows, columns, columns);
#pragma omp simd
    for (Size at = 0; at < own.count; ++at) {
      velocity[at] = velocity[at] * momentum + gradient[at] * factor;
      both.data[at] = velocity[at] * momentum + gradient[at] * factor;
    }
    const float* step =
        orthogonalise(both.some_rows(0, rows), both.some_rows(rows, rows), options[1]).data;
    const float kept = 1 - rate * decays[own.tensor];
    const float length = rate * 0.2f * std::sqrt(static_cast<float>(std::max(rows, columns)));
#pragma omp simd
    for (Size at = 0; at < own.count; ++at) weight[at] = weight[at] * kept - length * step[at];
  });
  arguments.next().floats()[0] = 0;
}

// share [1], K weights, K averages, each of which moves by that share towards its weight -> done
// [1]
OPERATOR(MoveAverages) {
  const float share = arguments.next().floats()[0];
  const Size count = (arguments.count - 2) / 2;
  const std::vector<Tensor> weights = arguments.next(count), averages = arguments.next(count);
  const std::vector<Stretch> stretches = stretches_of(weights);
  for_each_row(stretches.size(), kStretch, [&](Size index) {
    const Stretch own = stretches[index];
    const float* weight = weights[own.tensor].floats() + own.first;
    float* average = averages[own.tensor].floats() + own.first;
    for (Size at = 0; at < own.count; ++at) average[at] += share * (weight[at] - average[at]);
  });
  arguments.next().floats()[0] = 0;
}
