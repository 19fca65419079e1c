#include "kernels/tiles.h"

#include <stdexcept>
#include <string>

#if defined(__x86_64__)
#include <cpuid.h>
#endif

namespace nibble {

extern const Tiles kPortableTiles, kAvx2Tiles, kAvxVnniTiles, kAvx512VnniTiles;

namespace {

std::vector<const Tiles*> detect_tiles() {
  std::vector<const Tiles*> found;
#if defined(__x86_64__)
  // The builtin also asks whether the system saves the registers, but older compilers' builtins
  // know neither F16C nor AVX-VNNI.
  unsigned a, b, c, d;
  const bool f16c = __get_cpuid(1, &a, &b, &c, &d) && (c & bit_F16C);
  const bool avx_vnni = __get_cpuid_count(7, 1, &a, &b, &c, &d) && (a & bit_AVXVNNI);
  const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") && f16c;
  const bool avx512 = __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl") &&
                      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vnni");
  if (avx2 && avx512) found.push_back(&kAvx512VnniTiles);
  if (avx2 && avx_vnni) found.push_back(&kAvxVnniTiles);
  if (avx2) found.push_back(&kAvx2Tiles);
#endif
  found.push_back(&kPortableTiles);
  return found;
}

}  // namespace

const std::vector<const Tiles*>& supported_tiles() {
  static const std::vector<const Tiles*> tiles = detect_tiles();
  return tiles;
}

const Tiles& find_tiles(std::string_view name) {
  std::string names;
  for (const Tiles* tiles : supported_tiles()) {
    if (name.empty() || name == tiles->name) return *tiles;
    names += (names.empty() ? "" : ", ") + std::string(tiles->name);
  }
  throw std::invalid_argument("this CPU has no kernels named '" + std::string(name) +
                              "'; it runs " + names);
}

}  // namespace nibble
