// What every operator is written with: its arguments, threads, and the BLAS.
#pragma once

#include <algorithm>
#include <cstdint>
#include <exception>
#include <functional>
#include <vector>

using Size = int64_t;

constexpr Size kCacheLine = 16;  // floats

// A view of fp32 values in rows that lie `stride` apart. `transposed()` moves nothing.
struct Matrix {
  float* data;
  Size rows, columns, stride;
  bool is_transposed = false;

  float* row(Size index) const { return data + index * stride; }
  Matrix transposed() const { return {data, columns, rows, stride, !is_transposed}; }
  Matrix some_rows(Size first, Size count) const {
    return {data + first * (is_transposed ? 1 : stride), count, columns, stride, is_transposed};
  }
  Matrix some_columns(Size first, Size count) const {
    return transposed().some_rows(first, count).transposed();
  }
};

// An input or output. An optional one that is left out has no axes.
struct Tensor {
  void* data;
  int rank;
  const int64_t* shape;

  explicit operator bool() const { return rank > 0; }
  float* floats() const { return static_cast<float*>(data); }
  int32_t* ints() const { return static_cast<int32_t*>(data); }
  Size size() const {
    Size product = 1;
    for (int axis = 0; axis < rank; ++axis) product *= shape[axis];
    return product;
  }
  Matrix matrix() const {  // all axes but the last count as rows
    const Size columns = rank ? shape[rank - 1] : 1;
    return {floats(), columns ? size() / columns : 0, columns, columns};
  }
};

// Hands out the inputs in order, then the outputs.
struct Arguments {
  int count;
  void** data;
  int* ranks;
  int64_t** shapes;
  bool in_bf16;  // for the operator's products
  int taken = 0;

  Tensor next() {
    const int at = taken++;
    return {data[at], ranks[at], shapes[at]};
  }
  std::vector<Tensor> next(Size several) {
    std::vector<Tensor> tensors;
    while (several--) tensors.push_back(next());
    return tensors;
  }
};

#define EXPORTED extern "C" __attribute__((visibility("default")))

// Returns 0, or says on standard error why not. Every tensor must hold fp32 or int32.
int run_operator(const char* name, void (*run)(Arguments), Arguments arguments,
                 const char** dtypes);

// The signature is that of MindSpore's ahead-of-time operators. Python calls it directly too.
#define ENTRY(name, run, in_bf16)                                                              \
  static void run(Arguments arguments);                                                        \
  EXPORTED int name(int count, void** data, int* ranks, int64_t** shapes, const char** dtypes, \
                    void*, void*) {                                                            \
    return run_operator(#name, run, {count, data, ranks, shapes, in_bf16}, dtypes);            \
  }
#define OPERATOR(name) ENTRY(name, run_##name, false) static void run_##name(Arguments arguments)
#define OPERATOR_ALSO_IN_BF16(name) ENTRY(name##InBf16, run_##name, true) OPERATOR(name)

// Throws unless each of `ids` is one of `pieces`.
void check_ids(const int32_t* ids, Size count, Size pieces);

// Runs task(0) to task(count - 1) on the threads. No result may depend on which thread ran what.
void run_tasks(Size count, const std::function<void(Size)>& task);

// Set by a caller whose neighbours keep the other cores busy. It then runs all its tasks itself.
extern thread_local bool works_alone;

// Into how many parts it pays to split `work`, counted in values that are read or written.
Size parts_for(Size work);

// Runs task(first, last, part) over `parts` even shares of [0, count).
template <typename Task>
void run_shares(Size count, Size parts, Task task) {
  run_tasks(parts,
            [&](Size part) { task(count * part / parts, count * (part + 1) / parts, part); });
}

// Runs task(row) for each row, where a row takes `work_each`.
template <typename Task>
void for_each_row(Size rows, Size work_each, Task task) {
  run_shares(rows, std::min(rows, parts_for(rows * work_each)), [&](Size first, Size last, Size) {
    for (Size row = first; row < last; ++row) task(row);
  });
}

// result = scale * left * right + kept * result
struct Product {
  Matrix left, right, result;
  float scale = 1, kept = 0;
};

void multiply(const Product& product, bool in_bf16 = false);  // inside a task
void multiply_in_bf16(const Product& product);
// The products are independent, and of like size.
void multiply_on_threads(const std::vector<Product>& products, bool in_bf16);

inline Size round_up(Size value, Size multiple) {
  return (value + multiple - 1) / multiple * multiple;
}

// A stride of an odd number of cache lines, with which rows do not evict each other.
inline Size spread_out(Size columns) { return round_up(columns, 2 * kCacheLine) + kCacheLine; }

// A matrix in `memory`, which only ever grows. Its values are whatever was there.
inline Matrix scratch(std::vector<float>& memory, Size rows, Size columns, Size stride) {
  const size_t needed = rows * stride + kCacheLine;
  if (memory.size() < needed) memory.resize(needed);
  const Size offset = reinterpret_cast<uintptr_t>(memory.data()) / sizeof(float) % kCacheLine;
  return {memory.data() + kCacheLine - offset, rows, columns, stride};
}
