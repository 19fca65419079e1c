#pragma once

#include <executorch/extension/module/module.h>

#include <filesystem>
#include <optional>
#include <vector>

#include "operators/executorch_kernels.h"
#include "operators/program_memory.h"
#include "operators/shared_pool.h"

namespace nibble {

// An `xnnpack` .pte, which holds the cache of one sequence. Failures throw std::runtime_error.
class XnnpackProgram {
 public:
  XnnpackProgram(const std::filesystem::path& path, int threads, std::string_view tiles_name = {});

  // Caches `tokens` from position `start` on, and writes the last one's `vocab_size` logits.
  void forward(std::vector<int64_t> tokens, int64_t start, float* logits, size_t vocab_size);

  // Starts or stops timing, and returns the time in each operator since the last call.
  // The entry "forward" is the whole, which includes the others.
  OperatorSeconds time_operators(bool on);

  int64_t vocab_size() const { return vocab_size_; }
  int threads() const { return pool_.threads(); }
  const Tiles& tiles() const { return executor_.tiles; }

 private:
  Executor executor_;  // for its tiles and scratch: the threads are the pool's
  SharedPool pool_;
  PlannedMemory planned_memory_;
  executorch::extension::Module module_;
  int64_t vocab_size_;
  std::optional<OperatorSeconds> seconds_;
};

}  // namespace nibble
