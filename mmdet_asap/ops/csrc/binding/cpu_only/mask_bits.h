// See ops/mask_bits.py.
#pragma once

#include "binding/op.h"
#include "cpu/mask_bits.h"

namespace asap {
namespace {

Triple pack_masks(const Tensor& maps, double threshold) {
  TORCH_CHECK_VALUE(maps.dim() == 2, "maps has shape ", maps.sizes(), ": pass (N, cells).");
  Arguments arguments(maps);
  const float* cells = arguments.dense<float>(maps, at::kFloat);
  const int64_t count = checked_size(maps.size(0)), size = maps.size(1), each = (size + 63) / 64;
  const Tensor bits = arguments.empty({count, each}, at::kLong);
  const Tensor areas = arguments.empty({count}, at::kFloat), sums = at::empty_like(areas);
  uint64_t* words = static_cast<uint64_t*>(bits.data_ptr());
  for_each_job(count, [&](int i) {
    cpu::pack_mask(cells + i * size, size, float(threshold), words + i * each,
                   areas.data_ptr<float>()[i], sums.data_ptr<float>()[i]);
  });
  return {bits, areas, sums};
}

Tensor mask_overlaps(const Tensor& bits, const Tensor& labels) {
  TORCH_CHECK_VALUE(bits.dim() == 2 && bits.scalar_type() == at::kLong, "bits has shape ",
                    bits.sizes(), ": pass the (N, words) int64 of pack_masks.");
  Arguments arguments(bits);
  const int64_t count = checked_size(bits.size(0));
  const uint64_t* words = arguments.dense<uint64_t>(bits, at::kLong);
  const int64_t* own = arguments.one_per_box<int64_t>("labels", labels, count, at::kLong);
  const Tensor shared = arguments.empty({count, count}, at::kFloat);
  float* rows = shared.data_ptr<float>();
  for_each_job(count, [&](int job) {
    const int64_t row = job % 2 ? count - 1 - job / 2 : job / 2;  // long and short rows in turn
    cpu::count_overlaps(words, count, bits.size(1), own, row, rows + row * count);
  });
  return shared;
}

ASAP_OP(pack_masks, pack_masks, "(Tensor maps, float threshold) -> (Tensor, Tensor, Tensor)")
ASAP_OP(mask_overlaps, mask_overlaps, "(Tensor bits, Tensor labels) -> Tensor")

}  // namespace
}  // namespace asap
