#include "cpu/tree.h"

namespace asap::cpu {
namespace {

// Half of a box's x1 + x2, y1 + y2, width and height. Halves cannot overflow.
using Place = float __attribute__((vector_size(16)));

ASAP_INLINE Place place_of(const Box& box) {
  return Place{box.x2, box.y2, box.x2, box.y2} * 0.5f +
         Place{box.x1, box.y1, box.x1, box.y1} * Place{0.5f, 0.5f, -0.5f, -0.5f};
}

constexpr size_t kSamples = 32;  // boxes that choose a cut

struct Cut {
  int axis;  // of a Place
  float at;
};

// Halves the range along which the boxes differ most, as IoU sees it: centres in units of a side,
// and sides in octaves. Unlike a median, the middle of a range parts outliers from the rest at once.
Cut choose_cut(const Candidate* candidates, size_t size) {
  Place low = place_of(candidates[0].box), high = low;
  for (size_t i = 0, step = 1 + size / kSamples; i < size / 2; i += step) {
    const Place a = place_of(candidates[i + 1].box), b = place_of(candidates[size - 1 - i].box);
    const Place lower = a < b ? a : b, higher = a > b ? a : b;
    low = low < lower ? low : lower, high = high > higher ? high : higher;
  }
  Cut cut{0, 0};
  float widest = -1;
  const auto offer = [&](float range, Cut other) {
    if (range > widest) widest = range, cut = other;
  };
  for (int axis = 0; axis < 2; ++axis) {
    const float shortest = greater(low[axis + 2], FLT_MIN);
    const float longest = greater(high[axis + 2], FLT_MIN);
    offer((high[axis] - low[axis]) / longest, {axis, low[axis] / 2 + high[axis] / 2});
    // A float's bits are about its logarithm.
    const uint32_t from = to_bits(shortest), range = to_bits(longest) - from;
    offer(float(range) * (1.f / (1 << 23)), {axis + 2, from_bits(from + range / 2)});
  }
  return cut;
}

// Moves the boxes up to a cut to the front, with no branch to mispredict, and counts them.
size_t partition(Candidate* candidates, size_t size, Cut cut) {
  const auto low = cut.axis % 2 ? &Box::y1 : &Box::x1, high = cut.axis % 2 ? &Box::y2 : &Box::x2;
  const float sign = cut.axis < 2 ? 0.5f : -0.5f;
  size_t front = 0;
  for (size_t i = 0; i < size; ++i) {
    const Box& box = candidates[i].box;
    const bool before = box.*high * 0.5f + box.*low * sign <= cut.at;
    std::swap(candidates[i], candidates[front]);
    front += before;
  }
  return front;
}

}  // namespace

void Tree::build(Candidate* candidates, size_t size) {
  ++builds;
  leaves.clear(), nodes.clear(), branches_.clear();
  leaves.reserve(size / 9);
  add_node(0, split(candidates, size));
}

// Appends at most kFanOut branches that hold the candidates, and counts them.
size_t Tree::split(Candidate* candidates, size_t size) {
  if (size <= kFanOut) return add_leaf(candidates, size), 1;
  size_t front = partition(candidates, size, choose_cut(candidates, size));
  if (front == 0 || front == size) front = size / 2;  // all alike
  const size_t first = branches_.size();
  size_t left = split(candidates, front), right = split(candidates + front, size - front);
  while (left + right > kFanOut) {
    if (left > right) {
      add_node(first, left), left = 1;
    } else {
      add_node(first + left, right), right = 1;
    }
  }
  return left + right;
}

void Tree::add_leaf(const Candidate* candidates, size_t size) {
  Branch branch{Bounds::of(candidates[0].box), ~int32_t(leaves.size())};
  Leaf& leaf = leaves.emplace_back();
  for (size_t i = 0; i < size; ++i) {
    leaf.set(int(i), candidates[i]);
    branch.bounds.include(Bounds::of(candidates[i].box));
  }
  branches_.push_back(branch);
}

// Replaces some branches by their new parent.
void Tree::add_node(size_t first, size_t size) {
  Branch parent{branches_[first].bounds, int32_t(nodes.size())};
  Node& node = nodes.emplace_back();
  for (size_t i = first; i < first + size; ++i) {
    node.add(branches_[i].bounds, branches_[i].number);
    parent.bounds.include(branches_[i].bounds);
  }
  branches_[first] = parent;
  branches_.erase(branches_.begin() + first + 1, branches_.begin() + first + size);
}

}  // namespace asap::cpu
