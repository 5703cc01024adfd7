// The CPU kernels. Each runs on the calling thread and shares no state.
#pragma once

#include <vector>

#include "core/head.h"

namespace asap::cpu {

void rpn_proposals(const RpnProblem& problem, int image);
void detect(const HeadProblem& problem, int image);
void select(const SelectProblem& problem, int image, int level);
void nms(const NmsProblem& problem);
void multiclass_nms(const MulticlassProblem& problem);
void match_boxes(const MatchProblem& problem);
void asap_nms(const AsapProblem& problem);

struct TableProblem {
  const Box* templates;
  const int64_t* steps;
  int32_t size;
  float stride_x, stride_y;
  double gamma;
};

// An upper bound, in cells, on how far apart two neighbours lie along either axis.
double table_reach(const TableProblem& problem);
// Returns the matrix that Lattice reads, and counts each template's neighbours.
std::vector<int32_t> neighbor_table(const TableProblem& problem, double* counts);

// Writes one image's logits as (templates, height, width), with NaN for each anchor that loses
// its window. `windows` holds five numbers per template: see maxpool.cpp.
void maxpool(const Maps& logits, int image, const int64_t* windows, float* out);

}  // namespace asap::cpu
