// See ops/layers.py.
#pragma once

#include <ATen/Parallel.h>

#include "binding/op.h"
#include "cpu/winograd.h"

namespace asap {
namespace {

void winograd_into(const Tensor& out, const Tensor& x, const Tensor& weights, const Tensor& bias,
                   const OptionalTensor& shortcut, int64_t activation, double low, double high) {
  const auto is_map = [](const Tensor& map) {
    return map.dim() == 4 && map.scalar_type() == at::kFloat &&
           map.is_contiguous(at::MemoryFormat::ChannelsLast);
  };
  TORCH_CHECK_VALUE(is_map(x) && is_map(out) && (!shortcut || is_map(*shortcut)),
                    "Winograd takes channels-last fp32 maps.");
  const int64_t strips = (out.size(1) + cpu::kStrip - 1) / cpu::kStrip;
  const int64_t shape[] = {x.size(0), out.size(1), x.size(2), x.size(3)};
  TORCH_CHECK_VALUE(out.sizes() == shape && (!shortcut || shortcut->sizes() == shape),
                    "The result and the shortcut need the shape ", IntArrayRef(shape), ".");
  const int64_t packed[] = {strips, cpu::kPositions, x.size(1), cpu::kStrip};
  TORCH_CHECK_VALUE(weights.sizes() == packed && bias.numel() == strips * cpu::kStrip,
                    "The weights were not packed for ", x.size(1), " to ", out.size(1), " channels.");
  TORCH_CHECK_VALUE(activation >= 0 && activation <= int(cpu::Activation::kHardswish),
                    "There is no activation ", activation, ".");
  if (out.numel() == 0) return;
  TORCH_CHECK_VALUE(out.data_ptr() != x.data_ptr(), "The result cannot replace the input.");
  Arguments arguments(x);
  const cpu::WinogradProblem problem{x.data_ptr<float>(),
                                     arguments.dense<float>(weights, at::kFloat),
                                     arguments.dense<float>(bias, at::kFloat),
                                     shortcut ? shortcut->data_ptr<float>() : nullptr,
                                     out.data_ptr<float>(),
                                     x.size(0), x.size(2), x.size(3), x.size(1), out.size(1),
                                     cpu::Activation(activation), float(low), float(high)};
  const int threads = at::get_num_threads();
  for_each_job(cpu::winograd_jobs(problem, threads),
               [&](int job) { cpu::winograd(problem, threads, job); });
}

ASAP_OP(winograd_into, winograd_into,
        "(Tensor(a!) out, Tensor x, Tensor weights, Tensor bias, Tensor? shortcut, int activation, "
        "float low, float high) -> ()")

}  // namespace
}  // namespace asap
