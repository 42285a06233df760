// The output projection, the loss and their gradients, computed for one chunk of tokens at a time.
// `Objective` and `PortableLoss` in kernels/losses.py define the loss.
//
// Shapes: N tokens, V vocabulary size, C hidden size.
//
// Each thread works on one slice of the vocabulary, so the threads exchange only a few sums for
// each token. With R-Drop the model makes two forward passes, and each token has logits from both.
#include "vectors.h"

namespace {

// The options of the loss, which the operator receives as a tensor [7]. The label-smoothed target
// gives `uniform_mass` to every token of the vocabulary, and an additional `label_mass` to the
// label. `chunk_size` is the largest number of rows whose logits are in memory at once.
struct Options {
  float label_mass, uniform_mass;
  LogitTransform transform;
  float z_loss, r_drop, chunk_size;
};

// The logits of one token from one forward pass, within one slice of the vocabulary.
struct LogitSlice {
  float* logits;
  const float* other_logits;  // The logits from R-Drop's other pass, or null without R-Drop.
  Size count, label;  // `label` counts from the start of the slice, and may be outside the slice.

  bool has_label() const { return label >= 0 && label < count; }
};

// The sums from which the loss of one token in one pass is computed. They cover one slice of the
// vocabulary, and `add` merges the sums of several slices.
struct SoftmaxSums {
  float max_logit = -INFINITY;
  float exp_sum = 0;       // The sum of exp(logit - max_logit).
  float gap_sum = 0;       // The sum of exp(logit - max_logit) * (logit - other pass's logit).
  float target_logit = 0;  // The expected logit under the smoothed target.

  SoftmaxSums() = default;
  SoftmaxSums(LogitSlice slice, const Options& options)
      : max_logit(max_value(slice.logits, slice.count)) {
    if (options.uniform_mass) target_logit = options.uniform_mass * sum(slice.logits, slice.count);
    if (slice.has_label()) target_logit += options.label_mass * slice.logits[slice.label];
    if (!slice.other_logits) {
      exp_sum = sum_of_exponentials(slice.logits, max_logit, slice.count);
      return;
    }
    float exp_total = 0, gap_total = 0, shift = max_logit;
#pragma omp simd reduction(+ : exp_total, gap_total)
    for (Size index = 0; index < slice.count; ++index) {
      const float exp_logit = exponential(slice.logits[index] - shift);
      exp_total += exp_logit;
      gap_total += exp_logit * (slice.logits[index] - slice.other_logits[index]);
    }
    exp_sum = exp_total;
    gap_sum = gap_total;
  }

  void add(const SoftmaxSums& other) {
    const float new_max = std::max(max_logit, other.max_logit);
    const float old_scale = exponential(max_logit - new_max),
                other_scale = exponential(other.max_logit - new_max);
    exp_sum = exp_sum * old_scale + other.exp_sum * other_scale;
    gap_sum = gap_sum * old_scale + other.gap_sum * other_scale;
    max_logit = new_max;
    target_logit += other.target_logit;
  }

