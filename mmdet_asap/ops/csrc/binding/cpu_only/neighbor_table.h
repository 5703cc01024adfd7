// See ops/table.py.
#pragma once

#include "binding/op.h"

namespace asap {
namespace {

std::tuple<Tensor, Tensor> neighbor_table(const Tensor& templates, IntArrayRef steps,
                                          double stride_x, double stride_y, double gamma) {
  constexpr double kMaxReach = 16383, kMaxRuns = 1 << 24;
  check_fraction("gamma", gamma);
  Arguments arguments(templates);
  const cpu::TableProblem problem{arguments.boxes(templates),
                                  steps.data(),
                                  checked_size(templates.size(0)),
                                  float(stride_x),
                                  float(stride_y),
                                  gamma};
  const int64_t size = problem.size;
  TORCH_CHECK_VALUE(size > 0 && int64_t(steps.size()) == size, "Pass at least one base anchor.");
  for (float stride : {problem.stride_x, problem.stride_y}) {
    TORCH_CHECK_VALUE(stride > 0 && is_finite(stride), "stride is ", stride, ": set it above 0.");
  }
  for (int i = 0; i < size; ++i) {
    const Box& box = problem.templates[i];
    TORCH_CHECK_VALUE(is_finite(box) && (gamma == 0 || (box.x2 > box.x1 && box.y2 > box.y1)),
                      "Base anchor ", i, " is empty or not finite: pass (x1, y1, x2, y2) corners.");
  }
  const double reach = cpu::table_reach(problem);
  TORCH_CHECK_VALUE(gamma == 0 || (reach <= kMaxReach && (2 * reach + 1) * size * size <= kMaxRuns),
                    size, " base anchors that span ", reach,
                    " strides are too many or too large for a neighbour table: use gamma=0.");
  const Tensor counts = arguments.empty({size}, at::kDouble);
  const std::vector<int32_t> packed = cpu::neighbor_table(problem, counts.data_ptr<double>());
  const Tensor table = arguments.empty({size, int64_t(packed.size()) / size}, at::kInt);
  std::copy(packed.begin(), packed.end(), table.data_ptr<int32_t>());
  return {table, counts};
}

ASAP_OP(neighbor_table, neighbor_table,
        "(Tensor templates, int[] steps, float stride_x, float stride_y, float gamma) "
        "-> (Tensor, Tensor)")

}  // namespace
}  // namespace asap
