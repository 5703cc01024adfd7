// Launches, and what the threads of a warp compute together. Grids and blocks are one-dimensional,
// blocks are whole warps, and every lane takes part in every warp operation.
#pragma once

#include <atomic>
#include <climits>
#include <stdexcept>

#include "core/key.h"
#include "cuda/runtime.cuh"

#define ASAP_DEVICE __device__ __forceinline__

// Each kernel takes one struct. Without this, each thread may make its own copy of it.
#if __CUDA_ARCH__ >= 700
#define ASAP_PLAN const __grid_constant__
#else
#define ASAP_PLAN const
#endif

namespace asap::cuda {

constexpr uint32_t kWarp = 32, kAllLanes = 0xffffffffu;
constexpr uint32_t kPlainBlock = 256;
constexpr Key kNoKey = ~Key(0);  // after every candidate's

template <class T>
ASAP_INLINE T parts_of(T size, uint32_t part) {
  return (size + part - 1) / part;
}

// For a kernel whose threads are independent, and stride over `items`.
template <class Plan>
void launch(void (*kernel)(Plan), int64_t items, const Plan& plan, const Queue& queue) {
  const int64_t blocks =
      clamp<int64_t>(parts_of(items, kPlainBlock), 1, 8 * multiprocessors(queue));
  start(kernel, false, int(blocks), kPlainBlock, plan, queue);
}

// For a kernel that calls sync_grid(). Its launch bounds let one block fit on a multiprocessor, but
// a process may own only part of the card. So the kernel must work with any number of blocks.
template <class Plan>
void launch_together(void (*kernel)(Plan), int64_t blocks, int threads, const Plan& plan,
                     const Queue& queue) {
  // Remembered, since a refusal could spoil the capture of a graph.
  static std::atomic<int> most = INT_MAX;
  int size = int(clamp<int64_t>(blocks, 1, lesser(multiprocessors(queue), most.load())));
  while (!start(kernel, true, size, threads, plan, queue)) {
    if (size == 1) throw std::runtime_error("CUDA has no room for a cooperative launch");
    most = size = size * 3 / 4;
  }
}

ASAP_DEVICE uint32_t lane() { return threadIdx.x % kWarp; }
ASAP_DEVICE uint32_t warp() { return threadIdx.x / kWarp; }
ASAP_DEVICE uint32_t lower_lanes() { return (1u << lane()) - 1; }
ASAP_DEVICE uint32_t grid_thread() { return blockIdx.x * blockDim.x + threadIdx.x; }
ASAP_DEVICE uint32_t grid_threads() { return gridDim.x * blockDim.x; }

// Over this lane and the lower ones.
ASAP_DEVICE uint32_t running_sum(uint32_t value) {
  for (uint32_t distance = 1; distance < kWarp; distance *= 2) {
    const uint32_t lower = __shfl_up_sync(kAllLanes, value, distance);
    if (lane() >= distance) value += lower;
  }
  return value;
}

ASAP_DEVICE Key best_of_warp(Key key) {
  for (int distance = 1; distance < int(kWarp); distance *= 2) {
    key = lesser<Key>(key, __shfl_xor_sync(kAllLanes, key, distance));
  }
  return key;
}

// Leaves the better key at `at`, and returns the one that was there.
ASAP_DEVICE Key offer(Key* at, Key key) {
  return atomicMin(reinterpret_cast<unsigned long long*>(at), static_cast<unsigned long long>(key));
}

}  // namespace asap::cuda
