// Starts the worker, sends it messages, and reads its replies.
#include <errno.h>
#include <pthread.h>
#include <spawn.h>
#include <stdarg.h>
#include <sys/socket.h>
#include <unistd.h>

#include "emulator.h"

static pthread_mutex_t channel_lock = PTHREAD_MUTEX_INITIALIZER;
static int channel = -1;

// The worker gets the socket as its standard input, and the memory as its standard output. It ends
// when this process closes the socket.
static void start_worker(void) {
  int ends[2];
  if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends)) stop("socketpair failed: %m.");
  posix_spawn_file_actions_t files;
  posix_spawn_file_actions_init(&files);
  posix_spawn_file_actions_adddup2(&files, ends[1], STDIN_FILENO);
  posix_spawn_file_actions_adddup2(&files, device_memory_file(), STDOUT_FILENO);
  // The program may have changed Python's variables, as mindseq does for its ranks with
  // PYTHONSAFEPATH. So the worker ignores them (-E), and is told where the checkout is.
  char* program =
      "import sys; sys.path[0] = sys.argv[1]; from tests.npu_emulator import worker; worker.main()";
  char* python = (char*)setting("NPU_EMULATOR_PYTHON");
  char* command[] = {python, "-E", "-c", program, (char*)setting("NPU_EMULATOR_CHECKOUT"), NULL};
  pid_t worker;
  const int error = posix_spawn(&worker, python, &files, NULL, command, environ);
  if (error) stop("The worker cannot start: %s.", strerror(error));
  posix_spawn_file_actions_destroy(&files);
  close(ends[1]);
  channel = ends[0];
}

static bool send_all(const char* text, size_t size) {
  while (size) {
    const ssize_t sent = TEMP_FAILURE_RETRY(send(channel, text, size, MSG_NOSIGNAL));
    if (sent < 0) return false;
    text += sent;
    size -= sent;
  }
  return true;
}

// Reads one line. A signal, such as the SIGTERM that asks training to stop, may interrupt the read.
static bool receive_line(char* line, size_t capacity) {
  size_t size = 0;
  while (size == 0 || line[size - 1] != '\n') {
    const ssize_t received = TEMP_FAILURE_RETRY(read(channel, line + size, capacity - size));
    if (received <= 0) return false;
    size += received;
  }
  line[size - 1] = '\0';
  return true;
}

FILE* begin_message(Message* message, const char* kind) {
  message->stream = open_memstream(&message->text, &message->size);
  fprintf(message->stream, "{\"kind\":\"%s\"", kind);
  return message->stream;
}

int send_message(Message* message, long* result) {
  fputs("}\n", message->stream);
  fclose(message->stream);
  char reply[4096];  // The reply is a number, or "!" and an error message.
  pthread_mutex_lock(&channel_lock);
  if (channel < 0) start_worker();
  const bool has_reply =
      send_all(message->text, message->size) && receive_line(reply, sizeof reply);
  pthread_mutex_unlock(&channel_lock);
  free(message->text);
  if (!has_reply) return fail("The worker has ended.");
  if (reply[0] == '!') return fail("%s", reply + 1);
  if (result) *result = atol(reply);
  return SUCCESS;
}

int log_event(const char* kind, const char* fields, ...) {
  if (!*setting("NPU_EMULATOR_LOG")) return SUCCESS;
  Message message;
  fputc(',', begin_message(&message, kind));
  va_list arguments;
  va_start(arguments, fields);
  vfprintf(message.stream, fields, arguments);
  va_end(arguments);
  return send_message(&message, NULL);
}
