// Which cells each RoI reads, and with what weights. All channels share this.
#pragma once

#include <vector>

#include "cpu/roi_align.h"
#include "cpu/roi_cells.h"

namespace asap::cpu::roi {

constexpr int kRun = 8;  // cells that are summed together

// A row or a column, and the share of a bin's samples that falls on it.
struct Tap {
  int32_t at;  // a row's slot, or a column counted from its footprint's left
  float weight;
};

// The cells that an RoI reads, in whole runs.
struct Footprint {
  int32_t roi, image, level;
  int32_t top, bottom, left, right;
  size_t first_bin;  // its rows of bins come first, then its columns
};

// The footprints of one image and level, from the top down.
struct Sweep {
  size_t begin, end;
  int32_t rows;                  // of the tallest footprint
  int32_t blocks;                // in a row
  std::vector<uint8_t> touched;  // for each block of the map

  int32_t pitch() const { return blocks * kBlock + 1; }  // odd, to spread rows over the cache
  int32_t slot(int32_t y) const { return y % rows * pitch(); }  // of a row in the window
};

struct Plan {
  explicit Plan(const RoiAlignProblem& problem);

  std::vector<Footprint> footprints;
  std::vector<Sweep> sweeps;
  std::vector<Tap> taps;
  std::vector<size_t> bins{0};    // where each one's taps begin
  size_t window = 0, widest = 0;  // cells of the largest window, and across a footprint
};

}  // namespace asap::cpu::roi
