// Raw RPN maps to proposals. All levels are visited in one merged order, so the work ends when
// the limit is reached, and a candidate is decoded only if it is reached.
#include <cmath>

#include "cpu/kernels.h"
#include "cpu/ranking.h"
#include "cpu/tile.h"

namespace asap::cpu {
namespace {

struct Place {
  Site site;
  uint32_t level;
};

class ProposalStage {
 public:
  ProposalStage(const RpnProblem& problem, int image)
      : problem_(problem),
        image_(image),
        kept_set_(grid(), problem.num_levels, problem.limit),
        boxes_(problem.boxes + int64_t(image) * problem.limit),
        scores_(problem.scores + int64_t(image) * problem.limit),
        anchors_(problem.anchors + int64_t(image) * problem.limit),
        places_(problem.limit) {
    for (int i = 0; i < problem.num_levels; ++i) {
      const RpnLevel& level = problem.levels[i];
      sources_[i] = {level.logits, image, uint32_t(level.first_anchor), level.quota, &level.lattice};
      all_compete_ &= level.lattice.rows == 0;
    }
  }

  void run() {
    const int limit = problem_.limit;
    Ranking ranking(sources_, problem_.num_levels, -infinity());
    while (kept_ < limit) {
      const Slice slice = ranking.next(likely_need(limit, kept_, tile_.reached));
      if (slice.size == 0) break;
      for (size_t start = 0; start < slice.size && kept_ < limit; start += kTileSize) {
        const int size = int(lesser<size_t>(kTileSize, slice.size - start));
        locate(slice.keys + start, size);
        gather(size);
        decode_tile(size);
        settle(slice.keys + start, size);
      }
    }
    finish();
  }

 private:
  Grid grid() const {
    const RpnLevel& level = problem_.levels[0];
    const Frame& frame = problem_.frames[image_];
    const Box corner = level.lattice.anchor({level.logits.width, level.logits.height, 0});
    const float width = lesser((corner.x1 + corner.x2) / 2, frame.width);
    const float height = lesser((corner.y1 + corner.y2) / 2, frame.height);
    // Past 128 cells the large proposals of a usual image would each reach too many.
    const float kept = float(problem_.limit) / float(problem_.num_levels);
    const float cells = lesser(kept / Grid::kKeptPerCell, greater(128.f, std::sqrt(4 * kept)));
    const float side = std::sqrt(width * height / cells);
    return Grid({0, 0, width * frame.scale_x, height * frame.scale_y}, width / side + 0.5f,
                height / side + 0.5f, problem_.iou_threshold);
  }

  // Finds each candidate's level and site. Integer division would not vectorise.
  void locate(const Key* keys, int size) {
    int32_t ids[kTileSize], firsts[kTileSize], templates[kTileSize], widths[kTileSize];
    for (int i = 0; i < size; ++i) ids[i] = int32_t(key_index(keys[i])), tile_.groups[i] = 0;
    for (int number = 1; number < problem_.num_levels; ++number) {
      const int32_t first = problem_.levels[number].first_anchor;
      for (int i = 0; i < size; ++i) tile_.groups[i] += ids[i] >= first;
    }
    for (int i = 0; i < size; ++i) {
      const RpnLevel& level = problem_.levels[tile_.groups[i]];
      firsts[i] = level.first_anchor;
      templates[i] = level.logits.channels, widths[i] = level.logits.width;
    }
    for (int i = 0; i < size; ++i) {
      const int32_t index = ids[i] - firsts[i], cell = int32_t(double(index) / templates[i]);
      ys_[i] = int32_t(double(cell) / widths[i]);
      xs_[i] = cell - ys_[i] * widths[i];
      shapes_[i] = index - cell * templates[i];
    }
  }

  ASAP_INLINE Site site(int i) const { return {xs_[i], ys_[i], shapes_[i]}; }

  // Fetches each candidate's anchor, then its deltas: a short loop overlaps more cache misses.
  void gather(int size) {
    int64_t offsets[kTileSize];
    for (int i = 0; i < size; ++i) {
      const RpnLevel& level = problem_.levels[tile_.groups[i]];
      tile_anchors_[i] = level.lattice.anchor(site(i));
      offsets[i] = level.deltas.offset(image_, 4 * shapes_[i], ys_[i], xs_[i]);
    }
    for (int i = 0; i < size; ++i) {
      const Maps maps = problem_.levels[tile_.groups[i]].deltas;
      for (int j = 0; j < 4; ++j) deltas_[j][i] = maps.load(offsets[i] + j * maps.channel_stride);
    }
  }

  void decode_tile(int size) {
    const Coder coder = problem_.coder;
    const Frame frame = problem_.frames[image_];
    const float min_size = problem_.min_size;
    for (int i = 0; i < size; ++i) {
      const Box box = decode(tile_anchors_[i], deltas_[0][i], deltas_[1][i], deltas_[2][i],
                             deltas_[3][i], coder, frame);
      tile_.set_box(i, box);
      tile_.valid[i] = is_proposal(box, min_size);
    }
  }

  void settle(const Key* keys, int size) {
    const auto compete = [&](int i, int32_t id) {
      const Place& other = places_[id];
      return other.level == tile_.groups[i] &&
             problem_.levels[other.level].lattice.are_neighbors(site(i), other.site);
    };
    const auto keep = [&](int i) {
      boxes_[kept_] = tile_.box(i);
      scores_[kept_] = key_score(keys[i]);
      anchors_[kept_] = key_index(keys[i]);
      places_[kept_] = {site(i), tile_.groups[i]};
    };
    const auto settle = [&](auto test) {
      tile_.settle(size, kept_set_, kept_, problem_.limit, test, keep);
    };
    all_compete_ ? settle([](int, int32_t) { return true; }) : settle(compete);
  }

  void finish() {
    const int kept = kept_, padding = problem_.limit - kept;
    float* scores = scores_;
    for (int i = 0; i < kept; ++i) scores[i] = sigmoid(scores[i]);
    std::fill_n(boxes_ + kept, padding, Box{});
    std::fill_n(scores_ + kept, padding, 0.f);
    std::fill_n(anchors_ + kept, padding, -1);
    problem_.counts[image_] = kept;
    if (int64_t* work = problem_.work) {
      work[2 * image_] = tile_.reached, work[2 * image_ + 1] = tile_.tests;
    }
  }

  const RpnProblem& problem_;
  const int image_;
  KeptSet kept_set_;
  Box* const boxes_;
  float* const scores_;
  int64_t* const anchors_;
  Buffer<Place> places_;
  int kept_ = 0;
  Source sources_[kMaxLevels];
  bool all_compete_ = kept_set_.parts(problem_.num_levels);  // any two boxes of a list
  Tile tile_{problem_.iou_threshold};
  float deltas_[4][kTileSize];
  Box tile_anchors_[kTileSize];
  int32_t xs_[kTileSize], ys_[kTileSize], shapes_[kTileSize];
};

}  // namespace

void rpn_proposals(const RpnProblem& problem, int image) { ProposalStage(problem, image).run(); }

}  // namespace asap::cpu