  double logsumexp() const { return max_logit + std::log(double{exp_sum}); }
  float mean_gap() const { return gap_sum / exp_sum; }
  // For R-Drop, the `mean_gap` values of the two passes add up to KL(p || q) + KL(q || p).
  double loss(const Options& options) const {
    return logsumexp() * (1 + options.z_loss * logsumexp()) - target_logit +
           options.r_drop / 2 * mean_gap();
  }
};

// Overwrites the logits with the gradient of weight * loss. `twin` is the same token in R-Drop's
// other pass, and is overwritten too. Without R-Drop, `twin` is the same as `slice`.
template <bool kHasTwoPasses, bool kIsCapped>
void logits_to_gradients(LogitSlice slice, SoftmaxSums sums, LogitSlice twin, SoftmaxSums twin_sums,
                         float weight, Options options) {
  const float kl_weight = kHasTwoPasses ? options.r_drop / 2 : 0, offset = options.uniform_mass;
  const auto probability_factor = [&](const SoftmaxSums& pass_sums) -> float {
    return 1 + 2 * options.z_loss * pass_sums.logsumexp() + kl_weight * (1 - pass_sums.mean_gap());
  };
  const auto derivative = [transform = options.transform, weight](float value) {
    return weight * (kIsCapped ? transform.capped_derivative(value) : transform.scale);
  };
  const float factor = probability_factor(sums), twin_factor = probability_factor(twin_sums);
  const float inverse = 1 / sums.exp_sum, twin_inverse = 1 / twin_sums.exp_sum;
  const float label_derivative = slice.has_label() ? derivative(slice.logits[slice.label]) : 0;
  const float twin_label_derivative = slice.has_label() ? derivative(twin.logits[slice.label]) : 0;
#pragma omp simd
  for (Size index = 0; index < slice.count; ++index) {
    const float logit = slice.logits[index], p = exponential(logit - sums.max_logit) * inverse;
    if constexpr (kHasTwoPasses) {
      const float twin_logit = twin.logits[index],
                  q = exponential(twin_logit - twin_sums.max_logit) * twin_inverse;
      slice.logits[index] = derivative(logit) * (p * (factor + kl_weight * (logit - twin_logit)) -
                                                 kl_weight * q - offset);
      twin.logits[index] =
          derivative(twin_logit) *
          (q * (twin_factor + kl_weight * (twin_logit - logit)) - kl_weight * p - offset);
    } else {
      slice.logits[index] = derivative(logit) * (p * factor - offset);
    }
  }
  if (!slice.has_label()) return;
  slice.logits[slice.label] -= label_derivative * options.label_mass;
  if (kHasTwoPasses) twin.logits[slice.label] -= twin_label_derivative * options.label_mass;
}

// The tokens that are processed together. `states` and `dstates` are [passes * tokens, C]: all rows
// of the first pass come before those of the second. `labels` and `weights` are [tokens].
struct Chunk {
  Matrix states, dstates;
  const int32_t* labels;
  const float* weights;
  Size tokens;
};

// Returns the weighted sum of the chunk's losses, and writes `chunk.dstates`. It sets `dtable` to
// the chunk's gradient plus beta * dtable, unless `dtable` has only one row.
double run_chunk(const Chunk& chunk, Matrix table, Matrix dtable, float beta,
                 const Options& options, FactorType factor_type) {
  const Size rows = chunk.states.rows, tokens = chunk.tokens, passes = rows / tokens;
  const Size slices = std::min(parts_for(rows * table.rows), (table.rows + 255) / 256);
  const Size stride = padded_stride(table.rows / slices + 1), width = table.columns;
  thread_local std::vector<float> logit_buffer, dstate_buffer;
  const Matrix all_logits = scratch(logit_buffer, slices * rows, stride, stride);
  const Matrix all_dstates = scratch(dstate_buffer, slices * rows, width, width);
  // Runs `task` for each slice of the vocabulary in parallel. The task receives the slice's logits
  // [rows, slice size], its first token id, its first row in the buffers, and a function that
  // returns the LogitSlice of a row.
  const auto for_each_slice = [&](auto task) {
    for_each_range(table.rows, slices, [&](Size first_id, Size last_id, Size slice) {
      const Matrix logits =
          all_logits.slice_rows(slice * rows, rows).slice_columns(0, last_id - first_id);
      task(logits, first_id, slice * rows, [&](Size row) {
        const float* other_logits = passes > 1 ? logits.row((row + tokens) % rows) : nullptr;
        return LogitSlice{logits.row(row), other_logits, logits.columns,
                          chunk.labels[row % tokens] - first_id};
      });
    });
  };

  // The forward pass computes the logits and their sums in each slice, and then merges the sums.
  std::vector<SoftmaxSums> slice_sums(slices * rows), sums(rows);
  for_each_slice([&](Matrix logits, Size first_id, Size first_row, auto slice_of) {
    multiply({chunk.states, table.slice_rows(first_id, logits.columns).transposed(), logits},
             factor_type);
    for (Size row = 0; row < rows; ++row) options.transform.apply(logits.row(row), logits.columns);
    for (Size row = 0; row < rows; ++row) slice_sums[first_row + row] = {slice_of(row), options};
  });
  double total = 0;
  for (Size row = 0; row < rows; ++row) {
    for (Size slice = 0; slice < slices; ++slice) sums[row].add(slice_sums[slice * rows + row]);
    total += chunk.weights[row % tokens] * sums[row].loss(options) / passes;
  }

  // The backward pass turns the logits into their gradients, and multiplies those by the table and
  // by the states.
  const auto run =
      options.transform.cap
          ? (passes > 1 ? logits_to_gradients<true, true> : logits_to_gradients<false, true>)
          : (passes > 1 ? logits_to_gradients<true, false> : logits_to_gradients<false, false>);
  for_each_slice([&](Matrix logits, Size first_id, Size first_row, auto slice_of) {
    for (Size row = 0, twin = rows - tokens; row < tokens; ++row, ++twin) {
      run(slice_of(row), sums[row], slice_of(twin), sums[twin], chunk.weights[row] / passes,
          options);
    }
    multiply({logits, table.slice_rows(first_id, logits.columns),
              all_dstates.slice_rows(first_row, rows)},
             factor_type);
    if (dtable.rows < table.rows) return;
    multiply(
        {logits.transposed(), chunk.states, dtable.slice_rows(first_id, logits.columns), 1, beta},
        factor_type);
  });
  sum_blocks(all_dstates, slices, chunk.dstates);
  return total;
}

}  // namespace

