// Checks that reject inputs which an operator would read incorrectly, and the reporting of errors.
#include <cerrno>
#include <cstdio>
#include <new>
#include <stdexcept>
#include <string>

#include "operator.h"

int run_operator(const char* name, void (*run)(Arguments), Arguments arguments,
                 const char** dtypes) {
  try {
    for (int index = 0; dtypes && index < arguments.count; ++index) {
      const std::string dtype = dtypes[index];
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

void check_ids(const int32_t* ids, Size count, Size vocab_size) {
  for (const int32_t* id = ids; id < ids + count; ++id) {
    if (*id < 0 || *id >= vocab_size) {
      throw std::out_of_range("the id " + std::to_string(*id) + " is not one of the " +
                              std::to_string(vocab_size) + " pieces");
    }
  }
}
