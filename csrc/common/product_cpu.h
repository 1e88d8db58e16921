// The register tile of a product A·Bᵀ whose result is consumed without being written.
#pragma once

#include "common/simd.h"

namespace wsc {

constexpr int kTileRows = 5;  // divides the usual k = 20, and leaves registers for the consumer
constexpr int kTileVectors = kVectorBytes == 64 ? 4 : 2;
// B is packed in panels of this many rows, each panel transposed to (depth, kPanel).
template <class R>
constexpr int kPanel = kTileVectors * kLanes<R>;

template <class R>
using Tile = Vector<R>[kTileRows][kTileVectors];

// tile[r][v][lane] = a[r] · (row v·kLanes + lane of the panel), summed in the order of the depth.
// The values of a[r] lie a_step apart, and the lines of the panel panel_pitch apart.
template <class R, int kRows, int kVectors>
WSC_HD void multiply_tile(const R* const (&a)[kRows], int64_t a_step, const R* panel, int depth,
                          Vector<R> (&tile)[kRows][kVectors], int64_t panel_pitch = kPanel<R>) {
  WSC_UNROLL
  for (int r = 0; r < kRows; ++r) {
    WSC_UNROLL
    for (int v = 0; v < kVectors; ++v) tile[r][v] = Vector<R>{};
  }
  _Pragma("GCC unroll 2") for (int64_t d = 0; d < depth; ++d, panel += panel_pitch) {
    Vector<R> b[kVectors];
    WSC_UNROLL
    for (int v = 0; v < kVectors; ++v) b[v] = load(panel + v * kLanes<R>);
    WSC_UNROLL
    for (int r = 0; r < kRows; ++r) {
      const auto left = splat<Vector<R>>(a[r][d * a_step]);
      WSC_UNROLL
      for (int v = 0; v < kVectors; ++v) tile[r][v] = multiply_add(left, b[v], tile[r][v]);
    }
  }
}

// Fills a panel with value(row, d).
template <class R, class Value>
WSC_HD void pack_panel(R* panel, int depth, Value value) {
  for (int row = 0; row < kPanel<R>; ++row) {
    for (int64_t d = 0; d < depth; ++d) panel[d * kPanel<R> + row] = value(row, d);
  }
}

}  // namespace wsc
