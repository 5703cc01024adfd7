// See ops/proposals.py.
#pragma once

#include "binding/op.h"

namespace asap {
namespace {

ASAP_KERNELS(run_rpn_proposals, RpnProblem, cuda::rpn_proposals, [](const RpnProblem& problem) {
  for_each_job(problem.batch, [&](int image) { cpu::rpn_proposals(problem, image); });
})

// With kWork, `counts` comes back as (batch, 2): candidates reached and IoU tests made.
template <bool kWork>
std::tuple<Tensor, Tensor, Tensor, Tensor> rpn_proposals(TensorList logits, TensorList deltas,
                                                         TensorList tables, Floats frames,
                                                         Floats coder, int64_t nms_pre,
                                                         int64_t max_per_img, double iou_threshold,
                                                         double min_size,
                                                         const OptionalTensor& frame_rows) {
  RpnProblem problem;
  problem.num_levels = checked_levels(logits.size());
  TORCH_CHECK_VALUE(deltas.size() == logits.size() && tables.size() == logits.size(), "Got ",
                    logits.size(), " score maps and ", deltas.size(), " box maps for anchors on ",
                    tables.size(), " levels: give the anchor generator one stride for each map.");
  check_fraction("iou_threshold", iou_threshold);
  const int64_t batch = problem.batch =
      checked_size((frame_rows ? frame_rows->numel() : int64_t(frames.size())) / 5);

  Arguments arguments(logits[0]);
  int64_t anchors = 0, candidates = 0;
  for (int i = 0; i < problem.num_levels; ++i) {
    RpnLevel& level = problem.levels[i];
    level.logits = arguments.maps(logits[i], batch);
    level.deltas = arguments.maps(deltas[i], batch);
    level.lattice = arguments.lattice(tables[i]);
    const int templates = level.lattice.templates;
    TORCH_CHECK_VALUE(
        level.logits.channels == templates && level.deltas.channels == 4 * templates &&
            level.deltas.height == level.logits.height && level.deltas.width == level.logits.width,
        "Level ", i, " has maps of shape ", logits[i].sizes(), " and ", deltas[i].sizes(),
        ", but its ", templates, " anchors a cell need ", templates, " and ", 4 * templates,
        " channels of one size: match the anchor generator to the head.");
    level.first_anchor = int32_t(anchors);
    level.quota = limited(level.logits.size(), nms_pre);
    anchors = checked_size(anchors + level.logits.size());
    candidates += level.quota;
  }
  const int64_t limit = problem.limit = limited(candidates, max_per_img);
  problem.coder = make_coder(coder);
  problem.iou_threshold = float(iou_threshold);
  problem.min_size = least_size(min_size);
  c10::SmallVector<Frame, 8> image_frames;
  problem.frames_on_host = !frame_rows;
  if (frame_rows) {
    problem.frames = arguments.dense<Frame>(*frame_rows, at::kFloat);
  } else {
    for (int64_t i = 0; i < batch; ++i) image_frames.push_back(make_frame(frames.slice(5 * i, 5)));
    problem.frames = image_frames.data();
  }

  const Tensor boxes = arguments.empty({batch, limit, 4}, at::kFloat);
  const Tensor scores = arguments.empty({batch, limit}, at::kFloat);
  const Tensor anchor_ids = arguments.empty({batch, limit}, at::kLong);
  const Tensor counts = arguments.empty({batch}, at::kLong);
  const Tensor work = kWork ? arguments.empty({batch, 2}, at::kLong) : Tensor();
  problem.boxes = static_cast<Box*>(boxes.data_ptr());
  problem.scores = scores.data_ptr<float>();
  problem.anchors = anchor_ids.data_ptr<int64_t>();
  problem.counts = counts.data_ptr<int64_t>();
  problem.work = kWork ? work.data_ptr<int64_t>() : nullptr;
  run_rpn_proposals(counts, problem);
  return {boxes, scores, anchor_ids, kWork ? work : counts};
}

constexpr char kRpnSchema[] =
    "(Tensor[] logits, Tensor[] deltas, Tensor[] tables, float[] frames, float[] coder, "
    "int nms_pre, int max_per_img, float iou_threshold, float min_size, Tensor? frame_rows=None) "
    "-> (Tensor, Tensor, Tensor, Tensor)";

ASAP_OP(rpn_proposals, rpn_proposals<false>, kRpnSchema)

}  // namespace
}  // namespace asap
