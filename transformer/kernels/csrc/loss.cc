// The output projection with its loss and their gradients, a chunk at a time.
// N tokens, V pieces, C wide. `Objective` and `PortableLoss` say what is computed.
//
// Each thread keeps to one slice of the vocabulary, so only a few sums a token pass between cores.
#include "vectors.h"

namespace {

// The smoothed target is `everywhere` on every piece, and `on_label` more on the label.
struct Options {
  float on_label, everywhere;
  LogitShape shape;
  float z_loss, r_drop, chunk;
};

// One token's logits in one slice, and in one pass.
struct Slice {
  float* logits;
  const float* other;  // those of R-Drop's other pass, if there is one
  Size count, label;   // which may lie outside

  bool has_label() const { return label >= 0 && label < count; }
};

// What a slice, or all slices together, know of a token in one pass.
struct Sums {
  float most = -INFINITY, exponentials = 0;  // the latter are of logit - most
  float gaps = 0;                            // to the other pass's logits, weighted by those
  float expected = 0;                        // logit, under the smoothed target

  Sums() = default;
  Sums(Slice own, const Options& options) : most(largest(own.logits, own.count)) {
    if (options.everywhere) expected = options.everywhere * sum(own.logits, own.count);
    if (own.has_label()) expected += options.on_label * own.logits[own.label];
    if (!own.other) {
      exponentials = sum_of_exponentials(own.logits, most, own.count);
      return;
    }
    float plain = 0, weighted = 0, shift = most;
#pragma omp simd reduction(+ : plain, weighted)
    for (Size at = 0; at < own.count; ++at) {
      const float share = exponential(own.logits[at] - shift);
      plain += share, weighted += share * (own.logits[at] - own.other[at]);
    }
    exponentials = plain, gaps = weighted;
  }

  void add(const Sums& more) {
    const float both = std::max(most, more.most);
    const float old_share = exponential(most - both), new_share = exponential(more.most - both);
    exponentials = exponentials * old_share + more.exponentials * new_share;
    gaps = gaps * old_share + more.gaps * new_share;
    most = both, expected += more.expected;
  }

