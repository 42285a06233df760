// The operators that only decoding uses.
//
// Shapes: N hypotheses, T keys for each hypothesis, V vocabulary size, C input width, F output
// width, H query heads, G key/value heads, D head size.
//
// A BLAS repacks a weight [F, C] on every call. With few rows, that takes as long as the product.
// It does not repack a narrow matrix, so weights are stored as panels [F / W, C, W] of W columns.
// A weight that must not be copied is passed as [F, C] instead. Each W rows of it are then treated
// as one panel.
#include "vectors.h"

namespace {

// This many input rows stay in the cache while they are multiplied by one panel after another.
constexpr Size kRowsPerBlock = 192;
// This is W for a weight that is passed as [F, C].
constexpr Size kUnpackedWidth = 64;
// `top_k` skips this many values at once if none of them is large enough.
constexpr Size kScanWidth = 32;

// Computes y = x * panels + bias + beta * y.
void multiply_panels(Matrix x, Tensor panels, Tensor bias, float beta, Matrix y) {
  const bool is_packed = panels.rank == 3;
  const Size width = is_packed ? panels.shape[2] : kUnpackedWidth;
  const Size panel_count = (y.columns + width - 1) / width;
  const Size groups = (x.rows + kRowsPerBlock - 1) / kRowsPerBlock;
  const Size parts = parts_for(panels.size() * (x.rows + 8) / 16);
  // If the weight is small compared with x, the work is split by rows. Each thread then gets the
  // rows that it processed in the previous operator, which are still in its cache.
  const Size row_groups = y.columns <= 4 * x.rows ? round_up(groups, parts) : groups;
  for_each_row(
      row_groups * panel_count, panels.size() / panel_count * (x.rows / row_groups + 8) / 16,
      [&](Size task) {
        const Size group = task / panel_count, panel = task % panel_count;
        const Size first_column = panel * width;
        const Size first_row = x.rows * group / row_groups;
        const Size rows = x.rows * (group + 1) / row_groups - first_row;
        const Matrix out =
            y.slice_rows(first_row, rows)
                .slice_columns(first_column, std::min(width, y.columns - first_column));
        const Matrix stored = panels.matrix();
        const Matrix weight =
            is_packed
                ? stored.slice_rows(panel * x.columns, x.columns).slice_columns(0, out.columns)
                : stored.slice_rows(first_column, out.columns).transposed();
        multiply({x.slice_rows(first_row, rows), weight, out, 1, beta});
        for (Size row = 0; bias && row < rows; ++row)
          add_scaled(out.row(row), bias.floats() + first_column, 1, out.columns);
      });
}

// Writes the indices of the `count` largest values to `top_indices`, largest value first. Among
// equal values, the lower index comes first.
void top_k(const float* values, Size size, int32_t* top_indices, Size count) {
  Size selected = 0;
  float threshold = 0;  // The smallest of the values that are selected so far.
  for (Size first = 0; first < size; first += kScanWidth) {
    const Size length = std::min(kScanWidth, size - first);
    if (selected == count && length == kScanWidth &&
        !any_above(values + first, kScanWidth, threshold))
      continue;
    for (Size index = first; index < first + length; ++index) {
      if (selected == count && !(values[index] > threshold)) continue;
      Size position = selected < count ? selected++ : count - 1;
      for (; position > 0 && values[top_indices[position - 1]] < values[index]; --position)
        top_indices[position] = top_indices[position - 1];
      top_indices[position] = index;
      threshold = values[top_indices[selected - 1]];
    }
  }
}

// The KV cache of one layer, with the attention's sizes. Each row of `rows` [slots, 2 * G * D]
// holds the keys and then the values of one token. `group_size` is H / G.
struct KvCache {
  Matrix rows;
  Size heads, group_size, head_size;
  float scale;
};

// Computes the attention of one hypothesis: query [H * D] gives context [H * D]. The loops over a
// head are very short, so the common head sizes are template arguments. 0 means any head size.
template <Size kHeadSize>
void attend(const float* query, const KvCache& cache, const int32_t* slot_mapping, Size length,
            const float* bias, float* context) {
  thread_local std::vector<float> buffer;
  // These variables are not const, because GCC 7 crashes if they are.
  Size size = kHeadSize ? kHeadSize : cache.head_size, width = cache.rows.columns / 2;
  const Matrix scores = scratch(buffer, cache.heads, length, round_up(length, kLanes));
  // Calls `use` for each cached token and head. `offset` is 0 for the keys and `width` for the
  // values.
  const auto for_each_head = [&](Size offset, auto use) {
    for (Size key = 0; key < length; ++key) {
      if (slot_mapping[key] < 0) continue;
      const float* stored = cache.rows.row(slot_mapping[key]) + offset;
      for (Size head = 0, head_in_group = 0; head < cache.heads; ++head) {
        use(stored, head * size, scores.row(head)[key]);
        if (++head_in_group == cache.group_size) {
          head_in_group = 0;
          stored += size;
        }
      }
    }
  };
  std::fill_n(scores.data, cache.heads * scores.stride, -INFINITY);
  for_each_head(0, [&](const float* key, Size head_start, float& score) {
    score = cache.scale * dot(query + head_start, key, size);
    for (Size line = 0; line < size; line += kCacheLine) __builtin_prefetch(key + width + line);
  });
  for (Size head = 0; head < cache.heads; ++head) {
    if (bias) add_scaled(scores.row(head), bias + head * length, 1, length);
    softmax(scores.row(head), scores.stride);
  }
  std::fill_n(context, cache.heads * size, 0.0f);
  for_each_head(width, [&](const float* value, Size head_start, float weight) {
    add_scaled(context + head_start, value, weight, size);
  });
}

}  // namespace

