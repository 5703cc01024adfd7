// Spreads a CPU kernel's work over torch's threads.
#pragma once

#include <ATen/TensorIterator.h>
#include <torch/types.h>

#include "cpu/kernels.h"

namespace asap {
namespace {

// Runs job(0) to job(count - 1). Each thread takes one run of them. at::parallel_for is inline, and
// would need this file built against torch's own OpenMP runtime; TensorIterator's loop is compiled
// inside torch.
template <class Job>
void for_each_job(int64_t count, Job job) {
  if (count == 0) return;
  if (count == 1) return job(0);
  const at::Tensor numbers = at::arange(count, at::kInt);
  at::TensorIteratorConfig().add_input(numbers).build().for_each(
      [&](char** data, const int64_t* strides, int64_t size) {
        for (int64_t i = 0; i < size; ++i) job(*reinterpret_cast<int*>(data[0] + i * strides[0]));
      },
      /*grain_size=*/1);
}

}  // namespace
}  // namespace asap