  double log_total() const { return most + std::log(double{exponentials}); }
  float mean_gap() const { return gaps / exponentials; }
  // The two passes' mean gaps add up to the two divergences.
  double loss(const Options& options) const {
    return log_total() * (1 + options.z_loss * log_total()) - expected +
           options.r_drop / 2 * mean_gap();
  }
};

// Replaces logits by the gradient of `weight` times the loss. `twin` is the other pass, or `own`.
template <bool kHasTwoPasses, bool kIsCapped>
void to_gradient(Slice own, Sums sums, Slice twin, Sums twin_sums, float weight, Options options) {
  const float pull = kHasTwoPasses ? options.r_drop / 2 : 0, offset = options.everywhere;
  const auto of_own_probability = [&](const Sums& one) -> float {
    return 1 + 2 * options.z_loss * one.log_total() + pull * (1 - one.mean_gap());
  };
  const auto slope = [shape = options.shape, weight](float logit) {
    return weight * (kIsCapped ? shape.capped_slope(logit) : shape.scale);
  };
  const float own_factor = of_own_probability(sums), twin_factor = of_own_probability(twin_sums);
  const float own_inverse = 1 / sums.exponentials, twin_inverse = 1 / twin_sums.exponentials;
  const float own_at_label = own.has_label() ? slope(own.logits[own.label]) : 0;
  const float twin_at_label = own.has_label() ? slope(twin.logits[own.label]) : 0;
#pragma omp simd
  for (Size at = 0; at < own.count; ++at) {
    const float a = own.logits[at], p = exponential(a - sums.most) * own_inverse;
    if constexpr (kHasTwoPasses) {
      const float b = twin.logits[at], q = exponential(b - twin_sums.most) * twin_inverse;
      own.logits[at] = slope(a) * (p * (own_factor + pull * (a - b)) - pull * q - offset);
      twin.logits[at] = slope(b) * (q * (twin_factor + pull * (b - a)) - pull * p - offset);
    } else {
      own.logits[at] = slope(a) * (p * own_factor - offset);
    }
  }
  if (!own.has_label()) return;
  own.logits[own.label] -= own_at_label * options.on_label;
  if (kHasTwoPasses) twin.logits[own.label] -= twin_at_label * options.on_label;
}

// Some tokens. With two passes, `states` has the rows of one and then those of the other.
struct Chunk {
  Matrix states, dstates;
  const int32_t* labels;
  const float* weights;
  Size tokens;
};

// Returns the weighted sum of the losses. `kept` times what `dtable` held stays.
double run_chunk(const Chunk& chunk, Matrix table, Matrix dtable, float kept,
                 const Options& options, bool in_bf16) {
  const Size rows = chunk.states.rows, tokens = chunk.tokens, passes = rows / tokens;
  const Size slices = std::min(parts_for(rows * table.rows), (table.rows + 255) / 256);
  const Size stride = spread_out(table.rows / slices + 1), width = table.columns;
  thread_local std::vector<float> logit_room, dstate_room;
  const Matrix all_logits = scratch(logit_room, slices * rows, stride, stride);
  const Matrix all_dstates = scratch(dstate_room, slices * rows, width, width);
  const auto for_each_slice = [&](auto task) {
    run_shares(table.rows, slices, [&](Size left, Size right, Size slice) {
      const Matrix logits = all_logits.some_rows(slice * rows, rows).some_columns(0, right - left);
      task(logits, left, slice * rows, [&](Size row) {
        const float* other = passes > 1 ? logits.row((row + tokens) % rows) : nullptr;
        return Slice{logits.row(row), other, logits.columns, chunk.labels[row % tokens] - left};
      });
    });
  };

  std::vector<Sums> of_slices(slices * rows), sums(rows);
  for_each_slice([&](Matrix logits, Size left, Size top, auto slice_of) {
    multiply({chunk.states, table.some_rows(left, logits.columns).transposed(), logits}, in_bf16);
    for (Size row = 0; row < rows; ++row) options.shape.apply(logits.row(row), logits.columns);
    for (Size row = 0; row < rows; ++row) of_slices[top + row] = {slice_of(row), options};
  });
  double total = 0;
  for (Size row = 0; row < rows; ++row) {
    for (Size slice = 0; slice < slices; ++slice) sums[row].add(of_slices[slice * rows + row]);
    total += chunk.weights[row % tokens] * sums[row].loss(options) / passes;
  }

  const auto run = options.shape.cap
                       ? (passes > 1 ? to_gradient<true, true> : to_gradient<false, true>)
                       : (passes > 1 ? to_gradient<true, false> : to_gradient<false, false>);
  for_each_slice([&](Matrix logits, Size left, Size top, auto slice_of) {
    for (Size row = 0, twin = rows - tokens; row < tokens; ++row, ++twin) {
      run(slice_of(row), sums[row], slice_of(twin), sums[twin], chunk.weights[row] / passes,
          options);
    }
    multiply({logits, table.some_rows(left, logits.columns), all_dstates.some_rows(top, rows)},
             in_bf16);
    multiply({logits.transposed(), chunk.states, dtable.some_rows(left, logits.columns), 1, kept},
             in_bf16);
  });
  add_up(all_dstates, slices, chunk.dstates);
  return total;
}

}  // namespace

// states [N or 2 * N, C], table [V, C], labels [N, 1], weights [N, 1], Options
// -> the weighted sum of the losses [1], dstates, dtable
OPERATOR_ALSO_IN_BF16(Loss) {
  const Matrix states = arguments.next().matrix(), table = arguments.next().matrix();
  const Tensor labels = arguments.next();
  const float* weights = arguments.next().floats();
  const Options options = *static_cast<const Options*>(arguments.next().data);
  float* loss = arguments.next().floats();
  const Matrix dstates = arguments.next().matrix(), dtable = arguments.next().matrix();
  const Size tokens = labels.size(), passes = states.rows / tokens, width = states.columns;
  check_ids(labels.ints(), tokens, table.rows);
  thread_local std::vector<float> room;
  const Size most = std::max<Size>(std::min<Size>(options.chunk, states.rows) / passes, 1);
  double total = 0;
  for (Size first = 0; first < tokens; first += most) {
    const Size count = std::min(most, tokens - first), rows = passes * count;
    const Matrix both = scratch(room, 2 * rows, width, width);
    const Chunk chunk{both.some_rows(0, rows), both.some_rows(rows, rows), labels.ints() + first,
                      weights + first, count};
    for (Size pass = 0; pass < passes; ++pass) {
      std::copy_n(states.row(pass * tokens + first), count * width, chunk.states.row(pass * count));
    }
    total += run_chunk(chunk, table, dtable, first ? 1 : 0, options, arguments.in_bf16);
    for (Size pass = 0; pass < passes; ++pass) {
      std::copy_n(chunk.dstates.row(pass * count), count * width,
                  dstates.row(pass * tokens + first));
    }
  }
  *loss = total;
}
