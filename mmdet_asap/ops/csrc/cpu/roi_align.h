// RoIAlign over all levels and images. A bin is the mean of bilinear samples on a grid, so it is a
// weighted sum of rows, then of columns. Those weights are planned once. Each job then sweeps down
// one map for a tile of channels, and copies the cells that RoIs touch into a window in cache.
#pragma once

#include <functional>

#include "core/problems.h"

namespace asap::cpu {

constexpr int kMaxMapSide = 1 << 14, kMaxOutputSide = 1 << 10, kMaxSamplingRatio = 1 << 10;

struct Roi {
  float image;
  Box box;
};

struct RoiAlignProblem {
  Maps levels[kMaxLevels];
  float scales[kMaxLevels];  // cells a pixel
  int32_t num_levels, batch, size;
  const Roi* rois;
  int32_t height, width;   // in bins
  int32_t sampling_ratio;  // adaptive unless above 0
  bool aligned;
  float finest_scale;
  bool rescale;
  float roi_scale_factor;
  void* out;  // (size, channels, height, width)
  bool channels_last, bfloat16;
};

// Calls `work` `count` times, on as many threads as it likes.
using Spread = std::function<void(int64_t count, const std::function<void()>& work)>;

void roi_align(const RoiAlignProblem& problem, const Spread& spread);

}  // namespace asap::cpu
