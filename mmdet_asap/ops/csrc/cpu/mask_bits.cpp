#include "cpu/mask_bits.h"

#include <algorithm>

#include "cpu/simd.h"

namespace asap::cpu {

void pack_mask(const float* cells, int64_t size, float threshold, uint64_t* words, float& area,
               float& sum) {
  double sums[kLanes] = {};  // one for each lane, so that every instruction set adds in one order
  float tail[kLanes];
  int64_t count = 0;
  for (int64_t at = 0; at < size; at += kLanes) {
    const float* values = cells + at;
    if (size - at < kLanes) {
      std::fill(std::copy(values, cells + size, tail), tail + kLanes, not_a_number());
      values = tail;
    }
    uint64_t lanes = 0;
    for (int i = 0; i < kLanes; i += kWidth) {
      lanes |= uint64_t(bits(load(values + i) > threshold)) << i;
    }
    *words++ = lanes;
    if (!lanes) continue;
    count += __builtin_popcountll(lanes);
    for (int i = 0; i < kLanes; ++i) sums[i] += values[i] > threshold ? values[i] : 0.f;
  }
  for (int i = 1; i < kLanes; ++i) sums[0] += sums[i];
  area = float(count), sum = float(sums[0]);
}

void count_overlaps(const uint64_t* words, int64_t masks, int64_t words_each, const int64_t* labels,
                    int64_t row, float* shared) {
  const uint64_t* own = words + row * words_each;
  int64_t first = 0, end = words_each;
  while (first < end && !own[first]) ++first;
  while (first < end && !own[end - 1]) --end;
  std::fill_n(shared, masks, 0.f);
  for (int64_t column = row + 1; column < masks; ++column) {
    if (labels[column] != labels[row]) continue;
    const uint64_t* other = words + column * words_each;
    int64_t count = 0;
    for (int64_t i = first; i < end; ++i) count += __builtin_popcountll(own[i] & other[i]);
    shared[column] = float(count);
  }
}

}  // namespace asap::cpu
