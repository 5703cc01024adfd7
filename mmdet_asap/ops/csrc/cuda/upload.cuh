// Copies a few items from host memory to the device. They travel as kernel parameters: a copy from
// host memory could not be captured in a graph.
#pragma once

#include "cuda/threads.cuh"

namespace asap::cuda {
namespace {

struct Parcel {
  static constexpr int kWords = 1000;

  uint32_t* to;
  uint32_t size;
  uint32_t words[kWords];
};

__global__ void __launch_bounds__(kPlainBlock) unpack(ASAP_PLAN Parcel parcel) {
  for (uint32_t i = grid_thread(); i < parcel.size; i += grid_threads()) {
    parcel.to[i] = parcel.words[i];
  }
}

template <class T>
const T* upload(const T* items, int64_t count, Queue& queue) {
  if (count == 0) return nullptr;
  T* copy = queue.scratch<T>(count);
  const int64_t words = count * int64_t(sizeof(T) / 4);
  for (int64_t start = 0; start < words; start += Parcel::kWords) {
    const uint32_t size = uint32_t(lesser<int64_t>(words - start, Parcel::kWords));
    Parcel parcel{reinterpret_cast<uint32_t*>(copy) + start, size, {}};
    memcpy(parcel.words, reinterpret_cast<const char*>(items) + 4 * start, 4 * size);
    launch(unpack, size, parcel, queue);
  }
  return copy;
}

Rule uploaded(Rule rule, Queue& queue) {
  rule.class_thresholds = upload(rule.class_thresholds, rule.classes, queue);
  return rule;
}

}  // namespace
}  // namespace asap::cuda
