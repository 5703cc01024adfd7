// Hard NMS where the grid is slow. The candidates go into a tree, and each kept box sweeps away
// those that it suppresses. That costs more than a grid that fits, but about the same on any input.
#pragma once

#include <functional>

#include "cpu/tree.h"

namespace asap::cpu {

using Compete = std::function<bool(uint32_t, uint32_t)>;  // by rank

// A candidate's index is its rank, and its score is its IoU threshold, which is at least `least`.
// `groups` and `survives` are by rank.
void mark_survivors(std::vector<Candidate>& candidates, const std::vector<uint32_t>& groups,
                    int64_t max_groups, float least, const Compete& compete, uint8_t* survives);

// Removes the ranked keys that do not survive.
template <class Input>
void sweep(const Input& input, const Rule& rule, std::vector<Key>& keys) {
  const auto tag = [&](uint32_t rank) { return input.tag(key_index(keys[rank])); };
  std::vector<Candidate> candidates;
  std::vector<uint32_t> groups(keys.size());
  std::vector<uint8_t> survives(keys.size());
  candidates.reserve(keys.size());
  for (uint32_t rank = 0; rank < keys.size(); ++rank) {
    const Box box = with_offset(input.box(key_index(keys[rank])), rule.offset);
    if (!is_finite(box)) continue;
    groups[rank] = input.group(tag(rank));
    survives[rank] = !is_solid(box);
    if (is_solid(box)) candidates.push_back({box, threshold_for(rule, tag(rank)), rank});
  }
  const Compete compete = [&](uint32_t a, uint32_t b) { return input.compete(tag(a), tag(b)); };
  mark_survivors(candidates, groups, input.groups, rule.iou_threshold, compete, survives.data());
  size_t kept = 0;
  for (size_t rank = 0; rank < keys.size(); ++rank) keys[kept] = keys[rank], kept += survives[rank];
  keys.resize(kept);
}

}  // namespace asap::cpu
