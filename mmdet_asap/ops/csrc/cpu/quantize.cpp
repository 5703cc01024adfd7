#include "cpu/quantize.h"

#include <algorithm>

#include "cpu/simd.h"

namespace asap::cpu {

void Range::join(const Range& other) {
  const bool are_finite = is_finite(low) && is_finite(other.low);
  low = are_finite ? std::min(low, other.low) : not_a_number();
  high = are_finite ? std::max(high, other.high) : not_a_number();
}

// Dividing first avoids an overflow. The floor keeps the inverse finite.
float Range::scale() const { return greater(high / 255 - low / 255, 1e-30f); }

int Range::zero_point() const { return is_finite(low) ? int(-low / scale() + 0.5f) : 0; }

Range range_of(const float* values, int64_t size) {
  Floats lows = {}, highs = {}, faults = {};  // x - x is NaN unless x is finite
  int64_t at = 0;
  for (; at + kWidth <= size; at += kWidth) {
    const Floats own = load(values + at);
    prefetch_ahead(values + at, 4096);
    lows = least(lows, own), highs = most(highs, own), faults += own - own;
  }
  Range range;
  float fault = 0;
  for (int lane = 0; lane < kWidth; ++lane) {
    range = {lesser(range.low, lows[lane]), greater(range.high, highs[lane])}, fault += faults[lane];
  }
  for (; at < size; ++at) {
    const float own = values[at];
    range = {lesser(range.low, own), greater(range.high, own)}, fault += own - own;
  }
  return fault == 0 ? range : Range{not_a_number(), not_a_number()};
}

void quantize(const float* values, int64_t size, const Range& range, uint8_t* out) {
  if (!is_finite(range.low)) return void(std::fill_n(out, size, 0));
  const float factor = 1 / range.scale(), offset = float(range.zero_point()) + 0.5f;
  for (int64_t start = 0; start < size; start += kLanes) {
    prefetch_block(values + start);
    const auto convert = [=](int64_t count, const float* __restrict from, uint8_t* __restrict to) {
      for (int64_t i = 0; i < count; ++i) {
        to[i] = uint8_t(int32_t(clamp(from[i] * factor + offset, 0.f, 255.f)));
      }
    };
    // A constant count lets the compiler leave out a loop's tail.
    size - start >= kLanes ? convert(kLanes, values + start, out + start)
                           : convert(size - start, values + start, out + start);
  }
}

}  // namespace asap::cpu
