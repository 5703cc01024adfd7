// Masks over the whole image from low-resolution maps, which stock heads resize twice in floats.
#pragma once

#include <string>
#include <vector>

#include "core/box.h"

namespace asap::cpu {

// Along one axis, `cells` are upsampled, cropped, resized, and cropped again to `size` pixels.
// Each is at least 1, neither crop grows, and `upsampled` is at least `cells`.
struct AxisSizes {
  int32_t cells, upsampled, cropped, resized, size;
};

// Both resizes of one axis as one filter: each pixel is a weighted sum of three cells in a row.
struct Taps {
  // With `aligned`, the first is CondInst's, and `upsampled` is a multiple of `cells`.
  Taps(const AxisSizes& sizes, bool aligned);

  static constexpr int kCount = 3, first = 0;
  int32_t size, num_cells;
  std::vector<int32_t> cells[kCount];  // for each pixel, and more up to a whole strip
  std::vector<float> weights[kCount];
};

struct ResizeProblem {
  const float* maps;  // (masks, rows.num_cells, columns.num_cells)
  Taps rows, columns;  // of an image whose pixels number less than 2^32
  float threshold;     // which a pixel must exceed
  bool scored;
};

struct MaskSummary {
  Box box;      // around its pixels, or zeros
  float score;  // their mean sigmoid if the problem is `scored`, or else 0
};

// Fills one mask's (height, width) bytes with 0 or 1.
MaskSummary resize_mask(const ResizeProblem& problem, int64_t index, uint8_t* out);

// The same mask as the `counts` of COCO's compressed RLE.
MaskSummary resize_mask_rle(const ResizeProblem& problem, int64_t index, std::string& out);

constexpr int kStripWidth = 64;

// Gives each pixel of a strip of columns to the first mask whose score times sigmoid is greatest.
//   owners: (height, width). Twice that mask's number, plus 1 if its logit there is at least 0.
//   areas: (masks, 2), which gets the strip's pixels that each owns, and has a logit of at least 0 at.
void assign_pixels(const ResizeProblem& problem, const float* scores, int32_t masks, int strip,
                   int32_t* owners, int64_t* areas);

}  // namespace asap::cpu
