// See ops/selection.py.
#pragma once

#include "binding/op.h"

namespace asap {
namespace {

ASAP_KERNELS(run_select, SelectProblem, cuda::select, [](const SelectProblem& problem) {
  for_each_job(problem.batch, [&](int image) {
    for (int level = 0; level < problem.num_levels; ++level) cpu::select(problem, image, level);
  });
})

Triple select(TensorList maps, int64_t k, double threshold) {
  SelectProblem problem;
  const int64_t levels = problem.num_levels = checked_levels(maps.size());
  const int64_t batch = problem.batch = maps[0].dim() ? checked_size(maps[0].size(0)) : 0;
  Arguments arguments(maps[0]);
  int64_t largest = 0;
  for (int i = 0; i < levels; ++i) {
    problem.levels[i] = arguments.maps(maps[i], batch);
    largest = std::max(largest, problem.levels[i].size());
  }
  const int64_t limit = problem.limit = limited(largest, k);
  problem.floor = floor_above(threshold);
  const Tensor values = arguments.empty({batch, levels, limit}, at::kFloat);
  const Tensor indices = arguments.empty({batch, levels, limit}, at::kLong);
  const Tensor counts = arguments.empty({batch, levels}, at::kLong);
  problem.values = values.data_ptr<float>();
  problem.indices = indices.data_ptr<int64_t>();
  problem.counts = counts.data_ptr<int64_t>();
  run_select(counts, problem);
  return {values, indices, counts};
}

ASAP_OP(select, select, "(Tensor[] maps, int k, float threshold) -> (Tensor, Tensor, Tensor)")

}  // namespace
}  // namespace asap
