// The best candidates of each segment, in order. A segment is one level of one image.
#pragma once

#include "cuda/threads.cuh"

namespace asap::cuda {

// One level's scores. NaN is no candidate.
struct Source {
  Maps maps;
  int32_t quota;             // only this many of its best are candidates
  uint32_t first_index = 0;  // added to the index in its keys
  Lattice lattice = {};      // for strided placement, unless its words are null
};

struct Scores {
  Source sources[kMaxLevels];
  int32_t num_levels, batch;
  float floor;  // lower scores are no candidates
  // With factors, a score of at least factor_floor counts as score * factors[x], others as NaN.
  const float* factors;
  float factor_floor;
  // A score below class_floors[index % classes] is no candidate.
  const float* class_floors = nullptr;
  uint32_t classes = 1;
};

// Shares out a range among the levels.
struct Shares {
  uint32_t starts[kMaxLevels + 1];  // levels that do not exist start at the end

  ASAP_INLINE uint32_t total() const { return starts[kMaxLevels]; }
  ASAP_INLINE uint32_t size(int level) const { return starts[level + 1] - starts[level]; }

  ASAP_INLINE int level_of(uint32_t place) const {
    int level = 0;
    for (int i = 1; i < kMaxLevels; ++i) level += place >= starts[i];
    return level;
  }

  void append(int level, uint32_t size) {
    for (int i = level + 1; i <= kMaxLevels; ++i) starts[i] = starts[level] + size;
  }
};

struct Ranked {
  Key* keys;         // (batch, places.total())
  uint32_t* counts;  // (batch, levels)
  Shares places;

  ASAP_INLINE int64_t start(int64_t image, int level) const {
    return image * places.total() + places.starts[level];
  }
};

// One launch.
Ranked rank(const Scores& scores, Queue& queue);

// For one image with one level.
inline Scores all_of(const Maps& maps, float floor) {
  return {{Source{maps, int32_t(maps.size())}}, 1, 1, floor, nullptr, 0};
}

inline Scores all_of(const float* scores, int32_t size, float floor) {
  return all_of(Maps{scores, DType::kFloat, 1, 1, size, 0, 1, size, 1}, floor);
}

// A stretch of ascending keys.
struct Run {
  uint32_t start, size;
};

// How many keys of run_of(0) to run_of(kRuns - 1) are below `key`. No run has 2 * step keys.
// The bisections advance together, so that their loads overlap.
template <int kRuns, class RunOf>
ASAP_DEVICE uint32_t count_below(Key key, const Key* keys, uint32_t step, RunOf run_of) {
  uint32_t at[kRuns], end[kRuns], count = 0;
#pragma unroll
  for (int i = 0; i < kRuns; ++i) {
    const Run run = run_of(i);
    at[i] = run.start, end[i] = run.start + run.size;
  }
  for (; step > 0; step /= 2) {
    Key probes[kRuns];
#pragma unroll
    for (int i = 0; i < kRuns; ++i) {
      probes[i] = step <= end[i] - at[i] ? keys[at[i] + step - 1] : kNoKey;
    }
#pragma unroll
    for (int i = 0; i < kRuns; ++i) {
      if (probes[i] < key) at[i] += step, count += step;
    }
  }
  return count;
}

// How many of an image's candidates on the other levels are better.
ASAP_DEVICE uint32_t better_elsewhere(const Ranked& ranked, int levels, int64_t image,
                                      int own_level, Key key) {
  constexpr int kLevelsPerSearch = 8;
  if (levels == 1) return 0;
  const uint32_t* counts = ranked.counts + image * levels;
  uint32_t longest = 1, better = 0;
  for (int level = 0; level < levels; ++level) longest |= counts[level];
  const uint32_t step = 0x80000000u >> __clz(int(longest));
  const Key* keys = ranked.keys + ranked.start(image, 0);
  for (int first = 0; first < levels; first += kLevelsPerSearch) {
    better += count_below<kLevelsPerSearch>(key, keys, step, [&](int i) {
      const int level = first + i;
      return Run{ranked.places.starts[level],
                 level < levels && level != own_level ? counts[level] : 0};
    });
  }
  return better;
}

}  // namespace asap::cuda
