// Gives a CUDA kernel torch's current stream and allocator.
#pragma once

#include <c10/cuda/CUDACachingAllocator.h>
#include <c10/cuda/CUDAGuard.h>
#include <c10/cuda/CUDAStream.h>
#include <torch/types.h>

#include "cuda/kernels.h"

namespace asap {
namespace {

// torch's allocator hands freed memory only to later work on the same stream, so scratch memory
// may be freed as soon as the launches are queued.
class TorchQueue final : public cuda::Queue {
 public:
  explicit TorchQueue(c10::DeviceIndex device)
      : Queue(device, c10::cuda::getCurrentCUDAStream(device).stream()) {}

 private:
  void* allocate(size_t bytes) override {
    return blocks_.emplace_back(c10::cuda::CUDACachingAllocator::get()->allocate(bytes)).get();
  }

  c10::SmallVector<c10::DataPtr, 12> blocks_;
};

template <class Problem>
void launch(const at::Tensor& on, void (*kernel)(const Problem&, cuda::Queue&),
            const Problem& problem) {
  const c10::cuda::CUDAGuard guard(on.device());
  TorchQueue queue(on.device().index());
  kernel(problem, queue);
}

}  // namespace
}  // namespace asap
