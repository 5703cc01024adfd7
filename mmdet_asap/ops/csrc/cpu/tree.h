// A search tree over candidates, for overlaps that no one grid suits. It parts boxes by place and
// by shape, so it follows clusters, mixed sizes and thin boxes alike.
#pragma once

#include <algorithm>
#include <vector>

#include "core/key.h"
#include "cpu/simd.h"

namespace asap::cpu {

constexpr int kFanOut = 16;

struct Candidate {
  Box box;  // finite
  float score;
  uint32_t index;
};

struct alignas(64) Scores {
  static constexpr float kGone = -1;  // in an unused lane

  Scores() : indices{} { std::fill_n(scores, kFanOut, kGone); }

  // The lanes whose scores pass a test of vectors.
  template <class Test>
  ASAP_INLINE uint32_t where(Test test) const {
    uint32_t lanes = 0;
    for (int at = 0; at < kFanOut; at += kWidth) lanes |= bits(test(load(scores + at))) << at;
    return lanes;
  }

  float scores[kFanOut];
  uint32_t indices[kFanOut];
};

// Unused lanes hold empty boxes, which overlap nothing.
struct Leaf : BoxColumns<kFanOut>, Scores {
  Leaf() : BoxColumns{} {}

  ASAP_INLINE void set(int lane, const Candidate& candidate) {
    set_box(lane, candidate.box);
    scores[lane] = candidate.score, indices[lane] = candidate.index;
  }
};

// Of some boxes: the box around them, their least area and their greatest sides.
struct Bounds {
  Box around;
  float least_area, width, height;

  ASAP_INLINE static Bounds of(const Box& box) {
    return {box, area(box), box.x2 - box.x1, box.y2 - box.y1};
  }

  ASAP_INLINE void include(const Bounds& other) {
    around = {lesser(around.x1, other.around.x1), lesser(around.y1, other.around.y1),
              greater(around.x2, other.around.x2), greater(around.y2, other.around.y2)};
    least_area = lesser(least_area, other.least_area);
    width = greater(width, other.width), height = greater(height, other.height);
  }
};

// The Bounds of each child, a column per field.
struct Node : BoxColumns<kFanOut> {
  float widths[kFanOut], heights[kFanOut];
  int32_t children[kFanOut];  // a node's number, or ~ a leaf's
  int32_t size;

  ASAP_INLINE Bounds bounds(int i) const { return {box(i), areas[i], widths[i], heights[i]}; }

  ASAP_INLINE void add(const Bounds& bounds, int32_t child) {
    set_box(size, bounds.around);
    areas[size] = bounds.least_area, widths[size] = bounds.width, heights[size] = bounds.height;
    children[size++] = child;
  }

  // The children where an IoU with a box within `other` may be positive and at least `t`. Or the
  // same of the intersection over the smaller box.
  ASAP_INLINE uint32_t near(const Bounds& other, float t, bool over_smaller = false) const {
    const auto overlap = [](Floats low, Floats high, Floats side, float from, float to, float own) {
      const Floats common = least(splat(to), high) - most(splat(from), low);
      return least(common, least(side, splat(own)));
    };
    const Box& box = other.around;
    uint32_t lanes = 0;
    for (int at = 0; at < kFanOut; at += kWidth) {
      const Floats width =
          overlap(load(x1 + at), load(x2 + at), load(widths + at), box.x1, box.x2, other.width);
      const Floats height =
          overlap(load(y1 + at), load(y2 + at), load(heights + at), box.y1, box.y2, other.height);
      const Floats shared = most(width, Floats{}) * height;
      // A bound on what the two do not share. Each area is at least what they share.
      const Floats apart =
          most(load(areas + at) - shared, Floats{}) + most(other.least_area - shared, Floats{});
      const Floats whole =
          over_smaller ? least(load(areas + at), splat(other.least_area)) : shared + apart;
      lanes |= bits((shared >= FLT_MIN) & ~(shared < t * whole)) << at;
    }
    return lanes;
  }
};

// A threshold for bounds on an IoU. The margin covers the rounding of an fp32 IoU.
inline float loosened(float threshold) { return threshold > 1e-20f ? threshold * 0.9999f : 0; }

class Tree {
 public:
  // Reorders the candidates, of which there is at least one. Leaves that are near in number are
  // near in space.
  void build(Candidate* candidates, size_t size);

  // On this thread. The fuzzer reads it, to know which path it has tested.
  static inline thread_local int64_t builds = 0;

  int32_t root() const { return int32_t(nodes.size()) - 1; }

  std::vector<Leaf> leaves;
  std::vector<Node> nodes;  // each after its children

 private:
  // A child that has no parent yet.
  struct Branch {
    Bounds bounds;
    int32_t number;
  };

  size_t split(Candidate* candidates, size_t size);
  void add_leaf(const Candidate* candidates, size_t size);
  void add_node(size_t first, size_t size);

  std::vector<Branch> branches_;
};

}  // namespace asap::cpu
