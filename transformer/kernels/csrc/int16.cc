// Matrix products whose factors are rounded to 16-bit integers, for x86 processors without bf16.
//
// AVX2 multiplies twice as many 16-bit integers as floats in one instruction. The inner axis is cut
// into blocks. In a block, each row of the left factor and each column of the right factor is
// scaled to the L2 norm `kNorm`. By the Cauchy-Schwarz inequality, no 32-bit sum can then overflow.
#include <stdexcept>

#include "vectors.h"

#ifdef __AVX2__
#include <immintrin.h>

namespace {

constexpr float kNorm = 32000;
constexpr Size kMaxBlock = 640;  // A panel of this depth fits into the first cache level.
constexpr Size kTileRows = 6, kTileColumns = 16;

// Returns the value of one integer step. The small term keeps it above 0 for a row of zeros.
inline float step_for(float sum_of_squares) { return std::sqrt(sum_of_squares + 1e-34f) / kNorm; }

// Writes `count` values as integers, then zeros up to `padded_count`. Returns their step.
float round_row(const float* values, Size count, Size padded_count, int16_t* result) {
  const float step = step_for(dot(values, values, count)), inverse = 1 / step;
  const auto rounded = [&](Size index) {
    return _mm256_cvtps_epi32(_mm256_loadu_ps(values + index) * inverse);
  };
  Size index = 0;
  for (; index + 16 <= count; index += 16) {
    const __m256i packed = _mm256_packs_epi32(rounded(index), rounded(index + 8));
    _mm256_storeu_si256((__m256i*)(result + index), _mm256_permute4x64_epi64(packed, 0xd8));
  }
  for (; index < count; ++index) result[index] = std::lrint(values[index] * inverse);
  std::fill(result + count, result + padded_count, 0);
  return step;
}

// Up to 16 columns of the right factor. Each 32-bit lane holds two consecutive values of a column.
struct Panel {
  __m256i pairs[kMaxBlock / 2][2];
  alignas(32) float steps[kTileColumns];

  // Fills the panel from `right` [depth, columns], whose columns are contiguous.
  void pack_columns(const Matrix& right, Size padded_depth) {
    alignas(32) int16_t columns[8][kMaxBlock];
    for (Size half = 0; half < 2; ++half) {
      for (Size index = 0, column = 8 * half; index < 8; ++index, ++column) {
        const float* values = right.row(std::min(column, right.columns - 1));
        steps[column] = round_row(values, right.rows, padded_depth, columns[index]);
      }
      for (Size first = 0; first < padded_depth; first += 8) {  // This transposes 8 x 4 pairs.
        __m256i rows[4];
        for (int index = 0; index < 4; ++index) {
          rows[index] = _mm256_loadu2_m128i((__m128i*)&columns[index + 4][first],
                                            (__m128i*)&columns[index][first]);
        }
        const __m256i low = _mm256_unpacklo_epi32(rows[0], rows[1]),
                      high = _mm256_unpackhi_epi32(rows[0], rows[1]),
                      next_low = _mm256_unpacklo_epi32(rows[2], rows[3]),
                      next_high = _mm256_unpackhi_epi32(rows[2], rows[3]);
        pairs[first / 2][half] = _mm256_unpacklo_epi64(low, next_low);
        pairs[first / 2 + 1][half] = _mm256_unpackhi_epi64(low, next_low);
        pairs[first / 2 + 2][half] = _mm256_unpacklo_epi64(high, next_high);
        pairs[first / 2 + 3][half] = _mm256_unpackhi_epi64(high, next_high);
      }
    }
  }

  // Fills the panel from `right` [depth, columns], whose rows are contiguous.
  void pack_rows(const Matrix& right, Size padded_depth) {
    for (Size half = 0; half < 2; ++half) {
      const __m256i is_inside = _mm256_cmpgt_epi32(_mm256_set1_epi32(right.columns - 8 * half),
                                                   _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7));
      const auto load = [&](Size row) {
        return row < right.rows ? _mm256_maskload_ps(right.row(row) + 8 * half, is_inside)
                                : __m256{};
      };
      __m256 even_squares = {}, odd_squares = {};
      for (Size row = 0; row < right.rows; row += 2) {
        even_squares += load(row) * load(row);
        odd_squares += load(row + 1) * load(row + 1);
      }
      for (int lane = 0; lane < 8; ++lane)
        steps[8 * half + lane] = step_for(even_squares[lane] + odd_squares[lane]);
      const __m256 inverse = 1.0f / _mm256_load_ps(steps + 8 * half);
      for (Size row = 0; row < padded_depth; row += 2) {
        const __m256i even = _mm256_cvtps_epi32(load(row) * inverse),
                      odd = _mm256_cvtps_epi32(load(row + 1) * inverse);
        pairs[row / 2][half] = _mm256_blend_epi16(even, _mm256_slli_epi32(odd, 16), 0xaa);
      }
    }
  }
};

// Adds the products of a row's next pair to the row's two registers of sums.
#define ACCUMULATE(address, low, high)        \
  "vpbroadcastd " address                     \
  ", %%ymm14\n"                               \
  "vpmaddwd %%ymm12, %%ymm14, %%ymm15\n"      \
  "vpmaddwd %%ymm13, %%ymm14, %%ymm14\n"      \
  "vpaddd %%ymm15, %%ymm" #low ", %%ymm" #low \
  "\n"                                        \
  "vpaddd %%ymm14, %%ymm" #high ", %%ymm" #high "\n"

