// Reports errors, and reads the emulator's settings.
#include <stdarg.h>
#include <unistd.h>

#include "emulator.h"

enum { EXIT_NOT_EMULATED = 70 };

static char last_error[4096];

static void report(const char* format, va_list arguments) {
  const int length = snprintf(last_error, sizeof last_error, "NPU emulator: ");
  vsnprintf(last_error + length, sizeof last_error - length, format, arguments);
  // MindSpore ignores the status of some calls, so the message is printed too.
  fprintf(stderr, "%s\n", last_error);
}

int fail(const char* format, ...) {
  va_list arguments;
  va_start(arguments, format);
  report(format, arguments);
  va_end(arguments);
  return INTERNAL_ERROR;
}

void stop(const char* format, ...) {
  va_list arguments;
  va_start(arguments, format);
  report(format, arguments);
  va_end(arguments);
  _exit(EXIT_NOT_EMULATED);
}

const char* setting(const char* name) {
  const char* value = getenv(name);
  if (!value) stop("%s is not set. Start the program with `python -m tests.npu_emulator`.", name);
  return value;
}

EXPORT const char* aclGetRecentErrMsg(void) { return last_error; }
EXPORT const char* HcclGetErrorString(int status) { return last_error; }
