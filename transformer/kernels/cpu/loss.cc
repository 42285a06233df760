// The output projection with its smoothed cross-entropy and their gradients, a chunk at a time.
// N tokens, V pieces, C wide.
//
// Each thread keeps to one slice of the vocabulary, so only a few sums a token pass between cores.
#include "vectors.h"

namespace {

// The smoothed target is `everywhere` on every piece, and `on_label` more on the label.
struct Options {
  float on_label, everywhere, chunk;
};

// What a slice, or all slices together, know of one token's logits.
struct Sums {
  float most = -INFINITY, exponentials = 0;  // the latter are of logit - most
  float expected = 0;                        // under the smoothed target

  Sums() = default;
  Sums(const float* logits, Size count, Size label, Options options) {
    most = largest(logits, count);
    exponentials = sum_of_exponentials(logits, most, count);
    if (options.everywhere) expected = options.everywhere * sum(logits, count);
    if (label >= 0 && label < count) expected += options.on_label * logits[label];
  }
  void add(const Sums& other) {
    const float both = std::max(most, other.most);
    exponentials = exponentials * exponential(most - both) +
                   other.exponentials * exponential(other.most - both);
    most = both, expected += other.expected;
  }
  double log_total() const { return most + std::log(double{exponentials}); }
};

// Replaces a slice of a token's logits by the gradient of `weight` times its loss.
void to_gradient(float* logits, Size count, Size label, float weight, Sums all, Options options) {
  const float factor = weight / all.exponentials, offset = weight * options.everywhere;
#pragma omp simd
  for (Size at = 0; at < count; ++at)
    logits[at] = exponential(logits[at] - all.most) * factor - offset;
  if (label >= 0 && label < count) logits[label] -= weight * options.on_label;
}

}  // namespace

// states [N, C], table [V, C], labels [N, 1], weights [N, 1], Options
// -> the weighted sum of the losses [1], dstates, dtable
OPERATOR(Loss) {
  const Matrix states = arguments.next().matrix(), table = arguments.next().matrix();
  const int32_t* labels = arguments.next().ints();
  const float* weights = arguments.next().floats();
  const Options options = *static_cast<const Options*>(arguments.next().data);
  float* loss = arguments.next().floats();
  const Matrix dstates = arguments.next().matrix(), dtable = arguments.next().matrix();
  const Size chunk = std::min<Size>(options.chunk, states.rows);
  const Size slices = std::min(parts_for(chunk * table.rows), (table.rows + 255) / 256);
  const Size stride = spread_out(table.rows / slices + 1);
  thread_local std::vector<float> logit_room, dstate_room;
  const Matrix all_logits = scratch(logit_room, slices * chunk, stride, stride);
  const Matrix all_dstates = scratch(dstate_room, slices * chunk, states.columns, states.columns);
  std::vector<Sums> of_slices(slices * chunk);
  double total = 0;
  for (Size first = 0; first < states.rows; first += chunk) {
    const Matrix some = states.some_rows(first, std::min(chunk, states.rows - first));
    const auto for_each_slice = [&](auto task) {
      run_shares(table.rows, slices, [&](Size left, Size right, Size slice) {
        task(all_logits.some_rows(slice * chunk, some.rows).some_columns(0, right - left), left,
             slice * chunk);
      });
    };
    for_each_slice([&](Matrix logits, Size left, Size top) {
      multiply({some, table.some_rows(left, logits.columns).transposed(), logits});
      for (Size row = 0; row < some.rows; ++row) {
        of_slices[top + row] = {logits.row(row), logits.columns, labels[first + row] - left,
                                options};
      }
    });
    std::vector<Sums> sums(some.rows);
    for (Size row = 0; row < some.rows; ++row) {
      for (Size slice = 0; slice < slices; ++slice) sums[row].add(of_slices[slice * chunk + row]);
      const bool is_piece = labels[first + row] >= 0 && labels[first + row] < table.rows;
      if (!is_piece) throw std::exception();
      total += weights[first + row] * (sums[row].log_total() - sums[row].expected);
    }
    for_each_slice([&](Matrix logits, Size left, Size top) {
      for (Size row = 0; row < some.rows; ++row) {
        to_gradient(logits.row(row), logits.columns, labels[first + row] - left,
                    weights[first + row], sums[row], options);
      }
      multiply(
          {logits, table.some_rows(left, logits.columns), all_dstates.some_rows(top, some.rows)});
      multiply({logits.transposed(), some, dtable.some_rows(left, logits.columns), 1,
                first ? 1.0f : 0.0f});
    });
    add_up(all_dstates, slices, dstates.some_rows(first, some.rows));
  }
  *loss = total;
}
