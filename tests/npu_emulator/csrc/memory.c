// The device's memory, and copies to it and from it.
//
// The memory is a sparse file of the card's real size, in which only the touched pages exist.
#include <fcntl.h>
#include <pthread.h>
#include <sys/mman.h>
#include <unistd.h>

#include "emulator.h"

enum { PAGE_BYTES = 4096, OUT_OF_MEMORY = 207001 };
// These are the first values of aclrtMemcpyKind. The later ones leave the direction to CANN.
enum { HOST_TO_HOST, HOST_TO_DEVICE, DEVICE_TO_HOST, DEVICE_TO_DEVICE };
static const char* const DIRECTIONS[] = {"host_to_host", "host_to_device", "device_to_host",
                                         "device_to_device"};

// An allocation. The list of them is sorted by offset.
typedef struct Block {
  size_t offset, size;
  struct Block* next;
} Block;

static pthread_once_t memory_once = PTHREAD_ONCE_INIT;
static pthread_mutex_t blocks_lock = PTHREAD_MUTEX_INITIALIZER;
static int memory_file;
static char* memory;
static size_t capacity, allocated;
static Block* blocks;

static void map_memory(void) {
  capacity = atol(setting("NPU_EMULATOR_MEMORY_BYTES"));
  memory_file = memfd_create("npu", MFD_CLOEXEC);
  if (ftruncate(memory_file, capacity)) stop("The device's memory cannot be made: %m.");
  memory = mmap(NULL, capacity, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_NORESERVE, memory_file, 0);
  if (memory == MAP_FAILED) stop("The device's memory cannot be mapped: %m.");
  madvise(memory, capacity, MADV_DONTDUMP);  // A core dump would touch every page.
}

int device_memory_file(void) {
  pthread_once(&memory_once, map_memory);
  return memory_file;
}

int64_t device_offset(const void* address) {
  const uintptr_t offset = (uintptr_t)address - (uintptr_t)memory;
  return memory && offset < capacity ? (int64_t)offset : -1;
}

static size_t whole_pages(size_t size) { return (size + PAGE_BYTES - 1) / PAGE_BYTES * PAGE_BYTES; }

EXPORT int aclrtMalloc(void** address, size_t size, int policy) {
  pthread_once(&memory_once, map_memory);
  size = whole_pages(size ? size : 1);
  pthread_mutex_lock(&blocks_lock);
  size_t offset = 0;
  Block** link = &blocks;
  for (; *link && (*link)->offset - offset < size; link = &(*link)->next) {
    offset = (*link)->offset + (*link)->size;
  }
  const bool fits = size <= capacity - offset;
  if (fits) {
    Block* block = malloc(sizeof *block);
    *block = (Block){offset, size, *link};
    *link = block;
    allocated += size;
    *address = memory + offset;
  }
  const size_t total = allocated;
  pthread_mutex_unlock(&blocks_lock);
  if (fits) return log_event("allocation", "\"bytes\":%zu,\"total_bytes\":%zu", size, total);
  fail("The card has no room for %zu bytes. It holds %zu of %zu.", size, total, capacity);
  return OUT_OF_MEMORY;
}

EXPORT int aclrtMallocAlign32(void** address, size_t size, int policy) {
  return aclrtMalloc(address, size, policy);
}

EXPORT int aclrtFree(void* address) {
  pthread_mutex_lock(&blocks_lock);
  Block** link = &blocks;
  while (*link && memory + (*link)->offset != address) link = &(*link)->next;
  Block* block = *link;
  if (block) {
    *link = block->next;
    allocated -= block->size;
    fallocate(memory_file, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, block->offset, block->size);
  }
  pthread_mutex_unlock(&blocks_lock);
  if (!block) return fail("aclrtFree got an address that aclrtMalloc did not return.");
  free(block);
  return SUCCESS;
}

EXPORT int aclrtGetMemInfo(int kind, size_t* free_bytes, size_t* total_bytes) {
  pthread_once(&memory_once, map_memory);
  *free_bytes = capacity - allocated;
  *total_bytes = capacity;
  return SUCCESS;
}

EXPORT int aclrtMallocHost(void** address, size_t size) {
  *address = aligned_alloc(PAGE_BYTES, whole_pages(size));
  return *address ? SUCCESS : fail("The host has no room for %zu bytes.", size);
}

EXPORT int aclrtFreeHost(void* address) {
  free(address);
  return SUCCESS;
}

// Returns true if --no-compute leaves out a copy of this size. no_compute.py has the rule.
static bool is_left_out(size_t size) {
  const char* limit = setting("NPU_EMULATOR_COPY_LIMIT");
  return *limit && size > (size_t)atol(limit);
}

static int copy(void* target, size_t room, const void* source, size_t size, int kind,
                bool is_synchronous) {
  if (size == 0) return SUCCESS;
  const bool is_to_device = device_offset(target) >= 0;
  const int direction = 2 * (device_offset(source) >= 0) + is_to_device;
  if (size > room) return fail("A copy of %zu bytes has a target of %zu bytes.", size, room);
  if (kind <= DEVICE_TO_DEVICE && kind != direction) {
    return fail("A copy is declared as %s, but it is %s.", DIRECTIONS[kind], DIRECTIONS[direction]);
  }
  if (direction == HOST_TO_HOST || !is_left_out(size)) {
    memmove(target, source, size);
  } else if (!is_to_device) {
    memset(target, 0, size);
  }
  return log_event("copy", "\"direction\":\"%s\",\"bytes\":%zu,\"is_synchronous\":%s",
                   DIRECTIONS[direction], size, is_synchronous ? "true" : "false");
}

EXPORT int aclrtMemcpy(void* target, size_t room, const void* source, size_t size, int kind) {
  return copy(target, room, source, size, kind, true);
}

EXPORT int aclrtMemcpyAsync(void* target, size_t room, const void* source, size_t size, int kind,
                            Stream* stream) {
  return copy(target, room, source, size, kind, false);
}

static int fill(void* target, size_t room, int value, size_t size, bool is_synchronous) {
  if (size > room) return fail("A fill of %zu bytes has a target of %zu bytes.", size, room);
  if (device_offset(target) < 0 || !is_left_out(size)) memset(target, value, size);
  return log_event("copy", "\"direction\":\"fill\",\"bytes\":%zu,\"is_synchronous\":%s", size,
                   is_synchronous ? "true" : "false");
}

EXPORT int aclrtMemset(void* target, size_t room, int value, size_t size) {
  return fill(target, room, value, size, true);
}

EXPORT int aclrtMemsetAsync(void* target, size_t room, int value, size_t size, Stream* stream) {
  return fill(target, room, value, size, false);
}
