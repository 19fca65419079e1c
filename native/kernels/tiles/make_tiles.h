// An instruction set is one source file, compiled with its own flags, that defines a struct in an
// unnamed namespace and hands it to make_tiles. The struct derives from Vectors<lanes> and has:
//
//   kTileTokens, kTileWidth   the quantized tile: tokens by vectors of rows
//   kFloatRows, kFloatSums    the float tile: its most rows, and the vectors of sums it may keep
//   fma, load_halves, store_halves
//   dot_int4, dot_int8        (codes, x, stride, Ints (&dots)[Tokens][Width]): for one block, the
//                             exact product of each vector of rows with each x[token * stride]
#pragma once

#include "kernels/tiles/panel_product.h"
#include "kernels/tiles/row_dots.h"
#include "kernels/tiles/rows.h"

namespace nibble {

template <class Isa>
constexpr Tiles make_tiles(const char* name) {
  return {name,
          rms_norm<Isa>,
          quantize<Isa>,
          multiply_panel<Isa>,
          multiply_floats<Isa, Half>,
          multiply_floats<Isa, float>,
          dot_rows<Isa>,
          to_halves<Isa>,
          maximum<Isa>,
          exponentiate<Isa>};
}

}  // namespace nibble
