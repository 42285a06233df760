// The optimizer steps, the gradient norms and the moving average of the weights.
//
// One call processes all K weight tensors, and changes the weights and the optimizer state in
// place. An operator needs an output, so those that work in place write 0 to an output `done` [1].
#include "vectors.h"

namespace {

constexpr Size kSpanSize = 16384;

// A range of `count` consecutive elements in the tensor with index `tensor`.
struct Span {
  Size tensor, first, count;
};

// Splits the tensors into spans of at most kSpanSize elements, which the threads then share.
std::vector<Span> split_into_spans(const std::vector<Tensor>& tensors) {
  std::vector<Span> spans;
  for (Size tensor = 0; tensor < static_cast<Size>(tensors.size()); ++tensor) {
    for (Size first = 0, size = tensors[tensor].size(); first < size; first += kSpanSize) {
      spans.push_back({tensor, first, std::min(kSpanSize, size - first)});
    }
  }
  return spans;
}

// Moves the singular values of `x` towards 1, by Keller Jordan's quintic Newton-Schulz iteration.
// `spare` must have the shape of `x`. Both are overwritten, and the result is one of the two.
Matrix orthogonalise(Matrix x, Matrix spare, Size iterations) {
  thread_local std::vector<float> gram_buffer, polynomial_buffer;
  const Size side = std::min(x.rows, x.columns), size = x.rows * x.columns;
  const Matrix gram = scratch(gram_buffer, side, side, side);
  const Matrix polynomial = scratch(polynomial_buffer, side, side, side);
  double squared_norm = 0;
  for (Size row = 0; row < x.rows; ++row) squared_norm += dot(x.row(row), x.row(row), x.columns);
  const float inverse_norm = 1 / std::max(std::sqrt(squared_norm), 1e-7);
  for (Size index = 0; index < size; ++index) x.data[index] *= inverse_norm;
  const bool is_tall = x.rows > x.columns;
  while (iterations--) {
    multiply(is_tall ? Product{x.transposed(), x, gram} : Product{x, x.transposed(), gram});
    std::copy_n(gram.data, side * side, polynomial.data);
    multiply({gram, gram, polynomial, 2.0315f, -4.7750f});
    for (Size row = 0; row < side; ++row) polynomial.row(row)[row] += 3.4445f;
    multiply(is_tall ? Product{x, polynomial, spare} : Product{polynomial, x, spare});
    std::swap(x, spare);
  }
  return x;
}

}  // namespace

// Computes the sum of the squared elements of each tensor.
// Inputs: K tensors of any shape.
// Output: squared_norms [K].
OPERATOR(SquaredNorms) {
  const std::vector<Tensor> tensors = arguments.next(arguments.count - 1);
  const std::vector<Span> spans = split_into_spans(tensors);
  std::vector<float> span_sums(spans.size());
  for_each_row(spans.size(), kSpanSize, [&](Size index) {
    const float* values = tensors[spans[index].tensor].floats() + spans[index].first;
    span_sums[index] = dot(values, values, spans[index].count);
  });
  std::vector<double> totals(tensors.size());
  for (size_t index = 0; index < span_sums.size(); ++index)
    totals[spans[index].tensor] += span_sums[index];
  std::copy(totals.begin(), totals.end(), arguments.next().floats());
}

// Makes one step of Adam with decoupled weight decay. It applies no bias correction itself.
// Inputs:
//   options [3]  beta1, beta2 and epsilon.
//   rates [K]    The learning rate of each weight.
//   decays [K]   The weight decay of each weight.
//   factors [K]  The number by which each gradient is multiplied first.
//   K gradients, K weights, K first moments (`means`) and K second moments (`squares`).
// Output: done [1].
OPERATOR(AdamStep) {
  const float* options = arguments.next().floats();
  const float *rates = arguments.next().floats(), *decays = arguments.next().floats();
  const Tensor factors = arguments.next();
  const Size count = factors.size();
  const std::vector<Tensor> gradients = arguments.next(count), weights = arguments.next(count);
  const std::vector<Tensor> means = arguments.next(count), squares = arguments.next(count);
  const std::vector<Span> spans = split_into_spans(weights);
  for_each_row(spans.size(), kSpanSize, [&](Size span_index) {
    const Span span = spans[span_index];
    const auto span_of = [&](const std::vector<Tensor>& tensors) {
      return tensors[span.tensor].floats() + span.first;
    };
    float *gradient = span_of(gradients), *weight = span_of(weights), *mean = span_of(means),
          *square = span_of(squares);
    const float rate = rates[span.tensor];
    const float beta1 = options[0], beta2 = options[1], epsilon = options[2];
    const float factor = factors.floats()[span.tensor], decay = decays[span.tensor];
#pragma omp simd
    for (Size index = 0; index < span.count; ++index) {
      const float scaled_gradient = gradient[index] * factor;
      mean[index] = mean[index] * beta1 + scaled_gradient * (1 - beta1);
      square[index] = square[index] * beta2 + scaled_gradient * scaled_gradient * (1 - beta2);
      weight[index] -=
          rate * (mean[index] / (std::sqrt(square[index]) + epsilon) + decay * weight[index]);
    }
  });
  arguments.next().floats()[0] = 0;
}

