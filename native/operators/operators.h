// The operators of a `fused` program: they check a call and pass it to the kernels.
// nibblelm/export/fused/operators.py has each one's schema and its definition in PyTorch.
#pragma once

#include <iterator>
#include <optional>

#include "kernels/executor.h"
#include "operators/arguments.h"

namespace nibble {

void embedding_v1(Arguments& arguments, Executor& executor);
void embedding_v2(Arguments& arguments, Executor& executor);
void linear_v1(Arguments& arguments, Executor& executor);
void linear_v2(Arguments& arguments, Executor& executor);
void linear_v3(Arguments& arguments, Executor& executor);
void linear_v4(Arguments& arguments, Executor& executor);
void rope_v1(Arguments& arguments, Executor& executor);
void rope_v2(Arguments& arguments, Executor& executor);
void attention_v1(Arguments& arguments, Executor& executor);
void attention_v2(Arguments& arguments, Executor& executor);
void shared_attention_v1(Arguments& arguments, Executor& executor);
void short_conv_v1(Arguments& arguments, Executor& executor);
void gated_delta_v1(Arguments& arguments, Executor& executor);
void select_rows_v1(Arguments& arguments, Executor& executor);
void add_normed_v1(Arguments& arguments, Executor& executor);
void layer_input_v1(Arguments& arguments, Executor& executor);
void soft_cap_v1(Arguments& arguments, Executor& executor);

struct Operator {
  const char* name;  // as a .pte spells it
  int arity;         // without the result
  void (*run)(Arguments&, Executor&);
  std::optional<int> updated = {};  // an argument that it changes in place
};

// Released files call these by name, so an operator's meaning never changes: add a version.
inline constexpr Operator kOperators[] = {
    {"nibblelm::embedding_v1.out", 7, embedding_v1},
    {"nibblelm::embedding_v2.out", 6, embedding_v2},
    {"nibblelm::linear_v1.out", 10, linear_v1},
    {"nibblelm::linear_v2.out", 11, linear_v2},
    {"nibblelm::linear_v3.out", 12, linear_v3},
    {"nibblelm::linear_v4.out", 9, linear_v4},
    {"nibblelm::rope_v1.out", 2, rope_v1},
    {"nibblelm::rope_v2.out", 3, rope_v2},
    {"nibblelm::attention_v1.out", 15, attention_v1, /*the cache*/ 6},
    {"nibblelm::attention_v2.out", 17, attention_v2, /*the cache*/ 6},
    {"nibblelm::shared_attention_v1.out", 15, shared_attention_v1},
    {"nibblelm::short_conv_v1.out", 7, short_conv_v1, /*the states*/ 3},
    {"nibblelm::gated_delta_v1.out", 14, gated_delta_v1, /*the states*/ 10},
    {"nibblelm::select_rows_v1.out", 2, select_rows_v1},
    {"nibblelm::add_normed_v1.out", 5, add_normed_v1},
    {"nibblelm::layer_input_v1.out", 11, layer_input_v1},
    {"nibblelm::soft_cap_v1.out", 2, soft_cap_v1},
};

}  // namespace nibble
