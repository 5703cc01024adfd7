// A head's raw outputs to its detections: what the kernels take, and the arithmetic that they share.
//
// A candidate is one class of one prior, and its index is first_index + prior * classes + label.
// Candidates are chosen by raw score and then by index. That order also breaks ties in NMS.
#pragma once

#include "core/problems.h"

namespace asap {

enum class Activation : int32_t { kNone, kSigmoid, kSoftmax };

// stages/coders.py has each in torch. With kPrior, the prior is the box.
enum class Coding : int32_t { kDelta, kDistance, kDistribution, kCorner, kCell, kPrior };

constexpr int kMaxSteps = 32;  // of one side's distribution

// One level of a dense head, or one image's RoIs as a single row of cells.
struct HeadLevel {
  Maps scores, codes, factors, rois;
  int32_t templates, first_template;
  float stride_x, stride_y;
  int32_t first_code, codes_per_label;  // channels; the second is 0 if the classes share a box
  uint32_t first_index;
  int32_t quota;  // only this many of its best are candidates

  ASAP_INLINE int32_t priors() const { return templates * scores.height * scores.width; }
  ASAP_INLINE Site site(uint32_t prior) const { return site_of(prior, templates, scores.width); }
};

struct HeadProblem {
  const HeadLevel* levels;  // (num_levels), or (batch) with RoIs; in host memory
  const Box* templates;     // (num_templates), in host memory. A point is an empty box.
  const Frame* frames;      // (batch)
  const float* steps;       // (num_steps)
  int32_t batch, num_levels, num_templates, num_steps;
  bool has_rois, has_factors, frames_on_host;

  Activation activation;
  int32_t channels;              // for each prior, with any background
  int32_t classes, first_class;  // which of them
  bool per_prior;                // only a prior's best class is a candidate, with its factor
  float floor;                   // for raw scores
  const float* class_floors;     // (classes) or null, in host memory; none is below `floor`
  int32_t class_quota;           // as a level's, over all levels

  Coding coding;
  Coder coder;
  float min_size;

  Rule rule;
  float nms_floor;
  bool class_agnostic;
  bool indexed;  // `labels` gets each detection's index, which also tells its prior

  int32_t limit;    // rows of output per image, at least 1
  Box* boxes;       // (batch, limit)
  float* scores;    // (batch, limit)
  int64_t* labels;  // (batch, limit)
  int64_t* counts;  // (batch)

  // Whether the raw scores are worked out first. Otherwise they are the maps' own values.
  ASAP_INLINE bool is_staged() const {
    return activation == Activation::kSoftmax || per_prior || has_rois;
  }

  ASAP_INLINE bool ranks_logits() const {
    return activation == Activation::kSigmoid && !is_staged();
  }

  ASAP_INLINE bool factors_later() const { return has_factors && !per_prior; }

  ASAP_INLINE const HeadLevel& level(int64_t image, int number) const {
    return levels[has_rois ? image : number];
  }

  ASAP_INLINE int64_t first_score(const HeadLevel& level, int64_t image, const Site& site) const {
    return level.scores.offset(image, int64_t(site.template_id) * channels, site.y, site.x);
  }
};

ASAP_INLINE float factor_logit(const HeadLevel& level, int64_t image, const Site& site) {
  return level.factors.load(level.factors.offset(image, site.template_id, site.y, site.x));
}

// As in torch.max, the first of equal scores wins, and NaN beats all.
ASAP_INLINE bool beats(float score, float best) { return (score > best) | (score != score); }

// Every `step`th value from `at` on.
ASAP_INLINE void load_run(Maps maps, int64_t at, int64_t step, int size, float* values) {
  for (int i = 0; i < size; ++i) values[i] = maps.load(at + i * step);
}

ASAP_INLINE Box prior_at(const HeadProblem& problem, const HeadLevel& level, const Site& site) {
  if (problem.has_rois) {
    const Maps& rois = level.rois;
    float corners[4];
    load_run(rois, rois.offset(0, rois.channels - 4, 0, site.x), rois.channel_stride, 4, corners);
    return {corners[0], corners[1], corners[2], corners[3]};
  }
  const Box shape = problem.templates[level.first_template + site.template_id];
  const float x = float(site.x) * level.stride_x, y = float(site.y) * level.stride_y;
  return {shape.x1 + x, shape.y1 + y, shape.x2 + x, shape.y2 + y};
}

// The mean of each side's distribution.
ASAP_INLINE void expect_sides(const HeadProblem& problem, const Maps& maps, int64_t at,
                              float (&sides)[4]) {
  const int size = problem.num_steps;
  float weights[kMaxSteps][4], peaks[4], totals[4] = {}, sums[4] = {};
  for (int i = 0; i < size; ++i) {
    load_run(maps, at + i * maps.channel_stride, size * maps.channel_stride, 4, weights[i]);
  }
  for (int side = 0; side < 4; ++side) peaks[side] = -infinity();
  for (int i = 0; i < size; ++i) {
    for (int side = 0; side < 4; ++side) peaks[side] = greater(peaks[side], weights[i][side]);
  }
  for (int i = 0; i < size; ++i) {
    for (int side = 0; side < 4; ++side) {
      const float weight = exponential(weights[i][side] - peaks[side]);
      totals[side] += weight, sums[side] += weight * problem.steps[i];
    }
  }
  for (int side = 0; side < 4; ++side) sides[side] = sums[side] / totals[side];
}

ASAP_INLINE Box decode_at(const HeadProblem& problem, const HeadLevel& level, int64_t image,
                          const Site& site, int32_t label) {
  const Frame& frame = problem.frames[image];
  const Box prior = prior_at(problem, level, site);
  if (problem.coding == Coding::kPrior) return framed(prior, frame);

  const Maps& maps = level.codes;
  const bool spread = problem.coding == Coding::kDistribution;
  const int64_t channel = site.template_id * (spread ? 4 * problem.num_steps : 4) +
                          level.first_code + label * level.codes_per_label;
  const int64_t at = maps.offset(image, channel, site.y, site.x);
  float code[4];
  spread ? expect_sides(problem, maps, at, code) : load_run(maps, at, maps.channel_stride, 4, code);
  if (problem.coding == Coding::kDelta) {
    return decode(prior, code[0], code[1], code[2], code[3], problem.coder, frame);
  }
  const float x = (prior.x1 + prior.x2) * 0.5f, y = (prior.y1 + prior.y2) * 0.5f;
  if (problem.coding == Coding::kCell) {
    const float centre_x = code[0] * level.stride_x + x, centre_y = code[1] * level.stride_y + y;
    const float half_x = exponential(code[2]) * level.stride_x * 0.5f;
    const float half_y = exponential(code[3]) * level.stride_y * 0.5f;
    return framed({centre_x - half_x, centre_y - half_y, centre_x + half_x, centre_y + half_y},
                  frame);
  }
  if (problem.coding != Coding::kDistance) {
    for (float& side : code) side *= level.stride_x;
  }
  if (problem.coding == Coding::kCorner) return framed({code[0], code[1], code[2], code[3]}, frame);
  return framed({x - code[0], y - code[1], x + code[2], y + code[3]}, frame);
}

// Not finite, which NMS drops, if it is too small.
ASAP_INLINE Box candidate_box(const HeadProblem& problem, const HeadLevel& level, int64_t image,
                              const Site& site, int32_t label) {
  const Box box = decode_at(problem, level, image, site, label);
  return is_proposal(box, problem.min_size) ? box : Box{not_a_number(), 0, 0, 0};
}

}  // namespace asap
