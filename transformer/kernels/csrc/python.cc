// The entry point through which Python runs a list of operators on NumPy arrays.
//
// One call runs the whole list, and releases the GIL once. A separate ctypes call for each operator
// would take longer than most operators of a small model do.
#include <deque>

#include "operator.h"

// These parts of Python's stable ABI are declared here, so that the build needs no Python headers.
extern "C" {
// This struct has the layout of Python's Py_buffer.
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
Size PyLong_AsSsize_t(void*);
int PyObject_CheckBuffer(void*);
int PyObject_GetBuffer(void*, Buffer*, int);
void PyBuffer_Release(Buffer*);
void* PyEval_SaveThread();
void PyEval_RestoreThread(void*);
}

using Operator = int(int, void**, int*, int64_t**, const char**, void*, void*);

// Runs the operators in `calls`, and stops at the first that fails. `calls` is a tuple of tuples.
// Each inner tuple holds the address of an operator, then its input and output arrays. An integer
// in place of an array is an index into the tuple `variables`, so that `calls` can be used again.
// Returns 0 on success, the status of `run_operator` if an operator failed, and -1 if an array is
// not contiguous or holds values of more than 32 bits.
EXPORTED int run_calls(void* calls, void* variables, int on_one_thread) {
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
    for (Size item = 1; item < PyTuple_Size(call) && status == 0; ++item) {
      Buffer& buffer = buffers.emplace_back();
      void* array = PyTuple_GetItem(call, item);
      if (!PyObject_CheckBuffer(array)) array = PyTuple_GetItem(variables, PyLong_AsSsize_t(array));
      status = array ? PyObject_GetBuffer(array, &buffer, kContiguousWithShape) : -1;
      if (buffer.item_bytes > 4) status = -1;
      data.push_back(buffer.data);
      ranks.push_back(buffer.rank);
      shapes.push_back(buffer.shape);
    }
  }
  void* thread_state = PyEval_SaveThread();
  is_single_threaded = on_one_thread;
  for (size_t index = 0, first_array = 0; index < operators.size() && status == 0; ++index) {
    const auto [run, count] = operators[index];
    status = run(count, &data[first_array], &ranks[first_array], &shapes[first_array], nullptr,
                 nullptr, nullptr);
    first_array += count;
  }
  is_single_threaded = false;
  PyEval_RestoreThread(thread_state);
  for (Buffer& buffer : buffers) PyBuffer_Release(&buffer);
  return status;
}
