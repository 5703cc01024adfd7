// A head's raw outputs to one image's detections. NMS runs on the best candidates only, and again on
// more if those left out could matter. A candidate is decoded only if NMS reaches it.
#include "cpu/activate.h"
#include "cpu/kernels.h"
#include "cpu/suppress.h"

namespace asap::cpu {
namespace {

// Going deeper costs another pass over the maps, so the first try is generous. Factors shuffle the
// order, which makes NMS reach further.
constexpr int64_t kFirstDepth = 1000, kDepthPerKept = 10, kGrowth = 8;

Maps list_of(const float* scores, size_t size) {
  return {scores, DType::kFloat, 1, 1, int32_t(size), 0, 1, int64_t(size), 1};
}

class Detector {
 public:
  Detector(const HeadProblem& problem, int image)
      : problem_(problem), image_(image), levels_(&problem.level(image, 0)) {
    if (problem.class_quota < kMaxCandidates) class_room_.assign(problem.classes, problem.class_quota);
    std::fill_n(memo_owners_, kMemo, UINT32_MAX);
  }

  void run() {
    Source sources[kMaxLevels];
    describe(sources);
    Ranking ranking(sources, problem_.num_levels, problem_.floor);
    int64_t depth = greater(kFirstDepth, kDepthPerKept * problem_.limit);
    if (problem_.factors_later()) depth *= kGrowth;
    for (Slice slice; (slice = ranking.next(depth)).size > 0;) {
      take(slice);
      suppress_taken();
      if (is_settled(key_score(slice.keys[slice.size - 1]))) break;
      depth = lesser(depth * kGrowth, kMaxCandidates);
    }
    write();
  }

 private:
  static constexpr uint32_t kMemo = 1024;

  struct Place {
    const HeadLevel& level;
    Site site;
  };

  // What suppress.h asks about the candidates taken.
  struct Taken {
    using Tag = uint32_t;

    Detector* detector;
    int64_t groups;

    Box box(uint32_t number) const { return detector->box_of(detector->taken_.indices[number]); }
    Tag tag(uint32_t number) const { return detector->taken_.indices[number] % uint32_t(groups); }
    uint32_t group(Tag label) const { return label; }
    bool compete(Tag a, Tag b) const { return a == b; }
  };

  void describe(Source* sources) {
    size_t starts[kMaxLevels + 1] = {};
    for (int i = 0; i < problem_.num_levels; ++i) {
      sources[i] = {levels_[i].scores, image_, levels_[i].first_index, levels_[i].quota};
      if (problem_.is_staged()) activate(problem_, levels_[i], image_, staged_);
      if (!problem_.is_staged()) {
        sources[i].class_floors = problem_.class_floors, sources[i].classes = problem_.classes;
      }
      starts[i + 1] = staged_.size;
    }
    for (int i = 0; problem_.is_staged() && i < problem_.num_levels; ++i) {
      sources[i].maps = list_of(staged_.scores.data() + starts[i], starts[i + 1] - starts[i]);
      sources[i].first_index = uint32_t(starts[i]);
    }
  }

  ASAP_INLINE Place locate(uint32_t index) const {
    int number = 0;
    for (int i = 1; i < problem_.num_levels; ++i) number += index >= levels_[i].first_index;
    const HeadLevel& level = levels_[number];
    return {level, level.site((index - level.first_index) / uint32_t(problem_.classes))};
  }

  // Appends candidates, with their final scores.
  void take(const Slice& slice) {
    taken_.make_room(slice.size);
    uint32_t* indices = taken_.indices.data() + taken_.size;
    float* scores = taken_.scores.data() + taken_.size;
    const size_t size = slice.size;
    taken_.size += size;
    for (size_t i = 0; i < size; ++i) {
      indices[i] = key_index(slice.keys[i]), scores[i] = key_score(slice.keys[i]);
    }
    if (problem_.is_staged()) {
      for (size_t i = 0; i < size; ++i) indices[i] = staged_.indices[indices[i]];
    }
    if (problem_.ranks_logits()) {
      for (size_t i = 0; i < size; ++i) scores[i] = sigmoid(scores[i]);
    }
    if (problem_.factors_later()) {
      const Buffer<float> buffer(size);
      float* logits = buffer.data();
      for (size_t i = 0; i < size; ++i) {
        const Place place = locate(indices[i]);
        logits[i] = factor_logit(place.level, image_, place.site);
      }
      for (size_t i = 0; i < size; ++i) scores[i] *= sigmoid(logits[i]);
    }
    for (size_t i = 0; !class_room_.empty() && i < size; ++i) {
      if (class_room_[indices[i] % uint32_t(problem_.classes)]-- <= 0) scores[i] = not_a_number();
    }
  }

  // NMS asks for a box more than once, and a prior's classes often share one.
  Box box_of(uint32_t index) {
    const uint32_t classes = problem_.classes;
    const uint32_t owner = levels_[0].codes_per_label ? index : index / classes;
    const uint32_t slot = owner % kMemo;
    if (memo_owners_[slot] != owner) {
      const Place place = locate(index);
      memo_boxes_[slot] = candidate_box(problem_, place.level, image_, place.site, index % classes);
      memo_owners_[slot] = owner;
    }
    return memo_boxes_[slot];
  }

  void suppress_taken() {
    const int32_t limit = int32_t(lesser<size_t>(problem_.limit, taken_.size));
    dets_.reserve(5 * size_t(limit)), numbers_.reserve(limit);
    suppress(Taken{this, problem_.class_agnostic ? 1 : problem_.classes},
             Source{list_of(taken_.scores.data(), taken_.size)}, problem_.nms_floor, problem_.rule,
             Detections{limit, dets_.data(), numbers_.data(), &kept_});
  }

  // Whether the result is full, and outscores whatever has a raw score up to `raw`.
  bool is_settled(float raw) const {
    // The margin is for rounding, by which a sigmoid may fall as its logit rises.
    const float bound = problem_.ranks_logits() ? sigmoid(raw) * 1.00001f : raw;
    return kept_ == problem_.limit && dets_[5 * kept_ - 1] > greater(bound, 0.f);
  }

  void write() const {
    const int64_t first = int64_t(image_) * problem_.limit, padding = problem_.limit - kept_;
    for (int64_t i = 0; i < kept_; ++i) {
      memcpy(problem_.boxes + first + i, &dets_[5 * i], sizeof(Box));
      problem_.scores[first + i] = dets_[5 * i + 4];
      const uint32_t index = taken_.indices[numbers_[i]];
      problem_.labels[first + i] = problem_.indexed ? index : index % uint32_t(problem_.classes);
    }
    std::fill_n(problem_.boxes + first + kept_, padding, Box{});
    std::fill_n(problem_.scores + first + kept_, padding, 0.f);
    std::fill_n(problem_.labels + first + kept_, padding, -1);
    problem_.counts[image_] = kept_;
  }

  const HeadProblem& problem_;
  const int image_;
  const HeadLevel* const levels_;
  ScoreList staged_, taken_;
  std::vector<int32_t> class_room_;
  Buffer<float> dets_;
  Buffer<int64_t> numbers_;
  int64_t kept_ = 0;
  uint32_t memo_owners_[kMemo];
  Box memo_boxes_[kMemo];
};

}  // namespace

void detect(const HeadProblem& problem, int image) { Detector(problem, image).run(); }

}  // namespace asap::cpu
