// The key-value cache. No file depends on this layout: the runtime allocates it at load.
#pragma once

#include "kernels/tiles.h"

namespace nibble {

inline constexpr int kPageTokens = 32;

// Heads are padded so that a vector never straddles two values.
static constexpr int head_stride(int head_dim) { return round_up(head_dim, kWidestVector); }

// What one layer takes of a page.
static constexpr int64_t cache_layer_bytes(int64_t kv_heads, int head_dim) {
  return kv_heads * 2 * kPageTokens * head_stride(head_dim) * sizeof(Half);
}

// One layer's view of the cache. A page holds all the layers, so copying one is a single memcpy.
struct LayerCache {
  uint8_t* data;
  int64_t page_bytes;
  int head_dim;

  // [head_stride, kPageTokens]: transposed, so that each lane of a vector scores one position.
  Half* keys(int page, int kv_head) const {
    return reinterpret_cast<Half*>(data + page * page_bytes + cache_layer_bytes(kv_head, head_dim));
  }

  // [kPageTokens, head_stride]
  Half* values(int page, int kv_head) const {
    return keys(page, kv_head) + kPageTokens * head_stride(head_dim);
  }
};

}  // namespace nibble
