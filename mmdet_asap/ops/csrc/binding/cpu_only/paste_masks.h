// See ops/masks.py.
#pragma once

#include "binding/op.h"
#include "cpu/paste_masks.h"

namespace asap {
namespace {

cpu::PasteProblem paste_problem(Arguments& arguments, const Tensor& masks, const Tensor& boxes,
                                int64_t height, int64_t width, double threshold) {
  constexpr int64_t kMaxMasks = 1 << 20, kMaxMaskSide = 4096;
  constexpr int64_t kMaxImageSide = 65535;  // COCO's runs have 32 bits
  const auto fit = [](int64_t a, int64_t b, int64_t most) {
    return std::min(a, b) >= 1 && std::max(a, b) <= most;
  };
  TORCH_CHECK_VALUE(masks.dim() == 3 && masks.size(0) <= kMaxMasks &&
                        fit(masks.size(1), masks.size(2), kMaxMaskSide),
                    "masks has shape ", masks.sizes(), ": pass (N, h, w), with N up to ", kMaxMasks,
                    " and sides from 1 to ", kMaxMaskSide, ".");
  const int64_t count = masks.size(0);
  TORCH_CHECK_VALUE(!masks.is_complex(), "masks is complex: pass probabilities.");
  TORCH_CHECK_VALUE(boxes.sizes() == IntArrayRef({count, 4}), "boxes has shape ", boxes.sizes(),
                    ": pass (", count, ", 4) corners, a box for each mask.");
  TORCH_CHECK_VALUE(fit(height, width, kMaxImageSide), "image_size is (", height, ", ", width,
                    "): pass a height and a width from 1 to ", kMaxImageSide, ".");
  check_fraction("threshold", threshold);
  return {arguments.maps(masks.unsqueeze(1), count), arguments.boxes(boxes), int32_t(height),
          int32_t(width), float(threshold)};
}

Tensor paste_masks(const Tensor& masks, const Tensor& boxes, int64_t height, int64_t width,
                   double threshold) {
  constexpr int64_t kMaxGiB = 16;
  Arguments arguments(masks);
  const auto problem = paste_problem(arguments, masks, boxes, height, width, threshold);
  const int64_t count = masks.size(0), pixels = height * width;
  TORCH_CHECK_VALUE(count * pixels <= kMaxGiB << 30, count, " masks of image_size (", height, ", ",
                    width, ") are past the limit of ", kMaxGiB,
                    " GiB: paste fewer at a time, or use paste_masks_rle.");
  const Tensor out = arguments.empty({count, height, width}, at::kBool);
  uint8_t* data = static_cast<uint8_t*>(out.data_ptr());
  for_each_job(count, [&](int i) { cpu::paste_mask(problem, i, data + i * pixels); });
  return out;
}

// A line of text for each mask.
Tensor paste_masks_rle(const Tensor& masks, const Tensor& boxes, int64_t height, int64_t width,
                       double threshold) {
  Arguments arguments(masks);
  const auto problem = paste_problem(arguments, masks, boxes, height, width, threshold);
  std::vector<std::string> lines(masks.size(0));
  for_each_job(lines.size(), [&](int i) { lines[i] = cpu::paste_mask_rle(problem, i) + '\n'; });
  int64_t size = 0;
  for (const std::string& line : lines) size += line.size();
  const Tensor out = arguments.empty({size}, at::kByte);
  char* end = static_cast<char*>(out.data_ptr());
  for (const std::string& line : lines) end += line.copy(end, line.size());
  return out;
}

#define ASAP_PASTE_SCHEMA \
  "(Tensor masks, Tensor boxes, int height, int width, float threshold) -> Tensor"

ASAP_OP(paste_masks, paste_masks, ASAP_PASTE_SCHEMA)
ASAP_OP(paste_masks_rle, paste_masks_rle, ASAP_PASTE_SCHEMA)

}  // namespace
}  // namespace asap
