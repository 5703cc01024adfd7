// A head's raw outputs to a batch's detections: rank each level, merge and decode, then rank again
// by final score for NMS.
#include <algorithm>

#include "cuda/hard.cuh"
#include "cuda/soft.cuh"
#include "cuda/upload.cuh"

namespace asap::cuda {
namespace {

struct ActivatePlan {
  HeadProblem problem;
  Shares priors;  // of the image that has the most
  float* scores;  // (batch, classes, priors.total())
};

// Writes a prior's raw scores `step` apart, with NaN for those that are no candidates.
ASAP_DEVICE void activate_prior(const HeadProblem& problem, const HeadLevel& level, int64_t image,
                                const Site& site, float* scores, int64_t step) {
  const Maps maps = level.scores;
  const int64_t first = problem.first_score(level, image, site);
  const auto logit = [&](int channel) { return maps.load(first + channel * maps.channel_stride); };
  float peak = logit(0), sum = 0;
  if (problem.activation == Activation::kSoftmax) {
    for (int i = 1; i < problem.channels; ++i) peak = greater(peak, logit(i));
    for (int i = 0; i < problem.channels; ++i) sum += exponential(logit(i) - peak);
  }
  const float scale = 1.f / sum;
  float best = 0;
  int best_label = 0;
  for (int label = 0; label < problem.classes; ++label) {
    float score = logit(problem.first_class + label);
    if (problem.activation == Activation::kSoftmax) score = exponential(score - peak) * scale;
    if (problem.activation == Activation::kSigmoid) score = sigmoid(score);
    if (label == 0 || beats(score, best)) best = score, best_label = label;
    scores[label * step] = problem.per_prior ? not_a_number() : score;
  }
  if (!problem.per_prior) return;
  if (problem.has_factors) best *= sigmoid(factor_logit(level, image, site));
  scores[best_label * step] = best;
}

__global__ void __launch_bounds__(kPlainBlock) activate(ASAP_PLAN ActivatePlan plan) {
  const HeadProblem& problem = plan.problem;
  const int64_t total = plan.priors.total();
  for (int64_t i = grid_thread(); i < problem.batch * total; i += grid_threads()) {
    const int64_t image = i / total;
    const uint32_t place = uint32_t(i % total);
    const int number = plan.priors.level_of(place);
    const HeadLevel& level = problem.level(image, number);
    const uint32_t prior = place - plan.priors.starts[number];
    float* scores = plan.scores + image * problem.classes * total + place;
    if (prior < uint32_t(level.priors())) {
      activate_prior(problem, level, image, level.site(prior), scores, total);
    } else {
      for (int label = 0; label < problem.classes; ++label) scores[label * total] = not_a_number();
    }
  }
}

// `given` has its levels in host memory, and `problem` on the device.
Scores raw_scores(const HeadProblem& given, const HeadProblem& problem, Queue& queue) {
  Scores scores{{}, given.num_levels, given.batch, given.floor, nullptr, 0};
  scores.class_floors = problem.class_floors, scores.classes = given.classes;
  Shares priors{};
  for (int i = 0; i < given.num_levels; ++i) {
    const HeadLevel* level = given.levels + i;
    if (given.has_rois) {
      const auto fewer = [](const HeadLevel& a, const HeadLevel& b) { return a.quota < b.quota; };
      level = std::max_element(level, level + given.batch, fewer);
    }
    scores.sources[i] = {level->scores, level->quota, level->first_index};
    priors.append(i, level->priors());
  }
  if (!given.is_staged()) return scores;
  const int64_t total = priors.total(), size = given.classes * total;
  float* staged = queue.scratch<float>(given.batch * size);
  launch(activate, given.batch * total, ActivatePlan{problem, priors, staged}, queue);
  for (int i = 0; i < given.num_levels; ++i) {
    scores.sources[i].maps = {staged + priors.starts[i], DType::kFloat, given.classes, 1,
                              int32_t(priors.size(i)),   size,          total,         0, 1};
  }
  return scores;
}

// Each image's candidates in the order of their raw scores. A key's index is a number in this list.
struct Taken {
  using Tag = int32_t;

  Box* boxes;       // (batch, room)
  int32_t* labels;  // (batch, room)
  float* scores;    // (batch, room), NaN past the last
  uint32_t room;
  bool class_agnostic;
  int32_t* indices;  // (batch, room) or null

  ASAP_DEVICE Entry<Tag> entry(int64_t place, Key key) const {
    const int64_t at = place - place % room + key_index(key);
    return {boxes[at], labels[at]};
  }

