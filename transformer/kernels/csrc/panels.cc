// Products with packed weights, the linear layer that uses them, and the embedding look-up.
// panels.h describes the weights.
#include "panels.h"

#include "simd.h"

namespace {

constexpr Size kFloatPanelWidth = 64;
// This many input rows stay in the cache while they are multiplied by one panel after another.
constexpr Size kRowsPerGroup = 192;
// This many rows of a panel stay in the first-level cache while all input rows pass by.
constexpr Size kInputsPerBlock = 128;
// The sums of this many rows and vectors fill the processor's registers.
constexpr int kKernelRows = 6, kKernelVectors = kSimdLanes == 8 ? 2 : 4;

// Adds x [kRows, depth] * weights [depth, kKernelVectors * kSimdLanes] to `result`. It also
// prefetches `depth` cache lines from the address `upcoming`.
template <int kRows>
void multiply_in_registers(Size rows, const Matrix& x, const float* weights, const Matrix& result,
                           uintptr_t upcoming) {
  if constexpr (kRows > 1) {
    if (rows < kRows) return multiply_in_registers<kRows - 1>(rows, x, weights, result, upcoming);
  }
  Simd sums[kRows][kKernelVectors];
  const auto for_each_sum = [&](auto use) {
#pragma GCC unroll 8
    for (int row = 0; row < kRows; ++row) {
#pragma GCC unroll 4
      for (int vector = 0; vector < kKernelVectors; ++vector)
        use(sums[row][vector], row, vector * kSimdLanes);
    }
  };
  for_each_sum([&](Simd& sum, int row, int column) { sum = simd_at(result.row(row) + column); });
  for (Size input = 0; input < x.columns; ++input, weights += kFloatPanelWidth) {
    __builtin_prefetch(reinterpret_cast<const void*>(upcoming + 64 * input), 0, 2);
    for_each_sum([&](Simd& sum, int row, int column) {
      sum += x.row(row)[input] * simd_at(weights + column);
    });
  }
  for_each_sum([&](Simd& sum, int row, int column) { simd_at(result.row(row) + column) = sum; });
}

// Adds x * panel to `result` [rows, kFloatPanelWidth], for a panel in fp32, bf16 or fp16.
void add_float_panel(const Matrix& x, const Tensor& panels, WeightType type, Size panel,
                     const Matrix& result) {
  thread_local std::vector<float> buffer;
  const Size value_bytes = type == WeightType::kFp32 ? 4 : 2;
  const Size row_bytes = kFloatPanelWidth * value_bytes;
  for (Size first = 0; first < x.columns; first += kInputsPerBlock) {
    const Size depth = std::min(kInputsPerBlock, x.columns - first);
    const char* stored =
        static_cast<const char*>(panels.data) + (panel * x.columns + first) * row_bytes;
    const float* block = reinterpret_cast<const float*>(stored);
    if (value_bytes == 2) {
      float* wide = scratch(buffer, depth, kFloatPanelWidth, kFloatPanelWidth).data;
      widen(reinterpret_cast<const uint16_t*>(stored), depth * kFloatPanelWidth, type, wide);
      block = wide;
    }
    // The next block is fetched from memory while this one is multiplied.
    const uintptr_t next_block = reinterpret_cast<uintptr_t>(stored) + depth * row_bytes;
    Size pass = 0;
    for (Size column = 0; column < kFloatPanelWidth; column += kKernelVectors * kSimdLanes) {
      for (Size row = 0; row < x.rows; row += kKernelRows, ++pass) {
        const Matrix inputs{x.row(row) + first, 0, depth, x.stride};
        const Matrix sums{result.row(row) + column, 0, 0, result.stride};
        multiply_in_registers<kKernelRows>(
            x.rows - row, inputs, block + column, sums,
            next_block + std::min(pass, value_bytes - 1) * depth * 64);
      }
    }
  }
}

void compute_float_tile(const Matrix& x, const Panels& weight, const Tile& tile) {
  const Size padded = round_up(tile.values.columns, kFloatPanelWidth);
  for (Size row = 0; row < x.rows; ++row) {
    for (Size column = 0; column < padded; column += kSimdLanes) {
      simd_at(tile.values.row(row) + column) =
          weight.bias ? simd_at(weight.bias.floats() + tile.first_column + column) : Simd{};
    }
  }
  if (weight.type == WeightType::kUnpacked) {
    const Matrix rows = weight.values.matrix().slice_rows(tile.first_column, tile.values.columns);
    return multiply({x, rows.transposed(), tile.values, 1, 1});
  }
  for (Size column = 0; column < padded; column += kFloatPanelWidth) {
    add_float_panel(x, weight.values, weight.type, (tile.first_column + column) / kFloatPanelWidth,
                    tile.values.slice_columns(column, kFloatPanelWidth));
  }
}

// Input rows in 8 bits. A value stands for scale * (value - zero_point), with the scale and the
// zero point of its row. Each row is quantized alone, so that it does not depend on its batch.
struct QuantizedRows {
  std::vector<uint8_t> values;
  std::vector<float> scales;
  std::vector<int32_t> zero_points;

