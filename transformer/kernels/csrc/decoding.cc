// What only decoding needs. N hypotheses, T keys each, V pieces, H heads of size D, G of keys.
//
// A BLAS rearranges a weight [F, C] at every call, which for few rows costs as much as the product.
// Narrow panels [F / W, C, W] it reads as they are, so weights are kept like that.
// A weight that must not be copied comes as [F, C], and W of its rows then count as one panel.
#include "vectors.h"

namespace {

constexpr Size kRowsAtATime = 192;  // which stay in the cache while the panels pass
constexpr Size kUnpackedWidth = 64;
constexpr Size kGlance = 32;  // logits that are passed over together if none is good enough

// y = x * panels + bias + kept * y
void multiply_panels(Matrix x, Tensor panels, Tensor bias, float kept, Matrix y) {
  const bool is_packed = panels.rank == 3;
  const Size width = is_packed ? panels.shape[2] : kUnpackedWidth;
  const Size count = (y.columns + width - 1) / width;
  const Size groups = (x.rows + kRowsAtATime - 1) / kRowsAtATime;
  // Where the weight is the smaller, each thread keeps to the rows that it had in the last
  // operator.
  const Size parts = parts_for(panels.size() * (x.rows + 8) / 16);
  const Size row_groups = y.columns <= 4 * x.rows ? round_up(groups, parts) : groups;
  for_each_row(
      row_groups * count, panels.size() / count * (x.rows / row_groups + 8) / 16, [&](Size piece) {
        const Size group = piece / count, panel = piece % count, left = panel * width;
        const Size top = x.rows * group / row_groups,
                   rows = x.rows * (group + 1) / row_groups - top;
        const Matrix out =
            y.some_rows(top, rows).some_columns(left, std::min(width, y.columns - left));
        const Matrix stored = panels.matrix();
        const Matrix weight =
            is_packed ? stored.some_rows(panel * x.columns, x.columns).some_columns(0, out.columns)
                      : stored.some_rows(left, out.columns).transposed();
        multiply({x.some_rows(top, rows), weight, out, 1, kept});
        for (Size row = 0; bias && row < rows; ++row)
          add_scaled(out.row(row), bias.floats() + left, 1, out.columns);
      });
}

// The places of the `count` largest values, the largest first and ties to the earlier.
void find_best(const float* values, Size size, int32_t* best, Size count) {
  Size found = 0;
  float bar = 0;  // the least of those found
  for (Size first = 0; first < size; first += kGlance) {
    const Size length = std::min(kGlance, size - first);
    if (found == count && length == kGlance && !any_above(values + first, kGlance, bar)) continue;
    for (Size at = first; at < first + length; ++at) {
      if (found == count && !(values[at] > bar)) continue;
      Size place = found < count ? found++ : count - 1;
      for (; place > 0 && values[best[place - 1]] < values[at]; --place)
        best[place] = best[place - 1];
      best[place] = at;
      bar = values[best[found - 1]];
    }
  }
}

struct Cache {
  Matrix rows;
  Size heads, group, head_size;
  float scale;
};

// One hypothesis. The common head sizes are compiled in, since these loops are very short.
template <Size kHeadSize>
void attend(const float* query, const Cache& cache, const int32_t* places, Size length,
            const float* bias, float* mixed) {
  thread_local std::vector<float> room;
  // Not const, on which GCC 7 crashes.
  Size size = kHeadSize ? kHeadSize : cache.head_size, width = cache.rows.columns / 2;
  const Matrix scores = scratch(room, cache.heads, length, round_up(length, kLanes));
  const auto for_each_head = [&](Size offset, auto use) {
    for (Size key = 0; key < length; ++key) {
      if (places[key] < 0) continue;
      const float* stored = cache.rows.row(places[key]) + offset;
      for (Size head = 0, shared = 0; head < cache.heads; ++head) {
        use(stored, head * size, scores.row(head)[key]);
        if (++shared == cache.group) shared = 0, stored += size;
      }
    }
  };
  std::fill_n(scores.data, cache.heads * scores.stride, -INFINITY);
  for_each_head(0, [&](const float* key, Size at, float& score) {
    score = cache.scale * dot(query + at, key, size);
    for (Size line = 0; line < size; line += kCacheLine) __builtin_prefetch(key + width + line);
  });
  for (Size head = 0; head < cache.heads; ++head) {
    if (bias) add_scaled(scores.row(head), bias + head * length, 1, length);
    softmax(scores.row(head), scores.stride);
  }
  std::fill_n(mixed, cache.heads * size, 0.0f);
  for_each_head(width, [&](const float* value, Size at, float weight) {
    add_scaled(mixed + at, value, weight, size);
  });
}

}  // namespace

