// See ops/detections.py.
#pragma once

#include "binding/any_device/nms.h"
#include "core/key.h"

namespace asap {
namespace {

ASAP_KERNELS(run_detect, HeadProblem, cuda::detect, [](const HeadProblem& problem) {
  for_each_job(problem.batch, [&](int image) { cpu::detect(problem, image); });
})

using Padded = std::tuple<Tensor, Tensor, Tensor, Tensor>;

// The least logit whose sigmoid is at least `floor`, or else infinity.
float least_logit(float floor) {
  uint32_t passes = flip(to_bits(INFINITY)), fails = flip(to_bits(-INFINITY)) + 1;
  while (fails - passes > 1) {
    const uint32_t middle = passes + (fails - passes) / 2;
    (sigmoid(from_bits(flip(middle))) >= floor ? passes : fails) = middle;
  }
  return from_bits(flip(passes));
}

// The arguments that both ops end in.
struct HeadOptions {
  Floats frames;
  const OptionalTensor& frame_rows;
  int64_t activation;
  bool background_first;
  Floats coder;
  double score_thr, min_size;
  bool class_agnostic;
  Rule rule;
  double nms_threshold;
  int64_t max_num;
  Floats class_ious, class_score_thrs;
  bool indexed;
};

// The least raw score that passes a threshold, or NaN if none does.
float raw_floor(const HeadProblem& problem, double threshold) {
  const float floor = floor_above(threshold);
  if (problem.per_prior) return float(threshold);
  if (!problem.ranks_logits()) return floor;
  return floor > 1 ? NAN : least_logit(floor);
}

void set_floors(HeadProblem& problem, const HeadOptions& options, Arguments& arguments) {
  const Floats each = options.class_score_thrs;
  check_one_for_each("score_thr", each, problem.classes);
  const auto floor_of = [&](double threshold) { return raw_floor(problem, threshold); };
  if (!each.empty()) problem.class_floors = arguments.floats(each, floor_of);
  problem.floor =
      floor_of(each.empty() ? options.score_thr : *std::min_element(each.begin(), each.end()));
  problem.nms_floor = floor_above(options.nms_threshold);
  // No logit rules out infinite ones.
  if (std::isnan(problem.floor)) problem.floor = problem.nms_floor = INFINITY;
}

// Completes a problem that has its levels, channels and coding, and runs it.
Padded detect(HeadProblem& problem, const HeadOptions& options, int64_t candidates,
              Arguments& arguments) {
  const int64_t batch = problem.batch;
  c10::SmallVector<Frame, 8> frames;
  if (const OptionalTensor& rows = options.frame_rows) {
    TORCH_CHECK_VALUE(rows->sizes() == IntArrayRef({batch, 5}), "Got ", rows->numel() / 5,
                      " sizes for ", batch, " images: pass a size for each.");
    problem.frames = arguments.dense<Frame>(*rows, at::kFloat);
  } else {
    TORCH_CHECK_VALUE(int64_t(options.frames.size()) == 5 * batch, "Got ", options.frames.size() / 5,
                      " sizes for ", batch, " images: pass a size for each.");
    for (int64_t i = 0; i < batch; ++i) frames.push_back(make_frame(options.frames.slice(5 * i, 5)));
    problem.frames = frames.data(), problem.frames_on_host = true;
  }
  set_floors(problem, options, arguments);
  problem.coder = make_coder(options.coder), problem.min_size = least_size(options.min_size);
  check_one_for_each("iou_threshold", options.class_ious, problem.classes);
  problem.rule = by_class(options.rule, options.class_ious, options.class_agnostic, arguments);
  problem.class_agnostic = options.class_agnostic, problem.indexed = options.indexed;

  const int64_t limit = problem.limit = limited(candidates, options.max_num);
  const Tensor boxes = arguments.empty({batch, limit, 4}, at::kFloat);
  const Tensor scores = arguments.empty({batch, limit}, at::kFloat);
  const Tensor labels = arguments.empty({batch, limit}, at::kLong);
  const Tensor counts = arguments.empty({batch}, at::kLong);
  problem.boxes = static_cast<Box*>(boxes.data_ptr()), problem.scores = scores.data_ptr<float>();
  problem.labels = labels.data_ptr<int64_t>(), problem.counts = counts.data_ptr<int64_t>();
  batch > 0 && limit > 0 ? run_detect(counts, problem) : void(counts.zero_());
  return {boxes, scores, labels, counts};
}

void set_channels(HeadProblem& problem, const HeadOptions& options, int64_t channels) {
  TORCH_CHECK_VALUE(options.activation >= 0 && options.activation <= int(Activation::kSoftmax),
                    "Unknown activation ", options.activation);
  problem.activation = Activation(options.activation);
  const bool background = problem.has_rois || problem.activation == Activation::kSoftmax;
  TORCH_CHECK_VALUE(channels > 0, "A prior has ", channels, " scores: give it at least one.");
  problem.channels = checked_size(channels), problem.classes = problem.channels - background;
  problem.first_class = background && options.background_first;
}

// A quota below zero means none.
int32_t within(int64_t size, int64_t quota) {
  return checked_size(quota < 0 ? size : std::min(size, quota));
}

Padded dense_detections(TensorList class_maps, TensorList box_maps, TensorList factor_maps,
                        IntArrayRef per_cell, Floats strides, Floats templates, int64_t channels,
                        int64_t coding, const OptionalTensor& steps, bool per_prior,
                        int64_t level_quota, int64_t class_quota, const HeadOptions& options) {
  HeadProblem problem{};
  const size_t num_levels = problem.num_levels = checked_levels(class_maps.size());
  TORCH_CHECK_VALUE(per_cell.size() == num_levels && strides.size() == 2 * num_levels, "Got ",
                    num_levels, " maps for priors on ", per_cell.size(),
                    " levels: give the prior generator one stride for each map.");
  problem.has_factors = !factor_maps.empty(), problem.per_prior = per_prior;
  TORCH_CHECK_VALUE(
      box_maps.size() == num_levels && (!problem.has_factors || factor_maps.size() == num_levels),
      "Got ", num_levels, " class maps, ", box_maps.size(), " box maps and ", factor_maps.size(),
      " factor maps: pass one for each level.");
  set_channels(problem, options, channels);
  TORCH_CHECK_VALUE(coding >= 0 && coding < int(Coding::kPrior), "Unknown coding ", coding);
  problem.coding = Coding(coding), problem.class_quota = within(kMaxCandidates, class_quota);

  Arguments arguments(class_maps[0]);
  int64_t codes = 4;
  if (problem.coding == Coding::kDistribution) {
    TORCH_CHECK_VALUE(steps && steps->numel() > 0 && steps->numel() <= kMaxSteps,
                      "A distribution needs 1 to ", kMaxSteps, " steps.");
    problem.steps = arguments.dense<float>(*steps, at::kFloat);
    codes *= problem.num_steps = int32_t(steps->numel());
  }
  const int64_t batch = problem.batch = class_maps[0].dim() ? checked_size(class_maps[0].size(0)) : 0;
  HeadLevel levels[kMaxLevels] = {};
  int64_t indices = 0, candidates = 0;
  for (size_t i = 0; i < num_levels; ++i) {
    HeadLevel& level = levels[i];
    TORCH_CHECK_VALUE(per_cell[i] > 0, "Level ", i, " has no priors: give it at least one a cell.");
    level.templates = checked_size(per_cell[i]), level.first_template = problem.num_templates;
    problem.num_templates = checked_size(problem.num_templates + per_cell[i]);
    level.stride_x = float(strides[2 * i]), level.stride_y = float(strides[2 * i + 1]);
    const auto fitting = [&](const char* kind, const Tensor& tensor, int64_t depth) {
      const Maps maps = arguments.maps(tensor, batch);
      TORCH_CHECK_VALUE(tensor.sizes().slice(2) == class_maps[i].sizes().slice(2), "Level ", i,
                        " has class and ", kind, " maps of sizes ", class_maps[i].sizes().slice(2),
                        " and ", tensor.sizes().slice(2), ": pass equal ones.");
      TORCH_CHECK_VALUE(maps.channels == level.templates * depth, "Level ", i, " has a ", kind,
                        " map of ", maps.channels, " channels, for ", level.templates,
                        " priors a cell with ", depth, " each: match the prior generator to the head.");
      return maps;
    };
    level.scores = fitting("class", class_maps[i], channels);
    level.codes = fitting("box", box_maps[i], codes);
    if (problem.has_factors) level.factors = fitting("factor", factor_maps[i], 1);
    const int64_t size = int64_t(level.priors()) * problem.classes;
    level.first_index = uint32_t(indices), indices = checked_size(indices + size);
    candidates += level.quota = within(per_prior && size ? level.priors() : size, level_quota);
  }
  TORCH_CHECK_VALUE(templates.size() == 4 * size_t(problem.num_templates),
                    "Each template needs four corners.");
  const std::vector<float> corners(templates.begin(), templates.end());
  problem.levels = levels, problem.templates = reinterpret_cast<const Box*>(corners.data());
  return detect(problem, options, candidates, arguments);
}

// Each tensor has a row for each RoI: (R, ...) for one image, or (B, R, ...) for several.
Padded box_detections(TensorList rois, TensorList logits, TensorList deltas,
                      const HeadOptions& options) {
  TORCH_CHECK_VALUE(!rois.empty() && logits.size() == rois.size() &&
                        (deltas.empty() || deltas.size() == rois.size()),
                    "Got RoIs, scores and deltas for ", rois.size(), ", ", logits.size(), " and ",
                    deltas.size(), " images: pass them for each image.");
  HeadProblem problem{};
  problem.has_rois = true, problem.num_levels = 1, problem.class_quota = kMaxCandidates;
  problem.coding = deltas.empty() ? Coding::kPrior : Coding::kDelta;
  set_channels(problem, options, logits[0].dim() ? logits[0].size(-1) : 0);
  const int64_t own = 4 * int64_t(problem.classes);

  Arguments arguments(rois[0]);
  std::vector<HeadLevel> levels;
  int64_t candidates = 0;
  for (size_t i = 0; i < rois.size(); ++i) {
    const IntArrayRef shape = rois[i].sizes();
    TORCH_CHECK_VALUE((shape.size() == 2 || shape.size() == 3) && (shape.back() == 4 || shape.back() == 5),
                      "RoIs have shape ", shape, ": pass four corners for each.");
    const IntArrayRef rows = shape.slice(0, shape.size() - 1);
    const auto width = [&](const Tensor& tensor) {
      const bool fits = tensor.dim() == rois[i].dim() && tensor.sizes().slice(0, rows.size()) == rows;
      return fits ? tensor.size(-1) : -1;
    };
    TORCH_CHECK_VALUE(width(logits[i]) == problem.channels, "Scores of shape ", logits[i].sizes(),
                      " do not fit RoIs of shape ", shape, ": pass ", problem.channels, " for each.");
    const int64_t codes = deltas.empty() ? 4 : width(deltas[i]);
    TORCH_CHECK_VALUE(codes == 4 || codes == own || codes == own + 4, "Deltas of shape ",
                      deltas[i].sizes(), " do not fit scores of shape ", logits[i].sizes(),
                      ": pass 4 for each RoI, or for each RoI and class.");
    HeadLevel level{};
    level.templates = 1, level.codes_per_label = codes == 4 ? 0 : 4;
    level.first_code = codes == own + 4 ? 4 * problem.first_class : 0;
    level.quota = checked_size(rows.back() * problem.classes);
    candidates = std::max<int64_t>(candidates, level.quota);
    for (int64_t image = 0; image < (rows.size() == 2 ? rows[0] : 1); ++image) {
      const auto as_cells = [&](const Tensor& tensor) {
        const Tensor part = rows.size() == 2 ? tensor[image] : tensor;
        Maps maps = arguments.maps(
            part.as_strided({1, part.size(1), 1, part.size(0)}, {0, part.stride(1), 0, part.stride(0)}), 1);
        maps.image_stride = 0;
        return maps;
      };
      level.rois = as_cells(rois[i]), level.scores = as_cells(logits[i]);
      if (!deltas.empty()) level.codes = as_cells(deltas[i]);
      levels.push_back(level);
    }
  }
  problem.levels = levels.data(), problem.batch = checked_size(levels.size());
  return detect(problem, options, candidates, arguments);
}

// Gives an op the arguments of HeadOptions after its own.
template <class... Own>
struct WithOptions {
  template <Padded (*kOp)(Own..., const HeadOptions&)>
  static Padded op(Own... own, Floats frames, const OptionalTensor& frame_rows, int64_t activation,
                   bool background_first, Floats coder, double score_thr, double min_size,
                   bool class_agnostic, int64_t method, double iou_threshold, double sigma,
                   double min_score, int64_t offset, double nms_threshold, int64_t max_num,
                   Floats class_ious, Floats class_score_thrs, bool indexed) {
    const Rule rule = make_rule(method, iou_threshold, sigma, min_score, offset);
    return kOp(own..., {frames, frame_rows, activation, background_first, coder, score_thr,
                        min_size, class_agnostic, rule, nms_threshold, max_num, class_ious,
                        class_score_thrs, indexed});
  }
};

constexpr auto dense_op =
    WithOptions<TensorList, TensorList, TensorList, IntArrayRef, Floats, Floats, int64_t, int64_t,
                const OptionalTensor&, bool, int64_t, int64_t>::op<dense_detections>;
constexpr auto box_op = WithOptions<TensorList, TensorList, TensorList>::op<box_detections>;

#define ASAP_HEAD_SCHEMA                                                                          \
  "float[] frames, Tensor? frame_rows, int activation, bool background_first, float[] coder, "    \
  "float score_thr, float min_size, bool class_agnostic, int method, float iou_threshold, "       \
  "float sigma, float min_score, int offset, float score_threshold, int max_num, "                \
  "float[] class_ious=[], float[] class_score_thrs=[], bool indexed=False) "                      \
  "-> (Tensor, Tensor, Tensor, Tensor)"

ASAP_OP(dense_detections, dense_op,
        "(Tensor[] class_maps, Tensor[] box_maps, Tensor[] factor_maps, int[] per_cell, "
        "float[] strides, float[] templates, int channels, int coding, Tensor? steps, "
        "bool per_prior, int level_quota, int class_quota, " ASAP_HEAD_SCHEMA)
ASAP_OP(box_detections, box_op,
        "(Tensor[] rois, Tensor[] logits, Tensor[] deltas, " ASAP_HEAD_SCHEMA)

}  // namespace
}  // namespace asap
