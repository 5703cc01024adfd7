// Multi-scale deformable attention: each query's weighted sum of bilinear samples of the values.
#pragma once

#include <cstdint>

namespace asap::cpu {

struct AttentionProblem {
  const void* values;     // (batch, cells, heads, channels), in fp32 or bf16
  const int64_t* shapes;  // (levels, 2) heights and widths, whose products add up to `cells`
  const float* points;    // (batch, queries, heads, levels, per_level, 2) x and y, from 0 to 1
  const float* weights;   // (batch, queries, heads, levels, per_level)
  float* out;             // (batch, queries, heads, channels)
  int64_t cells, queries, heads, channels, levels, per_level;
  bool bfloat16;
  // (batch, queries, levels, 2 or 4) points or boxes. If given, `points` holds offsets from them,
  // and `weights` holds logits.
  const float* references = nullptr;
  int64_t reference_size = 0;
};

// Computes the batch's queries from `first` up to `end`.
void deformable_attention(const AttentionProblem& problem, int64_t first, int64_t end);

}  // namespace asap::cpu
