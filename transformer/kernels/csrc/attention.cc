// Attention over packed rows, one sentence at a time: nothing between two pairs is computed.
// B rows, T queries and S keys a row, H heads of size D, G heads of keys and values.
#include "vectors.h"

namespace {

// Neighbouring queries of one sentence, and the stretch of their row that holds its keys.
struct Block {
  Size row, first_query, queries, first_key, keys;
  bool is_blind;  // it has no key of its own, as padding has not, and so sees key 0
};

// The three parts of the projections, or of their gradients.
struct Projections {
  Matrix queries, keys, values;

  Projections(Tensor own, Tensor memory, Size query_width, Size key_width) {
    const Matrix joined = (memory ? memory : own).matrix();
    queries = own.matrix().some_columns(0, query_width);
    keys = joined.some_columns(joined.columns - 2 * key_width, key_width);
    values = joined.some_columns(joined.columns - key_width, key_width);
  }
};

// The inputs, in order:
//   own [B * T, (H + 2 * G) * D]     queries, keys and values; or the queries alone, with
//   memory [B * S, 2 * G * D]?       keys and values
//   bias [H, L, L]?                  for self-attention; it must depend only on the distance
//   segments [B, T + S + 1]          of the queries, then of the keys, then 1 if it is causal
//   noise [B * T, 1]?, keys [H * S + 1]?   for dropout
//   options [4]                      H, G, D and the scores' scale
class Problem {
 public:
  explicit Problem(Arguments& arguments)
      : own(arguments.next()),
        memory(arguments.next()),
        bias(arguments.next()),
        segments_(arguments.next()),
        noise_(arguments.next()),
        dropout_(arguments.next()) {
    const float* options = arguments.next().floats();
    heads = options[0], key_heads = options[1], head_size = options[2];
    scale = options[3], rows = segments_.shape[0];
    query_length = own.shape[0] / rows, key_length = segments_.shape[1] - query_length - 1;
    is_causal_ = row_segments(0)[query_length + key_length];
    for (Size row = 0; row < rows; ++row) find_blocks(row);
    row_starts.push_back(blocks.size());
  }

  Projections split(Tensor first, Tensor second) const {
    return {first, memory ? second : memory, heads * head_size, key_heads * head_size};
  }
  Matrix of_queries(const Matrix& all, const Block& block, Size head) const {
    return all.some_rows(block.row * query_length + block.first_query, block.queries)
        .some_columns(head * head_size, head_size);
  }
  Matrix of_keys(const Matrix& all, const Block& block, Size head) const {
    return all.some_rows(block.row * key_length + block.first_key, block.keys)
        .some_columns(head / (heads / key_heads) * head_size, head_size);
  }
  // The row of a bias, or of its gradient, that lines up with the block's keys.
  float* of_bias(Tensor all, const Block& block, Size head, Size query) const {
    const Size place = block.first_query + query - block.first_key;
    return all.matrix().row(head * all.shape[all.rank - 2] + place);
  }

  // Rows are filled up with zeros to whole vectors, since most sentences are short.
  Matrix weights(const Projections& x, const Block& block, Size head,
                 std::vector<float>& room) const {
    const Matrix scores = scratch(room, block.queries, block.keys, round_up(block.keys, kLanes));
    multiply({of_queries(x.queries, block, head), of_keys(x.keys, block, head).transposed(), scores,
              scale});
    const int32_t sentence = row_segments(block.row)[block.first_query];
    const int32_t* key_segments = row_segments(block.row) + query_length + block.first_key;
    const bool has_gaps = !block.is_blind && std::count(key_segments, key_segments + block.keys,
                                                        sentence) < block.keys;
    for (Size query = 0; query < block.queries; ++query) {
      float* row = scores.row(query);
      Size seen = block.keys;
      if (is_causal_ && !block.is_blind) seen = block.first_query + query - block.first_key + 1;
      if (bias && !block.is_blind) add_scaled(row, of_bias(bias, block, head, query), 1, seen);
      for (Size key = 0; has_gaps && key < seen; ++key) {
        if (key_segments[key] != sentence) row[key] = -INFINITY;
      }
      std::fill(row + seen, row + scores.stride, -INFINITY);
      softmax(row, scores.stride);
    }
    return scores;
  }

  void drop(const Matrix& weights, const Block& block, Size head) const {
    for (Size query = 0; noise_ && query < block.queries; ++query) {
      const int32_t noise = noise_.ints()[block.row * query_length + block.first_query + query];
      for (Size key = 0; key < block.keys; ++key) {
        weights.row(query)[key] *=
            dropout_.factor(noise, head * key_length + block.first_key + key);
      }
    }
  }

  const Tensor own, memory, bias;
  Size rows, query_length, key_length, heads, key_heads, head_size;
  float scale;
  std::vector<Block> blocks;
  std::vector<Size> row_starts;  // in `blocks`

 private:
  const int32_t* row_segments(Size row) const {
    return segments_.ints() + row * segments_.shape[1];
  }

  void find_blocks(Size row) {
    row_starts.push_back(blocks.size());
    const int32_t *queries = row_segments(row), *keys = queries + query_length;
    for (Size first = 0, last = 0; first < query_length; first = last) {
      const int32_t sentence = queries[first];
      while (last < query_length && queries[last] == sentence) ++last;
      const Size first_key = std::find(keys, keys + key_length, sentence) - keys;
      if (sentence <= 0 || first_key == key_length) {
        blocks.push_back({row, first, last - first, 0, 1, true});
        continue;
      }
      Size last_key = is_causal_ ? last : key_length;
      while (keys[last_key - 1] != sentence) --last_key;
      blocks.push_back({row, first, last - first, first_key, last_key - first_key, false});
    }
  }

