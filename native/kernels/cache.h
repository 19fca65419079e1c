// The key-value cache. No file depends on this layout: the runtime allocates it at load.
#pragma once

#include "kernels/tiles.h"

namespace nibble {

inline constexpr int kPageTokens = 32;

enum class CacheType { kFp16, kInt8 };

// Heads are padded so that a vector never straddles two values.
static constexpr int head_stride(int head_dim) { return round_up(head_dim, kWidestVector); }

// What one layer takes of a page. The types never take the same, so a cache's shape tells which.
static constexpr int64_t cache_layer_bytes(int64_t kv_heads, int head_dim,
                                           CacheType type = CacheType::kFp16) {
  const int stride = head_stride(head_dim);
  const int64_t vector = type == CacheType::kInt8 ? stride + sizeof(float) : stride * sizeof(Half);
  return kv_heads * 2 * kPageTokens * vector;
}

// One layer's view of the cache. A page holds all the layers, so copying one is a single memcpy.
struct LayerCache {
  uint8_t* data;
  int64_t page_bytes;
  int head_dim;
  CacheType type = CacheType::kFp16;

  // [head_stride, kPageTokens]: transposed, so that each lane of a vector scores one position.
  uint8_t* keys(int page, int kv_head) const {
    return data + page * page_bytes + cache_layer_bytes(kv_head, head_dim, type);
  }

  // [kPageTokens, head_stride]
  uint8_t* values(int page, int kv_head) const {
    return keys(page, kv_head) + cache_layer_bytes(1, head_dim, type) / 2;
  }

  // [kPageTokens], which follow int8 keys and values alike.
  float* scales(uint8_t* codes) const {
    return reinterpret_cast<float*>(codes + kPageTokens * head_stride(head_dim));
  }
};

}  // namespace nibble
