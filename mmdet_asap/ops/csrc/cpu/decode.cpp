// A dense head's selected scores to their boxes and labels.
#include "cpu/kernels.h"

namespace asap::cpu {

void decode_anchors(const DecodeProblem& problem) {
  constexpr int kTileSize = 128;
  const Coder coder = problem.coder;
  const Frame frame = problem.frame;
  const Maps maps = problem.deltas;
  const float min_size = problem.min_size;
  for (int64_t start = 0; start < problem.size; start += kTileSize) {
    const int size = int(lesser<int64_t>(kTileSize, problem.size - start));
    Box anchors[kTileSize];
    int64_t offsets[kTileSize];
    float deltas[4][kTileSize];
    for (int i = 0; i < size; ++i) {
      const uint32_t index = uint32_t(problem.indices[start + i]);
      const Site site = site_of(index / problem.classes, problem.lattice.templates, maps.width);
      problem.labels[start + i] = index % problem.classes;
      anchors[i] = problem.lattice.anchor(site);
      offsets[i] = maps.offset(problem.image, 4 * site.template_id, site.y, site.x);
    }
    // Apart, so that the cache misses overlap and the arithmetic vectorises.
    for (int i = 0; i < size; ++i) {
      for (int j = 0; j < 4; ++j) deltas[j][i] = maps.load(offsets[i] + j * maps.channel_stride);
    }
    Box* boxes = problem.boxes + start;
    for (int i = 0; i < size; ++i) {
      const Box box =
          decode(anchors[i], deltas[0][i], deltas[1][i], deltas[2][i], deltas[3][i], coder, frame);
      const bool valid = is_proposal(box, min_size);
      const auto side = [=](float value) { return valid ? value : not_a_number(); };
      boxes[i] = {side(box.x1), side(box.y1), side(box.x2), side(box.y2)};
    }
  }
}

}  // namespace asap::cpu
