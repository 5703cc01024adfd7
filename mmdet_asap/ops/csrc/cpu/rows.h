// Writing the kept boxes as Detections.
#pragma once

#include <algorithm>
#include <vector>

#include "core/key.h"
#include "core/problems.h"

namespace asap::cpu {

ASAP_INLINE void write_row(const Detections& out, int32_t row, const Box& box, Key key) {
  float* det = out.dets + 5 * int64_t(row);
  memcpy(det, &box, sizeof box);
  det[4] = key_score(key);
  out.indices[row] = key_index(key);
}

inline Key key_of_row(const Detections& out, int32_t row) {
  return make_key(out.dets[5 * int64_t(row) + 4], uint32_t(out.indices[row]));
}

// Pads the other rows.
inline void write_count(const Detections& out, int32_t kept) {
  std::fill(out.dets + 5 * int64_t(kept), out.dets + 5 * int64_t(out.limit), 0.f);
  std::fill(out.indices + kept, out.indices + out.limit, -1);
  *out.count = kept;
}

// Writes ranked keys, as many as fit.
template <class Input>
void write_rows(const Detections& out, const Input& input, const std::vector<Key>& kept) {
  const int32_t size = int32_t(lesser(kept.size(), size_t(out.limit)));
  for (int32_t i = 0; i < size; ++i) write_row(out, i, input.box(key_index(kept[i])), kept[i]);
  write_count(out, size);
}

}  // namespace asap::cpu
