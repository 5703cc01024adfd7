// Stands in for csrc/cuda/runtime.cuh, and for what nvcc builds in: see scheduler.cpp.
#pragma once

#include <math.h>

#include <functional>

#include "cuda/kernels.h"

#define __global__
#define __device__
#define __forceinline__ inline
#define __launch_bounds__(threads)
// Stricter than CUDA: another block may overwrite it at any sync_grid().
#define __shared__ static

#define EMULATION_TEXT(line) #line
#define EMULATION_SITE(line) __FILE__ ":" EMULATION_TEXT(line)
#define EMULATION_WAIT(scope, ...) \
  emulation::wait(emulation::scope, EMULATION_SITE(__LINE__), __VA_ARGS__)
#define __syncwarp() EMULATION_WAIT(kWarpBarrier, 0)
#define __syncthreads() EMULATION_WAIT(kBlockBarrier, 0)
#define sync_grid() EMULATION_WAIT(kGridBarrier, 0)
#define EMULATION_SHARE(mask, value) (emulation::check_full(mask), EMULATION_WAIT(kExchange, value))
#define __ballot_sync(mask, vote) emulation::ballot(EMULATION_SHARE(mask, vote))
#define __shfl_sync(mask, value, from) EMULATION_SHARE(mask, value)[from]
#define __shfl_xor_sync(mask, value, bits) EMULATION_SHARE(mask, value)[threadIdx.x % 32 ^ (bits)]
#define __shfl_up_sync(mask, value, by) EMULATION_SHARE(mask, value)[emulation::lane_below(by)]

struct Coordinate {
  unsigned x;
};

extern Coordinate threadIdx, blockIdx, blockDim, gridDim;

namespace emulation {

enum Scope { kExchange, kWarpBarrier, kBlockBarrier, kGridBarrier, kExit };

// Returns the value that each lane of the warp brought.
const uint64_t* wait(Scope scope, const char* site, uint64_t value);
void check_full(unsigned mask);
unsigned ballot(const uint64_t* votes);
int multiprocessors();
bool run(bool cooperative, int blocks, int threads, const std::function<void()>& thread);

inline unsigned lane_below(unsigned by) {
  return threadIdx.x % 32 - (threadIdx.x % 32 < by ? 0 : by);
}

template <class T>
T exchange(T* at, T value) {
  const T old = *at;
  *at = value;
  return old;
}

}  // namespace emulation

inline int __popc(unsigned bits) { return __builtin_popcount(bits); }
inline int __ffs(int bits) { return __builtin_ffs(bits); }
inline int __clz(int bits) { return bits ? __builtin_clz(bits) : 32; }
inline unsigned atomicAdd(unsigned* at, unsigned value) {
  return emulation::exchange(at, *at + value);
}
inline unsigned atomicOr(unsigned* at, unsigned value) {
  return emulation::exchange(at, *at | value);
}

inline unsigned atomicMax(unsigned* at, unsigned value) {
  return emulation::exchange(at, asap::greater(*at, value));
}

inline unsigned long long atomicMin(unsigned long long* at, unsigned long long value) {
  return emulation::exchange(at, asap::lesser(*at, value));
}

namespace asap::cuda {

inline int multiprocessors(const Queue&) { return emulation::multiprocessors(); }

template <class Plan>
bool start(void (*kernel)(Plan), bool cooperative, int blocks, int threads, const Plan& plan,
           const Queue&) {
  return emulation::run(cooperative, blocks, threads, [&] { kernel(plan); });
}

}  // namespace asap::cuda
