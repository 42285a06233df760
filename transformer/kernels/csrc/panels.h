// Weight matrices in the form in which decoding multiplies them.
//
// Shapes: N input rows, C input width, F output width.
//
// A BLAS repacks a weight [F, C] on every call. With few rows, that takes as long as the product.
// So weights are packed once, into panels of W outputs each. The last panel is padded with zeros.
#pragma once

#include "operator.h"

// The values are those of `WEIGHT_TYPES` in decoding/engines/cpu_weights.py.
enum class WeightType : int32_t {
  kFp32,     // panels [F / W, C, W]
  kBf16,     // panels [F / W, C, W]
  kFp16,     // panels [F / W, C, W]
  kInt8,     // panels [F / W, bytes], in the layout that oneDNN chooses
  kUnpacked  // fp32 [F, C], for a weight that must not be copied. W rows count as one panel.
};

// A weight matrix and its bias. It takes these inputs of an operator:
//   panels
//   layout [4]       int32. The `WeightType`, F, W, and the largest number of rows that
//                    `multiply_by_vnni` should get. It is 0 if the panels do not suit it.
//   scales [F']      Only for int8. The scale of each output. F' is F with the padding.
//   sums [F']        Only for int8, int32. The sum of the weights of each output.
//   outliers [K]     Optional, only for int8, int32. Input columns that are multiplied in fp32,
//                    because their large values would leave the others too few int8 steps.
//   outlier_weights  The weights of those columns, as fp32 panels [F' / 64, K, 64].
//   bias [F']        Optional.
struct Panels {
  Tensor values;
  const int32_t* layout;
  Tensor scales, sums, outliers, outlier_weights, bias;
  WeightType type = static_cast<WeightType>(layout[0]);
  Size outputs = layout[1], width = layout[2], max_vnni_rows = layout[3];

  explicit Panels(Arguments& arguments)
      : values(arguments.next()),
        layout(arguments.next().ints()),
        scales(arguments.next()),
        sums(arguments.next()),
        outliers(arguments.next()),
        outlier_weights(arguments.next()),
        bias(arguments.next()) {}

  // The number of outputs in a tile, which is a multiple of every SIMD width.
  Size tile_width() const { return type == WeightType::kInt8 ? width : 4 * width; }
  Size tile_count() const { return (outputs + tile_width() - 1) / tile_width(); }
};

// A block of a product's result. The function that receives it may overwrite it, also beyond its
// columns up to the next multiple of 64.
struct Tile {
  Matrix values;
  Size first_row, first_column;
  Size part;  // Tiles of the same part come from one thread, and each row's in the column order.
};

// Returns the number of parts into which `multiply_panels` splits a product of `rows` rows.
Size panel_parts(Size rows, Size inputs, const Panels& weight);

// Computes x * weight^T + bias on the thread pool, and passes each tile to `consume` while it is
// still in the cache. Unless the weight is unpacked, a row's result never depends on other rows.
void multiply_panels(const Matrix& x, const Panels& weight,
                     const std::function<void(const Tile&)>& consume);

// Converts 16-bit floats to fp32.
void widen(const uint16_t* values, Size count, WeightType type, float* result);

// Computes sums [rows, outputs] = x [rows, inputs] * panel on the calling thread. `rows` must be a
// result of `int8_rows`.
void multiply_int8(const uint8_t* x, Size rows, Size inputs, const int8_t* panel, Size outputs,
                   int32_t* sums);

// Does the same for any number of rows, if the panel is [outputs / 64, inputs / 4, 64, 4] with its
// inputs padded to a multiple of 64. Returns false if the processor lacks the instructions.
bool multiply_by_vnni(const uint8_t* x, Size rows, Size inputs, const int8_t* panel, Size outputs,
                      int32_t* sums);

// Rounds a number of rows up to one of a few values, because oneDNN compiles code for each value.
constexpr Size kMaxInt8Rows = 64;
inline Size int8_rows(Size rows) { return rows <= 4 ? rows : round_up(rows, 4); }
