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

// To the nearest, and ties to even.
void round_row(const float* from, uint16_t* to, Size count) {
  Size at = 0;
#ifdef __AVX512BF16__
  for (; at + 32 <= count; at += 32) {
    const __m512 low = _mm512_loadu_ps(from + at), high = _mm512_loadu_ps(from + at + 16);
    _mm512_storeu_si512(to + at, (__m512i)_mm512_cvtne2ps_pbh(high, low));
  }
#endif
  for (; at < count; ++at) {  // adding to a NaN could carry it over into a zero
    uint32_t bits;
    std::memcpy(&bits, from + at, sizeof bits);
    to[at] = from[at] == from[at] ? (bits + 0x7fff + (bits >> 16 & 1)) >> 16 : 0x7fc0;
  }
}

struct Rounded {
  uint16_t* data;
  Size stride;

  Rounded(Matrix matrix, std::vector<float>& room) {
    if (matrix.is_transposed) matrix = matrix.transposed();
    const Size floats = spread_out((matrix.columns + 1) / 2);
    data = reinterpret_cast<uint16_t*>(scratch(room, matrix.rows, floats, floats).data);
    stride = 2 * floats;
    for (Size row = 0; row < matrix.rows; ++row)
      round_row(matrix.row(row), data + row * stride, matrix.columns);
  }
};

}  // namespace

EXPORTED void configure_bf16(DnnlBf16Gemm* function) { gemm = function; }

// The longer factor is rounded a block at a time, so that the copy is still cached when it is used.
void multiply_in_bf16(const Product& product) {
  constexpr Size kBlock = 512;
  if (!gemm) throw std::runtime_error("this machine has no products in bf16");
  thread_local std::vector<float> left_room, right_room;
  const Matrix &a = product.left, &b = product.right, &c = product.result;
  const Size depth = a.columns;
  for (Size deep = 0; deep < depth; deep += kBlock) {
    const Size count = std::min(kBlock, depth - deep);
    const Rounded right(b.some_rows(deep, count), right_room);
    for (Size top = 0; top < c.rows; top += kBlock) {
      const Size rows = std::min(kBlock, c.rows - top);
      const Rounded left(a.some_rows(top, rows).some_columns(deep, count), left_room);
      if (gemm("NT"[a.is_transposed], "NT"[b.is_transposed], rows, c.columns, count, product.scale,
               left.data, left.stride, right.data, right.stride, deep ? 1 : product.kept,
               c.row(top), c.stride)) {
        throw std::runtime_error("oneDNN failed");
      }
    }
  }
}
