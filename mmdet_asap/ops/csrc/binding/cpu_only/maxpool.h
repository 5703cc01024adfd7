// See ops/maxpool.py.
#pragma once

#include "binding/op.h"

namespace asap {
namespace {

Tensor maxpool(const Tensor& logits, const Tensor& windows) {
  Arguments arguments(logits);
  const Maps maps = arguments.maps(logits, logits.dim() ? logits.size(0) : 0);
  TORCH_CHECK_VALUE(windows.sizes() == IntArrayRef({maps.channels, 5}), "A map has ", maps.channels,
                    " channels for ", windows.size(0),
                    " anchors a cell: match the anchor generator to the head.");
  const int64_t* numbers = arguments.dense<int64_t>(windows, at::kLong);
  for (int i = 0; i < maps.channels; ++i) {
    TORCH_CHECK_VALUE(numbers[5 * i + 2] < maps.channels, "No template ", numbers[5 * i + 2]);
  }
  const Tensor out = arguments.empty(logits.sizes(), at::kFloat);
  float* data = out.data_ptr<float>();
  for_each_job(logits.size(0), [&](int image) {
    cpu::maxpool(maps, image, numbers, data + image * maps.size());
  });
  return out;
}

ASAP_OP(maxpool, maxpool, "(Tensor logits, Tensor windows) -> Tensor")

}  // namespace
}  // namespace asap
