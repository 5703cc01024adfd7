// One level's anchors and neighbour table, read from an int32 matrix with a row per template:
//
//   words 0-3  the template's box (float bits)     word 6  its step: 2 if strided, else 1
//   words 4-5  x and y stride (float bits)         word 7  unused
//   then, for each other template and each dy in [-reach, reach], one run of dx:
//   the first in the low 16 bits, the length in the high 16.
//
// A matrix with no runs stands for gamma = 0: every pair of anchors is a pair of neighbours.
#pragma once

#include "core/box.h"

namespace asap {

// An anchor's place on its level.
struct Site {
  int32_t x, y, template_id;
};

struct Lattice {
  static constexpr int kHeader = 8;

  const int32_t* packed;
  int32_t templates;
  int32_t rows;  // runs per pair of templates: 2 * reach + 1, or 0

  ASAP_INLINE const int32_t* row(int32_t template_id) const {
    return packed + template_id * (kHeader + templates * rows);
  }

  ASAP_INLINE int32_t step(int32_t template_id) const { return row(template_id)[6] == 2 ? 2 : 1; }

  // False for the anchors that strided placement leaves out.
  ASAP_INLINE bool is_placed(const Site& site) const {
    return ((site.x | site.y) & (step(site.template_id) - 1)) == 0;
  }

  ASAP_INLINE Box anchor(const Site& site) const {
    const int32_t* header = row(site.template_id);
    const float x = float(site.x) * from_bits(header[4]), y = float(site.y) * from_bits(header[5]);
    return {from_bits(header[0]) + x, from_bits(header[1]) + y, from_bits(header[2]) + x,
            from_bits(header[3]) + y};
  }

  ASAP_INLINE bool are_neighbors(const Site& a, const Site& b) const {
    if (rows == 0) return true;
    const uint32_t dy = uint32_t(b.y - a.y + (rows >> 1));
    if (dy >= uint32_t(rows)) return false;
    const uint32_t run = uint32_t(row(a.template_id)[kHeader + b.template_id * rows + int32_t(dy)]);
    return uint32_t(b.x - a.x - int16_t(run)) < run >> 16;
  }
};

// mmdet numbers a level's anchors by row, then column, then template.
ASAP_INLINE Site site_of(uint32_t index, uint32_t templates, uint32_t width) {
  const uint32_t cell = index / templates;
  return {int32_t(cell % width), int32_t(cell / width), int32_t(index % templates)};
}

}  // namespace asap