  void assign(const Matrix& x, const Tensor& outliers) {
    // oneDNN may read a few rows beyond the last. Their results are not used.
    values.resize(std::max<size_t>(values.size(), (x.rows + 3) * x.columns));
    scales.resize(x.rows);
    zero_points.resize(x.rows);
    for_each_row(x.rows, x.columns, [&](Size row) {
      if (!outliers) return quantize(x.row(row), x.columns, row);
      thread_local std::vector<float> regular;
      regular.assign(x.row(row), x.row(row) + x.columns);
      for (Size index = 0; index < outliers.size(); ++index) regular[outliers.ints()[index]] = 0;
      quantize(regular.data(), x.columns, row);
    });
  }

 private:
  void quantize(const float* x, Size count, Size row) {
    // The range includes 0, so that 0 is exact. `not_finite` is NaN if any value is not finite.
    Simd highs = {}, lows = {}, not_finite = {};
    const auto include = [&](Simd next) {
      highs = lane_max(next, highs);
      lows = lane_max(-next, lows);
      not_finite += next * 0.0f;
    };
    Size index = 0;
    for (; index + kSimdLanes <= count; index += kSimdLanes) include(simd_at(x + index));
    for (; index < count; ++index) include(broadcast(x[index]));
    // With 254 steps, the rounded zero point cannot push a value out of 0 to 255.
    const float low = max_of_lanes(lows);
    const float scale = std::max((max_of_lanes(highs) + low) / 254, 1e-30f), inverse = 1 / scale;
    scales[row] = scale + sum_of_lanes(not_finite);
    zero_points[row] = std::isfinite(scales[row]) ? std::ceil(low * inverse - 0.25f) : 0;
    // Adding 2^23 * 1.5 rounds to an integer, and leaves that integer in the low bits.
    const float offset = 12582912.0f + zero_points[row];
    uint8_t* __restrict result = values.data() + row * count;
#pragma omp simd
    for (Size column = 0; column < count; ++column) {
      const float rounded = x[column] * inverse + offset;
      uint32_t bits;
      std::memcpy(&bits, &rounded, sizeof bits);
      result[column] = bits;
    }
  }
};

void compute_int8_tile(const QuantizedRows& x, Size inputs, const Panels& weight,
                       const Tile& tile) {
  const int8_t* panel = static_cast<const int8_t*>(weight.values.data) +
                        tile.first_column / weight.width * weight.values.shape[1];
  const uint8_t* x_rows = x.values.data() + tile.first_row * inputs;
  int32_t* products = reinterpret_cast<int32_t*>(tile.values.data);
  const Size rows = tile.values.rows;
  if (rows > weight.max_vnni_rows ||
      !multiply_by_vnni(x_rows, rows, inputs, panel, weight.width, products))
    multiply_int8(x_rows, int8_rows(rows), inputs, panel, weight.width, products);
  const float* __restrict scales = weight.scales.floats() + tile.first_column;
  const int32_t* __restrict sums = weight.sums.ints() + tile.first_column;
  const Size width = weight.width;
  for (Size row = 0; row < tile.values.rows; ++row) {
    float* __restrict values = tile.values.row(row);
    const float scale = x.scales[tile.first_row + row];
    const int32_t zero_point = x.zero_points[tile.first_row + row];
#pragma omp simd
    for (Size column = 0; column < width; ++column) {
      int32_t product;
      std::memcpy(&product, values + column, sizeof product);
      values[column] = (product - zero_point * sums[column]) * (scale * scales[column]);
    }
    if (weight.bias) add_scaled(values, weight.bias.floats() + tile.first_column, 1, width);
  }
}

// Adds the products of the outlier columns, which are 0 in the quantized rows.
void add_outlier_products(const Matrix& x, const Panels& weight, const Tile& tile) {
  thread_local std::vector<float> buffer;
  const Size count = weight.outliers.size(), rows = tile.values.rows;
  const Matrix outliers = scratch(buffer, rows, count, count);
  for (Size row = 0; row < rows; ++row) {
    for (Size index = 0; index < count; ++index)
      outliers.row(row)[index] = x.row(tile.first_row + row)[weight.outliers.ints()[index]];
  }
  for (Size column = 0; column < weight.width; column += kFloatPanelWidth) {
    add_float_panel(outliers, weight.outlier_weights, WeightType::kFp32,
                    (tile.first_column + column) / kFloatPanelWidth,
                    tile.values.slice_columns(column, kFloatPanelWidth));
  }
}

}  // namespace

void widen(const uint16_t* values, Size count, WeightType type, float* result) {
  const auto as_float = [](uint32_t bits) {
    float value;
    std::memcpy(&value, &bits, sizeof value);
    return value;
  };
  if (type == WeightType::kBf16) {
#pragma omp simd
    for (Size index = 0; index < count; ++index) result[index] = as_float(values[index] * 65536u);
    return;
  }
#pragma omp simd
  for (Size index = 0; index < count; ++index) {
    const int32_t magnitude = values[index] & 0x7fff;
    const int32_t exponent_shift = magnitude >= 0x7c00 ? 224 << 23 : 112 << 23;  // Inf stays inf.
    const float value = magnitude < 0x400 ? magnitude * 0x1p-24f  // a subnormal number
                                          : as_float((magnitude << 13) + exponent_shift);
    result[index] = values[index] & 0x8000 ? -value : value;
  }
}

