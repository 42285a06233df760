// One pool of threads for all operators, and matrix products by a BLAS that runs inside them.
//
// Not OpenMP: its threads wait for each other at every barrier, which is ruinous whenever MindSpore
// or another rank holds a core. Here the caller takes any task that no worker has come for.
#include <pthread.h>

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <exception>
#include <mutex>
#include <stdexcept>
#include <system_error>
#include <thread>

#include "operator.h"

#ifdef __SSE__
#include <xmmintrin.h>
#endif

namespace {

constexpr Size kLeastWork = 16384;  // of one part
constexpr auto kWakefulness = std::chrono::milliseconds(2);

template <typename Index>
using CblasSgemm = void(int, int, int, Index, Index, Index, float, const float*, Index,
                        const float*, Index, float, float*, Index);
using DnnlSgemm = int(char, char, Size, Size, Size, float, const float*, Size, const float*, Size,
                      float, float*, Size);

struct {
  Size threads = 1;
  void* sgemm = nullptr;
  int cblas_index_bits = 0;  // 0 for oneDNN
  int (*get_blas_threads)() = nullptr;
  void (*set_blas_threads)(int) = nullptr;
} settings;

// Tiny probabilities would otherwise be subnormal, which some x86 cores handle very slowly.
struct FlushedToZero {
#ifdef __SSE__
  const unsigned before = _mm_getcsr();
  FlushedToZero() { _mm_setcsr(before | 0x8040); }
  ~FlushedToZero() { _mm_setcsr(before); }
#endif
};

class Pool {
 public:
  explicit Pool(Size workers) {
    try {
      while (workers--) std::thread([this] { work(); }).detach();
    } catch (const std::system_error&) {  // at a limit on threads, fewer do the same tasks
    }
  }

  // Throws the first exception that a task threw, once all tasks have ended.
  void run(Size count, const std::function<void(Size)>& task) {
    task_ = &task, count_ = count, failed_ = false, unfinished_ = count, unclaimed_ = count;
    if (sleepers_ > 0) {
      std::lock_guard<std::mutex> lock(sleep_);
      wake_.notify_all();
    }
    while (run_one()) continue;
    while (unfinished_ > 0) std::this_thread::yield();
    if (failed_) std::rethrow_exception(error_);
  }

 private:
  bool run_one() {
    Size left = unclaimed_;
    if (left == 0) return false;
    if (unclaimed_.compare_exchange_strong(left, left - 1)) {
      try {
        [[maybe_unused]] FlushedToZero flushed;
        (*task_)(count_ - left);
      } catch (const std::exception&) {
        if (!failed_.exchange(true)) error_ = std::current_exception();
      }
      --unfinished_;
    }
    return true;
  }

  [[noreturn]] void work() {
    using Clock = std::chrono::steady_clock;
    for (auto busy_at = Clock::now();;) {
      if (run_one()) {
        busy_at = Clock::now();
      } else if (Clock::now() - busy_at < kWakefulness) {
        std::this_thread::yield();
      } else {
        std::unique_lock<std::mutex> lock(sleep_);
        ++sleepers_;
        wake_.wait(lock);
        --sleepers_;
        busy_at = Clock::now();
      }
    }
  }

  const std::function<void(Size)>* task_ = nullptr;
  Size count_ = 0;
  std::atomic<Size> unclaimed_{0}, unfinished_{0}, sleepers_{0};
  std::atomic<bool> failed_{false};
  std::exception_ptr error_;
  std::mutex sleep_;
  std::condition_variable wake_;
};

std::mutex one_caller;
Pool* pool = nullptr;  // never freed, since its threads run until the process ends

// While any of these exists, a BLAS that has threads of its own is held to one.
class BlasOnOneThread {
 public:
  BlasOnOneThread() {
    if (!settings.set_blas_threads) return;
    std::lock_guard<std::mutex> lock(mutex_);
    if (holders_++ == 0) before_ = settings.get_blas_threads(), settings.set_blas_threads(1);
  }
  ~BlasOnOneThread() {
    if (!settings.set_blas_threads) return;
    std::lock_guard<std::mutex> lock(mutex_);
    if (--holders_ == 0) settings.set_blas_threads(before_);
  }

