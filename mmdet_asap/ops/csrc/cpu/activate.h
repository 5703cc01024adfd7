// Raw scores that depend on all of a prior's channels: a softmax, or its best class.
#pragma once

#include "core/head.h"
#include "cpu/buffer.h"

namespace asap::cpu {

// Candidates, each as its index and a score.
struct ScoreList {
  Buffer<uint32_t> indices;
  Buffer<float> scores;
  size_t size = 0;

  void make_room(size_t more) {
    indices.reserve(size + more, size), scores.reserve(size + more, size);
  }
};

// Appends a level's raw scores of at least the floor, by rising index.
void activate(const HeadProblem& problem, const HeadLevel& level, int image, ScoreList& list);

}  // namespace asap::cpu