  ASAP_DEVICE bool compete(Tag a, Tag b) const { return class_agnostic || a == b; }
};

struct TakePlan {
  HeadProblem problem;
  Taken taken;
  Ranked ranked;
  Shares quotas;
};

__global__ void __launch_bounds__(kPlainBlock) take(ASAP_PLAN TakePlan plan) {
  const HeadProblem& problem = plan.problem;
  const Taken& taken = plan.taken;
  const int levels = problem.num_levels;
  for (int64_t i = grid_thread(); i < problem.batch * int64_t(taken.room); i += grid_threads()) {
    const int64_t image = i / taken.room;
    const uint32_t place = uint32_t(i % taken.room);
    const uint32_t* counts = plan.ranked.counts + image * levels;
    uint32_t count = 0;
    for (int number = 0; number < levels; ++number) count += counts[number];
    if (place >= count) taken.scores[i] = not_a_number(), taken.labels[i] = -1;

    const int number = plan.quotas.level_of(place);
    const uint32_t rank = place - plan.quotas.starts[number];
    if (rank >= counts[number]) continue;
    const Key key = plan.ranked.keys[plan.ranked.start(image, number) + rank];
    const HeadLevel& level = problem.level(image, number);
    const uint32_t index = key_index(key) - level.first_index, classes = problem.classes;
    const Site site = level.site(index / classes);
    float score = problem.ranks_logits() ? sigmoid(key_score(key)) : key_score(key);
    if (problem.factors_later()) score *= sigmoid(factor_logit(level, image, site));
    const int64_t at =
        image * taken.room + rank + better_elsewhere(plan.ranked, levels, image, number, key);
    taken.scores[at] = score, taken.labels[at] = int32_t(index % classes);
    if (taken.indices) taken.indices[at] = int32_t(key_index(key));
    taken.boxes[at] = candidate_box(problem, level, image, site, int32_t(index % classes));
  }
}

struct ListPlan {
  HeadProblem problem;
  Taken taken;
};

// A warp for each image and class.
__global__ void __launch_bounds__(kPlainBlock) apply_class_quota(ASAP_PLAN ListPlan plan) {
  const Taken& taken = plan.taken;
  const int64_t classes = plan.problem.classes, tasks = plan.problem.batch * classes;
  for (int64_t task = grid_thread() / kWarp; task < tasks; task += grid_threads() / kWarp) {
    const int64_t first = task / classes * taken.room;
    uint32_t seen = 0;
    for (uint32_t start = 0; start < taken.room; start += kWarp) {
      const uint32_t number = start + lane();
      const int32_t label = number < taken.room ? taken.labels[first + number] : -1;
      if (__ballot_sync(kAllLanes, label >= 0) == 0) break;
      const bool own = label == task % classes;
      const uint32_t lanes = __ballot_sync(kAllLanes, own);
      if (own && seen + __popc(lanes & lower_lanes()) >= uint32_t(plan.problem.class_quota)) {
        taken.scores[first + number] = not_a_number();
      }
      seen += __popc(lanes);
    }
  }
}

// NMS leaves numbers in the list where the labels belong.
__global__ void __launch_bounds__(kPlainBlock) write_labels(ASAP_PLAN ListPlan plan) {
  const int64_t limit = plan.problem.limit;
  for (int64_t row = grid_thread(); row < plan.problem.batch * limit; row += grid_threads()) {
    int64_t& label = plan.problem.labels[row];
    const int32_t* results = plan.taken.indices ? plan.taken.indices : plan.taken.labels;
    if (label >= 0) label = results[row / limit * plan.taken.room + label];
  }
}

Output output_from(const HeadProblem& problem, int64_t image) {
  const int64_t row = image * problem.limit;
  return {reinterpret_cast<float*>(problem.boxes + row), problem.scores + row,   4,             1,
          problem.labels + row,                          problem.counts + image, problem.limit, false};
}

void suppress(const HeadProblem& problem, const Taken& taken, Queue& queue) {
  const Rule& rule = problem.rule;
  const bool soft = rule.method != Method::kHard;
  Scores scores = all_of(taken.scores, int32_t(taken.room),
                         soft ? greater(problem.nms_floor, rule.min_score) : problem.nms_floor);
  scores.batch = problem.batch, scores.sources[0].maps.image_stride = taken.room;
  const Ranked ranked = rank(scores, queue);
  if (!soft) {
    return hard::suppress(taken, Candidates{ranked.keys, ranked.counts, problem.batch, taken.room},
                          rule, output_from(problem, 0), queue);
  }
  for (int64_t image = 0; image < problem.batch; ++image) {
    const int64_t first = image * taken.room;
    Taken own = taken;
    own.boxes += first, own.labels += first;
    soft::suppress(own, Candidates{ranked.keys + first, ranked.counts + image, 1, taken.room}, rule,
                   output_from(problem, image), queue);
  }
}

}  // namespace

void detect(const HeadProblem& given, Queue& queue) {
  const int64_t batch = given.batch;
  HeadProblem problem = given;
  problem.levels = upload(given.levels, given.has_rois ? batch : given.num_levels, queue);
  problem.templates = upload(given.templates, given.num_templates, queue);
  if (given.frames_on_host) problem.frames = upload(given.frames, batch, queue);
  if (given.class_floors) problem.class_floors = upload(given.class_floors, given.classes, queue);
  problem.rule = uploaded(given.rule, queue);

  const Scores scores = raw_scores(given, problem, queue);
  Shares quotas{};
  for (int i = 0; i < given.num_levels; ++i) quotas.append(i, scores.sources[i].quota);
  const int64_t size = batch * quotas.total();
  const Taken taken{queue.scratch<Box>(size), queue.scratch<int32_t>(size),
                    queue.scratch<float>(size), quotas.total(), given.class_agnostic,
                    given.indexed ? queue.scratch<int32_t>(size) : nullptr};
  launch(take, size, TakePlan{problem, taken, rank(scores, queue), quotas}, queue);
  if (uint32_t(given.class_quota) < taken.room) {
    launch(apply_class_quota, batch * given.classes * kWarp, ListPlan{problem, taken}, queue);
  }
  suppress(problem, taken, queue);
  launch(write_labels, batch * given.limit, ListPlan{problem, taken}, queue);
}

}  // namespace asap::cuda
