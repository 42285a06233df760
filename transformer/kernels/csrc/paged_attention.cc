// Attention over a paged KV cache whose blocks hold one token each.
//
// Shapes: N new tokens, S sequences, T keys, H query heads, G key/value heads, D head size.
//
// With blocks of one token, beams share the cache up to the token at which they part, and no key
// or value is ever copied.
#include "simd.h"

namespace {

// A sequence with at least this many new tokens is faster with matrix products.
constexpr Size kMinQueriesForProducts = 96;
constexpr Size kQueriesPerProduct = 64;

// The sizes of the attention. Operators receive H, G, D, the scale and `may_use_products` as a
// tensor [5].
struct Heads {
  Size count, group_size, size, kv_width;
  float scale;
  bool may_use_products;  // These are faster for a long sequence, but round differently.

  explicit Heads(const float* options)
      : count(options[0]),
        group_size(options[0] / options[1]),
        size(options[2]),
        kv_width(options[1] * options[2]),
        scale(options[3]),
        may_use_products(options[4]) {}
};

// Turns dot products into attention weights in place, except for the division by their sum. Returns
// that sum. `scores` must have room up to the next multiple of the SIMD width.
inline float unnormalised_weights(float* scores, Size length, float scale, const float* bias) {
  const Size padded = round_up(length, kSimdLanes);
  Simd maxima = broadcast(-INFINITY);
  for (Size key = 0; key < padded; key += kSimdLanes) {
    Simd values = simd_at(scores + key) * scale;
    if (bias) values += simd_at(bias + key);
    values = lane_indices() < static_cast<int32_t>(length - key) ? values : broadcast(-INFINITY);
    maxima = lane_max(simd_at(scores + key) = values, maxima);
  }
  return exponentiate(scores, max_of_lanes(maxima), padded);
}

// The keys and values that one query sees.
struct Keys {
  // The address of each token's keys [G * D], which its values follow. The last address is repeated
  // up to the next multiple of the SIMD width.
  const float* const* tokens;
  Size length;
  const float* bias;  // The position bias of the first head, or null.
  Size bias_stride;
};

// Computes the attention of one query [H * D]. `kVectors` is the head size in SIMD vectors. It is 0
// for any other head size.
template <int kVectors>
void attend(const float* query, const Keys& keys, const Heads& heads, float* context) {
  thread_local std::vector<float> buffer;
  const Size length = keys.length, size = kVectors ? kVectors * kSimdLanes : heads.size;
  const Matrix scores =
      scratch(buffer, heads.count, length, round_up(length, kSimdLanes) + kSimdLanes);
  for (Size first = 0; first < length; first += kSimdLanes) {
    for (Size head = 0, offset = 0, in_group = 0; head < heads.count; ++head) {
      const float* head_query = query + head * size;
      if constexpr (kVectors > 0) {
        simd_at(scores.row(head) + first) = sums_of_lanes([&](int key) {
          const float* stored = keys.tokens[first + key] + offset;
          Simd products = simd_at(head_query) * simd_at(stored);
#pragma GCC unroll 16
          for (int column = kSimdLanes; column < kVectors * kSimdLanes; column += kSimdLanes)
            products += simd_at(head_query + column) * simd_at(stored + column);
          return products;
        });
      } else {
        for (Size key = first; key < first + kSimdLanes; ++key)
          scores.row(head)[key] = dot(head_query, keys.tokens[key] + offset, size);
      }
      if (++in_group == heads.group_size) in_group = 0, offset += size;
    }
  }
  for (Size head = 0; head < heads.count; ++head) {
    const float* bias = keys.bias ? keys.bias + head * keys.bias_stride : nullptr;
    // The last value of a row of `scores` is free. It receives the factor for the row's weights.
    scores.row(head)[scores.stride - 1] =
        1 / unnormalised_weights(scores.row(head), length, heads.scale, bias);
  }
  for (Size head = 0, offset = heads.kv_width, in_group = 0; head < heads.count; ++head) {
    const float *weights = scores.row(head), factor = weights[scores.stride - 1];
    float* result = context + head * size;
    if constexpr (kVectors > 0) {
      // Two keys are added at a time to separate sums. A key beyond the last has the weight 0.
      Simd sums[2][kVectors] = {};
      for (Size key = 0; key < length; key += 2) {
#pragma GCC unroll 32
        for (int index = 0; index < 2 * kVectors; ++index) {
          const int second = index / kVectors, vector = index % kVectors;
          sums[second][vector] += weights[key + second] *
                                  simd_at(keys.tokens[key + second] + offset + vector * kSimdLanes);
        }
      }
#pragma GCC unroll 16
      for (int vector = 0; vector < kVectors; ++vector)
        simd_at(result + vector * kSimdLanes) = (sums[0][vector] + sums[1][vector]) * factor;
    } else {
      std::fill_n(result, size, 0.0f);
      for (Size key = 0; key < length; ++key)
        add_scaled(result, keys.tokens[key] + offset, weights[key] * factor, size);
    }
    if (++in_group == heads.group_size) in_group = 0, offset += size;
  }
}

auto attend_for(Size head_size) {
  if (head_size == 32) return attend<32 / kSimdLanes>;
  if (head_size == 64) return attend<64 / kSimdLanes>;
  return head_size == 128 ? attend<128 / kSimdLanes> : attend<0>;
}

// The inputs of PagedAttention, in their order.
struct PagedInputs {
  Matrix queries, cache;
  Tensor query_starts, block_tables;
  const int32_t *key_counts, *positions;
  Tensor bias;
  Heads heads;

