// See ops/greedy.py.
#pragma once

#include "binding/any_device/nms.h"

namespace asap {
namespace {

std::tuple<Tensor, Tensor, Tensor, Tensor> match_boxes(
    const Tensor& boxes, const Tensor& scores, const OptionalTensor& labels, bool over_smaller,
    bool merges, double threshold, int64_t offset, double score_threshold, int64_t max_num,
    Floats class_thresholds) {
  Arguments arguments(boxes);
  NmsProblem input = listed_boxes(boxes, scores, labels, score_threshold, arguments);
  input.rule = by_class(make_rule(0, threshold, 0, 0, offset), class_thresholds, !labels, arguments);
  const Triple kept = arguments.detections(limited(input.size, max_num), input.out);
  const Tensor rows = arguments.empty({input.size}, at::kLong);
  cpu::match_boxes({input, over_smaller, merges, rows.data_ptr<int64_t>()});
  return std::tuple_cat(kept, std::make_tuple(rows));
}

ASAP_OP(match_boxes, match_boxes,
        "(Tensor boxes, Tensor scores, Tensor? labels, bool over_smaller, bool merges, "
        "float threshold, int offset, float score_threshold, int max_num, "
        "float[] class_thresholds) -> (Tensor, Tensor, Tensor, Tensor)")

}  // namespace
}  // namespace asap
