#include "cpu/pile.h"

namespace asap::cpu {
namespace {

// A tree pays for this many candidates, of which this many may yet be kept, after this many passes.
constexpr int64_t kMinTreeSize = 1024, kMinTreeRoom = 256, kFirstPasses = 16;
constexpr int64_t kLeastPerLeaf = 10;   // on average; with fewer, the gaps are closed
constexpr int64_t kLeavesPerVisit = 3;  // a pass does this many while a search does one

// The bits of positive floats are in their order, and a maximum of integers vectorises.
ASAP_INLINE Key best_of(const Scores& scores) {
  int32_t top = 0;
#pragma GCC unroll 1  // a loop that is unrolled early is not vectorised
  for (int i = 0; i < kFanOut; ++i) top = greater(top, int32_t(to_bits(scores.scores[i])));
  const uint32_t lanes = scores.where([&](Floats score) { return score == from_bits(top); });
  if (lanes && !(lanes & (lanes - 1))) {  // no tie
    return make_key(from_bits(top), scores.indices[first_lane(lanes)]);
  }
  uint32_t index = UINT32_MAX;
#pragma GCC unroll 1
  for (int i = 0; i < kFanOut; ++i) {
    index = lesser(index, scores.indices[i] | -uint32_t(int32_t(to_bits(scores.scores[i])) != top));
  }
  return make_key(from_bits(uint32_t(top)), index);
}

ASAP_INLINE int lane_of(const Scores& scores, Key key) {
  uint32_t lanes = scores.where([&](Floats score) { return score == key_score(key); });
  while (scores.indices[first_lane(lanes)] != key_index(key)) lanes &= lanes - 1;
  return first_lane(lanes);
}

// Writes all lanes, as a vector that is read just after one lane was written has to wait.
ASAP_INLINE void remove(Scores& scores, int lane) {
#pragma GCC unroll 1
  for (int i = 0; i < kFanOut; ++i) scores.scores[i] = i == lane ? Scores::kGone : scores.scores[i];
}

ASAP_INLINE void set_leader(Scores& leaders, int lane, Key key) {
  leaders.scores[lane] = key_score(key), leaders.indices[lane] = key_index(key);
}

// The boxes whose IoU with `box` may be at least `t`. Most are not, and this needs no division.
ASAP_INLINE uint32_t reaches(const Leaf& leaf, const Box& box, float t) {
  uint32_t lanes = 0;
  for (int at = 0; at < kFanOut; at += kWidth) {
    const auto overlap = [at](const float* low, const float* high, float from, float to) {
      return least(splat(to), load(high + at)) - most(splat(from), load(low + at));
    };
    const Floats width = overlap(leaf.x1, leaf.x2, box.x1, box.x2);
    const Floats shared = most(width, Floats{}) * overlap(leaf.y1, leaf.y2, box.y1, box.y2);
    const Floats joined = load(leaf.areas + at) + area(box) - shared;
    lanes |= bits((shared >= FLT_MIN) & (shared >= t * joined)) << at;
  }
  return lanes;
}

}  // namespace

void Pile::admit(Leaf& leaf, int count) {
  int32_t usual = 0;
#pragma GCC unroll 1
  for (int i = 0; i < kFanOut; ++i) usual += is_finite(leaf.box(i)) & (leaf.scores[i] > 0);
  size_ += usual;
  if (usual == count) return;
  for (int i = 0; i < count; ++i) {
    const bool finite = is_finite(leaf.box(i));
    if (finite && leaf.scores[i] > 0) continue;
    // Nothing decays such a score, and the box decays only those after it, which are no higher.
    if (finite) kept_.push_back(make_key(leaf.scores[i], leaf.indices[i]));
    leaf.scores[i] = Scores::kGone;
  }
}

void Pile::settle(float iou_threshold, int64_t limit, Key last) {
  rule_.iou_threshold = iou_threshold;
  reach_ = rule_.method == Method::kGaussian ? 0 : loosened(iou_threshold);
  room_ = limit, last_ = last;
  if (rule_.method == Method::kGaussian) return settle_by<Method::kGaussian>();
  rule_.method == Method::kLinear ? settle_by<Method::kLinear>() : settle_by<Method::kNaive>();
}

template <Method kMethod>
void Pile::settle_by() {
  // Each tree that does not last makes the next one wait longer.
  for (int64_t passes = kFirstPasses; room_ > 0 && size_ > 0; passes *= 4) {
    pass_over_all<kMethod>(passes);
    if (room_ >= kMinTreeRoom && size_ >= kMinTreeSize) search_tree<kMethod>();
  }
}

// Whether the best key that is left is wanted. If not, the work is over.
ASAP_INLINE bool Pile::keep(Key key) {
  if (key > last_) return room_ = 0, false;
  kept_.push_back(key);
  --size_, --room_;
  return true;
}

// Returns whether the box may have changed a score.
template <Method kMethod>
ASAP_INLINE bool Pile::decay_leaf(Leaf& leaf, const Box& given) {
  const Box box = given;
  const Rule rule{kMethod, rule_.iou_threshold, rule_.sigma, rule_.min_score, 0};
  const auto is_left = [](Floats score) { return score > 0; };
  const uint32_t before = leaf.where(is_left);
  const bool decays_all = kMethod == Method::kNaive && rule.iou_threshold <= 0;
  if (!decays_all && !(reaches(leaf, box, reach_) & before)) return false;
#pragma GCC unroll 1
  for (int i = 0; i < kFanOut; ++i) {
    const float score = decay(leaf.scores[i], iou(leaf.box(i), box), rule);
    leaf.scores[i] = score < rule.min_score ? Scores::kGone : score;
  }
  size_ -= __builtin_popcount(before & ~leaf.where(is_left));
  return true;
}

template <Method kMethod>
void Pile::pass_over_all(int64_t passes) {
  Key best = UINT64_MAX;
  size_t holder = 0;
  const auto rank_leaves = [&] {
    bests_.resize(leaves_.size());
    for (size_t i = 0; i < leaves_.size(); ++i) bests_[i] = best_of(leaves_[i]);
  };
  rank_leaves();
  for (size_t i = 0; i < leaves_.size(); ++i) {
    if (bests_[i] < best) best = bests_[i], holder = i;
  }
  for (; passes > 0 && room_ > 0 && size_ > 0 && keep(best); --passes) {
    Leaf& own = leaves_[holder];
    const int lane = lane_of(own, best);
    const Box box = own.box(lane);
    remove(own, lane);
    if (size_ == 0) break;
    bests_[holder] = best_of(own);
    if (int64_t(leaves_.size()) > size_ / kLeastPerLeaf + 2) refill(leaves_), rank_leaves();
    best = UINT64_MAX;
    Leaf* leaves = leaves_.data();
    Key* bests = bests_.data();
    for (size_t i = 0, count = leaves_.size(); i < count; ++i) {
      if (decay_leaf<kMethod>(leaves[i], box)) bests[i] = best_of(leaves[i]);
      holder = bests[i] < best ? i : holder, best = lesser(best, bests[i]);
    }
  }
  if (size_ == 0 && rule_.min_score <= 0) collect(leaves_);  // for those decayed to 0
}

template <Method kMethod>
void Pile::search_tree() {
  collect(leaves_);
  tree_.build(spare_.data(), spare_.size());
  leaders_.assign(tree_.nodes.size(), {});
  for (size_t number = 0; number < tree_.nodes.size(); ++number) {
    const Node& node = tree_.nodes[number];
    for (int lane = 0; lane < node.size; ++lane) {
      const int32_t child = node.children[lane];
      set_leader(leaders_[number], lane, best_of(child < 0 ? tree_.leaves[~child] : leaders_[child]));
    }
  }
  Key best = best_of(leaders_.back());
  // The debt is what searches have cost beyond passes of late, in leaves.
  for (int64_t debt = 0; debt < size_ && room_ > 0 && keep(best);) {
    int32_t number = tree_.root();
    while (number >= 0) number = tree_.nodes[number].children[lane_of(leaders_[number], best)];
    Leaf& leaf = tree_.leaves[~number];
    const int lane = lane_of(leaf, best);
    remove(leaf, lane);
    visits_ = 0;
    best = decay_under<kMethod>(tree_.root(), leaf.box(lane), key_index(best));
    debt = greater<int64_t>(debt + kLeavesPerVisit * visits_ - size_ / kFanOut, 0);
  }
  if (room_ > 0) refill(tree_.leaves);
}

// Decays a node's candidates by the one that was just kept, and returns their best key.
template <Method kMethod>
Key Pile::decay_under(int32_t number, const Box& box, uint32_t index) {
  const Node& node = tree_.nodes[number];
  Scores& leaders = leaders_[number];
  uint32_t own = 0;  // the child that it led
  for (int at = 0; at < kFanOut; at += kWidth) {
    Flags indices;
    memcpy(&indices, leaders.indices + at, sizeof indices);
    own |= bits(indices == int32_t(index)) << at;
  }
  uint32_t lanes = own | node.near(Bounds::of(box), reach_);
  lanes &= leaders.where([](Floats score) { return score > 0; });
  for (; lanes; lanes &= lanes - 1) {
    const int lane = first_lane(lanes), child = node.children[lane];
    ++visits_;
    if (child >= 0) {
      set_leader(leaders, lane, decay_under<kMethod>(child, box, index));
    } else if (decay_leaf<kMethod>(tree_.leaves[~child], box) | (own >> lane & 1)) {
      set_leader(leaders, lane, best_of(tree_.leaves[~child]));
    }
  }
  return best_of(leaders);
}

// Lists the candidates that are left. Those decayed to 0 are kept.
void Pile::collect(const std::vector<Leaf>& leaves) {
  spare_.clear();
  for (const Leaf& leaf : leaves) {
    uint32_t lanes = leaf.where([](Floats score) { return score >= 0; });
    for (; lanes; lanes &= lanes - 1) {
      const int lane = first_lane(lanes);
      if (leaf.scores[lane] > 0) {
        spare_.push_back({leaf.box(lane), leaf.scores[lane], leaf.indices[lane]});
      } else {
        kept_.push_back(make_key(0, leaf.indices[lane]));
      }
    }
  }
}

// Closes the gaps.
void Pile::refill(const std::vector<Leaf>& leaves) {
  collect(leaves);
  clear(spare_.size());
  for (const Candidate& candidate : spare_) {
    if (size_ % kFanOut == 0) leaves_.emplace_back();
    leaves_.back().set(int(size_++ % kFanOut), candidate);
  }
}

}  // namespace asap::cpu
