// The operators of an `xnnpack` program outside its delegates, which a stock app takes from
// ExecuTorch's kernel libraries. They run during a SharedPool::Turn.
#pragma once

#include "operators/operators.h"

namespace nibble {

void update_cache(Arguments& arguments, Executor& executor);
void custom_sdpa(Arguments& arguments, Executor& executor);
void slice_copy(Arguments& arguments, Executor& executor);
void embedding(Arguments& arguments, Executor& executor);
void embedding_4bit(Arguments& arguments, Executor& executor);
void embedding_byte(Arguments& arguments, Executor& executor);

// A `dtype_out` variant's last argument repeats the type of its result, which must be float32.
inline constexpr Operator kStockOperators[] = {
    {"aten::slice_copy.Tensor_out", 5, slice_copy},
    {"aten::embedding.out", 5, embedding},
    {"llama::update_cache.out", 3, update_cache, /*the cache*/ 1},
    {"llama::custom_sdpa.out", 8, custom_sdpa},
    {"quantized_decomposed::embedding_4bit.out", 6, embedding_4bit},
    {"quantized_decomposed::embedding_4bit.dtype_out", 7, embedding_4bit},
    {"quantized_decomposed::embedding_byte.out", 6, embedding_byte},
    {"quantized_decomposed::embedding_byte.dtype_out", 7, embedding_byte},
};

}  // namespace nibble
