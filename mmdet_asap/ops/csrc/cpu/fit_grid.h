#pragma once

#include <algorithm>
#include <cmath>

#include "cpu/grid.h"
#include "cpu/ranking.h"

namespace asap::cpu {

// Fits a grid to a sample of the boxes. It ignores outliers, which would crowd the rest into a cell.
template <class Input>
Grid fit_grid(const Input& input, const Slice& slice, int64_t limit, float t) {
  constexpr size_t kSamples = 64;
  const float cells = float(limit) / float(lesser<int64_t>(input.groups, 8)) / Grid::kKeptPerCell;
  if (cells < 32) return Grid({0, 0, 1, 1}, 1, 1, t);
  float xs[kSamples], ys[kSamples], widths[kSamples], heights[kSamples];
  const size_t wanted = lesser(clamp<size_t>(slice.size / 32, 8, kSamples), slice.size);
  size_t size = 0;
  for (size_t i = 0; i < wanted; ++i) {
    const Box box = input.box(key_index(slice.keys[i * slice.size / wanted]));
    if (!is_finite(box)) continue;
    xs[size] = box.x1 / 2 + box.x2 / 2, widths[size] = box.x2 - box.x1;
    ys[size] = box.y1 / 2 + box.y2 / 2, heights[size++] = box.y2 - box.y1;
  }
  if (size == 0) return Grid({0, 0, 1, 1}, 1, 1, t);
  const auto nth = [size](float* values, size_t n) {
    std::nth_element(values, values + n, values + size);
    return values[n];
  };
  const size_t trim = size / 16;
  const float width = nth(widths, size / 2), height = nth(heights, size / 2);
  const float x1 = nth(xs, trim), x2 = nth(xs, size - 1 - trim);
  const float y1 = nth(ys, trim), y2 = nth(ys, size - 1 - trim);
  const float margin_x = (x2 - x1) / 8 + width / 4, margin_y = (y2 - y1) / 8 + height / 4;
  const Box extent{x1 - margin_x, y1 - margin_y, x2 + margin_x, y2 + margin_y};

  const auto fitting = [t](float span, float side) {
    return lesser(greater(1.f, span / (side * Grid::least_cell(t))), 1e9f);
  };
  const float columns = fitting(extent.x2 - extent.x1, width);
  const float rows = fitting(extent.y2 - extent.y1, height);
  const float thinning = lesser(std::sqrt(cells / (columns * rows)), 1.f);
  return Grid(extent, lesser(columns * thinning, cells), lesser(rows * thinning, cells), t);
}

}  // namespace asap::cpu