  const Tensor segments_, noise_;
  const Dropout dropout_;
  bool is_causal_;
};

void clear(const Matrix& part) {
  for (Size row = 0; row < part.rows; ++row) std::fill_n(part.row(row), part.columns, 0.0f);
}

// Writes the queries' gradient, and adds to those of the keys, the values and the bias.
void backward(const Problem& p, const Projections& x, const Matrix& dmixed, const Projections& dx,
              Tensor dbias, const Block& block, Size head) {
  thread_local std::vector<float> weight_room, dscore_room;
  const Matrix weights = p.weights(x, block, head, weight_room);
  const Matrix dscores = scratch(dscore_room, block.queries, block.keys, weights.stride);
  const Matrix dy = p.of_queries(dmixed, block, head);
  std::fill_n(dscores.data, block.queries * dscores.stride, 0.0f);
  multiply({dy, p.of_keys(x.values, block, head).transposed(), dscores});
  p.drop(dscores, block, head);
  for (Size query = 0; query < block.queries; ++query) {
    const float* weight = weights.row(query);
    float* dscore = dscores.row(query);
    const float mean = dot(weight, dscore, weights.stride);
#pragma omp simd
    for (Size key = 0; key < weights.stride; ++key)
      dscore[key] = weight[key] * (dscore[key] - mean);
    if (p.bias && !block.is_blind)
      add_scaled(p.of_bias(dbias, block, head, query), dscore, 1, block.keys);
  }
  p.drop(weights, block, head);
  multiply({weights.transposed(), dy, p.of_keys(dx.values, block, head), 1, 1});
  multiply(
      {dscores, p.of_keys(x.keys, block, head), p.of_queries(dx.queries, block, head), p.scale});
  multiply({dscores.transposed(), p.of_queries(x.queries, block, head),
            p.of_keys(dx.keys, block, head), p.scale, 1});
}

}  // namespace

// The inputs of Problem -> mixed [B * T, H * D]
OPERATOR(Attention) {
  const Problem p(arguments);
  const Projections x = p.split(p.own, p.memory);
  const Matrix mixed = arguments.next().matrix();
  const Size pieces = p.blocks.size() * p.heads;
  run_shares(pieces, parts_for(16 * p.own.size()), [&](Size first, Size last, Size) {
    thread_local std::vector<float> room;
    for (Size piece = first; piece < last; ++piece) {
      const Block& block = p.blocks[piece / p.heads];
      const Size head = piece % p.heads;
      const Matrix weights = p.weights(x, block, head, room);
      p.drop(weights, block, head);
      multiply({weights, p.of_keys(x.values, block, head), p.of_queries(mixed, block, head)});
    }
  });
}

// The inputs of Problem, dmixed -> the gradients of own, memory and bias
OPERATOR(AttentionGrad) {
  const Problem p(arguments);
  const Matrix dmixed = arguments.next().matrix();
  const Tensor down = arguments.next(), dmemory = arguments.next(), dbias = arguments.next();
  const Projections x = p.split(p.own, p.memory), dx = p.split(down, dmemory);
  if (!p.memory) clear(dmemory.matrix());
  clear(dbias.matrix());
  // A piece owns all that it adds to: one head of keys in one row, or in all if they share a bias.
  const Size rows_each = p.bias ? p.rows : 1, group = p.heads / p.key_heads;
  const Size pieces = p.rows / rows_each * p.key_heads;
  run_shares(pieces, parts_for(32 * p.own.size()), [&](Size first, Size last, Size) {
    for (Size piece = first; piece < last; ++piece) {
      const Size row = piece / p.key_heads * rows_each, first_head = piece % p.key_heads * group;
      const Block all_keys{row, 0, 0, 0, rows_each * p.key_length, false};
      clear(p.of_keys(dx.keys, all_keys, first_head));
      clear(p.of_keys(dx.values, all_keys, first_head));
      for (Size at = p.row_starts[row]; at < p.row_starts[row + rows_each]; ++at) {
        for (Size head = first_head; head < first_head + group; ++head) {
          backward(p, x, dmixed, dx, dbias, p.blocks[at], head);
        }
      }
    }
  });
}

// x [B * T, any], turns [T, D], options [2] (the heads to turn; 1, or -1 to turn back)
// -> y, which may be x itself. See `PortableRotation`.
OPERATOR(Rotate) {
  const Matrix x = arguments.next().matrix(), turns = arguments.next().matrix();
  const float* options = arguments.next().floats();
  const Matrix y = arguments.next().matrix();
  const Size half = turns.columns / 2, turned = Size(options[0]) * turns.columns;
  for_each_row(x.rows, 2 * x.columns, [&, direction = options[1]](Size row) {
    const float *in = x.row(row), *cos = turns.row(row % turns.rows), *sin = cos + half;
    float* out = y.row(row);
    for (Size head = 0; head < turned; head += turns.columns) {
#pragma omp simd
      for (Size at = 0; at < half; ++at) {
        const float first = in[head + at], second = in[head + half + at];
        out[head + at] = first * cos[at] - second * sin[at] * direction;
        out[head + half + at] = second * cos[at] + first * sin[at] * direction;
      }
    }
    if (in != out) std::copy(in + turned, in + x.columns, out + turned);
  });
}