// Computes the weighted sum of the tokens' losses, and its gradients. No logits are computed for a
// token with the weight 0, such as padding or a prompt.
// Inputs: states [N, C] ([2 * N, C] with R-Drop), table [V, C] (the output projection),
// labels [N, 1] (int32), weights [N, 1], options [7] (see `Options`).
// Outputs: loss [1], dstates (with the shape of states), dtable [V, C]. For a frozen table, dtable
// is [1, 1] and is not computed.
OPERATOR_WITH_PRODUCTS(Loss) {
  const Matrix states = arguments.next().matrix(), table = arguments.next().matrix();
  const Tensor labels = arguments.next();
  const float* weights = arguments.next().floats();
  const Options options = *static_cast<const Options*>(arguments.next().data);
  float* loss = arguments.next().floats();
  const Matrix dstates = arguments.next().matrix(), dtable = arguments.next().matrix();
  const Size tokens = labels.size(), passes = states.rows / tokens, width = states.columns;
  check_ids(labels.ints(), tokens, table.rows);
  std::vector<Size> kept_tokens;
  std::vector<int32_t> kept_labels;
  std::vector<float> kept_weights;
  for (Size token = 0; token < tokens; ++token) {
    if (weights[token] == 0) continue;
    kept_tokens.push_back(token);
    kept_labels.push_back(labels.ints()[token]);
    kept_weights.push_back(weights[token]);
  }
  const Size kept = kept_tokens.size();
  std::fill_n(dstates.data, dstates.rows * width, 0.0f);
  if (!kept || dtable.rows < table.rows) std::fill_n(dtable.data, dtable.rows * dtable.columns, 0);
  thread_local std::vector<float> buffer;
  const Size tokens_per_chunk =
      std::max<Size>(std::min<Size>(options.chunk_size, states.rows) / passes, 1);
  double total = 0;
  for (Size first = 0; first < kept; first += tokens_per_chunk) {
    const Size count = std::min(tokens_per_chunk, kept - first), rows = passes * count;
    const Matrix storage = scratch(buffer, 2 * rows, width, width);
    const Chunk chunk{storage.slice_rows(0, rows), storage.slice_rows(rows, rows),
                      &kept_labels[first], &kept_weights[first], count};
    const auto batch_row = [&](Size row) {
      return row / count * tokens + kept_tokens[first + row % count];
    };
    for (Size row = 0; row < rows; ++row)
      std::copy_n(states.row(batch_row(row)), width, chunk.states.row(row));
    total += run_chunk(chunk, table, dtable, first ? 1 : 0, options, arguments.factor_type);
    for (Size row = 0; row < rows; ++row)
      std::copy_n(chunk.dstates.row(row), width, dstates.row(batch_row(row)));
  }
  *loss = total;
}
