// See ops/proposals.py.
#pragma once

#include "binding/op.h"

namespace asap {
namespace {

ASAP_KERNELS(run_asap_nms, AsapProblem, cuda::asap_nms, cpu::asap_nms)

Triple asap_nms(const Tensor& boxes, const Tensor& scores, const Tensor& anchor_ids,
                TensorList tables, IntArrayRef map_sizes, double iou_threshold, int64_t max_num) {
  AsapProblem problem;
  problem.num_levels = checked_levels(tables.size());
  TORCH_CHECK_VALUE(map_sizes.size() == 2 * tables.size(), "Got ", tables.size(),
                    " tables: pass a (height, width) for each.");
  check_fraction("iou_threshold", iou_threshold);
  Arguments arguments(boxes);
  checked_size(boxes.numel() / 4);
  problem.boxes = arguments.boxes(boxes);
  const int64_t size = problem.size = int32_t(boxes.size(0));
  problem.scores = arguments.one_per_box<float>("scores", scores, size, at::kFloat);
  problem.anchors = arguments.one_per_box<int64_t>("anchor_ids", anchor_ids, size, at::kLong);
  problem.num_anchors = 0;
  for (int i = 0; i < problem.num_levels; ++i) {
    const int64_t height = map_sizes[2 * i], width = map_sizes[2 * i + 1];
    TORCH_CHECK_VALUE(height >= 0 && width >= 0, "Level ", i, " has a negative size.");
    const Lattice lattice = arguments.lattice(tables[i]);
    const int64_t cells = checked_size(int64_t(checked_size(height)) * checked_size(width));
    problem.levels[i] = {lattice, int32_t(width), problem.num_anchors};
    problem.num_anchors = checked_size(problem.num_anchors + cells * lattice.templates);
  }
  // Elsewhere this check would wait for the device.
  for (int64_t i = 0; boxes.is_cpu() && i < size; ++i) {
    TORCH_CHECK_VALUE(problem.anchors[i] >= 0 && problem.anchors[i] < problem.num_anchors,
                      "anchor_ids holds ", problem.anchors[i], ", but the maps have ",
                      problem.num_anchors, " anchors: check map_sizes against the tables.");
  }
  problem.iou_threshold = float(iou_threshold);
  Triple result = arguments.detections(limited(size, max_num), problem.out);
  run_asap_nms(boxes, problem);
  return result;
}

ASAP_OP(asap_nms, asap_nms,
        "(Tensor boxes, Tensor scores, Tensor anchor_ids, Tensor[] tables, int[] map_sizes, "
        "float iou_threshold, int max_num) -> (Tensor, Tensor, Tensor)")

}  // namespace
}  // namespace asap
