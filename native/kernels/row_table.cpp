#include "kernels/row_table.h"

namespace nibble {
namespace {

constexpr int kRowQuadBytes = kQuadBytes / kPanelRows;

}  // namespace

void RowTable::read(int row, int first, int count, float* out) const {
  const uint8_t* start = data + row * row_bytes;
  with_codec(encoding, [&](auto codec) {
    using Codec = decltype(codec);
    if constexpr (!Codec::kQuantized) {
      const auto* weights = reinterpret_cast<const typename Codec::Weight*>(start) + first;
      for (int i = 0; i < count; ++i) out[i] = to_float(weights[i]);
    } else if constexpr (!Codec::kIntegerScales) {
      const int64_t group_bytes = Codec::panel_bytes(group_size, group_size) / kPanelRows;
      const uint8_t* group = start + first / group_size * group_bytes;
      for (int column = first % group_size, i = 0; i < count; column = 0, group += group_bytes) {
        const float scale = to_float(*reinterpret_cast<const Half*>(group));
        for (; column < group_size && i < count; ++column, ++i) {
          const uint8_t* block =
              group + sizeof(Half) + column / kBlockColumns * (Codec::kBlockBytes / kPanelRows);
          out[i] = Codec::Codes::code(block, column % kBlockColumns, kRowQuadBytes) * scale;
        }
      }
    }
  });
}

}  // namespace nibble
