// Products of 8-bit matrices with AVX-512 VNNI, on panels that oneDNN has packed.
//
// A call of oneDNN takes a few microseconds before it computes anything. With few rows, that is
// longer than the product itself. The sums are exact, so they equal those of oneDNN.
#include "panels.h"
#include "simd.h"

#ifdef __AVX512VNNI__

namespace {

constexpr int kKernelRows = 6, kVectors = 4;

// Computes 64 outputs for up to `kRows` rows. `weights` is [inputs / 4, 64 outputs, 4 inputs].
template <int kRows>
void multiply_in_registers(Size rows, const uint8_t* x, Size inputs, const int8_t* weights,
                           int32_t* result, Size stride) {
  if constexpr (kRows > 1) {
    if (rows < kRows)
      return multiply_in_registers<kRows - 1>(rows, x, inputs, weights, result, stride);
  }
  SimdInts sums[kRows * kVectors] = {};
  // The last group may read beyond the end of a row. The weights for those inputs are 0.
  for (Size input = 0; input < inputs; input += 4, weights += kVectors * kSimdBytes) {
    __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(weights) + 4096));
#pragma GCC unroll 24
    for (int index = 0; index < kRows * kVectors; ++index) {
      int32_t group;
      std::memcpy(&group, x + index / kVectors * inputs + input, sizeof group);
      sums[index] = (SimdInts)_mm512_dpbusd_epi32(
          (__m512i)sums[index], _mm512_set1_epi32(group),
          _mm512_loadu_si512(weights + index % kVectors * kSimdBytes));
    }
  }
#pragma GCC unroll 24
  for (int index = 0; index < kRows * kVectors; ++index) {
    _mm512_storeu_si512(result + index / kVectors * stride + index % kVectors * kSimdLanes,
                        (__m512i)sums[index]);
  }
}

}  // namespace

bool multiply_by_vnni(const uint8_t* x, Size rows, Size inputs, const int8_t* panel, Size outputs,
                      int32_t* sums) {
  for (Size output = 0; output < outputs; output += 64) {
    for (Size row = 0; row < rows; row += kKernelRows) {
      multiply_in_registers<kKernelRows>(rows - row, x + row * inputs, inputs,
                                         panel + output * round_up(inputs, 64),
                                         sums + row * outputs + output, outputs);
    }
  }
  return true;
}

#else

bool multiply_by_vnni(const uint8_t*, Size, Size, const int8_t*, Size, int32_t*) { return false; }

#endif
