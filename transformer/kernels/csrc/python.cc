// Running a list of operators on NumPy arrays. Python's lock is given up once for all of them, and
// ctypes would take longer over each call than most of a small model's operators do.
#include <deque>

#include "operator.h"

// The little that is needed of Python's stable ABI, so that its headers need not be installed.
extern "C" {
struct Buffer {
  void *data, *owner;
  Size bytes, item_bytes;
  int is_read_only, rank;
  char* format;
  Size *shape, *strides, *suboffsets;
  void* internal;
};
Size PyTuple_Size(void*);
void* PyTuple_GetItem(void*, Size);
void* PyLong_AsVoidPtr(void*);
int PyObject_GetBuffer(void*, Buffer*, int);
void PyBuffer_Release(Buffer*);
void* PyEval_SaveThread();
void PyEval_RestoreThread(void*);
}

using Operator = int(int, void**, int*, int64_t**, const char**, void*, void*);

// `calls` is a tuple of tuples, each an operator's address and then its arrays. Returns 1 if one
// failed, and -1 if an array is not contiguous or not of 32-bit values.
EXPORTED int run_calls(void* calls, int on_one_thread) {
  constexpr int kContiguousWithShape = 8;
  std::vector<std::pair<Operator*, int>> operators;
  std::deque<Buffer> buffers;
  std::vector<void*> data;
  std::vector<int> ranks;
  std::vector<int64_t*> shapes;
  int status = 0;
  for (Size index = 0; index < PyTuple_Size(calls) && status == 0; ++index) {
    void* call = PyTuple_GetItem(calls, index);
    void* address = PyLong_AsVoidPtr(PyTuple_GetItem(call, 0));
    operators.emplace_back(reinterpret_cast<Operator*>(address), PyTuple_Size(call) - 1);
    for (Size at = 1; at < PyTuple_Size(call) && status == 0; ++at) {
      Buffer& own = buffers.emplace_back();
      status = PyObject_GetBuffer(PyTuple_GetItem(call, at), &own, kContiguousWithShape);
      if (own.item_bytes != 4) status = -1;
      data.push_back(own.data), ranks.push_back(own.rank), shapes.push_back(own.shape);
    }
  }
  void* thread = PyEval_SaveThread();
  works_alone = on_one_thread;
  for (size_t index = 0, at = 0; index < operators.size() && status == 0; ++index) {
    const auto [run, count] = operators[index];
    status = run(count, &data[at], &ranks[at], &shapes[at], nullptr, nullptr, nullptr);
    at += count;
  }
  works_alone = false;
  PyEval_RestoreThread(thread);
  for (Buffer& own : buffers) PyBuffer_Release(&own);
  return status;
}
