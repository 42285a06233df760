// Refusing what an operator would misread.
#include <cerrno>
#include <cstdio>
#include <new>
#include <stdexcept>
#include <string>

#include "operator.h"

int run_operator(const char* name, void (*run)(Arguments), Arguments arguments,
                 const char** dtypes) {
  try {
    for (int at = 0; dtypes && at < arguments.count; ++at) {
      const std::string dtype = dtypes[at];
      if (dtype != "float32" && dtype != "int32") {
        throw std::invalid_argument("it got " + dtype +
                                    ", which needs runtime.cpu_kernels: portable");
      }
    }
    run(arguments);
    return 0;
  } catch (const std::bad_alloc&) {
    return ENOMEM;
  } catch (const std::exception& error) {
    std::fprintf(stderr, "The CPU operator %s failed: %s.\n", name, error.what());
    return 1;
  }
}

void check_ids(const int32_t* ids, Size count, Size pieces) {
  for (const int32_t* id = ids; id < ids + count; ++id) {
    if (*id < 0 || *id >= pieces) {
      throw std::out_of_range("the id " + std::to_string(*id) + " is not one of the " +
                              std::to_string(pieces) + " pieces");
    }
  }
}
