// See ops/pooling.py.
#pragma once

#include <sys/mman.h>

#include "binding/on_cpu.h"
#include "binding/op.h"
#include "cpu/roi_align.h"

namespace asap {
namespace {

// Faulting in a fresh output page by page takes longer than computing it, so ask for many at once.
// Huge pages would be quicker still, but in a virtual machine they often take three times as long.
void map_pages([[maybe_unused]] const Tensor& out) {
#ifdef MADV_POPULATE_WRITE
  constexpr uintptr_t kPart = 1 << 20;
  const uintptr_t data = reinterpret_cast<uintptr_t>(out.data_ptr());
  const uintptr_t first = (data + kPart - 1) / kPart, end = (data + out.nbytes()) / kPart;
  for_each_job(end - std::min(first, end), [&](int i) {
    madvise(reinterpret_cast<void*>((first + i) * kPart), kPart, MADV_POPULATE_WRITE);
  });
#endif
}

void read_pyramid(TensorList maps, Floats strides, Arguments& arguments,
                  cpu::RoiAlignProblem& problem) {
  problem.num_levels = checked_levels(maps.size());
  TORCH_CHECK_VALUE(strides.size() == maps.size(), "Got ", strides.size(), " strides for ",
                    maps.size(), " maps: pass one for each level.");
  for (int i = 0; i < problem.num_levels; ++i) {
    const IntArrayRef size = maps[i].sizes(), first = maps[0].sizes();
    TORCH_CHECK_VALUE(size.size() == 4 && size[0] == first[0] && size[1] == first[1], "maps[", i,
                      "] has shape ", size, ": pass (images, channels, height, width), with the ",
                      "same images and channels on each level.");
    TORCH_CHECK_VALUE(std::max(size[2], size[3]) <= cpu::kMaxMapSide &&
                          std::max(size[0], size[1]) <= INT32_MAX &&
                          size[1] * size[2] * size[3] <= INT32_MAX,
                      "maps[", i, "] has shape ", size, ", past the limit of ", cpu::kMaxMapSide,
                      " cells a side and ", INT32_MAX, " values an image: split the image.");
    problem.batch = int32_t(size[0]);
    problem.levels[i] = arguments.maps(maps[i], size[0]);
    problem.scales[i] = float(1 / strides[i]);
  }
}

// Allocates the result if `out` is undefined.
Tensor pool_rois(Tensor out, TensorList maps, const Tensor& rois, Floats strides, int64_t height,
                 int64_t width, int64_t sampling_ratio, bool aligned, double finest_scale,
                 c10::optional<double> roi_scale_factor, bool channels_last, bool bfloat16) {
  TORCH_CHECK_VALUE(rois.dim() == 2 && rois.size(1) == 5, "rois has shape ", rois.sizes(),
                    ": pass (N, 5) rows of image index, x1, y1, x2, y2.");
  TORCH_CHECK_VALUE(rois.size(0) <= INT32_MAX, "rois has ", rois.size(0),
                    " rows, past the limit of ", INT32_MAX, ": split it.");
  TORCH_CHECK_VALUE(std::min(height, width) >= 1 && std::max(height, width) <= cpu::kMaxOutputSide,
                    "output_size is (", height, ", ", width, "): set each side between 1 and ",
                    cpu::kMaxOutputSide, ".");
  TORCH_CHECK_VALUE(sampling_ratio <= cpu::kMaxSamplingRatio, "sampling_ratio is ", sampling_ratio,
                    ": set it to at most ", cpu::kMaxSamplingRatio, ", or to 0 for adaptive.");
  Arguments arguments(rois);
  cpu::RoiAlignProblem problem;
  read_pyramid(maps, strides, arguments, problem);
  const std::vector<int64_t> shape{rois.size(0), maps[0].size(1), height, width};
  const auto type = bfloat16 ? at::kBFloat16 : at::kFloat;
  const auto layout = channels_last ? at::MemoryFormat::ChannelsLast : at::MemoryFormat::Contiguous;
  if (!out.defined()) {
    out = Tensor(at::detail::empty_cpu(shape, type, /*pin_memory=*/false, layout));
    map_pages(out);
  }
  TORCH_CHECK_VALUE(out.sizes() == shape && out.scalar_type() == type && out.is_contiguous(layout),
                    "out does not have the result's shape ", IntArrayRef(shape),
                    ", type and layout.");
  if (out.numel() == 0) return out;
  problem.size = int32_t(rois.size(0)), problem.rois = arguments.dense<cpu::Roi>(rois, at::kFloat);
  problem.height = int32_t(height), problem.width = int32_t(width);
  problem.sampling_ratio = int32_t(std::max<int64_t>(sampling_ratio, 0));
  problem.aligned = aligned, problem.finest_scale = float(finest_scale);
  problem.rescale = roi_scale_factor.has_value();
  problem.roi_scale_factor = float(roi_scale_factor.value_or(1));
  problem.out = out.data_ptr(), problem.channels_last = channels_last, problem.bfloat16 = bfloat16;
  cpu::roi_align(problem, [](int64_t count, const auto& work) {
    for_each_job(count, [&](int) { work(); });
  });
  return out;
}

Tensor roi_align(TensorList maps, const Tensor& rois, Floats strides, int64_t height, int64_t width,
                 int64_t sampling_ratio, bool aligned, double finest_scale,
                 c10::optional<double> roi_scale_factor, bool channels_last, bool bfloat16) {
  return pool_rois({}, maps, rois, strides, height, width, sampling_ratio, aligned, finest_scale,
                   roi_scale_factor, channels_last, bfloat16);
}

void roi_align_into(const Tensor& out, TensorList maps, const Tensor& rois, Floats strides,
                    int64_t height, int64_t width, int64_t sampling_ratio, bool aligned,
                    double finest_scale, c10::optional<double> roi_scale_factor, bool channels_last,
                    bool bfloat16) {
  pool_rois(out, maps, rois, strides, height, width, sampling_ratio, aligned, finest_scale,
            roi_scale_factor, channels_last, bfloat16);
}

ASAP_OP(roi_align_into, roi_align_into,
        "(Tensor(a!) out, Tensor[] maps, Tensor rois, float[] strides, int height, int width, "
        "int sampling_ratio, bool aligned, float finest_scale, float? roi_scale_factor, "
        "bool channels_last, bool bfloat16) -> ()")

ASAP_OP(roi_align, roi_align,
        "(Tensor[] maps, Tensor rois, float[] strides, int height, int width, int sampling_ratio, "
        "bool aligned, float finest_scale, float? roi_scale_factor, bool channels_last, "
        "bool bfloat16) -> Tensor")

}  // namespace
}  // namespace asap
