// The ops in which boxes compete with their anchors' neighbours.
#include <algorithm>

#include "cuda/hard.cuh"
#include "cuda/scan.cuh"

namespace asap::cuda {
namespace {

// Frames on the host travel as kernel parameters: a graph could not capture a copy of them.
constexpr int kImagesPerLaunch = 64;

struct AnchoredBoxes {
  struct Tag {
    Site site;
    int32_t level;
  };

  Entry<Tag>* entries;  // shaped as the candidates' keys
  Lattice lattices[kMaxLevels];

  ASAP_DEVICE Entry<Tag> entry(int64_t place, Key) const { return entries[place]; }

  ASAP_DEVICE bool compete(const Tag& a, const Tag& b) const {
    return a.level == b.level && lattices[a.level].are_neighbors(a.site, b.site);
  }
};

using Anchored = Entry<AnchoredBoxes::Tag>;

ASAP_DEVICE Box dropped() { return {not_a_number(), 0, 0, 0}; }

struct DecodePlan {
  RpnProblem problem;
  Ranked ranked;
  Candidates merged;
  Anchored* entries;
  int32_t first_image, images;
  Frame frames[kImagesPerLaunch];
};

ASAP_DEVICE Anchored decode_anchor(const RpnProblem& problem, const Frame& frame, int64_t image,
                                   int number, uint32_t anchor) {
  const RpnLevel& level = problem.levels[number];
  const Site site = site_of(anchor - level.first_anchor, level.logits.channels, level.logits.width);
  const int64_t step = level.deltas.channel_stride, offsets[] = {0, step, 2 * step, 3 * step};
  float deltas[4];
  load_all(level.deltas, level.deltas.offset(image, 4 * int64_t(site.template_id), site.y, site.x),
           offsets, deltas);
  const Box box = decode(level.lattice.anchor(site), deltas[0], deltas[1], deltas[2], deltas[3],
                         problem.coder, frame);
  return {is_proposal(box, problem.min_size) ? box : dropped(), {site, number}};
}

// Merges each image's levels into one order, and decodes every candidate.
__global__ void __launch_bounds__(kPlainBlock) decode_candidates(ASAP_PLAN DecodePlan plan) {
  const int levels = plan.problem.num_levels;
  const Ranked& ranked = plan.ranked;
  if (grid_thread() < uint32_t(plan.images)) {
    const int64_t image = plan.first_image + grid_thread();
    uint32_t count = 0;
    for (int level = 0; level < levels; ++level) count += ranked.counts[image * levels + level];
    plan.merged.counts[image] = count;
  }
  const int64_t places = ranked.places.total();
  for (int64_t i = grid_thread(); i < plan.images * places; i += grid_threads()) {
    const int64_t image = plan.first_image + i / places;
    const int level = ranked.places.level_of(uint32_t(i % places));
    const uint32_t rank = uint32_t(i % places) - ranked.places.starts[level];
    if (rank >= ranked.counts[image * levels + level]) continue;
    const Key key = ranked.keys[ranked.start(image, level) + rank];
    const Frame frame =
        plan.problem.frames_on_host ? plan.frames[i / places] : plan.problem.frames[image];
    const Anchored entry = decode_anchor(plan.problem, frame, image, level, key_index(key));
    const int64_t place =
        image * plan.merged.room + rank + better_elsewhere(ranked, levels, image, level, key);
    plan.merged.keys[place] = key;
    plan.entries[place] = entry;
  }
}

struct LocatePlan {
  AsapProblem problem;
  Candidates candidates;
  Anchored* entries;
};

ASAP_DEVICE Anchored locate(const AsapProblem& problem, uint32_t index) {
  const int64_t anchor = problem.anchors[index];
  if (anchor < 0 || anchor >= problem.num_anchors) return {dropped(), {}};
  int number = 0;
  for (int i = 1; i < problem.num_levels; ++i) number += anchor >= problem.levels[i].first_anchor;
  const AsapLevel& level = problem.levels[number];
  const Site site =
      site_of(uint32_t(anchor - level.first_anchor), level.lattice.templates, level.width);
  return {level.lattice.is_placed(site) ? problem.boxes[index] : dropped(), {site, number}};
}

__global__ void __launch_bounds__(kPlainBlock) locate_candidates(ASAP_PLAN LocatePlan plan) {
  const uint32_t count = plan.candidates.counts[0];
  for (uint32_t place = grid_thread(); place < count; place += grid_threads()) {
    plan.entries[place] = locate(plan.problem, key_index(plan.candidates.keys[place]));
  }
}

}  // namespace

void rpn_proposals(const RpnProblem& problem, Queue& queue) {
  Scores scores{{}, problem.num_levels, problem.batch, -infinity(), nullptr, 0};
  AnchoredBoxes input{};
  uint32_t room = 0;
  for (int i = 0; i < problem.num_levels; ++i) {
    const RpnLevel& level = problem.levels[i];
    scores.sources[i] = {level.logits, level.quota, uint32_t(level.first_anchor), level.lattice};
    input.lattices[i] = level.lattice;
    room += level.quota;
  }
  const int64_t batch = problem.batch;
  input.entries = queue.scratch<Anchored>(batch * room);
  const Candidates merged{queue.scratch<Key>(batch * room), queue.scratch<uint32_t>(batch),
                          problem.batch, room};
  DecodePlan plan{problem, rank(scores, queue), merged, input.entries, 0, 0, {}};
  for (; plan.first_image < batch; plan.first_image += plan.images) {
    plan.images = lesser(problem.batch - plan.first_image, kImagesPerLaunch);
    if (problem.frames_on_host) {
      std::copy_n(problem.frames + plan.first_image, plan.images, plan.frames);
    }
    launch(decode_candidates, int64_t(plan.images) * plan.ranked.places.total(), plan, queue);
  }
  const Output out{reinterpret_cast<float*>(problem.boxes),
                   problem.scores,
                   4,
                   1,
                   problem.anchors,
                   problem.counts,
                   problem.limit,
                   true};
  hard::suppress(input, merged, hard::rule_of(problem.iou_threshold), out, queue);
}

void asap_nms(const AsapProblem& problem, Queue& queue) {
  AnchoredBoxes input{queue.scratch<Anchored>(problem.size), {}};
  for (int i = 0; i < problem.num_levels; ++i) input.lattices[i] = problem.levels[i].lattice;
  const Candidates candidates =
      candidates_of(rank(all_of(problem.scores, problem.size, -infinity()), queue));
  launch(locate_candidates, problem.size, LocatePlan{problem, candidates, input.entries}, queue);
  hard::suppress(input, candidates, hard::rule_of(problem.iou_threshold), output_of(problem.out), queue);
}

}  // namespace asap::cuda