// Computes a linear layer from a weight in panels: y = x * panels + bias + beta * y.
// Inputs: x [N, C], panels, optional bias [F], beta [1].
// Output: y [N, F].
OPERATOR(PanelLinear) {
  const Matrix x = arguments.next().matrix();
  const Tensor panels = arguments.next(), bias = arguments.next();
  const float beta = arguments.next().floats()[0];
  multiply_panels(x, panels, bias, beta, arguments.next().matrix());
}

// Computes the attention of one new token for each hypothesis, over the KV cache.
// Inputs:
//   queries [N, H * D]        A row may continue with the new token's keys and values [2 * G * D].
//                             They are then first stored in the hypothesis's last slot.
//   cache [slots, 2 * G * D]
//   slot_mapping [N, T]       int32. The cache row of each key of each hypothesis, or -1 for no
//                             key. Beams share cache rows in this way, so no row is ever moved.
//   bias [H, T]               Optional. A position bias.
//   options [4]               H, G, D and the scale of the scores.
// Output: context [N, H * D].
OPERATOR(CachedAttention) {
  const Matrix queries = arguments.next().matrix(), rows = arguments.next().matrix();
  const Tensor slot_mapping = arguments.next(), bias = arguments.next();
  const float* options = arguments.next().floats();
  const Matrix context = arguments.next().matrix();
  const Size heads = options[0], key_heads = options[1], size = options[2];
  const Size length = slot_mapping.shape[1];
  const KvCache cache{rows, heads, heads / key_heads, size, options[3]};
  const auto run = size == 32 ? attend<32> : size == 64 ? attend<64> : attend<0>;
  for_each_row(queries.rows, length * rows.columns, [&](Size row) {
    if (queries.columns > context.columns) {
      std::copy_n(queries.row(row) + context.columns, rows.columns,
                  rows.row(slot_mapping.ints()[(row + 1) * length - 1]));
    }
    run(queries.row(row), cache, slot_mapping.ints() + row * length, length,
        bias ? bias.floats() : nullptr, context.row(row));
  });
}

// Projects each state onto the vocabulary, and returns the log-probabilities of K tokens.
// Inputs:
//   states [N, C]
//   panels          The output projection.
//   bias [V]        Optional.
//   transform [2]   See `LogitTransform`.
//   options [2]     int32. V, and 1 to select the top K tokens or 0 to score the given tokens.
//   tokens [N, K]   int32. The tokens to score. When selecting, the operator first overwrites them
//                   with the K most likely tokens.
// Outputs: logsumexp [N] of the logits, and log_probs [N, K] of the tokens.
OPERATOR(LogProbabilities) {
  const Matrix states = arguments.next().matrix();
  const Tensor panels = arguments.next(), bias = arguments.next();
  const LogitTransform transform = *static_cast<const LogitTransform*>(arguments.next().data);
  const int32_t* options = arguments.next().ints();
  int32_t* all_tokens = arguments.next().ints();
  float* logsumexp = arguments.next().floats();
  const Matrix log_probs = arguments.next().matrix();
  const Size vocab_size = options[0], selects_top_k = options[1];
  if (!selects_top_k) check_ids(all_tokens, log_probs.rows * log_probs.columns, vocab_size);
  thread_local std::vector<float> buffer;
  for (Size first = 0; first < states.rows; first += kRowsPerBlock) {
    const Matrix block = states.slice_rows(first, std::min(kRowsPerBlock, states.rows - first));
    const Matrix logits = scratch(buffer, block.rows, vocab_size, padded_stride(vocab_size));
    multiply_panels(block, panels, bias, 0, logits);
    for_each_row(block.rows, 4 * vocab_size, [&](Size row) {
      float *row_logits = logits.row(row), *out = log_probs.row(first + row);
      int32_t* tokens = all_tokens + (first + row) * log_probs.columns;
      transform.apply(row_logits, vocab_size);
      if (selects_top_k) top_k(row_logits, vocab_size, tokens, log_probs.columns);
      const float max_logit =
          selects_top_k ? row_logits[tokens[0]] : max_value(row_logits, vocab_size);
      for (Size index = 0; index < log_probs.columns; ++index)
        out[index] = row_logits[tokens[index]] - max_logit;
      const float log_sum = std::log(sum_of_exponentials(row_logits, max_logit, vocab_size));
      for (Size index = 0; index < log_probs.columns; ++index) out[index] -= log_sum;
      logsumexp[first + row] = max_logit + log_sum;
    });
  }
}
