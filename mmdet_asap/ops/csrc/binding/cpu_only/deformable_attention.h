// See ops/attention.py.
#pragma once

#include "binding/op.h"
#include "cpu/deformable_attention.h"

namespace asap {
namespace {

Tensor deformable_attention(const Tensor& value, const Tensor& shapes, const Tensor& locations,
                            const Tensor& weights, const c10::optional<Tensor>& references) {
  constexpr int64_t kMaxSide = 1 << 15, kMaxCells = 1 << 29, kMaxChannels = 1 << 20;
  constexpr int64_t kQueriesPerJob = 256;
  TORCH_CHECK_VALUE(value.dim() == 4, "value has shape ", value.sizes(),
                    ": pass (batch, cells, heads, channels).");
  TORCH_CHECK_VALUE(shapes.dim() == 2 && shapes.size(1) == 2, "shapes has shape ", shapes.sizes(),
                    ": pass a height and a width for each level.");
  TORCH_CHECK_VALUE(locations.dim() == 6 && locations.size(0) == value.size(0) &&
                        locations.size(2) == value.size(2) && locations.size(3) == shapes.size(0) &&
                        locations.size(5) == 2,
                    "locations has shape ", locations.sizes(), ": pass (", value.size(0),
                    ", queries, ", value.size(2), ", ", shapes.size(0), ", points, 2).");
  TORCH_CHECK_VALUE(weights.sizes() == locations.sizes().slice(0, 5), "weights has shape ",
                    weights.sizes(), ": pass ", locations.sizes().slice(0, 5), ".");
  TORCH_CHECK_VALUE(value.size(2) * value.size(3) <= kMaxChannels, "value has shape ", value.sizes(),
                    ": all heads together may have ", kMaxChannels, " channels.");
  Arguments arguments(value);
  cpu::AttentionProblem problem;
  if (references) {
    const IntArrayRef own = references->sizes();
    TORCH_CHECK_VALUE(own.size() == 4 && own.slice(0, 2) == locations.sizes().slice(0, 2) &&
                          own[2] == shapes.size(0) && (own[3] == 2 || own[3] == 4),
                      "references has shape ", own, ": pass (", value.size(0), ", ",
                      locations.size(1), ", ", shapes.size(0), ", 2 or 4).");
    problem.references = arguments.dense<float>(*references, at::kFloat);
    problem.reference_size = own[3];
  }
  problem.shapes = arguments.dense<int64_t>(shapes, at::kLong);
  int64_t cells = 0;
  for (int64_t level = 0; level < shapes.size(0); ++level) {
    const int64_t height = problem.shapes[2 * level], width = problem.shapes[2 * level + 1];
    TORCH_CHECK_VALUE(std::min(height, width) >= 0 && std::max(height, width) <= kMaxSide, "Level ",
                      level, " is ", height, " x ", width, ": each side is 0 to ", kMaxSide, ".");
    cells += height * width;
  }
  TORCH_CHECK_VALUE(cells == value.size(1) && cells < kMaxCells, "shapes has ", cells,
                    " cells, and value ", value.size(1), ": they must agree, and be under ",
                    kMaxCells, ".");
  problem.bfloat16 = value.scalar_type() == at::kBFloat16;
  problem.values = arguments.dense<char>(value, problem.bfloat16 ? at::kBFloat16 : at::kFloat);
  problem.points = arguments.dense<float>(locations, at::kFloat);
  problem.weights = arguments.dense<float>(weights, at::kFloat);
  problem.cells = cells, problem.queries = locations.size(1);
  problem.heads = value.size(2), problem.channels = value.size(3);
  problem.levels = locations.size(3), problem.per_level = locations.size(4);
  const int64_t shape[] = {value.size(0), problem.queries, problem.heads * problem.channels};
  const Tensor out = Tensor(at::detail::empty_cpu(shape, at::kFloat));
  problem.out = out.data_ptr<float>();
  const int64_t queries = out.numel() ? value.size(0) * problem.queries : 0;
  for_each_job((queries + kQueriesPerJob - 1) / kQueriesPerJob, [&](int64_t job) {
    const int64_t first = job * kQueriesPerJob;
    cpu::deformable_attention(problem, first, std::min(first + kQueriesPerJob, queries));
  });
  return out;
}

ASAP_OP(deformable_attention, deformable_attention,
        "(Tensor value, Tensor shapes, Tensor locations, Tensor weights, "
        "Tensor? references=None) -> Tensor")

}  // namespace
}  // namespace asap
