// All that the kernels take from the CUDA runtime. The tests' emulation replaces this file.
#pragma once

#define _CG_LIMIT_INCLUDED_DEPENDENCIES  // halves the time to compile
#include <cooperative_groups.h>
#include <cuda_runtime.h>

#include <stdexcept>
#include <string>

#include "cuda/kernels.h"

namespace asap::cuda {

inline void check(cudaError_t status) {
  if (status == cudaSuccess) return;
  throw std::runtime_error(std::string("CUDA error in mmdet_asap: ") + cudaGetErrorString(status));
}

inline int multiprocessors(const Queue& queue) {
  int count = 0;
  check(cudaDeviceGetAttribute(&count, cudaDevAttrMultiProcessorCount, queue.device));
  return count;
}

// The blocks of a cooperative launch all run at once, so they may call sync_grid(). Returns false,
// with nothing queued, if they do not fit. Unlike a kernel's fault, that leaves CUDA usable.
template <class Plan>
bool start(void (*kernel)(Plan), bool cooperative, int blocks, int threads, Plan plan,
           const Queue& queue) {
  static_assert(sizeof(Plan) <= 4096, "past CUDA's limit on a kernel's parameters");
  const void* function = reinterpret_cast<const void*>(kernel);
  void* arguments[] = {&plan};
  const auto stream = static_cast<cudaStream_t>(queue.stream);
  const cudaError_t status =
      cooperative ? cudaLaunchCooperativeKernel(function, blocks, threads, arguments, 0, stream)
                  : cudaLaunchKernel(function, blocks, threads, arguments, 0, stream);
  if (status == cudaErrorCooperativeLaunchTooLarge) return false;
  check(status);
  return true;
}

__device__ __forceinline__ void sync_grid() { cooperative_groups::this_grid().sync(); }

}  // namespace asap::cuda
