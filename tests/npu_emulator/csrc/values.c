// The arguments of operators, and their form in JSON.
#include <math.h>
#include <stdarg.h>

#include "emulator.h"

// The index is an aclDataType. tensors.py has the names.
static const uint8_t DTYPE_BYTES[] = {4, 2, 1, 4, 1, 0,        2,  2,
                                      4, 8, 8, 8, 1, [16] = 8, 16, [27] = 2};

EXPORT size_t aclDataTypeSize(int dtype) {
  return dtype >= 0 && (size_t)dtype < sizeof DTYPE_BYTES ? DTYPE_BYTES[dtype] : 0;
}

static Value* new_value(int kind) {
  Value* value = calloc(1, sizeof *value);
  value->kind = kind;
  value->references = 1;
  return value;
}

Value* new_tensor(int dtype, int axes, const int64_t* shape, void* data) {
  if (axes > MAX_AXES) stop("A tensor has %d axes, and CANN allows %d.", axes, MAX_AXES);
  Value* tensor = new_value(TENSOR);
  tensor->dtype = dtype;
  tensor->count = axes;
  tensor->data = data;
  tensor->storage_elements = 1;
  for (int axis = axes - 1; axis >= 0; axis--) {
    tensor->shape[axis] = shape[axis];
    tensor->strides[axis] = tensor->storage_elements;
    tensor->storage_elements *= shape[axis];
  }
  return tensor;
}

Value* new_list(Value* const* items, size_t count) {
  Value* list = new_value(LIST);
  list->count = count;
  list->items = calloc(count + 1, sizeof *items);
  for (size_t index = 0; index < count; index++) list->items[index] = items[index];
  return list;
}

Value* new_json(const char* format, ...) {
  Value* value = new_value(JSON);
  va_list arguments;
  va_start(arguments, format);
  if (vasprintf(&value->json, format, arguments) < 0) stop("The host is out of memory.");
  va_end(arguments);
  return value;
}

Value* new_bool(bool value) { return new_json("%s", value ? "true" : "false"); }

Value* new_real(double value) {
  if (isnan(value)) return new_json("NaN");
  if (isinf(value)) return new_json("%sInfinity", value < 0 ? "-" : "");
  return new_json("%.17e", value);
}

Value* new_string(const char* text) {
  if (!text) return NULL;
  Value* value = new_value(JSON);
  size_t size;
  FILE* stream = open_memstream(&value->json, &size);
  fputc('"', stream);
  for (const unsigned char* byte = (const unsigned char*)text; *byte; byte++) {
    const bool needs_escape = *byte < ' ' || *byte == '"' || *byte == '\\';
    fprintf(stream, needs_escape ? "\\u%04x" : "%c", *byte);
  }
  fputc('"', stream);
  fclose(stream);
  return value;
}

static void write_integers(FILE* stream, const int64_t* values, size_t count) {
  fputc('[', stream);
  for (size_t index = 0; index < count; index++) {
    fprintf(stream, index ? ",%ld" : "%ld", values[index]);
  }
  fputc(']', stream);
}

Value* new_integers(const int64_t* values, size_t count) {
  Value* value = new_value(JSON);
  size_t size;
  FILE* stream = open_memstream(&value->json, &size);
  write_integers(stream, values, count);
  fclose(stream);
  return value;
}

Value* retain(Value* value) {
  if (value) __atomic_add_fetch(&value->references, 1, __ATOMIC_RELAXED);
  return value;
}

void release(Value* value) {
  if (!value || __atomic_sub_fetch(&value->references, 1, __ATOMIC_ACQ_REL)) return;
  if (value->kind == LIST) {
    for (int index = 0; index < value->count; index++) release(value->items[index]);
  }
  free(value->items);
  free(value->json);
  free(value->constant);
  free(value);
}

static void write_tensor(FILE* stream, const Value* tensor) {
  fprintf(stream, "{\"dtype\":%d,\"storage_elements\":%ld,\"shape\":", tensor->dtype,
          tensor->storage_elements);
  write_integers(stream, tensor->shape, tensor->count);
  fputs(",\"strides\":", stream);
  write_integers(stream, tensor->strides, tensor->count);
  const int64_t start = device_offset(tensor->data);
  if (start >= 0) {
    fprintf(stream, ",\"address\":%ld", start + tensor->offset * aclDataTypeSize(tensor->dtype));
  } else if (tensor->data && tensor->host_bytes) {
    // Scalars and the small inputs of legacy operators, such as axes and shapes, lie on the host.
    // The worker cannot see them there, so they travel in the message.
    fputs(",\"host_data\":\"", stream);
    for (size_t index = 0; index < tensor->host_bytes; index++) {
      fprintf(stream, "%02x", (uint8_t)tensor->data[index]);
    }
    fputc('"', stream);
  }
  fputc('}', stream);
}

void write_value(FILE* stream, const Value* value) {
  if (!value) {
    fputs("null", stream);
  } else if (value->kind == JSON) {
    fputs(value->json, stream);
  } else if (value->kind == TENSOR) {
    write_tensor(stream, value);
  } else {
    fputc('[', stream);
    for (int index = 0; index < value->count; index++) {
      if (index) fputc(',', stream);
      write_value(stream, value->items[index]);
    }
    fputc(']', stream);
  }
}

void keep_constant(Value* tensor, const void* data, size_t size) {
  free(tensor->constant);
  tensor->constant = memcpy(malloc(size + 1), data, size);
  tensor->data = tensor->constant;
  tensor->host_bytes = size;
}

void require_plain_format(int format) {
  enum { UNDEFINED = -1, NCHW = 0, NHWC = 1, ND = 2, NDHWC = 27, NCDHW = 30, NCL = 47 };
  if (format >= UNDEFINED && format <= ND) return;
  if (format == NDHWC || format == NCDHW || format == NCL) return;
  stop("A tensor has the aclFormat %d, whose order of elements is not emulated.", format);
}
