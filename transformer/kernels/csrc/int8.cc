// Products of 8-bit matrices through oneDNN, with weights that are packed once.
//
// MindSpore ships oneDNN without headers, so the few parts of its C interface that are used are
// declared here. The matmul primitive needs oneDNN 3. With an older one, the weights stay plain
// and a slower BLAS-like function multiplies them.
#include <dlfcn.h>

#include <map>
#include <stdexcept>
#include <string>
#include <tuple>

#include "panels.h"

namespace {

using Handle = void*;  // Every object of oneDNN is used through a pointer.

enum DataType { kInt32 = 4, kInt8 = 5, kUint8 = 6 };
enum Role { kSource = 1, kDestination = 17, kWeights = 33 };
constexpr int kCpuEngine = 1, kInOrderStream = 1, kAnyLayout = 1, kWeightsQuery = 131;

struct Argument {
  int role;
  Handle memory;
};

Handle library = nullptr;
Handle engine = nullptr;  // This is null if the matmul primitive is not used.

template <typename Result, typename... Parameters>
auto find_function(const char* name) {
  void* address = dlsym(library, name);
  if (!address) throw std::runtime_error(std::string("oneDNN has no function ") + name);
  return reinterpret_cast<Result (*)(Parameters...)>(address);
}

// Calls a function that returns a status. Each place of call looks its function up only once.
#define CALL(name, ...)                                                              \
  [](auto... parameters) {                                                           \
    static const auto function = find_function<int, decltype(parameters)...>(#name); \
    if (function(parameters...) != 0) throw std::runtime_error(#name " has failed"); \
  }(__VA_ARGS__)

// Owns an object of oneDNN, and destroys it with the named function.
class Object {
 public:
  explicit Object(const char* destructor) : destroy_(find_function<int, Handle>(destructor)) {}
  Object(const Object&) = delete;
  ~Object() {
    if (handle) destroy_(handle);
  }
  Handle handle = nullptr;

 private:
  int (*destroy_)(Handle);
};

// The type, shape and layout of a matrix. Without strides, a primitive may choose the layout.
struct Description : Object {
  Description(DataType type, Size rows, Size columns, Size row_stride = 0, Size column_stride = 1)
      : Object("dnnl_memory_desc_destroy") {
    const Size shape[12] = {rows, columns}, strides[12] = {row_stride, column_stride};
    if (row_stride) {
      CALL(dnnl_memory_desc_create_with_strides, &handle, 2, shape, type, strides);
    } else {
      CALL(dnnl_memory_desc_create_with_tag, &handle, 2, shape, type, kAnyLayout);
    }
  }
};

// A matrix at an address that can change from call to call.
struct Memory : Object {
  explicit Memory(Handle description) : Object("dnnl_memory_destroy") {
    CALL(dnnl_memory_create, &handle, description, engine, nullptr);
  }
  Argument at(Role role, const void* data) const {
    CALL(dnnl_memory_set_data_handle, handle, data);
    return {role, handle};
  }
};

struct Primitive : Object {
  explicit Primitive(Handle plan) : Object("dnnl_primitive_destroy") {
    CALL(dnnl_primitive_create, &handle, plan);
    CALL(dnnl_stream_create, &stream_.handle, engine, kInOrderStream);
  }
  void run(std::initializer_list<Argument> arguments) const {
    CALL(dnnl_primitive_execute, handle, stream_.handle, int(arguments.size()), arguments.begin());
  }

 private:
  Object stream_{"dnnl_stream_destroy"};
};

// oneDNN's choice of an implementation for a product. It is planned for one thread, because the
// callers already run on the thread pool.
struct MatmulPlan : Object {
  MatmulPlan(Size rows, Size inputs, Size outputs, Handle weights)
      : Object("dnnl_primitive_desc_destroy"),
        x(kUint8, rows, inputs, inputs),
        sums(kInt32, rows, outputs, outputs) {
    int threads = 1;
    CALL(dnnl_threadpool_interop_get_max_concurrency, &threads);
    CALL(dnnl_threadpool_interop_set_max_concurrency, 1);
    CALL(dnnl_matmul_primitive_desc_create, &handle, engine, x.handle, weights, nullptr,
         sums.handle, nullptr);
    CALL(dnnl_threadpool_interop_set_max_concurrency, threads);
  }
  Description x, sums;
};

// The layout that oneDNN prefers for a panel. All numbers of rows use the same layout.
struct PanelLayout {
  PanelLayout(Size inputs, Size outputs)
      : plan(kMaxInt8Rows, inputs, outputs, Description(kInt8, inputs, outputs).handle),
        description(find_function<Handle, Handle, int, int>("dnnl_primitive_desc_query_md")(
            plan.handle, kWeightsQuery, 0)) {}
  MatmulPlan plan;
  Handle description;  // This belongs to `plan`.
};

// A compiled product. Only the thread that has created it may run it.
struct Matmul {
  Matmul(Size rows, Size inputs, Size outputs)
      : layout(inputs, outputs), plan(rows, inputs, outputs, layout.description) {}
  PanelLayout layout;
  MatmulPlan plan;
  Primitive primitive{plan.handle};
  Memory x{plan.x.handle}, panel{layout.description}, sums{plan.sums.handle};
};

}  // namespace

// Sets the oneDNN to use, as a handle from dlopen. Call it only while no operator is running, and
// pack the weights again afterwards. Returns 0 on success.
EXPORTED int configure_int8(void* onednn, int uses_primitive) {
  static Handle cpu_engine = nullptr;
  library = onednn;
  try {
    if (uses_primitive && !cpu_engine) CALL(dnnl_engine_create, &cpu_engine, kCpuEngine, size_t{0});
  } catch (const std::exception&) {
    return 1;
  }
  engine = uses_primitive ? cpu_engine : nullptr;
  return 0;
}

void multiply_int8(const uint8_t* x, Size rows, Size inputs, const int8_t* panel, Size outputs,
                   int32_t* sums) {
  if (!engine) {
    const int32_t offset = 0;
    CALL(dnnl_gemm_u8s8s32, 'N', 'T', 'F', rows, outputs, inputs, 1.0f, x, inputs, uint8_t{0},
         panel, inputs, int8_t{0}, 0.0f, sums, outputs, &offset);
    return;
  }
  // oneDNN caches the compiled code, so a new thread gets its primitives quickly.
  thread_local std::map<std::tuple<Size, Size, Size>, Matmul> matmuls;
  const Matmul& matmul =
      matmuls.try_emplace({rows, inputs, outputs}, rows, inputs, outputs).first->second;
  matmul.primitive.run({matmul.x.at(kSource, x), matmul.panel.at(kWeights, panel),
                        matmul.sums.at(kDestination, sums)});
}

// Computes the size of one packed panel.
// Input: shape [2], int32: W and C.
// Output: bytes [1], int32.
OPERATOR(Int8PanelBytes) {
  const int32_t* shape = arguments.next().ints();
  int32_t& bytes = arguments.next().ints()[0];
  bytes = shape[0] * shape[1];
  if (engine) {
    const PanelLayout layout(shape[1], shape[0]);
    bytes = find_function<size_t, Handle>("dnnl_memory_desc_get_size")(layout.description);
  }
}

// Packs weights into the layout that `multiply_int8` takes.
// Input: weights [panels, W, C], int8.
// Output: panels [panels, bytes], int8.
OPERATOR(PackInt8) {
  const Tensor weights = arguments.next(), panels = arguments.next();
  const Size outputs = weights.shape[1], inputs = weights.shape[2];
  const int8_t* source = static_cast<const int8_t*>(weights.data);
  int8_t* destination = static_cast<int8_t*>(panels.data);
  if (!engine) return void(std::copy_n(source, weights.size(), destination));
  const PanelLayout layout(inputs, outputs);
  const Description plain(kInt8, inputs, outputs, 1, inputs);
  Object plan("dnnl_primitive_desc_destroy");
  CALL(dnnl_reorder_primitive_desc_create, &plan.handle, plain.handle, engine, layout.description,
       engine, nullptr);
  const Primitive reorder(plan.handle);
  const Memory from(plain.handle), to(layout.description);
  for (Size panel = 0; panel < weights.shape[0]; ++panel) {
    reorder.run({from.at(kSource, source + panel * outputs * inputs),
                 to.at(kDestination, destination + panel * panels.shape[1])});
  }
}
