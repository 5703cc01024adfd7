// Stretches each mask over its box and thresholds it, as MMDetection's FCNMaskHead does on the CPU.
#pragma once

#include <string>

#include "core/problems.h"

namespace asap::cpu {

struct PasteProblem {
  Maps masks;  // an image of one channel for each box
  const Box* boxes;
  int32_t height, width;  // of the image, whose pixels must number less than 2^32
  float threshold;
};

// Fills one mask's (height, width) bytes with 0 or 1.
void paste_mask(const PasteProblem& problem, int64_t index, uint8_t* out);

// The same mask as the `counts` of COCO's compressed RLE.
std::string paste_mask_rle(const PasteProblem& problem, int64_t index);

}  // namespace asap::cpu