// Computes sums [6, 16] = left [6, pair_count] * panel. This is assembly, because it needs all 16
// registers, and compilers move some of the sums to memory.
inline void sum_products(const int32_t* left, Size pair_count, const Panel& panel, __m256i* sums) {
  const int32_t* fourth_row = left + 3 * pair_count;
  const __m256i* pairs = panel.pairs[0];
  const Size stride = pair_count * sizeof(int32_t);
  // clang-format off
  asm volatile(
      "vzeroall\n"
      ".p2align 5\n"
      "1: vmovdqa (%[pairs]), %%ymm12\n"
      "vmovdqa 32(%[pairs]), %%ymm13\n"
      ACCUMULATE("(%[first])", 0, 1)
      ACCUMULATE("(%[first], %[stride])", 2, 3)
      ACCUMULATE("(%[first], %[stride], 2)", 4, 5)
      ACCUMULATE("(%[fourth])", 6, 7)
      ACCUMULATE("(%[fourth], %[stride])", 8, 9)
      ACCUMULATE("(%[fourth], %[stride], 2)", 10, 11)
      "add $4, %[first]\n add $4, %[fourth]\n add $64, %[pairs]\n dec %[count]\n jnz 1b\n"
      ".irp index, 0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11\n"
      "vmovdqa %%ymm\\index, 32 * \\index(%[sums])\n"
      ".endr"
      : [first] "+&r"(left), [fourth] "+&r"(fourth_row), [pairs] "+&r"(pairs),
        [count] "+&r"(pair_count)
      : [stride] "r"(stride), [sums] "r"(sums)
      : "cc", "memory", "xmm0", "xmm1", "xmm2", "xmm3", "xmm4", "xmm5", "xmm6", "xmm7", "xmm8",
        "xmm9", "xmm10", "xmm11", "xmm12", "xmm13", "xmm14", "xmm15");
  // clang-format on
}

// Sets `tile` to alpha * left * panel + beta * tile. `left` has `kTileRows` rows of pairs.
void multiply_tile(const int32_t* left, Size pair_count, const float* left_steps,
                   const Panel& panel, const Matrix& tile, float alpha, float beta) {
  for (Size row = 0; row < tile.rows; ++row) __builtin_prefetch(tile.row(row), 1);
  __m256i sums[2 * kTileRows];
  sum_products(left, pair_count, panel, sums);
  for (Size row = 0; row < tile.rows; ++row) {
    for (Size half = 0; half < 2; ++half) {
      const __m256 steps = _mm256_load_ps(panel.steps + 8 * half) * (alpha * left_steps[row]);
      const __m256 values = _mm256_cvtepi32_ps(sums[2 * row + half]) * steps;
      float* out = tile.row(row) + 8 * half;
      if (tile.columns == kTileColumns) {
        _mm256_storeu_ps(out, beta ? values + beta * _mm256_loadu_ps(out) : values);
        continue;
      }
      for (Size lane = 0; lane < std::min<Size>(8, tile.columns - 8 * half); ++lane)
        out[lane] = values[lane] + (beta ? beta * out[lane] : 0);
    }
  }
}

// Computes a product whose inner axis has at most `kMaxBlock` values.
void multiply_block(const Product& product) {
  const Matrix &a = product.left, &b = product.right, &c = product.result;
  const Size depth = round_up(a.columns, 8), rows = round_up(c.rows, kTileRows);
  thread_local std::vector<float> buffer, steps;
  const Matrix left = scratch(buffer, rows, depth / 2, depth / 2);
  steps.resize(rows);
  for (Size row = 0; row < rows; ++row) {
    steps[row] = round_row(a.row(std::min(row, a.rows - 1)), a.columns, depth,
                           reinterpret_cast<int16_t*>(left.row(row)));
  }
  Panel panel;
  for (Size first = 0; first < c.columns; first += kTileColumns) {
    const Size width = std::min(kTileColumns, c.columns - first);
    const Matrix right = b.slice_columns(first, width);
    b.is_transposed ? panel.pack_columns(right, depth) : panel.pack_rows(right, depth);
    // The next panel is fetched from memory a few cache lines at a time, between the tiles.
    const float* next = b.slice_columns(first + width, 0).data;
    const Size lines = first + width < c.columns ? b.rows : 0;
    for (Size row = 0, line = 0; row < c.rows; row += kTileRows) {
      for (; line < lines * (row + kTileRows) / rows; ++line) {
        __builtin_prefetch(
            next + (b.is_transposed ? line % 16 * b.stride + line / 16 * 16 : line * b.stride), 0,
            2);
      }
      multiply_tile(
          reinterpret_cast<const int32_t*>(left.row(row)), depth / 2, &steps[row], panel,
          c.slice_rows(row, std::min(kTileRows, c.rows - row)).slice_columns(first, width),
          product.alpha, product.beta);
    }
  }
}

}  // namespace

void multiply_in_int16(const Product& product) {
  const Matrix &a = product.left, &b = product.right;
  // For a thin product, rounding would take longer than it saves. The product for a weight's
  // gradient has a transposed left factor, and also stays in fp32.
  if (a.is_transposed || std::min({a.rows, a.columns, b.columns}) < 64) return multiply(product);
  const Size blocks = (a.columns + kMaxBlock - 1) / kMaxBlock;
  const Size depth = round_up((a.columns + blocks - 1) / blocks, 16);
  for (Size first = 0; first < a.columns; first += depth) {
    const Size count = std::min(depth, a.columns - first);
    multiply_block({a.slice_columns(first, count), b.slice_rows(first, count), product.result,
                    product.alpha, first ? 1 : product.beta});
  }
}
#else
void multiply_in_int16(const Product&) {
  throw std::runtime_error("this machine has no products in int16");
}
#endif
