// See ops/masks.py.
#pragma once

#include <sys/mman.h>

#include "binding/op.h"
#include "cpu/paste_masks.h"
#include "cpu/resize_masks.h"

namespace asap {
namespace {

constexpr int64_t kMaxImageSide = 65535;  // COCO's runs have 32 bits

bool sides_fit(int64_t a, int64_t b, int64_t most) {
  return std::min(a, b) >= 1 && std::max(a, b) <= most;
}

void check_masks(const char* name, const Tensor& masks, int64_t max_side, int64_t height,
                 int64_t width) {
  constexpr int64_t kMaxMasks = 1 << 20;
  TORCH_CHECK_VALUE(masks.dim() == 3 && masks.size(0) <= kMaxMasks &&
                        sides_fit(masks.size(1), masks.size(2), max_side),
                    name, " has shape ", masks.sizes(), ": pass (N, h, w), with N up to ", kMaxMasks,
                    " and sides from 1 to ", max_side, ".");
  TORCH_CHECK_VALUE(!masks.is_complex(), name, " is complex: pass real numbers.");
  TORCH_CHECK_VALUE(sides_fit(height, width, kMaxImageSide), "image_size is (", height, ", ", width,
                    "): pass a height and a width from 1 to ", kMaxImageSide, ".");
}

// Makes (count, height, width) bools, of which write(i, bytes) fills each mask's.
template <class Write>
Tensor mask_pixels(const char* op, int64_t count, int64_t height, int64_t width, Write write) {
  constexpr int64_t kMaxGiB = 16;
  const int64_t pixels = height * width;
  TORCH_CHECK_VALUE(count * pixels <= kMaxGiB << 30, count, " masks of image_size (", height, ", ",
                    width, ") are past the limit of ", kMaxGiB,
                    " GiB: make fewer at a time, or use ", op, "_rle.");
  const Tensor out(at::detail::empty_cpu({count, height, width}, at::kBool));
  uint8_t* data = static_cast<uint8_t*>(out.data_ptr());
#ifdef MADV_HUGEPAGE
  // Faults on small pages would take longer than working out the masks.
  constexpr uintptr_t kHuge = 2 << 20;
  const uintptr_t first = (uintptr_t(data) + kHuge - 1) & -kHuge;
  const uintptr_t end = uintptr_t(data + count * pixels) & -kHuge;
  if (first + 8 * kHuge < end) madvise(reinterpret_cast<void*>(first), end - first, MADV_HUGEPAGE);
#endif
  for_each_job(count, [&](int i) { write(i, data + i * pixels); });
  return out;
}

// Makes a line of text for each mask, of which write(i, line) fills each.
template <class Write>
Tensor mask_lines(int64_t count, Write write) {
  std::vector<std::string> lines(count);
  for_each_job(count, [&](int i) { write(i, lines[i]); });
  int64_t size = count;
  for (const std::string& line : lines) size += line.size();
  const Tensor out(at::detail::empty_cpu({size}, at::kByte));
  char* end = static_cast<char*>(out.data_ptr());
  for (const std::string& line : lines) end += line.copy(end, line.size()), *end++ = '\n';
  return out;
}

cpu::PasteProblem paste_problem(Arguments& arguments, const Tensor& masks, const Tensor& boxes,
                                int64_t height, int64_t width, double threshold) {
  check_masks("masks", masks, 4096, height, width);
  const int64_t count = masks.size(0);
  TORCH_CHECK_VALUE(boxes.sizes() == IntArrayRef({count, 4}), "boxes has shape ", boxes.sizes(),
                    ": pass (", count, ", 4) corners, a box for each mask.");
  check_fraction("threshold", threshold);
  return {arguments.maps(masks.unsqueeze(1), count), arguments.boxes(boxes), int32_t(height),
          int32_t(width), float(threshold)};
}

Tensor paste_masks(const Tensor& masks, const Tensor& boxes, int64_t height, int64_t width,
                   double threshold) {
  Arguments arguments(masks);
  const auto problem = paste_problem(arguments, masks, boxes, height, width, threshold);
  return mask_pixels("paste_masks", masks.size(0), height, width,
                     [&](int i, uint8_t* out) { cpu::paste_mask(problem, i, out); });
}

Tensor paste_masks_rle(const Tensor& masks, const Tensor& boxes, int64_t height, int64_t width,
                       double threshold) {
  Arguments arguments(masks);
  const auto problem = paste_problem(arguments, masks, boxes, height, width, threshold);
  return mask_lines(masks.size(0),
                    [&](int i, std::string& out) { out = cpu::paste_mask_rle(problem, i); });
}

// `sizes` has four heights and widths: upsampled, cropped, resized, and the image's.
cpu::ResizeProblem resize_problem(Arguments& arguments, const Tensor& maps, IntArrayRef sizes,
                                  bool aligned, double threshold, bool scored) {
  constexpr int64_t kMaxSide = 1 << 20;  // a float tells its pixels apart
  TORCH_CHECK_VALUE(sizes.size() == 8, "A resizing needs four heights and widths.");
  check_masks("maps", maps, kMaxImageSide, sizes[6], sizes[7]);
  TORCH_CHECK_VALUE(!std::isnan(threshold), "threshold is NaN: set it to a number.");
  const auto taps = [&](int axis) {
    const int64_t cells = maps.size(1 + axis), upsampled = sizes[axis], cropped = sizes[2 + axis];
    const int64_t resized = sizes[4 + axis], size = sizes[6 + axis];
    TORCH_CHECK_VALUE(sides_fit(upsampled, resized, kMaxSide) && cells <= upsampled &&
                          cropped >= 1 && cropped <= upsampled && size <= resized,
                      "Maps of shape ", maps.sizes(), " cannot take the sizes ", sizes,
                      ": upsample to no less than the maps, crop to no more than there is, and "
                      "keep each side from 1 to ", kMaxSide, ".");
    TORCH_CHECK_VALUE(!aligned || upsampled % cells == 0, "aligned needs a whole factor, and ",
                      upsampled, " is no multiple of ", cells, ".");
    return cpu::Taps({int32_t(cells), int32_t(upsampled), int32_t(cropped), int32_t(resized),
                      int32_t(size)}, aligned);
  };
  cpu::Taps rows = taps(0), columns = taps(1);
  return {arguments.dense<float>(maps, at::kFloat), std::move(rows), std::move(columns),
          float(threshold), scored};
}

template <bool kRle>
Triple resize_masks(const Tensor& maps, IntArrayRef sizes, bool aligned, double threshold,
                    bool scored) {
  Arguments arguments(maps);
  const auto problem = resize_problem(arguments, maps, sizes, aligned, threshold, scored);
  const int64_t count = maps.size(0);
  const Tensor boxes = arguments.empty({count, 4}, at::kFloat);
  const Tensor scores = arguments.empty({count}, at::kFloat);
  const auto note = [&](int i, const cpu::MaskSummary& own) {
    static_cast<Box*>(boxes.data_ptr())[i] = own.box, scores.data_ptr<float>()[i] = own.score;
  };
  const auto text = [&](int i, std::string& out) { note(i, cpu::resize_mask_rle(problem, i, out)); };
  const auto pixels = [&](int i, uint8_t* out) { note(i, cpu::resize_mask(problem, i, out)); };
  return {kRle ? mask_lines(count, text)
               : mask_pixels("resize_masks", count, sizes[6], sizes[7], pixels),
          boxes, scores};
}

std::tuple<Tensor, Tensor> assign_pixels(const Tensor& maps, const Tensor& scores,
                                         IntArrayRef sizes, bool aligned) {
  Arguments arguments(maps);
  const auto problem = resize_problem(arguments, maps, sizes, aligned, 0, false);
  const int64_t count = maps.size(0), strips = (sizes[7] - 1) / cpu::kStripWidth + 1;
  TORCH_CHECK_VALUE(count > 0, "maps is empty: pass at least one, for the pixels to go to.");
  const float* own = arguments.one_per_box<float>("scores", scores, count, at::kFloat);
  const Tensor owners = arguments.empty({sizes[6], sizes[7]}, at::kInt);
  const Tensor areas = arguments.empty({strips, count, 2}, at::kLong);
  for_each_job(strips, [&](int strip) {
    cpu::assign_pixels(problem, own, int32_t(count), strip, owners.data_ptr<int32_t>(),
                       areas.data_ptr<int64_t>() + strip * count * 2);
  });
  return {owners, areas.sum(0)};
}

#define ASAP_PASTE_SCHEMA \
  "(Tensor masks, Tensor boxes, int height, int width, float threshold) -> Tensor"
#define ASAP_RESIZE_SCHEMA \
  "(Tensor maps, int[] sizes, bool aligned, float threshold, bool scored) -> (Tensor, Tensor, Tensor)"

ASAP_OP(paste_masks, paste_masks, ASAP_PASTE_SCHEMA)
ASAP_OP(paste_masks_rle, paste_masks_rle, ASAP_PASTE_SCHEMA)
ASAP_OP(resize_masks, resize_masks<false>, ASAP_RESIZE_SCHEMA)
ASAP_OP(resize_masks_rle, resize_masks<true>, ASAP_RESIZE_SCHEMA)
ASAP_OP(assign_pixels, assign_pixels,
        "(Tensor maps, Tensor scores, int[] sizes, bool aligned) -> (Tensor, Tensor)")

}  // namespace
}  // namespace asap
