// Matrix products whose factors are rounded to bf16. The sums and the result stay fp32.
#include <cstring>
#include <stdexcept>

#include "operator.h"

#ifdef __AVX512BF16__
#include <immintrin.h>
#endif

namespace {

using DnnlBf16Gemm = int(char, char, Size, Size, Size, float, const uint16_t*, Size,
                         const uint16_t*, Size, float, float*, Size);

DnnlBf16Gemm* gemm = nullptr;

// Rounds each value to the nearest bf16 number. Ties go to the even number.
void round_row(const float* source, uint16_t* destination, Size count) {
  Size index = 0;
#ifdef __AVX512BF16__
  for (; index + 32 <= count; index += 32) {
    const __m512 low = _mm512_loadu_ps(source + index), high = _mm512_loadu_ps(source + index + 16);
    _mm512_storeu_si512(destination + index, (__m512i)_mm512_cvtne2ps_pbh(high, low));
  }
#endif
  for (; index < count; ++index) {
    uint32_t bits;
    std::memcpy(&bits, source + index, sizeof bits);
    // NaN is handled separately, because the carry of the addition could turn it into zero.
    destination[index] =
        source[index] == source[index] ? (bits + 0x7fff + (bits >> 16 & 1)) >> 16 : 0x7fc0;
  }
}

// A bf16 copy of a matrix, stored in `buffer`. The copy keeps the memory order of the original.
struct Bf16Matrix {
  uint16_t* data;
  Size stride;

  Bf16Matrix(Matrix matrix, std::vector<float>& buffer) {
    if (matrix.is_transposed) matrix = matrix.transposed();
    const Size floats_per_row = padded_stride((matrix.columns + 1) / 2);
    data = reinterpret_cast<uint16_t*>(
        scratch(buffer, matrix.rows, floats_per_row, floats_per_row).data);
    stride = 2 * floats_per_row;
    for (Size row = 0; row < matrix.rows; ++row)
      round_row(matrix.row(row), data + row * stride, matrix.columns);
  }
};

}  // namespace

// Sets oneDNN's bf16 matrix product. `function` is null if this machine has none.
EXPORTED void configure_bf16(DnnlBf16Gemm* function) { gemm = function; }

// The factors are rounded one block at a time, so that each copy is still in the cache when the
// product reads it.
void multiply_in_bf16(const Product& product) {
  constexpr Size kBlock = 512;
  if (!gemm) throw std::runtime_error("this machine has no products in bf16");
  thread_local std::vector<float> left_buffer, right_buffer;
  const Matrix &a = product.left, &b = product.right, &c = product.result;
  const Size inner_size = a.columns;
  for (Size first_inner = 0; first_inner < inner_size; first_inner += kBlock) {
    const Size count = std::min(kBlock, inner_size - first_inner);
    const Bf16Matrix right(b.slice_rows(first_inner, count), right_buffer);
    for (Size first_row = 0; first_row < c.rows; first_row += kBlock) {
      const Size rows = std::min(kBlock, c.rows - first_row);
      const Bf16Matrix left(a.slice_rows(first_row, rows).slice_columns(first_inner, count),
                            left_buffer);
      if (gemm("NT"[a.is_transposed], "NT"[b.is_transposed], rows, c.columns, count, product.alpha,
               left.data, left.stride, right.data, right.stride, first_inner ? 1 : product.beta,
               c.row(first_row), c.stride)) {
        throw std::runtime_error("oneDNN failed");
      }
    }
  }
}
