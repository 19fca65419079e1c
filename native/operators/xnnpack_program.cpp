#include "operators/xnnpack_program.h"

#include <executorch/extension/tensor/tensor.h>

#include <algorithm>
#include <chrono>
#include <stdexcept>

#include "operators/stock_operators.h"

namespace nibble {
namespace {

namespace et = executorch::runtime;
using executorch::aten::ScalarType;
using executorch::extension::from_blob;
using executorch::extension::Module;

constexpr char kMethod[] = "forward";
constexpr size_t kOverread = 64;  // XNNPACK's kernels read whole vectors past a tensor's end

// Ours, and the core's arithmetic on sizes. ExecuTorch would find those by itself, but only after
// logging errors, which show if its Python package has taken the log over.
std::vector<et::Kernel> kernels() {
  std::vector<et::Kernel> all = kernels_of<kStockOperators>();
  for (const et::Kernel& kernel : et::get_registered_kernels()) {
    const std::string_view name = kernel.name_;
    if (name.rfind("executorch_prim::", 0) == 0 || name == "aten::sym_size.int" ||
        name == "aten::_local_scalar_dense") {
      all.push_back(kernel);
    }
  }
  return all;
}

}  // namespace

XnnpackProgram::XnnpackProgram(const std::filesystem::path& path, int threads,
                               std::string_view tiles_name)
    : executor_(1, tiles_name), pool_(threads), module_(path.string(), Module::LoadMode::Mmap) {
  check(module_.load(et::Program::Verification::InternalConsistency), "read the program");
  plan_memory();
  const SharedPool::Turn turn(pool_);
  check(module_.load_method(kMethod, &*planned_memory_, nullptr, nullptr, kernels()),
        "load the program");
}

// Module would fill the whole plan, cache included, with zeros. calloc touches none of it.
void XnnpackProgram::plan_memory() {
  const auto method = module_.method_meta(kMethod);
  check(method.error(), "describe the program");
  for (size_t index = 0; index < method->num_memory_planned_buffers(); ++index) {
    const auto size = method->memory_planned_buffer_size(index);
    check(size.error(), "size the program's memory");
    void* memory = *size < 0 ? nullptr : std::calloc(*size + kOverread, 1);
    if (!memory) throw std::bad_alloc();
    buffers_.emplace_back(memory, &std::free);
    spans_.emplace_back(static_cast<uint8_t*>(memory), *size);
  }
  planned_memory_.emplace(et::Span<et::Span<uint8_t>>(spans_.data(), spans_.size()));
}

void XnnpackProgram::forward(std::vector<int64_t> tokens, int64_t start, float* logits,
                             size_t vocab_size) {
  const auto ids = from_blob(tokens.data(), {1, static_cast<int>(tokens.size())}, ScalarType::Long);
  const auto position = from_blob(&start, {1}, ScalarType::Long);

  const SharedPool::Turn turn(pool_);
  KernelScope scope(executor_);
  if (seconds_) scope.seconds = &*seconds_;
  const auto began = std::chrono::steady_clock::now();
  const auto outputs = module_.execute(kMethod, std::vector<et::EValue>{ids, position});
  const std::chrono::duration<double> taken = std::chrono::steady_clock::now() - began;
  if (seconds_) (*seconds_)[kMethod] += taken.count();
  if (!scope.failure.empty()) throw std::runtime_error(scope.failure);
  check(outputs.error(), "run the program");

  const auto* row =
      outputs->size() == 1 && outputs->front().isTensor() ? &outputs->front().toTensor() : nullptr;
  if (!row || row->scalar_type() != ScalarType::Float || !row->const_data_ptr() ||
      static_cast<size_t>(row->numel()) != vocab_size) {
    throw std::runtime_error("the program's logits have another shape than its manifest says");
  }
  std::copy_n(row->const_data_ptr<float>(), vocab_size, logits);
}

OperatorSeconds XnnpackProgram::time_operators(bool on) {
  const OperatorSeconds seconds = seconds_.value_or(OperatorSeconds{});
  seconds_ = on ? std::make_optional<OperatorSeconds>() : std::nullopt;
  return seconds;
}

}  // namespace nibble