  const float* keys_of(Size sequence, Size position) const {
    const Size slot = block_tables.ints()[sequence * block_tables.shape[1] + position];
    return cache.row(slot) + cache.columns - 2 * heads.kv_width;
  }
  const float* bias_of(Size token, Size head) const {
    return bias ? bias.matrix().row(head) + bias.shape[1] / 2 - positions[token] : nullptr;
  }
};

// Computes one head for all new tokens of a long sequence.
void attend_by_products(const PagedInputs& inputs, Size sequence, Size head,
                        const Matrix& context) {
  thread_local std::vector<float> kv_buffer, score_buffer;
  const Size start = inputs.query_starts.ints()[sequence], size = inputs.heads.size;
  const Size end = inputs.query_starts.ints()[sequence + 1], longest = inputs.key_counts[end - 1];
  const Matrix kv = scratch(kv_buffer, longest, 2 * size, padded_stride(2 * size));
  for (Size key = 0; key < longest; ++key) {
    const float* stored = inputs.keys_of(sequence, key) + head / inputs.heads.group_size * size;
    std::copy_n(stored, size, kv.row(key));
    std::copy_n(stored + inputs.heads.kv_width, size, kv.row(key) + size);
  }
  for (Size first = start; first < end; first += kQueriesPerProduct) {
    const Size count = std::min(kQueriesPerProduct, end - first);
    const Matrix visible = kv.slice_rows(0, inputs.key_counts[first + count - 1]);
    const Matrix scores = scratch(score_buffer, count, visible.rows, padded_stride(visible.rows));
    multiply({inputs.queries.slice_rows(first, count).slice_columns(head * size, size),
              visible.slice_columns(0, size).transposed(), scores});
    for (Size row = 0; row < count; ++row) {
      float* weights = scores.row(row);
      const Size length = inputs.key_counts[first + row];
      const float factor = 1 / unnormalised_weights(weights, length, inputs.heads.scale,
                                                    inputs.bias_of(first + row, head));
      for (Size key = 0; key < length; ++key) weights[key] *= factor;
      std::fill(weights + length, weights + visible.rows, 0.0f);
    }
    multiply({scores, visible.slice_columns(size, size),
              context.slice_rows(first, count).slice_columns(head * size, size)});
  }
}

}  // namespace

// Stores the keys and values of new tokens in the cache.
// Inputs: projections [N, at least 2 * G * D], of which the last columns are the keys and values,
// and slot_mapping [N] (int32).
// Output: cache [slots, 2 * G * D].
OPERATOR(WriteCache) {
  const Matrix projections = arguments.next().matrix();
  const int32_t* slot_mapping = arguments.next().ints();
  const Matrix cache = arguments.next().matrix();
  for_each_row(projections.rows, cache.columns, [&](Size row) {
    copy_floats(projections.row(row + 1) - cache.columns, cache.columns,
                cache.row(slot_mapping[row]));
  });
}

// Computes the attention of new tokens over the cache.
// Inputs:
//   queries [N, at least H * D]
//   cache [slots, at least 2 * G * D]  The last columns are the keys and values.
//   query_starts [S + 1]    int32. The index of each sequence's first new token, and then N.
//   block_tables [S, T]     int32. The slot of each key of each sequence.
//   key_counts [N]          int32. A token sees this many keys. It never falls within a sequence.
//   positions [N]           int32.
//   bias [H, 2 * L]         Optional. Column L + key position - query position is the position
//                           bias. L must be at least 16 more than the longest sequence.
//   options [5]             See `Heads`.
// Output: context [N, H * D].
OPERATOR(PagedAttention) {
  const PagedInputs inputs{arguments.next().matrix(), arguments.next().matrix(),
                           arguments.next(),          arguments.next(),
                           arguments.next().ints(),   arguments.next().ints(),
                           arguments.next(),          Heads(arguments.next().floats())};
  const Matrix context = arguments.next().matrix();
  const int32_t* starts = inputs.query_starts.ints();
  const Size sequences = inputs.block_tables.shape[0], width = inputs.block_tables.shape[1];
  const auto is_long = [&](Size sequence) {
    return inputs.heads.may_use_products &&
           starts[sequence + 1] - starts[sequence] >= kMinQueriesForProducts;
  };
  const auto attend_token = attend_for(inputs.heads.size);
  const Size parts = std::min(sequences, parts_for(context.rows * context.columns * width / 4));
  for_each_range(sequences, parts, [&](Size first, Size last, Size) {
    std::vector<const float*> tokens(round_up(width, kSimdLanes));
    for (Size sequence = first; sequence < last; ++sequence) {
      Size known = 0;
      for (Size token = starts[sequence]; token < starts[sequence + 1] && !is_long(sequence);
           ++token) {
        const Size length = inputs.key_counts[token];
        for (; known < length; ++known) tokens[known] = inputs.keys_of(sequence, known);
        std::fill_n(tokens.begin() + length, round_up(length, kSimdLanes) - length,
                    tokens[length - 1]);
        const Keys keys{tokens.data(), length, inputs.bias_of(token, 0),
                        inputs.bias ? inputs.bias.shape[1] : 0};
        attend_token(inputs.queries.row(token), keys, inputs.heads, context.row(token));
      }
    }
  });
  for (Size sequence = 0; sequence < sequences; ++sequence) {
    if (!is_long(sequence)) continue;
    run_tasks(inputs.heads.count,
              [&](Size head) { attend_by_products(inputs, sequence, head, context); });
  }
}
