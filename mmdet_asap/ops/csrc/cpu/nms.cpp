// The NMS ops on decoded boxes. They differ only in which boxes compete: see suppress.h.
#include "cpu/kernels.h"
#include "cpu/suppress.h"

namespace asap::cpu {
namespace {

Source list_of(const float* scores, int32_t size) {
  return {Maps{scores, DType::kFloat, 1, 1, size, 0, 1, size, 1}};
}

struct ByLabel {
  using Tag = int64_t;
  // Mixed, as labels may be far apart and differ only in their high bits.
  uint32_t group(Tag label) const { return uint32_t(uint64_t(label) * 0x9e3779b97f4a7c15u >> 40); }
  bool compete(Tag a, Tag b) const { return a == b; }
};

struct ListedBoxes : ByLabel {
  const Box* boxes;
  const int64_t* labels;
  int64_t groups;

  Box box(uint32_t index) const { return boxes[index]; }
  Tag tag(uint32_t index) const { return labels ? labels[index] : 0; }
};

struct ClassBoxes : ByLabel {
  const Box* boxes;
  uint32_t classes_per_box;
  int64_t groups;

  Box box(uint32_t index) const { return boxes[index / classes_per_box]; }
  Tag tag(uint32_t index) const { return index % uint32_t(groups); }
  uint32_t group(Tag label) const { return uint32_t(label); }
};

struct AnchoredBoxes {
  struct Tag {
    Site site;
    int32_t level;
  };

  const AsapProblem& problem;
  int64_t groups;

  bool has_anchor(uint32_t index) const {
    return uint64_t(problem.anchors[index]) < uint64_t(problem.num_anchors);
  }

  Box box(uint32_t index) const {
    const Tag place = tag(index);
    const bool placed = has_anchor(index) && lattice(place).is_placed(place.site);
    return placed ? problem.boxes[index] : Box{not_a_number(), 0, 0, 0};
  }

  Tag tag(uint32_t index) const {
    if (!has_anchor(index)) return {};
    const int32_t anchor = int32_t(problem.anchors[index]);
    int32_t number = 0;
    for (int i = 1; i < problem.num_levels; ++i) number += anchor >= problem.levels[i].first_anchor;
    const AsapLevel& level = problem.levels[number];
    return {site_of(anchor - level.first_anchor, level.lattice.templates, level.width), number};
  }

  const Lattice& lattice(const Tag& place) const { return problem.levels[place.level].lattice; }
  uint32_t group(const Tag& place) const { return place.level; }

  bool compete(const Tag& a, const Tag& b) const {
    return a.level == b.level && lattice(a).are_neighbors(a.site, b.site);
  }
};

}  // namespace

void nms(const NmsProblem& problem) {
  const int64_t groups = problem.labels ? greater(problem.size, 1) : 1;
  suppress(ListedBoxes{{}, problem.boxes, problem.labels, groups},
           list_of(problem.scores, problem.size), problem.floor, problem.rule, problem.out);
}

void multiclass_nms(const MulticlassProblem& problem) {
  const uint32_t classes = greater(problem.scores.channels, 1);
  Source source{problem.scores};
  source.factors = problem.factors, source.factor_floor = problem.floor;
  const float floor =
      problem.factors ? problem.factored_floor : greater(problem.floor, problem.factored_floor);
  const ClassBoxes input{
      {}, problem.boxes, problem.shared_boxes ? classes : 1, problem.class_agnostic ? 1 : classes};
  suppress(input, source, floor, problem.rule, problem.out);
}

void asap_nms(const AsapProblem& problem) {
  const AnchoredBoxes input{problem, problem.num_levels};
  const Source source = list_of(problem.scores, problem.size);
  const Rule rule{Method::kHard, problem.iou_threshold, 0, 0, 0};
  HardNms(input, source, -infinity(), rule, problem.out).run();
}

}  // namespace asap::cpu
