// A stand-in for Huawei's CANN libraries, beneath MindSpore's real Ascend back end.
//
// The library keeps the arguments of each launch and sends them, as one line of JSON, to worker.py,
// which shares the memory of the "device". Every call has finished when it returns.
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

// Every process preloads this library, so it exports only the functions that have this mark.
#define EXPORT __attribute__((visibility("default")))
#define FORMATS(position) __attribute__((format(printf, position, position + 1)))

enum { SUCCESS = 0, INTERNAL_ERROR = 500000 };
enum { MAX_AXES = 8 };

// errors.c

// Keeps a message for aclGetRecentErrMsg, prints it, and returns INTERNAL_ERROR.
FORMATS(1) int fail(const char* format, ...);
// Prints a message and ends the process with status 70. It serves calls that return no status.
FORMATS(1) _Noreturn void stop(const char* format, ...);
// Returns a variable that environment.py sets.
const char* setting(const char* name);

// channel.c

// A JSON object that is being written. The caller adds each field with a comma before it.
typedef struct {
  FILE* stream;
  char* text;
  size_t size;
} Message;

FILE* begin_message(Message* message, const char* kind);
// Waits for the worker and returns a status. If `result` is not NULL, it gets the worker's number.
int send_message(Message* message, long* result);
// Adds an event to the log, if there is one. `fields` is the format of its JSON fields.
FORMATS(2) int log_event(const char* kind, const char* fields, ...);

// memory.c

// Returns the file that holds the device's memory.
int device_memory_file(void);
// Returns the position of `address` in the device's memory, or -1 if it lies on the host.
int64_t device_offset(const void* address);

// runtime.c

typedef struct {
  int number;
} Stream;

static inline int stream_number(const Stream* stream) { return stream ? stream->number : 0; }

// values.c

// An argument of an operator. Numbers and strings never change, so they are kept as JSON.
typedef struct Value {
  enum { TENSOR, LIST, JSON } kind;
  int references;
  int count;  // The number of axes of a tensor, or of items in a list.
  int dtype;
  int64_t shape[MAX_AXES], strides[MAX_AXES], offset;
  int64_t storage_elements;  // The size of the whole tensor, of which this one may be a view.
  char* data;
  size_t host_bytes;  // The size of `data` if that lies on the host.
  char* constant;     // A copy of the host's data, which this value must free.
  char* json;
  struct Value** items;
} Value;

// Returns a contiguous tensor.
Value* new_tensor(int dtype, int axes, const int64_t* shape, void* data);
// Returns a list, which takes over the caller's reference to each item.
Value* new_list(Value* const* items, size_t count);
FORMATS(1) Value* new_json(const char* format, ...);
Value* new_bool(bool value);
Value* new_real(double value);
Value* new_string(const char* value);
Value* new_integers(const int64_t* values, size_t count);
// Gives `tensor` a copy of data that lies on the host.
void keep_constant(Value* tensor, const void* data, size_t size);
// Ends the process if `format` is one of CANN's tiled formats, such as FRACTAL_NZ.
void require_plain_format(int format);
Value* retain(Value* value);
void release(Value* value);
void write_value(FILE* stream, const Value* value);
EXPORT size_t aclDataTypeSize(int dtype);

// aclnn.c

typedef struct Executor Executor;

// The executor takes over the caller's reference to each argument.
int make_executor(Value* const* arguments, size_t count, uint64_t* workspace, Executor** executor);
int launch_aclnn(const char* name, Executor* executor, const Stream* stream);
int refuse_aclnn(const char* name);

// graph_engine.c

void* make_empty_pointer(void* object);
void* make_empty_operator(void* object);
void* make_empty_string(void* object);
