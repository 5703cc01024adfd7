// The only code that differs between instruction sets. Its tests return a bit for each lane.
#pragma once

#if defined(__AVX2__)
#include <immintrin.h>
#endif

#include "core/box.h"

namespace asap::cpu {

#if defined(__AVX512F__)
constexpr int kWidth = 16;
#elif defined(__AVX2__)
constexpr int kWidth = 8;
#else
constexpr int kWidth = 4;
#endif

using Floats = float __attribute__((vector_size(4 * kWidth)));
using Flags = int32_t __attribute__((vector_size(4 * kWidth)));  // each 0 or -1

ASAP_INLINE Floats load(const float* values) {
  Floats vector;
  memcpy(&vector, values, sizeof vector);
  return vector;
}

ASAP_INLINE void store(float* values, Floats vector) { memcpy(values, &vector, sizeof vector); }

ASAP_INLINE Floats splat(float value) { return value - Floats{}; }

#if defined(__AVX512F__)

ASAP_INLINE Floats least(Floats a, Floats b) { return _mm512_min_ps(a, b); }
ASAP_INLINE Floats most(Floats a, Floats b) { return _mm512_max_ps(a, b); }

ASAP_INLINE uint32_t bits(Flags flags) { return _mm512_movepi32_mask(__m512i(flags)); }

ASAP_INLINE Floats gather(const float* values, const int32_t* at) {
  return _mm512_i32gather_ps(_mm512_loadu_si512(at), values, 4);
}

#elif defined(__AVX2__)

ASAP_INLINE Floats least(Floats a, Floats b) { return _mm256_min_ps(a, b); }
ASAP_INLINE Floats most(Floats a, Floats b) { return _mm256_max_ps(a, b); }
ASAP_INLINE uint32_t bits(Flags flags) { return uint32_t(_mm256_movemask_ps(Floats(flags))); }

ASAP_INLINE Floats gather(const float* values, const int32_t* at) {
  return _mm256_i32gather_ps(values, _mm256_loadu_si256(reinterpret_cast<const __m256i*>(at)), 4);
}

#else

ASAP_INLINE Floats least(Floats a, Floats b) { return a < b ? a : b; }
ASAP_INLINE Floats most(Floats a, Floats b) { return a > b ? a : b; }

ASAP_INLINE uint32_t bits(Flags flags) {
  flags &= Flags{1, 2, 4, 8};
  return uint32_t(flags[0] + flags[1] + flags[2] + flags[3]);
}

ASAP_INLINE Floats gather(const float* values, const int32_t* at) {
  return Floats{values[at[0]], values[at[1]], values[at[2]], values[at[3]]};
}

#endif

ASAP_INLINE int first_lane(uint64_t lanes) { return __builtin_ctzll(lanes); }

constexpr int kLanes = 64;

// Asks for the memory ahead, as the processor's own prefetching stops at each page's end.
// That may lie past the maps, where a prefetch is harmless but a pointer is undefined.
ASAP_INLINE void prefetch_ahead(const void* values, int bytes) {
  __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(values) + bytes));
}

ASAP_INLINE void prefetch_block(const float* values) {
  for (int byte = 0; byte < 4 * kLanes; byte += 64) prefetch_ahead(values, 4096 + byte);
}

// Which of kLanes values are at least `floor`.
ASAP_INLINE uint64_t at_least(const float* values, float floor) {
  const auto part = [&](int i) { return load(values + i) >= splat(floor); };
  Flags any = {};
  for (int i = 0; i < kLanes; i += kWidth) any |= part(i);
  if (!bits(any)) return 0;  // as in most blocks
  uint64_t lanes = 0;
  for (int i = 0; i < kLanes; i += kWidth) lanes |= uint64_t(bits(part(i))) << i;
  return lanes;
}

// Boxes, a column per field.
template <int kSize>
struct alignas(64) BoxColumns {
  float x1[kSize], y1[kSize], x2[kSize], y2[kSize], areas[kSize];

  ASAP_INLINE Box box(int i) const { return {x1[i], y1[i], x2[i], y2[i]}; }

  ASAP_INLINE void set_box(int i, const Box& box) {
    x1[i] = box.x1, y1[i] = box.y1, x2[i] = box.x2, y2[i] = box.y2, areas[i] = area(box);
  }
};

// Which of `boxes` have iou() above a threshold of at least 0 with box i of `others`.
template <int kSize, int kOthers>
ASAP_INLINE uint32_t overlaps(const BoxColumns<kSize>& boxes, const BoxColumns<kOthers>& others,
                              int i, float threshold) {
  uint32_t lanes = 0;
  for (int at = 0; at < kSize; at += kWidth) {
    const Floats width = least(splat(others.x2[i]), load(boxes.x2 + at)) -
                         most(splat(others.x1[i]), load(boxes.x1 + at));
    const Floats height = least(splat(others.y2[i]), load(boxes.y2 + at)) -
                          most(splat(others.y1[i]), load(boxes.y1 + at));
    const Floats shared = most(width, Floats{}) * height;
    const Floats ratio = shared / (load(boxes.areas + at) + others.areas[i] - shared);
    lanes |= bits((shared >= FLT_MIN) & (ratio > threshold)) << at;
  }
  return lanes;
}

}  // namespace asap::cpu
