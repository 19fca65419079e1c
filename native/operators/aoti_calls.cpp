// The operators as an AOTInductor package calls them. Export links this into each package, and
// nibblelm/export/aoti_shims.py writes the shims that lead here.
#include <algorithm>
#include <cstring>
#include <memory>
#include <mutex>
#include <optional>
#include <string>

#include "operators/operators.h"
#include "operators/reader.h"

// From libtorch's stable C interface, declared here so that building needs no PyTorch.
extern "C" {
using TorchTensor = struct AtenTensorOpaque*;
int32_t aoti_torch_device_type_cpu();
int32_t aoti_torch_dtype_float32();
int32_t aoti_torch_dtype_int32();
int32_t aoti_torch_dtype_uint8();
int32_t aoti_torch_get_data_ptr(TorchTensor, void**);
int32_t aoti_torch_get_device_type(TorchTensor, int32_t*);
int32_t aoti_torch_get_dim(TorchTensor, int64_t*);
int32_t aoti_torch_get_dtype(TorchTensor, int32_t*);
int32_t aoti_torch_get_sizes(TorchTensor, int64_t**);
int32_t aoti_torch_is_contiguous(TorchTensor, bool*);
int32_t aoti_torch_empty_strided(int64_t rank, const int64_t* sizes, const int64_t* strides,
                                 int32_t dtype, int32_t device_type, int32_t device, TorchTensor*);
int32_t aoti_torch_delete_tensor_object(TorchTensor);
int32_t torch_get_num_threads(uint32_t*);
}

namespace nibble {
namespace {

template <class T>
T ask(int32_t (*getter)(TorchTensor, T*), TorchTensor tensor) {
  T answer{};
  require(getter(tensor, &answer) == 0, "a tensor", "cannot be read");
  return answer;
}

Dtype dtype_of(int32_t type) {
  if (type == aoti_torch_dtype_float32()) return Dtype::kFloat32;
  if (type == aoti_torch_dtype_int32()) return Dtype::kInt32;
  if (type == aoti_torch_dtype_uint8()) return Dtype::kUint8;
  return Dtype::kOther;
}

// `values` points to each argument, or is null for None. `kinds` has a letter for each.
class ShimArguments final : public Arguments {
 public:
  ShimArguments(std::string_view kinds, const void* const* values)
      : kinds_(kinds), values_(values) {}

  std::optional<TensorView> tensor(int index) const override {
    if (is_none(index)) return std::nullopt;
    const auto tensor = value<TorchTensor>(index, 't');
    require(ask(aoti_torch_get_device_type, tensor) == aoti_torch_device_type_cpu(), "a tensor",
            "is not on the CPU");
    require(ask(aoti_torch_is_contiguous, tensor), "a tensor", "is not contiguous");
    const int64_t rank = ask(aoti_torch_get_dim, tensor);
    require(rank <= TensorView::kMaxRank, "a tensor", "has too many dimensions");
    TensorView view{ask(aoti_torch_get_data_ptr, tensor),
                    dtype_of(ask(aoti_torch_get_dtype, tensor)),
                    static_cast<int>(rank),
                    {}};
    std::copy_n(ask(aoti_torch_get_sizes, tensor), rank, view.sizes);
    return view;
  }

  bool is_none(int index) const override { return !values_[index]; }
  int64_t integer(int index) const override { return value<int64_t>(index, 'i'); }
  double number(int index) const override { return value<double>(index, 'n'); }
  bool flag(int index) const override { return value<int32_t>(index, 'f'); }

  void* output_of(Dtype dtype, Sizes shape) override {
    require(dtype == Dtype::kFloat32 && shape.size() == 2, "the result", "is not a float matrix");
    const int64_t sizes[] = {shape.begin()[0], shape.begin()[1]}, strides[] = {sizes[1], 1};
    TorchTensor tensor;
    const int32_t error = aoti_torch_empty_strided(2, sizes, strides, aoti_torch_dtype_float32(),
                                                   aoti_torch_device_type_cpu(), 0, &tensor);
    require(error == 0, "the result", "has no memory");
    result_.reset(tensor);
    return ask(aoti_torch_get_data_ptr, tensor);
  }

  TorchTensor release_result() { return result_.release(); }

 private:
  template <class T>
  T value(int index, char kind) const {
    require(kinds_[index] == kind && !is_none(index), "an argument", "is of the wrong kind");
    return *static_cast<const T*>(values_[index]);
  }

  std::string_view kinds_;
  const void* const* values_;
  std::unique_ptr<AtenTensorOpaque, int32_t (*)(TorchTensor)> result_{
      nullptr, aoti_torch_delete_tensor_object};
};

// Each loaded package is a library of its own, so these are not shared between packages.
std::mutex turn;
std::optional<Executor> executor;
bool follows_torch = true;

Executor& current_executor() {
  if (follows_torch) {
    uint32_t threads = 1;
    torch_get_num_threads(&threads);
    if (!executor || executor->pool.size() != static_cast<int>(threads)) executor.emplace(threads);
  }
  return *executor;
}

const Operator& find_operator(const char* name) {
  for (const Operator& op : kOperators) {
    if (std::strcmp(op.name, name) == 0) return op;
  }
  throw BadCall("there is no such operator");
}

}  // namespace

// A failure is thrown, because an error code would lose its reason. The package's entry point
// catches it, and torch raises it.
extern "C" TorchTensor nibblelm_call(const char* name, const char* kinds,
                                     const void* const* values) {
  try {
    const Operator& op = find_operator(name);
    require(static_cast<int>(std::strlen(kinds)) == op.arity, "the call", "has the wrong arity");
    ShimArguments arguments(kinds, values);
    const std::lock_guard lock(turn);
    op.run(arguments, current_executor());
    return arguments.release_result();
  } catch (const std::exception& error) {
    throw std::runtime_error(std::string(name) + ": " + error.what());
  }
}

// For nibblelm/runtime/programs/aoti.py, which chooses threads and tiles without changing torch's
// settings.
#pragma GCC visibility push(default)

// Returns null, or why it failed.
extern "C" const char* nibblelm_start(int threads, const char* tiles_name) {
  static std::string failure;
  const std::lock_guard lock(turn);
  follows_torch = true;
  try {
    executor.emplace(threads, tiles_name);
  } catch (const std::exception& error) {
    return (failure = error.what()).c_str();
  }
  follows_torch = false;
  return nullptr;
}

extern "C" const char* nibblelm_tiles() {
  const std::lock_guard lock(turn);
  return executor ? executor->tiles.name : "";
}

extern "C" void nibblelm_stop() {
  const std::lock_guard lock(turn);
  executor.reset();
  follows_torch = true;
}

#pragma GCC visibility pop

}  // namespace nibble
