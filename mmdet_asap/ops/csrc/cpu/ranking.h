// Candidates in descending order of score, a slice at a time, so that NMS sorts only what it reads.
#pragma once

#include <vector>

#include "core/key.h"
#include "core/problems.h"
#include "cpu/buffer.h"

namespace asap::cpu {

// The scores of one image and level. NaN is no candidate.
struct Source {
  Maps maps;
  int image = 0;
  uint32_t first_index = 0;
  int64_t quota = kMaxCandidates;    // only this many of its best are candidates
  const Lattice* lattice = nullptr;  // for strided placement
  // With factors, a score of at least factor_floor counts as score * factors[x], others as NaN.
  const float* factors = nullptr;
  float factor_floor = 0;
  // A score below class_floors[index % classes] is no candidate.
  const float* class_floors = nullptr;
  uint32_t classes = 1;

  ASAP_INLINE bool passes(float score, uint32_t index) const {
    return !class_floors || score >= class_floors[index % classes];
  }
};

struct Slice {
  const Key* keys;
  size_t size;

  // Removes the first keys, and returns them.
  const Key* take(size_t count) {
    keys += count, size -= count;
    return keys - count;
  }
};

class Ranking {
 public:
  // Merges the sources, whose indices ascend. Scores below `floor` are no candidates.
  Ranking(const Source* sources, int num_sources, float floor);

  // The next candidates, about `wanted` of them, valid until the next call. None at the end.
  Slice next(int64_t wanted);

  // Moves up to `count` keys to the end of `keys`: from `slice`, and then from the next ones.
  void append(Slice& slice, int64_t count, std::vector<Key>& keys);

  // All that are left, in no order. For one source with no quota.
  Slice rest();

  bool finished() const { return finished_; }

 private:
  float choose_floor(int64_t wanted);
  void take_samples(int64_t wanted);
  size_t harvest(int source, float floor, size_t start);
  size_t apply_quotas(size_t size);

  int source_of(Key key) const {
    int source = 0;
    for (int i = 1; i < num_sources_; ++i) source += key_index(key) >= sources_[i].first_index;
    return source;
  }

  const Source* sources_;
  int num_sources_;
  int64_t left_[kMaxLevels];  // of each quota
  int64_t scores_ = 0;        // in all sources
  int64_t handed_out_ = 0;
  float floor_;
  Key done_ = 0;  // every key up to this one has been dealt with
  bool finished_ = false;
  Buffer<Key> keys_, spare_, samples_;
  size_t num_samples_ = 0, next_sample_ = 0;
  int64_t spacing_ = 0;  // scores per sample
};

// How many more candidates NMS is likely to read before it has kept `limit`.
inline int64_t likely_need(int64_t limit, int64_t kept, int64_t reached) {
  if (kept == 0) return 4 * limit + reached;
  return int64_t(lesser(1.5 * double(limit - kept) * double(reached) / double(kept), 1e12));
}

}  // namespace asap::cpu
