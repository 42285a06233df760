// Cards, contexts, streams and events, and the calls in which the host waits for the device.
#include <unistd.h>

#include "emulator.h"

enum { INVALID_DEVICE = 107001, QUEUE_IS_EMPTY = 207013 };

static int current_card, stream_count;
static __thread bool is_marking;

EXPORT const char* aclrtGetSocName(void) { return setting("NPU_EMULATOR_SOC"); }

// CANN reads the list of visible cards up to the first card that does not exist.
static int visible_cards(void) {
  const int cards = atoi(setting("NPU_EMULATOR_CARDS"));
  const char* list = getenv("ASCEND_RT_VISIBLE_DEVICES");
  if (!list) return cards;
  for (int count = 0;; count++) {
    char* end;
    const long card = strtol(list, &end, 10);
    if (end == list || card < 0 || card >= cards) return count;
    list = *end == ',' ? end + 1 : end;
  }
}

EXPORT int aclrtGetDeviceCount(uint32_t* count) {
  *count = visible_cards();
  return SUCCESS;
}

EXPORT int aclrtSetDevice(int card) {
  if (card < 0 || card >= visible_cards()) {
    fail("There is no card %d, because %d cards are visible. See --cards.", card, visible_cards());
    return INVALID_DEVICE;
  }
  current_card = card;
  return SUCCESS;
}

EXPORT int aclrtGetDevice(int* card) {
  *card = current_card;
  return SUCCESS;
}

EXPORT int aclrtSetDeviceSatMode(int mode) {
  enum { SATURATION_MODE = 0 };
  Message message;
  fprintf(begin_message(&message, "overflow_mode"), ",\"saturates\":%s",
          mode == SATURATION_MODE ? "true" : "false");
  return send_message(&message, NULL);
}

EXPORT int aclrtGetCurrentContext(void** context) {
  static char only_context;
  *context = &only_context;
  return SUCCESS;
}

EXPORT int aclrtCreateContext(void** context, int card) { return aclrtGetCurrentContext(context); }

EXPORT int aclrtCreateStream(Stream** stream) {
  *stream = malloc(sizeof **stream);
  (*stream)->number = __atomic_fetch_add(&stream_count, 1, __ATOMIC_RELAXED);
  return SUCCESS;
}

EXPORT int aclrtCreateStreamWithConfig(Stream** stream, uint32_t priority, uint32_t flags) {
  return aclrtCreateStream(stream);
}

EXPORT int aclrtCreateEvent(void** event) {
  *event = malloc(1);
  return SUCCESS;
}

EXPORT int aclrtCreateEventWithFlag(void** event, uint32_t flag) { return aclrtCreateEvent(event); }

EXPORT int aclrtCreateEventExWithFlag(void** event, uint32_t flag) {
  return aclrtCreateEvent(event);
}

EXPORT int aclrtDestroyEvent(void* event) {
  free(event);
  return SUCCESS;
}

EXPORT int aclrtQueryEventStatus(void* event, int* status) {
  enum { EVENT_IS_COMPLETE = 1 };
  *status = EVENT_IS_COMPLETE;
  return SUCCESS;
}

EXPORT int aclrtStreamQuery(Stream* stream, int* status) {
  enum { STREAM_IS_COMPLETE = 0 };
  *status = STREAM_IS_COMPLETE;
  return SUCCESS;
}

EXPORT int aclrtLaunchCallback(void (*callback)(void*), void* data, int blocks, Stream* stream) {
  callback(data);
  return SUCCESS;
}

// A thread of MindSpore calls this in a loop, to run the callbacks that have already run here.
EXPORT int aclrtProcessReport(int timeout) {
  usleep(100000);
  return SUCCESS;
}

// Other threads call this in a loop, to receive what the device prints.
EXPORT int acltdtReceiveTensor(void* channel, void* dataset, int timeout) {
  usleep(300000);
  return QUEUE_IS_EMPTY;
}

EXPORT const char* acltdtGetDatasetName(void* dataset) { return ""; }

EXPORT int acltdtQueryChannelSize(void* channel, size_t* size) {
  *size = 0;
  return SUCCESS;
}

static int log_wait(const char* target, int stream) {
  if (is_marking) return SUCCESS;
  return log_event("wait", "\"target\":\"%s\",\"stream\":%d", target, stream);
}

EXPORT int aclrtSynchronizeStream(Stream* stream) {
  return log_wait("stream", stream_number(stream));
}

EXPORT int aclrtSynchronizeStreamWithTimeout(Stream* stream, int timeout) {
  return aclrtSynchronizeStream(stream);
}

EXPORT int aclrtSynchronizeDeviceWithTimeout(int timeout) { return log_wait("device", -1); }
EXPORT int aclrtSynchronizeEvent(void* event) { return log_wait("event", -1); }

// markers.py calls these two functions. The waits between them are not those of the program.
EXPORT void npu_emulator_begin_marker(void) { is_marking = true; }

EXPORT int npu_emulator_end_marker(const char* json_fields) {
  is_marking = false;
  return log_event("marker", "%s", json_fields);
}

// This replaces std::thread::hardware_concurrency, and is the reason for LD_PRELOAD. With fewer
// than about 12 cores, MindSpore makes one actor thread and turns off the executor that a server
// gets.
EXPORT unsigned hardware_concurrency(void) __asm__("_ZNSt6thread20hardware_concurrencyEv");
EXPORT unsigned hardware_concurrency(void) {
  const char* cores = getenv("NPU_EMULATOR_CORES");
  return cores ? atoi(cores) : sysconf(_SC_NPROCESSORS_ONLN);
}
