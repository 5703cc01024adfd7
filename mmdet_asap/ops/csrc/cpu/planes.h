// Passes over a prior's channels where each channel is one run of memory, with a cell in each lane.
#pragma once

#include <vector>

#include "core/problems.h"
#include "cpu/simd.h"

namespace asap::cpu {

inline bool has_planes(const Maps& maps) {
  return maps.x_stride == 1 && maps.y_stride == maps.width && maps.height * maps.width >= kWidth;
}

// The first cell of each vector that covers a plane. The last overlaps the one before it.
inline std::vector<int32_t> vector_starts(const Maps& maps) {
  const int32_t cells = maps.height * maps.width;
  std::vector<int32_t> starts((cells + kWidth - 1) / kWidth);
  for (size_t i = 0; i < starts.size(); ++i) starts[i] = lesser(int32_t(i) * kWidth, cells - kWidth);
  return starts;
}

template <DType kDType>
ASAP_INLINE Floats load_cells(Maps maps, int64_t at) {
  if constexpr (kDType == DType::kFloat) return load(static_cast<const float*>(maps.data) + at);
  maps.dtype = kDType;
  float values[kWidth];
#pragma GCC unroll 1  // a loop that is unrolled early is not vectorised
  for (int i = 0; i < kWidth; ++i) values[i] = maps.load(at + i);
  return load(values);
}

// Calls update(states[i], values, plane) for the cells from starts[i] on, in each of `count` planes
// from offset `first`. Several planes are read side by side, which memory serves faster than one.
template <DType kDType, class State, class Update>
ASAP_INLINE void fold_planes(const Maps maps, int64_t first, int count,
                             const std::vector<int32_t>& starts, State* states, Update update) {
  constexpr int kSideBySide = 8, kBytes = kDType == DType::kFloat ? 4 : 2;
  for (int low = 0; low < count; low += kSideBySide) {
    const int high = lesser(low + kSideBySide, count);
    for (size_t i = 0; i < starts.size(); ++i) {
      State state = states[i];
      for (int plane = low; plane < high; ++plane) {
        const int64_t at = first + plane * maps.channel_stride + starts[i];
        prefetch_ahead(static_cast<const char*>(maps.data) + at * kBytes, 4096 / kSideBySide);
        update(state, load_cells<kDType>(maps, at), plane);
      }
      states[i] = state;
    }
  }
}

// Each cell's two greatest values, and the first plane that has the greatest.
struct Leaders {
  Floats best = splat(-infinity()), second = splat(-infinity());
  Flags plane = {}, has_nan = {};

  ASAP_INLINE void meet(Floats values, int number) {
    has_nan |= values != values;
    plane = values > best ? number + Flags{} : plane;
    second = most(second, least(best, values)), best = most(best, values);
  }
};

}  // namespace asap::cpu
