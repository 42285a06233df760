// aclnn, the present interface of CANN's operators. stubs.py writes each operator's two functions.
//
// An executor is the list of an operator's arguments. MindSpore makes tensors before their memory
// is final, and later changes the addresses in those same objects. So an executor keeps pointers
// to its tensors, and their addresses are read only at the launch.
#include "emulator.h"

// MindSpore passes a transposed operand or a slice as a view, so strides and offset are kept.
EXPORT Value* aclCreateTensor(const int64_t* shape, uint64_t axes, int dtype,
                              const int64_t* strides, int64_t offset, int format,
                              const int64_t* storage_shape, uint64_t storage_axes, void* data) {
  require_plain_format(format);
  Value* tensor = new_tensor(dtype, axes, shape, data);
  tensor->offset = offset;
  if (strides) memcpy(tensor->strides, strides, axes * sizeof *strides);
  if (storage_shape) {
    tensor->storage_elements = 1;
    for (uint64_t axis = 0; axis < storage_axes; axis++) {
      tensor->storage_elements *= storage_shape[axis];
    }
  }
  return tensor;
}

// Scalars, arrays and strings point into the caller's stack, so they are copied at once.
EXPORT Value* aclCreateScalar(const void* data, int dtype) {
  Value* scalar = new_tensor(dtype, 0, NULL, NULL);
  keep_constant(scalar, data, aclDataTypeSize(dtype));
  return scalar;
}

EXPORT Value* aclCreateIntArray(const int64_t* values, uint64_t count) {
  return new_integers(values, count);
}

EXPORT Value* aclCreateBoolArray(const bool* values, uint64_t count) {
  Value* items[count + 1];
  for (uint64_t index = 0; index < count; index++) items[index] = new_bool(values[index]);
  return new_list(items, count);
}

EXPORT Value* aclCreateFloatArray(const float* values, uint64_t count) {
  Value* items[count + 1];
  for (uint64_t index = 0; index < count; index++) items[index] = new_real(values[index]);
  return new_list(items, count);
}

// As in CANN, destroying the list destroys its tensors.
EXPORT Value* aclCreateTensorList(Value* const* tensors, uint64_t count) {
  return new_list(tensors, count);
}

#define DESTRUCTOR(name)          \
  EXPORT int name(Value* value) { \
    release(value);               \
    return SUCCESS;               \
  }
DESTRUCTOR(aclDestroyTensor)
DESTRUCTOR(aclDestroyScalar)
DESTRUCTOR(aclDestroyIntArray)
DESTRUCTOR(aclDestroyBoolArray)
DESTRUCTOR(aclDestroyFloatArray)
DESTRUCTOR(aclDestroyTensorList)

struct Executor {
  Value* arguments;
  bool is_repeatable;  // Any other executor is destroyed by its launch.
};

int make_executor(Value* const* arguments, size_t count, uint64_t* workspace, Executor** executor) {
  *workspace = 0;
  *executor = calloc(1, sizeof **executor);
  (*executor)->arguments = new_list(arguments, count);
  return SUCCESS;
}

EXPORT int aclSetAclOpExecutorRepeatable(Executor* executor) {
  executor->is_repeatable = true;
  return SUCCESS;
}

EXPORT int aclDestroyAclOpExecutor(Executor* executor) {
  if (executor) release(executor->arguments);
  free(executor);
  return SUCCESS;
}

EXPORT int aclSetTensorAddr(Executor* executor, size_t index, Value* tensor, void* data) {
  tensor->data = data;
  return SUCCESS;
}

EXPORT int aclSetDynamicTensorAddr(Executor* executor, size_t index, size_t position, Value* list,
                                   void* data) {
  list->items[position]->data = data;
  return SUCCESS;
}

int launch_aclnn(const char* name, Executor* executor, const Stream* stream) {
  Message message;
  fprintf(begin_message(&message, "aclnn"), ",\"name\":\"%s\",\"stream\":%d,\"arguments\":", name,
          stream_number(stream));
  write_value(message.stream, executor->arguments);
  if (!executor->is_repeatable) aclDestroyAclOpExecutor(executor);
  return send_message(&message, NULL);
}

int refuse_aclnn(const char* name) {
  return fail("The operator %s is unknown. Declare it in tests/npu_emulator/operators/.", name);
}
