// See ops/layers.py.
#pragma once

#include "binding/op.h"
#include "cpu/quantize.h"

namespace asap {
namespace {

Triple quantize(const Tensor& x) {
  TORCH_CHECK_VALUE(x.dim() == 2 && x.scalar_type() == at::kFloat && x.is_contiguous(),
                    "quantize takes contiguous fp32 rows.");
  constexpr int64_t kPiece = 1 << 16;  // values of a job, which is part of a row or several rows
  const int64_t rows = x.size(0), size = x.size(1);
  const int64_t pieces = std::max<int64_t>((size + kPiece - 1) / kPiece, 1);
  const int64_t group = std::max<int64_t>(kPiece / std::max<int64_t>(size, 1), 1);
  const auto empty = [](IntArrayRef shape, at::ScalarType type) {
    return Tensor(at::detail::empty_cpu(shape, type));
  };
  const Tensor bytes = empty(x.sizes(), at::kByte);
  const Tensor scales = empty({rows}, at::kFloat), zero_points = empty({rows}, at::kInt);
  const float* const values = x.data_ptr<float>();
  uint8_t* const out = bytes.data_ptr<uint8_t>();
  const auto for_each_piece = [&](const auto& work) {
    for_each_job((rows * pieces + group - 1) / group, [&](int job) {
      for (int64_t i = job * group; i < std::min((job + 1) * group, rows * pieces); ++i) {
        const int64_t start = i % pieces * kPiece;
        work(i, i / pieces * size + start, std::min(kPiece, size - start));
      }
    });
  };
  std::vector<cpu::Range> ranges(rows * pieces);
  for_each_piece([&](int64_t i, int64_t at, int64_t count) {
    ranges[i] = cpu::range_of(values + at, count);
  });
  for (int64_t row = 0; row < rows; ++row) {
    cpu::Range& whole = ranges[row * pieces];
    for (int64_t i = 1; i < pieces; ++i) whole.join(ranges[row * pieces + i]);
    scales.data_ptr<float>()[row] = whole.scale();
    zero_points.data_ptr<int32_t>()[row] = whole.zero_point();
  }
  for_each_piece([&](int64_t i, int64_t at, int64_t count) {
    cpu::quantize(values + at, count, ranges[i - i % pieces], out + at);
  });
  return {bytes, scales, zero_points};
}

ASAP_OP(quantize, quantize, "(Tensor x) -> (Tensor, Tensor, Tensor)")

}  // namespace
}  // namespace asap