 private:
  static inline std::mutex mutex_;
  static inline int holders_ = 0, before_ = 1;
};

template <typename Index>
void multiply_by_cblas(const Product& product) {
  constexpr int kRowMajor = 101, kPlain = 111;
  const Matrix &a = product.left, &b = product.right, &c = product.result;
  reinterpret_cast<CblasSgemm<Index>*>(settings.sgemm)(
      kRowMajor, kPlain + a.is_transposed, kPlain + b.is_transposed, c.rows, c.columns, a.columns,
      product.scale, a.data, a.stride, b.data, b.stride, product.kept, c.data, c.stride);
}

// One of `parts` pieces of the result, cut across its longer side.
Product piece(Product product, Size part, Size parts) {
  Matrix& result = product.result;
  const Size length = std::max(result.rows, result.columns);
  const auto border = [&](Size at) { return std::min(length, round_up(length * at / parts, 16)); };
  const Size first = border(part), count = border(part + 1) - first;
  if (result.rows >= result.columns) {
    product.left = product.left.some_rows(first, count);
    result = result.some_rows(first, count);
  } else {
    product.right = product.right.some_columns(first, count);
    result = result.some_columns(first, count);
  }
  return product;
}

}  // namespace

// Called while no operator runs. A BLAS with threads of its own comes with their controls.
EXPORTED void configure(int threads, void* sgemm, int cblas_index_bits, int (*get_blas_threads)(),
                        void (*set_blas_threads)(int)) {
  if (!settings.sgemm) {  // the child of a fork has none of the threads
    pthread_atfork([] { one_caller.lock(); }, [] { one_caller.unlock(); },
                   [] { pool = nullptr, one_caller.unlock(); });
  }
  settings = {threads, sgemm, cblas_index_bits, get_blas_threads, set_blas_threads};
}

thread_local bool works_alone = false;

Size parts_for(Size work) { return std::clamp<Size>(work / kLeastWork, 1, settings.threads); }

void run_tasks(Size count, const std::function<void(Size)>& task) {
  const BlasOnOneThread held;
  if (works_alone || count == 1) {
    [[maybe_unused]] FlushedToZero flushed;
    for (Size index = 0; index < count; ++index) task(index);
    return;
  }
  std::lock_guard<std::mutex> lock(one_caller);
  if (!pool) pool = new Pool(settings.threads - 1);
  pool->run(count, task);
}

static void multiply_by_blas(const Product& product) {
  const Matrix &a = product.left, &b = product.right, &c = product.result;
  if (settings.cblas_index_bits == 64) return multiply_by_cblas<int64_t>(product);
  if (settings.cblas_index_bits == 32) return multiply_by_cblas<int32_t>(product);
  const int status = reinterpret_cast<DnnlSgemm*>(settings.sgemm)(
      "NT"[a.is_transposed], "NT"[b.is_transposed], c.rows, c.columns, a.columns, product.scale,
      a.data, a.stride, b.data, b.stride, product.kept, c.data, c.stride);
  if (status != 0) throw std::runtime_error("oneDNN failed");
}

// Rows that lie a power of two apart evict each other from the cache, which costs a weight's
// gradient up to a third of its speed. So its factors are copied to other strides, block by block.
void multiply(const Product& product, bool in_bf16) {
  constexpr Size kBlock = 256;
  const Matrix &a = product.left, &b = product.right, &c = product.result;
  if (c.rows == 0 || c.columns == 0) return;
  if (in_bf16) return multiply_in_bf16(product);
  if (!a.is_transposed || b.is_transposed || a.rows < 64 || a.columns < 64)
    return multiply_by_blas(product);
  thread_local std::vector<float> left_room, right_room;
  const auto spread = [](const Matrix& rows, std::vector<float>& room) {
    if (rows.stride % 128) return rows;
    const Matrix copy = scratch(room, rows.rows, rows.columns, spread_out(rows.columns));
    for (Size at = 0; at < rows.rows; ++at) std::copy_n(rows.row(at), rows.columns, copy.row(at));
    return copy;
  };
  for (Size first = 0; first < b.rows; first += kBlock) {
    const Size count = std::min(kBlock, b.rows - first);
    multiply_by_blas({spread(a.transposed().some_rows(first, count), left_room).transposed(),
                      spread(b.some_rows(first, count), right_room), c, product.scale,
                      first ? 1 : product.kept});
  }
}

void multiply_on_threads(const std::vector<Product>& products, bool in_bf16) {
  const Product& first = products.front();
  const Size count = products.size();
  const Size threads =
      parts_for(count * first.left.rows * first.left.columns * first.right.columns / 16);
  const Size parts = threads % count ? threads : threads / count;  // a whole product runs best
  run_tasks(count * parts, [&](Size task) {
    multiply(piece(products[task / parts], task % parts, parts), in_bf16);
  });
}