Size panel_parts(Size rows, Size inputs, const Panels& weight) {
  return parts_for(weight.outputs * inputs * (rows + 8) /
                   (weight.type == WeightType::kInt8 ? 128 : 32));
}

void multiply_panels(const Matrix& x, const Panels& weight,
                     const std::function<void(const Tile&)>& consume) {
  const bool is_int8 = weight.type == WeightType::kInt8;
  thread_local QuantizedRows thread_rows;
  QuantizedRows& quantized = thread_rows;  // The other threads must see this thread's object.
  if (is_int8) quantized.assign(x, weight.outliers);
  const Size parts = panel_parts(x.rows, x.columns, weight), tiles = weight.tile_count();
  Size groups = (x.rows + kRowsPerGroup - 1) / kRowsPerGroup;
  // If the weight is small compared with x, the work is split by rows. Each thread then gets the
  // rows that it processed in the previous operator, which are still in its cache.
  if (weight.outputs <= 4 * x.rows) groups = std::min(x.rows, round_up(groups, parts));
  for_each_range(groups * tiles, parts, [&](Size first_task, Size last_task, Size part) {
    thread_local std::vector<float> buffer;
    for (Size task = first_task; task < last_task; ++task) {
      const Size group = task / tiles, column = task % tiles * weight.tile_width();
      const Size columns = std::min(weight.tile_width(), weight.outputs - column);
      const Size last_row = x.rows * (group + 1) / groups;
      const Size step = is_int8 ? kMaxInt8Rows : kRowsPerGroup;
      const Size stride = is_int8 ? weight.width : padded_stride(weight.tile_width());
      for (Size row = x.rows * group / groups; row < last_row; row += step) {
        const Size rows = std::min(step, last_row - row);
        const Tile tile{scratch(buffer, step, columns, stride).slice_rows(0, rows), row, column,
                        part};
        if (is_int8) {
          compute_int8_tile(quantized, x.columns, weight, tile);
          if (weight.outliers) add_outlier_products(x, weight, tile);
        } else {
          compute_float_tile(x.slice_rows(row, rows), weight, tile);
        }
        consume(tile);
      }
    }
  });
}

// Computes a linear layer from a packed weight: y = x * weight^T + bias, or y += the same.
// Inputs: x [N, C], the inputs of `Panels`, and adds [1] (int32, 1 to add to y).
// Output: y [N, F].
OPERATOR(PanelLinear) {
  const Matrix x = arguments.next().matrix();
  const Panels weight(arguments);
  const bool adds = arguments.next().ints()[0];
  const Matrix y = arguments.next().matrix();
  multiply_panels(x, weight, [&](const Tile& tile) {
    for (Size row = 0; row < tile.values.rows; ++row) {
      float* result = y.row(tile.first_row + row) + tile.first_column;
      if (adds) {
        add_scaled(result, tile.values.row(row), 1, tile.values.columns);
      } else {
        copy_floats(tile.values.row(row), tile.values.columns, result);
      }
    }
  });
}

// Looks up rows of a packed weight, scales them, and adds the embeddings of their positions.
// Inputs:
//   ids [N], positions [N]  int32.
//   the inputs of `Panels`  The bias is not used.
//   offsets [W + C]         int32. In a panel, the value for output w and input c has the index
//                           offsets[w] + offsets[W + c].
//   factor [1]
//   table [L, C]            Optional. The embedding of each position.
// Output: states [N, C].
OPERATOR(Embed) {
  const int32_t *ids = arguments.next().ints(), *positions = arguments.next().ints();
  const Panels weight(arguments);
  const int32_t* offsets = arguments.next().ints();
  const float factor = arguments.next().floats()[0];
  const Tensor table = arguments.next();
  const Matrix states = arguments.next().matrix();
  check_ids(ids, states.rows, weight.outputs);
  if (table) check_ids(positions, states.rows, table.shape[0]);
  const bool is_int8 = weight.type == WeightType::kInt8;
  const Size panel_size = is_int8 ? weight.values.shape[1] : weight.width * states.columns;
  for_each_row(states.rows, 16 * states.columns, [&](Size row) {
    const Size start = ids[row] / weight.width * panel_size + offsets[ids[row] % weight.width];
    const float scale = is_int8 ? factor * weight.scales.floats()[ids[row]] : factor;
    float* result = states.row(row);
    for (Size column = 0; column < states.columns; ++column) {
      const Size index = start + offsets[weight.width + column];
      float value;
      if (is_int8) {
        value = static_cast<const int8_t*>(weight.values.data)[index];
      } else if (weight.type == WeightType::kBf16 || weight.type == WeightType::kFp16) {
        widen(static_cast<const uint16_t*>(weight.values.data) + index, 1, weight.type, &value);
      } else {
        value = weight.values.floats()[index];
      }
      result[column] = scale * value;
    }
    if (table) add_scaled(result, table.matrix().row(positions[row]), 1, states.columns);
  });
}