// Makes one step of Muon, with Nesterov momentum and decoupled weight decay.
// Inputs:
//   options [2]     The momentum, and the number of Newton-Schulz iterations.
//   rates [K], decays [K], factors [K]  As for AdamStep.
//   stacked [M, 3]  int32. A weight can hold several matrices, such as Q, K and V, which are
//                   orthogonalised separately. Each of the M matrices has a row here: the index of
//                   its weight, its first row in that weight, and its number of rows.
//   K gradients, K weights and K momentum buffers (`velocities`).
// Output: done [1].
OPERATOR(MuonStep) {
  const float* options = arguments.next().floats();
  const float *rates = arguments.next().floats(), *decays = arguments.next().floats();
  const Tensor factors = arguments.next();
  const Tensor stacked = arguments.next();
  const Size count = factors.size();
  const std::vector<Tensor> gradients = arguments.next(count), weights = arguments.next(count);
  const std::vector<Tensor> velocities = arguments.next(count);
  std::vector<Span> matrices;
  for (const int32_t* entry = stacked.ints(); entry < stacked.ints() + stacked.size(); entry += 3) {
    matrices.push_back(
        {entry[0], entry[1] * weights[entry[0]].shape[1], entry[2] * weights[entry[0]].shape[1]});
  }
  run_tasks(matrices.size(), [&](Size span_index) {
    thread_local std::vector<float> buffer;
    const Span span = matrices[span_index];
    const auto span_of = [&](const std::vector<Tensor>& tensors) {
      return tensors[span.tensor].floats() + span.first;
    };
    float *gradient = span_of(gradients), *weight = span_of(weights),
          *velocity = span_of(velocities);
    const float rate = rates[span.tensor];
    const float momentum = options[0];
    const float factor = factors.floats()[span.tensor];
    const Size columns = weights[span.tensor].shape[1], rows = span.count / columns;
    const Matrix storage = scratch(buffer, 2 * rows, columns, columns);
#pragma omp simd
    for (Size index = 0; index < span.count; ++index) {
      velocity[index] = velocity[index] * momentum + gradient[index] * factor;
      storage.data[index] = velocity[index] * momentum + gradient[index] * factor;
    }
    const float* step =
        orthogonalise(storage.slice_rows(0, rows), storage.slice_rows(rows, rows), options[1]).data;
    const float decay_factor = 1 - rate * decays[span.tensor];
    const float step_size = rate * 0.2f * std::sqrt(static_cast<float>(std::max(rows, columns)));
#pragma omp simd
    for (Size index = 0; index < span.count; ++index)
      weight[index] = weight[index] * decay_factor - step_size * step[index];
  });
  arguments.next().floats()[0] = 0;
}

// Updates the moving averages of the weights: average += fraction * (weight - average).
// Inputs: fraction [1], K weights, K averages.
// Output: done [1].
OPERATOR(MoveAverages) {
  const float fraction = arguments.next().floats()[0];
  const Size count = (arguments.count - 2) / 2;
  const std::vector<Tensor> weights = arguments.next(count), averages = arguments.next(count);
  const std::vector<Span> spans = split_into_spans(weights);
  for_each_row(spans.size(), kSpanSize, [&](Size span_index) {
    const Span span = spans[span_index];
    const float* weight = weights[span.tensor].floats() + span.first;
    float* average = averages[span.tensor].floats() + span.first;
    for (Size index = 0; index < span.count; ++index)
      average[index] += fraction * (weight[index] - average[index]);
  });
  arguments.next().floats()[0] = 0;
}
