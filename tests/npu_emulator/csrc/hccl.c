// HCCL, the library of collectives. collectives.py exchanges the data between the ranks' workers.
#include <sys/random.h>

#include "emulator.h"

enum { NAME_BYTES = 128 };

typedef struct {
  uint32_t size, rank;
  char name[NAME_BYTES];
} Group;

// HCCL numbers its dtypes differently from ACL. The index is HCCL's number, and the value is ACL's.
static const int ACL_DTYPES[] = {2, 6, 3, 1, 0, 9, 10, 4, 7, 8, 11, 27};

static FILE* begin_group_message(Message* message, const char* kind, const Group* group) {
  fprintf(begin_message(message, kind), ",\"group\":\"%s\",\"rank\":%u,\"size\":%u", group->name,
          group->rank, group->size);
  return message->stream;
}

// Returns only when all ranks have joined. MindSpore's rank 0 withdraws the name of the group as
// soon as it has joined, and a slower rank would then look for that name for ever.
static int join(Group description, Group** group) {
  *group = malloc(sizeof **group);
  **group = description;
  Message message;
  begin_group_message(&message, "join", *group);
  return send_message(&message, NULL);
}

// Rank 0 makes the name of a group here, and MindSpore passes it to the other ranks.
EXPORT int HcclGetRootInfo(char* name) {
  uint64_t number;
  if (getrandom(&number, sizeof number, 0) < 0) return fail("getrandom failed: %m.");
  sprintf(name, "%016lx", number);
  return SUCCESS;
}

EXPORT int HcclCommInitRootInfoConfig(uint32_t size, const char* name, uint32_t rank, void* config,
                                      Group** group) {
  Group description = {size, rank};
  snprintf(description.name, NAME_BYTES, "%s", name);
  return join(description, group);
}

EXPORT int HcclCommInitRootInfo(uint32_t size, const char* name, uint32_t rank, Group** group) {
  return HcclCommInitRootInfoConfig(size, name, rank, NULL, group);
}

EXPORT int HcclCommInitClusterInfoConfig(const char* rank_table, uint32_t rank, void* config,
                                         Group** group) {
  Message message;
  Value* path = new_string(rank_table);
  fputs(",\"path\":", begin_message(&message, "rank_table"));
  write_value(message.stream, path);
  release(path);
  long size;
  const int status = send_message(&message, &size);
  if (status != SUCCESS) return status;
  // The ranks exchange no name here. Those of one job share the port of msrun's scheduler.
  Group description = {size, rank};
  snprintf(description.name, NAME_BYTES, "table-%s", getenv("MS_SCHED_PORT") ?: "");
  return join(description, group);
}

EXPORT int HcclCommInitClusterInfo(const char* rank_table, uint32_t rank, Group** group) {
  return HcclCommInitClusterInfoConfig(rank_table, rank, NULL, group);
}

EXPORT int HcclCreateSubCommConfig(Group** parent, uint32_t size, const uint32_t* ranks,
                                   uint64_t id, uint32_t rank, void* config, Group** group) {
  Group description = {size, rank};
  snprintf(description.name, NAME_BYTES, "%.80s-%lx-%u", (*parent)->name, id, ranks[0]);
  return join(description, group);
}

EXPORT int HcclGetRankId(const Group* group, uint32_t* rank) {
  *rank = group->rank;
  return SUCCESS;
}

EXPORT int HcclGetRankSize(const Group* group, uint32_t* size) {
  *size = group->size;
  return SUCCESS;
}

EXPORT int HcclGetCommName(const Group* group, char* name) {
  strcpy(name, group->name);
  return SUCCESS;
}

EXPORT int HcclGetCommAsyncError(const Group* group, int* error) {
  *error = SUCCESS;  // A collective has already returned its error.
  return SUCCESS;
}

// MindSpore compares this number with the position of each option that it wants to set.
EXPORT uint32_t HcclGetCommConfigCapability(void) { return 64; }

static void write_buffer(FILE* stream, const char* field, void* data, int64_t count, int dtype) {
  Value* tensor = new_tensor(ACL_DTYPES[dtype], 1, &count, data);
  fprintf(stream, ",\"%s\":", field);
  write_value(stream, tensor);
  release(tensor);
}

// `option` is the kind of a reduction, or the root of a broadcast.
static int run_collective(const char* name, void* input, uint64_t input_count, void* output,
                          uint64_t output_count, int dtype, int option, const Group* group,
                          const Stream* stream) {
  if (dtype < 0 || (size_t)dtype >= sizeof ACL_DTYPES / sizeof *ACL_DTYPES) {
    return fail("%s got the unknown HcclDataType %d.", name, dtype);
  }
  Message message;
  fprintf(begin_group_message(&message, "collective", group),
          ",\"name\":\"%s\",\"option\":%d,\"stream\":%d", name, option, stream_number(stream));
  write_buffer(message.stream, "input", input, input_count, dtype);
  write_buffer(message.stream, "output", output, output_count, dtype);
  return send_message(&message, NULL);
}

EXPORT int HcclAllReduce(void* input, void* output, uint64_t count, int dtype, int reduction,
                         const Group* group, const Stream* stream) {
  return run_collective("AllReduce", input, count, output, count, dtype, reduction, group, stream);
}

EXPORT int HcclAllGather(void* input, void* output, uint64_t input_count, int dtype,
                         const Group* group, const Stream* stream) {
  return run_collective("AllGather", input, input_count, output, input_count * group->size, dtype,
                        0, group, stream);
}

EXPORT int HcclReduceScatter(void* input, void* output, uint64_t output_count, int dtype,
                             int reduction, const Group* group, const Stream* stream) {
  return run_collective("ReduceScatter", input, output_count * group->size, output, output_count,
                        dtype, reduction, group, stream);
}

EXPORT int HcclBroadcast(void* data, uint64_t count, int dtype, uint32_t root, const Group* group,
                         const Stream* stream) {
  return run_collective("Broadcast", data, count, data, count, dtype, root, group, stream);
}

EXPORT int HcclBarrier(const Group* group, const Stream* stream) {
  return run_collective("Barrier", NULL, 0, NULL, 0, 0, 0, group, stream);
}
