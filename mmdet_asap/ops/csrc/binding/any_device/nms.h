// See ops/greedy.py.
#pragma once

#include "binding/op.h"

namespace asap {
namespace {

ASAP_KERNELS(run_nms, NmsProblem, cuda::nms, cpu::nms)
ASAP_KERNELS(run_multiclass_nms, MulticlassProblem, cuda::multiclass_nms, cpu::multiclass_nms)

Rule make_rule(int64_t method, double iou_threshold, double sigma, double min_score,
               int64_t offset) {
  check_fraction("iou_threshold", iou_threshold);
  TORCH_CHECK_VALUE(method >= 0 && method <= int(Method::kGaussian), "Unknown method ", method);
  TORCH_CHECK_VALUE(offset == 0 || offset == 1, "offset is ", offset, ": set it to 0 or 1.");
  TORCH_CHECK_VALUE(Method(method) != Method::kGaussian || float(sigma) > 0, "sigma is ", sigma,
                    ": set it above 0.");
  TORCH_CHECK_VALUE(!std::isnan(min_score), "min_score is NaN: set it to a number.");
  return {Method(method), float(iou_threshold), float(sigma), float(min_score), float(offset)};
}

void check_one_for_each(const char* name, Floats values, int64_t classes) {
  TORCH_CHECK_VALUE(values.empty() || int64_t(values.size()) == classes, name, " has ", values.size(),
                    " values for ", classes, " classes: give one for each class, or one for all.");
}

// Gives each class its own IoU threshold, if there are any.
Rule by_class(Rule rule, Floats thresholds, bool all_compete, Arguments& arguments) {
  if (thresholds.empty()) return rule;
  TORCH_CHECK_VALUE(!all_compete, "iou_threshold has ", thresholds.size(),
                    " values, but boxes of all classes compete here: give one value.");
  for (const double threshold : thresholds) check_fraction("iou_threshold", threshold);
  rule.iou_threshold = float(*std::min_element(thresholds.begin(), thresholds.end()));
  rule.classes = checked_size(thresholds.size());
  rule.class_thresholds = arguments.floats(thresholds, [](double value) { return float(value); });
  return rule;
}

// But for its rule and its output.
NmsProblem listed_boxes(const Tensor& boxes, const Tensor& scores, const OptionalTensor& labels,
                        double score_threshold, Arguments& arguments) {
  NmsProblem problem;
  checked_size(boxes.numel() / 4);
  problem.boxes = arguments.boxes(boxes);
  const int64_t size = problem.size = int32_t(boxes.size(0));
  problem.scores = arguments.one_per_box<float>("scores", scores, size, at::kFloat);
  problem.labels =
      labels ? arguments.one_per_box<int64_t>("idxs", *labels, size, at::kLong) : nullptr;
  problem.floor = floor_above(score_threshold);
  return problem;
}

Triple nms(const Tensor& boxes, const Tensor& scores, const OptionalTensor& labels, int64_t method,
           double iou_threshold, double sigma, double min_score, int64_t offset,
           double score_threshold, int64_t max_num, Floats class_ious) {
  Arguments arguments(boxes);
  NmsProblem problem = listed_boxes(boxes, scores, labels, score_threshold, arguments);
  const Rule rule = make_rule(method, iou_threshold, sigma, min_score, offset);
  problem.rule = by_class(rule, class_ious, !labels, arguments);
  Triple result = arguments.detections(limited(problem.size, max_num), problem.out);
  run_nms(boxes, problem);
  return result;
}

Triple multiclass_nms(const Tensor& boxes, const Tensor& scores, const OptionalTensor& factors,
                      double score_thr, bool class_agnostic, int64_t method, double iou_threshold,
                      double sigma, double min_score, int64_t offset, double score_threshold,
                      int64_t max_num, Floats class_ious) {
  TORCH_CHECK_VALUE(scores.dim() == 2 && scores.size(1) >= 1, "multi_scores has shape ",
                    scores.sizes(), ": pass (N, classes + 1), with the background last.");
  const int64_t rows = scores.size(0), classes = scores.size(1) - 1;
  TORCH_CHECK_VALUE(boxes.dim() == 2 && boxes.size(0) == rows &&
                        (boxes.size(1) == 4 || boxes.size(1) == 4 * classes),
                    "multi_bboxes has shape ", boxes.sizes(), ": pass (", rows, ", 4) or (", rows,
                    ", ", 4 * classes, ") to match multi_scores.");
  const int32_t size = checked_size(rows * classes);
  MulticlassProblem problem;
  Arguments arguments(boxes);
  problem.boxes = arguments.dense<Box>(boxes, at::kFloat);
  problem.scores = arguments.maps(
      scores.as_strided({1, classes, 1, rows}, {0, scores.stride(1), 0, scores.stride(0)}), 1);
  problem.factors =
      factors ? arguments.one_per_box<float>("score_factors", *factors, rows, at::kFloat) : nullptr;
  problem.shared_boxes = boxes.size(1) == 4;
  problem.class_agnostic = class_agnostic;
  problem.floor = floor_above(score_thr);
  problem.factored_floor = floor_above(score_threshold);
  check_one_for_each("iou_threshold", class_ious, classes);
  const Rule rule = make_rule(method, iou_threshold, sigma, min_score, offset);
  problem.rule = by_class(rule, class_ious, class_agnostic, arguments);
  Triple result = arguments.detections(limited(size, max_num), problem.out);
  run_multiclass_nms(boxes, problem);
  return result;
}

#define ASAP_RULE_SCHEMA                                                        \
  "int method, float iou_threshold, float sigma, float min_score, int offset, " \
  "float score_threshold, int max_num, float[] class_ious=[]) -> (Tensor, Tensor, Tensor)"

ASAP_OP(nms, nms, "(Tensor boxes, Tensor scores, Tensor? labels, " ASAP_RULE_SCHEMA)
ASAP_OP(multiclass_nms, multiclass_nms,
        "(Tensor boxes, Tensor scores, Tensor? factors, float score_thr, "
        "bool class_agnostic, " ASAP_RULE_SCHEMA)

}  // namespace
}  // namespace asap
