// The output projection of decoding, with the log-softmax and top-k.
//
// Shapes: N hypotheses, C hidden size, V vocabulary size, K candidates for each hypothesis.
//
// The logits are never stored as a whole. Each tile is reduced while it is in the cache.
#include "panels.h"
#include "simd.h"

namespace {

struct Candidate {
  float logit = -INFINITY;
  int32_t token = 0;
};

// Inserts a candidate into `best` [count], which is sorted from the largest logit. Among equal
// logits, the one that was inserted first stays first.
void insert(Candidate* best, Size count, Candidate candidate) {
  if (!(candidate.logit > best[count - 1].logit)) return;
  Size position = count - 1;
  for (; position > 0 && best[position - 1].logit < candidate.logit; --position)
    best[position] = best[position - 1];
  best[position] = candidate;
}

// Inserts those of `logits` that are large enough. `size` is a multiple of the SIMD width.
void insert_all(Candidate* best, Size count, const float* logits, Size size, Size first_token) {
  for (Size first = 0; first < size; first += kSimdLanes) {
    for (uint32_t lanes = lanes_above(simd_at(logits + first), best[count - 1].logit); lanes;
         lanes &= lanes - 1) {
      const Size index = first + __builtin_ctz(lanes);
      insert(best, count, {logits[index], static_cast<int32_t>(first_token + index)});
    }
  }
}

}  // namespace

// Projects each state onto the vocabulary, and returns log-probabilities.
// Inputs:
//   states [N, C]
//   the inputs of `Panels`  The output projection and its bias.
//   transform [2]           See `LogitTransform`.
//   labels [N]              Optional, int32. Tokens to score. K must then be 1.
//   destinations [N]        Optional, int32. The row of `distributions` for each state, or -1.
// Outputs:
//   tokens [N, K]           int32. The most likely tokens, best first, or else the labels.
//   log_probs [N, K]
//   logsumexp [N]           Of the logits.
//   distributions [M, V]    All log-probabilities of the states that have a destination.
OPERATOR(NextTokens) {
  const Matrix states = arguments.next().matrix();
  const Panels weight(arguments);
  const LogitTransform transform = *static_cast<const LogitTransform*>(arguments.next().data);
  const Tensor labels = arguments.next(), destinations = arguments.next();
  int32_t* tokens = arguments.next().ints();
  const Matrix log_probs = arguments.next().matrix();
  float* logsumexp = arguments.next().floats();
  const Matrix distributions = arguments.next().matrix();
  const Size rows = states.rows, count = log_probs.columns, tiles = weight.tile_count();
  const Size parts = panel_parts(rows, states.columns, weight);
  if (labels) check_ids(labels.ints(), rows, weight.outputs);
  const auto distribution = [&](Size row) {
    return destinations && destinations.ints()[row] >= 0
               ? distributions.row(destinations.ints()[row])
               : nullptr;
  };

  std::vector<Candidate> best(parts * rows * count);
  // For each row and tile, the largest logit and the sum of exp(logit - largest).
  std::vector<float> maxima(rows * tiles), sums(rows * tiles);
  multiply_panels(states, weight, [&](const Tile& tile) {
    const Size size = tile.values.columns, padded = round_up(size, kSimdLanes);
    const Size tile_index = tile.first_column / weight.tile_width();
    for (Size row = tile.first_row; row < tile.first_row + tile.values.rows; ++row) {
      float* logits = tile.values.row(row - tile.first_row);
      transform.apply(logits, size);
      std::fill(logits + size, logits + padded, -INFINITY);
      if (float* whole = distribution(row)) std::copy_n(logits, size, whole + tile.first_column);
      // A finite lower bound keeps a tile of only minus infinity from giving NaN.
      const float largest = std::max(simd_max(logits, padded), -3e38f);
      Candidate* row_best = &best[(tile.part * rows + row) * count];
      if (labels) {
        const Size index = labels.ints()[row] - tile.first_column;
        if (0 <= index && index < size) best[row] = {logits[index], labels.ints()[row]};
      } else if (largest > row_best[count - 1].logit) {
        insert_all(row_best, count, logits, padded, tile.first_column);
      }
      maxima[row * tiles + tile_index] = largest;
      sums[row * tiles + tile_index] = exponentiate(logits, largest, padded);
    }
  });

  for_each_row(rows, distributions.rows ? weight.outputs : tiles, [&](Size row) {
    const float *row_maxima = &maxima[row * tiles], *row_sums = &sums[row * tiles];
    const float largest = max_value(row_maxima, tiles);
    float total = 0;
#pragma omp simd reduction(+ : total)
    for (Size tile = 0; tile < tiles; ++tile)
      total += row_sums[tile] * exponential(row_maxima[tile] - largest);
    const float log_total = std::log(total);
    logsumexp[row] = largest + log_total;
    Candidate* row_best = &best[row * count];
    for (Size part = 1; part < parts && !labels; ++part) {
      for (Size rank = 0; rank < count; ++rank)
        insert(row_best, count, best[(part * rows + row) * count + rank]);
    }
    for (Size rank = 0; rank < count; ++rank) {
      tokens[row * count + rank] = row_best[rank].token;
      log_probs.row(row)[rank] = row_best[rank].logit - largest - log_total;
    }
    if (float* whole = distribution(row)) {
      for (Size token = 0; token < distributions.columns; ++token)
        whole[token] = whole[token] - largest - log_total;
    }
  });
}
