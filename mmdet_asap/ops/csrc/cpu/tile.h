// Hard NMS, a tile of ranked candidates at a time.
//
// Most candidates fall to a box of an earlier tile. A sieve finds those in rounds, a chunk for each
// candidate, with no branch to mispredict. Only the rest are settled one by one.
#pragma once

#include "cpu/kept_set.h"

namespace asap::cpu {

constexpr int kTileSize = 128;

// The caller fills in the boxes, `groups` and `valid`, and may raise `thresholds`.
class Tile : public BoxColumns<kTileSize> {
 public:
  explicit Tile(float threshold) : suppresses_(threshold < 1) {
    std::fill_n(thresholds, kTileSize, threshold);
  }

  float thresholds[kTileSize];
  uint32_t groups[kTileSize];
  int32_t valid[kTileSize];
  int64_t reached = 0, tests = 0;  // over all tiles

  // compete(i, id) says whether a kept box may suppress candidate i. keep(i) comes before `kept`
  // is raised, which is then the candidate's id.
  template <class Compete, class Keep>
  ASAP_INLINE void settle(int size, KeptSet& set, int32_t& kept, int32_t limit, Compete compete,
                          Keep keep) {
    const bool suppresses = suppresses_;
    std::fill_n(hits_, size, 0);
    if (suppresses) sieve(size, set);
    const int suspects = enqueue(size, [&](int i) { return hits_[i] != 0; });
    for (int j = 0; j < suspects; ++j) {
      const int i = queue_[j];
      valid[i] = !compete(i, set.chunk(at_[i]).ids[first_lane(hits_[i])]);
    }

    const int survivors = enqueue(size, [&](int i) { return valid[i] != 0; });
    for (int j = 0; j < survivors; ++j) {
      const int i = queue_[j];
      if (suppresses && is_solid(box(i))) {
        if (is_suppressed(i, thresholds[i], set, compete)) continue;
        set.add(groups[i], box(i), kept);
      }
      keep(i);
      if (++kept == limit) {
        size = i + 1;
        break;
      }
    }
    reached += size;
  }

 private:
  // Queues the candidates that pass a test, and counts them.
  template <class Test>
  ASAP_INLINE int enqueue(int size, Test test) {
    int count = 0;
    for (int i = 0; i < size; ++i) queue_[count] = i, count += test(i);
    return count;
  }

  // Leaves each candidate at the first chunk of its list that overlaps it, or else at the last.
  void sieve(int size, const KeptSet& set) {
    const Grid grid = set.grid;
    for (int i = 0; i < size; ++i) lists_[i] = grid.centre(box(i));
    for (int i = 0; i < size; ++i) lists_[i] = set.list_of(groups[i], lists_[i]);
    for (int i = 0; i < size; ++i) next_[i] = at_[i] = set.list(lists_[i]).first;
    int count = enqueue(size, [&](int i) { return (valid[i] != 0) & (at_[i] != KeptSet::kNone); });
    int64_t made = 0;
    while (count > 0) {
      for (int j = 0; j < count; ++j) {
        const int i = queue_[j];
        const Chunk& chunk = set.chunk(at_[i] = next_[i]);
        hits_[i] = overlaps(chunk, *this, i, thresholds[i]);
        next_[i] = chunk.next;
        made += chunk.size;
      }
      int left = 0;
      for (int j = 0; j < count; ++j) {
        const int i = queue_[j];
        queue_[left] = i, left += (hits_[i] == 0) & (next_[i] != KeptSet::kNone);
      }
      count = left;
    }
    tests += made;
  }

  template <class Compete>
  ASAP_INLINE bool is_suppressed(int i, float threshold, const KeptSet& set, Compete compete) {
    const auto from = [&](int32_t at) {
      do {
        const Chunk& chunk = set.chunk(at);
        tests += chunk.size;
        for (uint32_t lanes = overlaps(chunk, *this, i, threshold); lanes; lanes &= lanes - 1) {
          if (compete(i, chunk.ids[first_lane(lanes)])) return true;
        }
        at = chunk.next;
      } while (at != KeptSet::kNone);
      return false;
    };
    // A list's chunks have rising numbers, so this goes on where the sieve stopped.
    return from(greater(at_[i], set.list(lists_[i]).first)) ||
           set.any_other_list(groups[i], box(i), [&](auto list) { return from(list.first); });
  }

  const bool suppresses_;
  uint32_t lists_[kTileSize], hits_[kTileSize];
  int32_t at_[kTileSize], next_[kTileSize], queue_[kTileSize];
};

}  // namespace asap::cpu
