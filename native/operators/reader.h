// Reads an operator's arguments in order, and lets none through unchecked.
#pragma once

#include <algorithm>
#include <initializer_list>
#include <string>
#include <type_traits>
#include <vector>

#include "kernels/half.h"
#include "operators/arguments.h"

namespace nibble {

inline void require(bool holds, const char* name, const char* problem) {
  if (!holds) throw BadCall(std::string(name) + " " + problem);
}

template <class T>
struct Array {
  T* data = nullptr;
  int sizes[TensorView::kMaxRank] = {};
};

// Indices are copied before they are checked: a program could lay a result over the originals.
struct Indices {
  std::vector<int32_t> values;
  int count() const { return static_cast<int>(values.size()); }

  Indices at(Indices places) const {
    for (int32_t& place : places.values) place = values[place];
    return places;
  }
};

class Reader {
 public:
  static constexpr int64_t kAny = -1;
  using Shape = std::initializer_list<int64_t>;

  explicit Reader(const Arguments& arguments) : arguments_(arguments) {}

  // `data` is null for None.
  template <class T>
  Array<T> optional_array(const char* name, Shape shape) {
    const std::optional<TensorView> view = arguments_.tensor(next_++);
    return view ? checked<T>(*view, name, shape) : Array<T>{};
  }

  template <class T>
  Array<T> array(const char* name, Shape shape) {
    const TensorView view = peek(name);
    ++next_;
    return checked<T>(view, name, shape);
  }

  // The next tensor, for a look at its rank or type before it is read.
  TensorView peek(const char* name) const {
    const std::optional<TensorView> view = arguments_.tensor(next_);
    require(view.has_value(), name, "is missing");
    return *view;
  }

  // Passes over the next argument if it is None.
  bool skip_none() {
    const bool none = arguments_.is_none(next_);
    next_ += none;
    return none;
  }

  // A vector of values in [0, limit).
  Indices indices(const char* name, int64_t count, int64_t limit) {
    const auto source = array<int32_t>(name, {count});
    Indices copy{{source.data, source.data + source.sizes[0]}};
    for (const int32_t value : copy.values) in_range(name, value, 0, limit - 1);
    return copy;
  }

  int64_t any_integer() { return arguments_.integer(next_++); }  // for the caller to check
  int integer(const char* name, int64_t least, int64_t most) {
    return in_range(name, any_integer(), least, most);
  }

  float number() { return static_cast<float>(arguments_.number(next_++)); }
  bool flag() { return arguments_.flag(next_++); }

  static int in_range(const char* name, int64_t value, int64_t least, int64_t most) {
    if (value >= least && value <= most) return static_cast<int>(value);
    throw BadCall(std::string(name) + " is " + std::to_string(value) + ", outside " +
                  std::to_string(least) + " to " + std::to_string(most));
  }

 private:
  template <class T>
  static Array<T> checked(const TensorView& view, const char* name, Shape shape) {
    constexpr Dtype kDtype = std::is_same_v<T, float>      ? Dtype::kFloat32
                             : std::is_same_v<T, Half>     ? Dtype::kFloat16
                             : std::is_same_v<T, BFloat16> ? Dtype::kBFloat16
                             : std::is_same_v<T, int64_t>  ? Dtype::kInt64
                             : std::is_same_v<T, int32_t>  ? Dtype::kInt32
                             : std::is_same_v<T, int8_t>   ? Dtype::kInt8
                                                           : Dtype::kUint8;
    require(view.dtype == kDtype, name, "has the wrong element type");
    require(view.rank == static_cast<int>(shape.size()), name, "has the wrong rank");
    require(reinterpret_cast<uintptr_t>(view.data) % std::max<size_t>(4, sizeof(T)) == 0, name,
            "is misaligned");

    Array<T> array{static_cast<T*>(view.data)};
    bool empty = false;
    for (int axis = 0; axis < view.rank; ++axis) {
      const int64_t size = view.sizes[axis], wanted = shape.begin()[axis];
      if (wanted != kAny && size != wanted) {
        throw BadCall(std::string(name) + " has size " + std::to_string(size) + " on axis " +
                      std::to_string(axis) + ", not " + std::to_string(wanted));
      }
      array.sizes[axis] = in_range(name, size, 0, INT32_MAX);
      empty |= size == 0;
    }
    require(view.data || empty, name, "has no memory");
    static T nothing;  // a null pointer may not be copied from, even for no elements
    if (!view.data) array.data = &nothing;
    return array;
  }

  const Arguments& arguments_;
  int next_ = 0;
};

}  // namespace nibble
