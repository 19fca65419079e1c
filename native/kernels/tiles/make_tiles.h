// An instruction set is one source file, compiled with its own flags, that defines a struct in an
// unnamed namespace and hands it to make_tiles. The struct derives from Vectors<lanes> and has:
//
//   kTileTokens, kTileWidth   the quantized tile: tokens by vectors of rows
//   kFloatRows, kFloatSums    the float tile: its most rows, and the vectors of sums it may keep
//   fma, load_halves, store_halves
//   add_dots                  (codes' format, codes, x, stride, Ints (&dots)[Tokens][Width]) adds
//                             the product of one block of each vector of rows with the 32 bytes at
//                             x + token * stride. With int8_t inputs, each code counts kExcess too
//                             high. uint8_t inputs are at most 127, and give the exact product.
//   BlockTile, StripTile      unless void, what block_product.h and strip_product.h ask for
//
// It may also replace any other member of Vectors with something faster.
#pragma once

#include "kernels/tiles/block_product.h"
#include "kernels/tiles/fp16_attention.h"
#include "kernels/tiles/int8_attention.h"
#include "kernels/tiles/int8_store.h"
#include "kernels/tiles/panel_product.h"
#include "kernels/tiles/recurrence.h"
#include "kernels/tiles/row_dots.h"
#include "kernels/tiles/rows.h"
#include "kernels/tiles/strip_product.h"

namespace nibble {

template <class Isa, class Codec>
constexpr Products make_products() {
  Products products{packed_product<Isa, Codec>(), {}};
  if constexpr (Codec::kIntegerScales) {
    if constexpr (!std::is_void_v<typename Isa::StripTile>)
      products.unpacked = strip_product<Isa>();
  } else if constexpr (Codec::kQuantized && !std::is_same_v<Codec, Int8>) {
    if constexpr (!std::is_void_v<typename Isa::template BlockTile<typename Codec::Codes>>)
      products.unpacked = block_product<Isa, Codec>();
  }
  return products;
}

template <class Isa, class... Codec>
constexpr Tiles make_tiles(const char* name, std::tuple<Codec...>) {
  return {name,
          rms_norm<Isa>,
          hadamard<Isa>,
          {make_products<Isa, Codec>()...},
          activate<Isa>,
          convolve<Isa>,
          delta_step<Isa>,
          rotate<Isa>,
          attend_fp16<Isa>,
          attend_int8<Isa>,
          spread_head<Isa>,
          round_row<Isa>,
          store_int8<Isa>,
          multiply_floats<Isa, float>,
          dot_rows<Isa>,
          to_halves<Isa>,
          maximum<Isa>,
          exponentiate<Isa>};
}

template <class Isa>
constexpr Tiles make_tiles(const char* name) {
  return make_tiles<Isa>(name, Codecs{});
}

}  // namespace nibble
