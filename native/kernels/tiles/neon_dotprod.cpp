#include "kernels/tiles/arm_dotprod.h"
#include "kernels/tiles/make_tiles.h"

namespace nibble {

extern const Tiles kNeonDotprodTiles = make_tiles<Dotprod>("neon-dotprod");

}  // namespace nibble
