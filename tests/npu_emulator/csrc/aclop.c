// aclop, the legacy interface of CANN's operators, in which one function launches them all.
#include "emulator.h"

typedef struct {
  void* data;
  size_t size;
} Buffer;

typedef struct {
  char* fields;  // The fields of a JSON object.
} Attributes;

EXPORT Value* aclCreateTensorDesc(int dtype, int axes, const int64_t* shape, int format) {
  require_plain_format(format);
  return new_tensor(dtype, axes < 0 ? 0 : axes, shape, NULL);
}

EXPORT void aclDestroyTensorDesc(Value* tensor) { release(tensor); }

EXPORT int aclSetTensorFormat(Value* tensor, int format) {
  require_plain_format(format);
  return SUCCESS;
}

EXPORT int aclSetTensorConst(Value* tensor, const void* data, size_t size) {
  keep_constant(tensor, data, size);
  return SUCCESS;
}

EXPORT size_t aclGetTensorDescNumDims(const Value* tensor) { return tensor->count; }

EXPORT int aclGetTensorDescDimV2(const Value* tensor, size_t axis, int64_t* size) {
  *size = tensor->shape[axis];
  return SUCCESS;
}

EXPORT int aclUpdateDataBuffer(Buffer* buffer, void* data, size_t size) {
  *buffer = (Buffer){data, size};
  return SUCCESS;
}

EXPORT Buffer* aclCreateDataBuffer(void* data, size_t size) {
  Buffer* buffer = malloc(sizeof *buffer);
  aclUpdateDataBuffer(buffer, data, size);
  return buffer;
}

EXPORT int aclDestroyDataBuffer(Buffer* buffer) {
  free(buffer);
  return SUCCESS;
}

EXPORT void* aclGetDataBufferAddr(const Buffer* buffer) { return buffer->data; }

EXPORT Attributes* aclopCreateAttr(void) { return calloc(1, sizeof(Attributes)); }

static int set_attribute(Attributes* attributes, const char* name, Value* value) {
  char* earlier = attributes->fields;
  size_t size;
  FILE* stream = open_memstream(&attributes->fields, &size);
  if (earlier) fprintf(stream, "%s,", earlier);
  fprintf(stream, "\"%s\":", name);
  write_value(stream, value);
  fclose(stream);
  free(earlier);
  release(value);
  return SUCCESS;
}

EXPORT int aclopSetAttrBool(Attributes* attributes, const char* name, uint8_t value) {
  return set_attribute(attributes, name, new_bool(value));
}

EXPORT int aclopSetAttrInt(Attributes* attributes, const char* name, int64_t value) {
  return set_attribute(attributes, name, new_json("%ld", value));
}

EXPORT int aclopSetAttrDataType(Attributes* attributes, const char* name, int dtype) {
  return set_attribute(attributes, name, new_json("%d", dtype));
}

EXPORT int aclopSetAttrFloat(Attributes* attributes, const char* name, float value) {
  return set_attribute(attributes, name, new_real(value));
}

EXPORT int aclopSetAttrString(Attributes* attributes, const char* name, const char* value) {
  return set_attribute(attributes, name, new_string(value));
}

EXPORT int aclopSetAttrListInt(Attributes* attributes, const char* name, int count,
                               const int64_t* values) {
  return set_attribute(attributes, name, new_integers(values, count));
}

static void write_operands(FILE* stream, const char* field, int count, Value* const* tensors,
                           Buffer* const* buffers) {
  fprintf(stream, ",\"%s\":[", field);
  for (int index = 0; index < count; index++) {
    if (index) fputc(',', stream);
    if (!tensors[index] || tensors[index]->dtype < 0) {  // An optional operand is absent.
      write_value(stream, NULL);
      continue;
    }
    Value tensor = *tensors[index];
    if (!tensor.constant && buffers[index]) {
      tensor.data = buffers[index]->data;
      tensor.host_bytes = buffers[index]->size;
    }
    write_value(stream, &tensor);
  }
  fputc(']', stream);
}

EXPORT int aclopCompileAndExecute(const char* name, int input_count, Value* const* inputs,
                                  Buffer* const* input_buffers, int output_count,
                                  Value* const* outputs, Buffer* const* output_buffers,
                                  const Attributes* attributes, int engine, int compile_type,
                                  const char* path, const Stream* stream) {
  Message message;
  fprintf(begin_message(&message, "aclop"), ",\"name\":\"%s\",\"stream\":%d,\"attributes\":{%s}",
          name, stream_number(stream), attributes && attributes->fields ? attributes->fields : "");
  write_operands(message.stream, "inputs", input_count, inputs, input_buffers);
  write_operands(message.stream, "outputs", output_count, outputs, output_buffers);
  return send_message(&message, NULL);
}

EXPORT __typeof__(aclopCompileAndExecute) aclopCompileAndExecuteV2
    __attribute__((alias("aclopCompileAndExecute")));
