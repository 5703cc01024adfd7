// A box is kept if no better rival is still open. So boxes need not be settled in the order of rank:
// from any box, a climb to ever better rivals ends at one that is kept. Starting from each leaf in
// turn keeps the work in the cache.
#include "cpu/sweep.h"

#include "cpu/groups.h"

namespace asap::cpu {
namespace {

constexpr int kMinAtHome = 4;  // open boxes of a leaf that repay a list of the leaves near it

// A candidate's place in the tree.
struct Seat {
  int32_t leaf, lane;
};

class Sweep {
 public:
  Sweep(float least, const Compete& compete) : loose_(loosened(least)), compete_(compete) {}

  void run(Candidate* candidates, size_t size, uint8_t* survives) {
    tree_.build(candidates, size);
    queue_.reserve(tree_.nodes.size()), found_.reserve(tree_.leaves.size());
    open_.clear(), home_ = -1;
    for (const Leaf& leaf : tree_.leaves) {
      open_.push_back(uint16_t(leaf.where([](Floats score) { return score >= 0; })));
    }
    for (const Node& node : tree_.nodes) {
      for (int i = 0; i < node.size; ++i) {
        const int32_t leaf = ~node.children[i];
        if (leaf < 0) continue;
        if (__builtin_popcount(open_[leaf]) >= kMinAtHome) move_home(leaf, node.bounds(i));
        while (open_[leaf]) settle({leaf, first_lane(open_[leaf])}, survives);
      }
    }
  }

 private:
  uint32_t rank(Seat seat) const { return tree_.leaves[seat.leaf].indices[seat.lane]; }
  bool is_open(Seat seat) const { return open_[seat.leaf] >> seat.lane & 1; }
  void close(Seat seat) { open_[seat.leaf] &= uint16_t(~(1u << seat.lane)); }

  void settle(Seat seat, uint8_t* survives) {
    for (;;) {
      const Seat best = find_rivals(seat);
      if (rank(best) < rank(seat)) {
        path_.push_back(std::exchange(seat, best));
        continue;
      }
      survives[rank(seat)] = 1;
      close(seat);
      for (const Seat& rival : rivals_) close(rival);
      for (; !is_open(seat); path_.pop_back()) {
        if (path_.empty()) return;
        seat = path_.back();
      }
    }
  }

  // Calls visit(node, lane) on the leaves near some boxes.
  template <class Visit>
  ASAP_INLINE void search(const Bounds bounds, Visit visit) {
    int32_t* queue = queue_.data();
    int size = 1;
    queue[0] = tree_.root();
    for (int i = 0; i < size; ++i) {
      const Node& node = tree_.nodes[queue[i]];
      for (uint32_t lanes = node.near(bounds, loose_); lanes; lanes &= lanes - 1) {
        const int lane = first_lane(lanes), child = node.children[lane];
        if (child < 0) {
          visit(node, lane);
        } else {
          queue[size++] = child;
        }
      }
    }
  }

  // Most searches start from one leaf, so they share one list of the leaves near it.
  void move_home(int32_t leaf, const Bounds& bounds) {
    home_ = leaf;
    around_home_.clear();
    search(bounds, [&](const Node& node, int lane) {
      if (!open_[~node.children[lane]]) return;
      if (around_home_.empty() || around_home_.back().size == kFanOut) around_home_.emplace_back();
      around_home_.back().add(node.bounds(lane), node.children[lane]);
    });
  }

  // Lists a box's open rivals, and returns the best of them and itself.
  ASAP_INLINE Seat find_rivals(Seat seat) {
    const Leaf& own = tree_.leaves[seat.leaf];
    const Bounds bounds = Bounds::of(own.box(seat.lane));
    int32_t* found = found_.data();
    int size = 0;
    const auto note = [&](const Node& node, int lane) {
      found[size] = ~node.children[lane], size += open_[found[size]] != 0;
    };
    if (seat.leaf == home_) {
      for (const Node& node : around_home_) {
        for (uint32_t lanes = node.near(bounds, loose_); lanes; lanes &= lanes - 1) {
          note(node, first_lane(lanes));
        }
      }
    } else {
      search(bounds, note);
    }
    rivals_.clear();
    const float threshold = own.scores[seat.lane];
    Seat best = seat;
    for (int i = 0; i < size; ++i) {
      const int32_t leaf = found[i];
      uint32_t lanes = overlaps(tree_.leaves[leaf], own, seat.lane, threshold) & open_[leaf];
      for (lanes &= ~(uint32_t(leaf == seat.leaf) << seat.lane); lanes; lanes &= lanes - 1) {
        const Seat rival{leaf, first_lane(lanes)};
        if (!compete_(rank(seat), rank(rival))) continue;
        rivals_.push_back(rival);
        if (rank(rival) < rank(best)) best = rival;
      }
    }
    return best;
  }

  const float loose_;
  const Compete& compete_;
  Tree tree_;
  std::vector<uint16_t> open_;  // by leaf: the lanes that are neither kept nor suppressed yet
  Buffer<int32_t> queue_, found_;
  std::vector<Seat> rivals_, path_;
  int32_t home_ = -1;
  std::vector<Node> around_home_;
};

}  // namespace

void mark_survivors(std::vector<Candidate>& candidates, const std::vector<uint32_t>& groups,
                    int64_t max_groups, float least, const Compete& compete, uint8_t* survives) {
  Sweep sweep(least, compete);
  for_each_group(
      candidates.data(), candidates.size(), max_groups,
      [&](const Candidate& candidate) { return groups[candidate.index]; },
      [&](Candidate* group, size_t size) { sweep.run(group, size, survives); });
}

}  // namespace asap::cpu
