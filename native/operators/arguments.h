// An operator's view of its call, whichever framework made it.
#pragma once

#include <cstdint>
#include <initializer_list>
#include <optional>
#include <stdexcept>

namespace nibble {

enum class Dtype { kOther, kUint8, kInt8, kInt32, kInt64, kFloat16, kBFloat16, kFloat32 };

// A dense, row-major tensor that someone else owns.
struct TensorView {
  static constexpr int kMaxRank = 4;

  void* data;
  Dtype dtype;
  int rank;
  int64_t sizes[kMaxRank];
};

// A call that cannot be carried out. A program is untrusted data, so this is an expected failure.
struct BadCall : std::invalid_argument {
  using std::invalid_argument::invalid_argument;
};

// Each getter throws BadCall if the argument is absent or of another kind.
class Arguments {
 public:
  using Sizes = std::initializer_list<int32_t>;

  virtual std::optional<TensorView> tensor(int index) const = 0;  // empty for None
  virtual bool is_none(int index) const = 0;
  virtual int64_t integer(int index) const = 0;
  virtual double number(int index) const = 0;
  virtual bool flag(int index) const = 0;

  // Shapes the one result and returns its memory.
  virtual void* output_of(Dtype dtype, Sizes sizes) = 0;
  float* output(Sizes sizes) { return static_cast<float*>(output_of(Dtype::kFloat32, sizes)); }

 protected:
  ~Arguments() = default;
};

}  // namespace nibble
