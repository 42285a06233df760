// Empty objects of GE, CANN's compiler of whole graphs, which is not emulated.
//
// MindSpore builds some of GE's objects even when it does not use GE. Its inlined code then reads
// and destroys them, so each must be a valid empty object of its C++ type.
#include "emulator.h"

// An AscendString, a Shape, a Tensor, a TensorDesc and a TensorType each hold one shared_ptr.
void* make_empty_pointer(void* object) { return memset(object, 0, 2 * sizeof(void*)); }

static void do_nothing(void) {}

// An Operator holds a pointer to its virtual functions, and a shared_ptr.
void* make_empty_operator(void* object) {
  static void (*virtual_functions[16])(void) = {[0 ... 15] = do_nothing};
  void** fields = object;
  fields[0] = virtual_functions + 4;
  make_empty_pointer(fields + 1);
  return object;
}

// A std::string of the old ABI points to its characters, which follow this header.
void* make_empty_string(void* object) {
  struct {
    size_t length, capacity;
    int references;
    _Alignas(8) char characters[8];
  }* string = calloc(1, sizeof *string);
  string->references = 1 << 20;  // The C++ library must never free it.
  *(char**)object = string->characters;
  return object;
}

// This is ge::StatusFactory::Instance. Static constructors insert into its std::map, whose first
// and last nodes must point to its header while it is empty.
EXPORT void* status_factory(void) __asm__("_ZN2ge13StatusFactory8InstanceEv");
EXPORT void* status_factory(void) {
  enum { HEADER = 1, FIRST_NODE = 3, LAST_NODE = 4 };
  static void* map[16];
  if (!map[FIRST_NODE]) map[FIRST_NODE] = map[LAST_NODE] = &map[HEADER];
  return map;
}