// x [N, C], panels, bias [F]?, kept [1] -> y [N, F], of which `kept` times what it held stays
OPERATOR(PanelLinear) {
  const Matrix x = arguments.next().matrix();
  const Tensor panels = arguments.next(), bias = arguments.next();
  const float kept = arguments.next().floats()[0];
  multiply_panels(x, panels, bias, kept, arguments.next().matrix());
}

// own [N, H * D], cache [any, 2 * G * D], places [N, T], bias [H, T]?,
// options as for Attention -> mixed [N, H * D]
// `places` are each hypothesis's rows of the cache, or -1, so beams share rows and none is moved.
// If `own` goes on with a key and a value, they are first stored in the last of those rows.
OPERATOR(CachedAttention) {
  const Matrix queries = arguments.next().matrix(), rows = arguments.next().matrix();
  const Tensor places = arguments.next(), bias = arguments.next();
  const float* options = arguments.next().floats();
  const Matrix mixed = arguments.next().matrix();
  const Size heads = options[0], key_heads = options[1], size = options[2],
             length = places.shape[1];
  const Cache cache{rows, heads, heads / key_heads, size, options[3]};
  const auto run = size == 32 ? attend<32> : size == 64 ? attend<64> : attend<0>;
  for_each_row(queries.rows, length * rows.columns, [&](Size row) {
    if (queries.columns > mixed.columns) {
      std::copy_n(queries.row(row) + mixed.columns, rows.columns,
                  rows.row(places.ints()[(row + 1) * length - 1]));
    }
    run(queries.row(row), cache, places.ints() + row * length, length,
        bias ? bias.floats() : nullptr, mixed.row(row));
  });
}

// states [N, C], panels, bias [V]?, LogitShape, options [2] (V, whether it searches), tokens [N, K]
// -> the log-sum-exp [N], the tokens' log-probabilities [N, K]. A search first writes the K
// likeliest to `tokens`.
OPERATOR(LogProbabilities) {
  const Matrix states = arguments.next().matrix();
  const Tensor panels = arguments.next(), bias = arguments.next();
  const LogitShape shape = *static_cast<const LogitShape*>(arguments.next().data);
  const int32_t* options = arguments.next().ints();
  int32_t* all_tokens = arguments.next().ints();
  float* log_totals = arguments.next().floats();
  const Matrix result = arguments.next().matrix();
  const Size pieces = options[0], searches = options[1];
  if (!searches) check_ids(all_tokens, result.rows * result.columns, pieces);
  thread_local std::vector<float> room;
  for (Size first = 0; first < states.rows; first += kRowsAtATime) {
    const Matrix some = states.some_rows(first, std::min(kRowsAtATime, states.rows - first));
    const Matrix logits = scratch(room, some.rows, pieces, spread_out(pieces));
    multiply_panels(some, panels, bias, 0, logits);
    for_each_row(some.rows, 4 * pieces, [&](Size row) {
      float *own = logits.row(row), *out = result.row(first + row);
      int32_t* tokens = all_tokens + (first + row) * result.columns;
      shape.apply(own, pieces);
      if (searches) find_best(own, pieces, tokens, result.columns);
      const float most = searches ? own[tokens[0]] : largest(own, pieces);
      for (Size at = 0; at < result.columns; ++at) out[at] = own[tokens[at]] - most;
      const float log_total = std::log(sum_of_exponentials(own, most, pieces));
      for (Size at = 0; at < result.columns; ++at) out[at] -= log_total;
      log_totals[first + row] = most + log_total;
    });
  }
}
