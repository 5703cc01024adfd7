// Turns runs of floats into unsigned bytes, each run by its own range.
#pragma once

#include <cstdint>

namespace asap::cpu {

// It always holds 0, which padding needs to be exact. Both ends are NaN if a value is not finite.
struct Range {
  float low = 0, high = 0;

  void join(const Range& other);
  float scale() const;  // a value is about (its byte - zero_point()) * scale()
  int zero_point() const;
};

Range range_of(const float* values, int64_t size);
// `range` holds the values. If it is NaN, every byte is 0.
void quantize(const float* values, int64_t size, const Range& range, uint8_t* out);

}  // namespace asap::cpu
