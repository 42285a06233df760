// The entry point through which Python runs a list of operators on NumPy arrays.
//
// One call runs the whole list, and releases the GIL once. A separate ctypes call for each operator
// would take longer than most operators of a small model do.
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
int PyObject_GetBuffer(void*, Buffer*, int);
void PyBuffer_Release(Buffer*);
void* PyEval_SaveThread();
void PyEval_RestoreThread(void*);
}

using Operator = int(int, void**, int*, int64_t**, const char**, void*, void*);

// Runs the operators of `program`, and stops at the first that fails.
//
// `program` lists each operator's address, its number of arrays, and then the arrays. An array is
// either -1 - i for item i of the tuple `variables`, or its rank, address and shape. The address 0
// ends the list.
//
// Returns 0 on success, the status of `run_operator` if an operator failed, and -1 if a variable is
// not contiguous or holds values of more than 32 bits.
EXPORTED int run_program(int64_t* program, void* variables, int on_one_thread) {
  constexpr int kContiguousWithShape = 8;
  std::vector<Buffer> buffers(PyTuple_Size(variables));
  int status = 0;
  for (size_t index = 0; index < buffers.size() && status == 0; ++index) {
    status = PyObject_GetBuffer(PyTuple_GetItem(variables, index), &buffers[index],
                                kContiguousWithShape);
    if (buffers[index].item_bytes > 4) status = -1;
  }
  void* thread_state = PyEval_SaveThread();
  is_single_threaded = on_one_thread;
  std::vector<void*> data;
  std::vector<int> ranks;
  std::vector<int64_t*> shapes;
  while (status == 0 && *program) {
    Operator* run = reinterpret_cast<Operator*>(*program++);
    const Size count = *program++;
    data.resize(count), ranks.resize(count), shapes.resize(count);
    for (Size index = 0; index < count; ++index) {
      if (const Size rank = *program++; rank < 0) {
        const Buffer& buffer = buffers[-1 - rank];
        data[index] = buffer.data, ranks[index] = buffer.rank, shapes[index] = buffer.shape;
      } else {
        data[index] = reinterpret_cast<void*>(*program++);
        ranks[index] = rank, shapes[index] = program;
        program += rank;
      }
    }
    status = run(count, data.data(), ranks.data(), shapes.data(), nullptr, nullptr, nullptr);
  }
  is_single_threaded = false;
  PyEval_RestoreThread(thread_state);
  for (Buffer& buffer : buffers) PyBuffer_Release(&buffer);
  return status;
}
