// Matching and merging the boxes of an image's tiles, with the results of SAHI's greedy merge.
//
// A small box may match a large one wherever it lies in it, so no grid suits. Each label's boxes go
// into a tree, and each kept box, best first, claims the open ones that match it.
#include <iterator>
#include <tuple>

#include "cpu/groups.h"
#include "cpu/kernels.h"
#include "cpu/ranking.h"
#include "cpu/rows.h"
#include "cpu/tree.h"

namespace asap::cpu {
namespace {

struct Measure {
  float threshold;
  bool over_smaller;

  // For two boxes with areas in fp32's normal range.
  ASAP_INLINE bool matches(const Box& a, const Box& b) const {
    const float width = greater(lesser(a.x2, b.x2) - greater(a.x1, b.x1), 0.f);
    const float shared = width * (lesser(a.y2, b.y2) - greater(a.y1, b.y1));
    const float whole = over_smaller ? lesser(area(a), area(b)) : area(a) + area(b) - shared;
    return (shared >= FLT_MIN) & (shared / whole >= threshold);
  }
};

// A candidate's index is its rank.
class Claims {
 public:
  // Each rank starts as its own keeper.
  explicit Claims(uint32_t* keepers) : keepers_(keepers) {}

  // For the ranked candidates of one label.
  void settle(const Candidate* candidates, size_t size, Measure measure) {
    measure_ = measure;
    spare_.assign(candidates, candidates + size);
    tree_.build(spare_.data(), size);
    open_leaves_.clear(), open_nodes_.clear();
    for (const Leaf& leaf : tree_.leaves) {
      open_leaves_.push_back(uint16_t(leaf.where([](Floats score) { return score >= 0; })));
    }
    for (const Node& node : tree_.nodes) open_nodes_.push_back(uint16_t((1u << node.size) - 1));
    for (const Candidate* own = candidates; own < candidates + size; ++own) {
      if (keepers_[own->index] == own->index) claim(tree_.root(), *own);
    }
  }

 private:
  // Returns whether a box under the node is still open. The keeper claims itself too.
  bool claim(int32_t number, const Candidate& keeper) {
    const Node& node = tree_.nodes[number];
    uint32_t open = open_nodes_[number];
    uint32_t lanes =
        open & node.near(Bounds::of(keeper.box), loosened(measure_.threshold), measure_.over_smaller);
    for (; lanes; lanes &= lanes - 1) {
      const int lane = first_lane(lanes), child = node.children[lane];
      open ^= uint32_t(!(child < 0 ? claim_in_leaf(~child, keeper) : claim(child, keeper))) << lane;
    }
    return (open_nodes_[number] = uint16_t(open)) != 0;
  }

  ASAP_INLINE bool claim_in_leaf(int32_t number, const Candidate& keeper) {
    const Leaf& leaf = tree_.leaves[number];
    const Box box = keeper.box;
    const Measure measure = measure_;
    Flags flags[kFanOut / kWidth];
    int32_t found[kFanOut];
#pragma GCC unroll 1  // a loop that is unrolled early is not vectorised
    for (int i = 0; i < kFanOut; ++i) found[i] = -int32_t(measure.matches(leaf.box(i), box));
    memcpy(flags, found, sizeof flags);
    uint32_t lanes = 0;
    for (int at = 0; at < kFanOut; at += kWidth) lanes |= bits(flags[at / kWidth]) << at;
    lanes &= open_leaves_[number];
    open_leaves_[number] ^= uint16_t(lanes);
    for (; lanes; lanes &= lanes - 1) keepers_[leaf.indices[first_lane(lanes)]] = keeper.index;
    return open_leaves_[number] != 0;
  }

  uint32_t* const keepers_;
  Measure measure_{};
  Tree tree_;
  std::vector<Candidate> spare_;
  std::vector<uint16_t> open_leaves_, open_nodes_;  // the lanes that hold an unclaimed box
};

// The finite boxes, best first. Ties go by the corners, so that the order of the tiles has no say.
std::vector<Key> ranked(const NmsProblem& problem) {
  const Source source{Maps{problem.scores, DType::kFloat, 1, 1, problem.size, 0, 1, problem.size, 1}};
  Ranking ranking(&source, 1, problem.floor);
  const Slice all = ranking.next(kMaxCandidates);
  const auto box = [&](Key key) { return problem.boxes[key_index(key)]; };
  std::vector<Key> keys;
  keys.reserve(all.size);
  std::copy_if(all.keys, all.keys + all.size, std::back_inserter(keys),
               [&](Key key) { return is_finite(box(key)); });
  const auto place = [&](Key key) {
    const Box own = box(key);
    return std::make_tuple(own.x1, own.y1, own.x2, own.y2, key);
  };
  for (auto first = keys.begin(), end = first; first < keys.end(); first = end) {
    end = std::find_if(first, keys.end(), [&](Key key) { return key >> 32 != *first >> 32; });
    if (end - first > 1) std::sort(first, end, [&](Key a, Key b) { return place(a) < place(b); });
  }
  return keys;
}

}  // namespace

void match_boxes(const MatchProblem& problem) {
  const NmsProblem& input = problem.nms;
  const Rule& rule = input.rule;
  const std::vector<Key> keys = ranked(input);
  const auto label_of = [&](uint32_t rank) {
    return input.labels ? input.labels[key_index(keys[rank])] : 0;
  };
  const auto measure_of = [&](uint32_t rank) {
    return Measure{threshold_for(rule, label_of(rank)), problem.over_smaller};
  };

  const Buffer<uint32_t> keepers(keys.size());
  std::vector<Candidate> candidates;
  candidates.reserve(keys.size());
  for (uint32_t rank = 0; rank < keys.size(); ++rank) {
    const Box box = with_offset(input.boxes[key_index(keys[rank])], rule.offset);
    keepers[rank] = rank;
    // Any other overlaps nothing. Twice the area must be finite for a box to match itself.
    if (is_solid(box) && area(box) >= FLT_MIN && is_finite(2 * area(box))) {
      candidates.push_back({box, 0, rank});
    }
  }
  Claims claims(keepers.data());
  for_each_group(
      candidates.data(), candidates.size(), input.labels ? greater(input.size, 2) : 1,
      [&](const Candidate& candidate) { return label_of(candidate.index); },
      [&](Candidate* group, size_t size) { claims.settle(group, size, measure_of(group->index)); });

  std::fill_n(problem.rows, input.size, -1);
  int32_t kept = 0;
  for (uint32_t rank = 0; rank < keys.size(); ++rank) {
    const uint32_t index = key_index(keys[rank]);
    const Box box = input.boxes[index];
    if (keepers[rank] == rank) {
      if (kept == input.out.limit) continue;
      write_row(input.out, kept, box, keys[rank]);
      problem.rows[index] = kept++;
      continue;
    }
    const int64_t row = problem.merges ? problem.rows[key_index(keys[keepers[rank]])] : -1;
    if (row < 0) continue;
    Box grown;
    memcpy(&grown, input.out.dets + 5 * row, sizeof grown);
    // A box that the keeper has outgrown is dropped.
    const float offset = rule.offset;
    if (!measure_of(rank).matches(with_offset(grown, offset), with_offset(box, offset))) continue;
    grown = {lesser(grown.x1, box.x1), lesser(grown.y1, box.y1), greater(grown.x2, box.x2),
             greater(grown.y2, box.y2)};
    memcpy(input.out.dets + 5 * row, &grown, sizeof grown);
    problem.rows[index] = row;
  }
  write_count(input.out, kept);
}

}  // namespace asap::cpu
