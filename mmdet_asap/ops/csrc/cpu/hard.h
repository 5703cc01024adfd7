// Hard NMS. It starts with a grid, which is fastest where it fits the boxes, and goes on with a tree
// where it does not.
#pragma once

#include "cpu/fit_grid.h"
#include "cpu/rows.h"
#include "cpu/sweep.h"
#include "cpu/tile.h"

namespace asap::cpu {

template <class Input>
class HardNms {
 public:
  HardNms(const Input& input, const Source& source, float floor, const Rule& rule,
          const Detections& out)
      : input_(input),
        rule_(rule),
        out_(out),
        scores_(source.maps.size()),
        ranking_(&source, 1, floor),
        slice_(ranking_.next(likely_need(out.limit, 0, 0))),
        kept_set_(fit_grid(input, slice_, out.limit, rule.iou_threshold), input.groups, out.limit),
        kept_tags_(out.limit) {}

  void run() {
    while (kept_ < out_.limit && slice_.size > 0) {
      const int64_t before = tile_.tests;
      settle_tile();
      if (kept_ == out_.limit) break;
      if (slice_.size == 0) slice_ = ranking_.next(need());
      if (tree_is_faster((tile_.tests - before) / kTileSize)) return finish_by_tree();
    }
    write_count(out_, kept_);
  }

 private:
  using Tag = typename Input::Tag;

  // Less than a box costs in a tree, as the grid gets slower still while it fills.
  static constexpr int64_t kTestsPerTreeBox = 384;

  int64_t need() const { return likely_need(out_.limit, kept_, tile_.reached); }

  // Inlined, it is a tenth slower, for want of registers.
  __attribute__((noinline)) void settle_tile() {
    Tag tags[kTileSize];
    const int size = int(lesser<size_t>(kTileSize, slice_.size));
    const Key* keys = slice_.take(size);
    for (int i = 0; i < size; ++i) {
      tile_.set_box(i, with_offset(input_.box(key_index(keys[i])), rule_.offset));
      tile_.groups[i] = input_.group(tags[i] = input_.tag(key_index(keys[i])));
    }
    for (int i = 0; i < size; ++i) tile_.valid[i] = is_finite(tile_.box(i));
    for (int i = 0; rule_.classes > 0 && i < size; ++i) {
      tile_.thresholds[i] = threshold_for(rule_, tags[i]);
    }
    tile_.settle(
        size, kept_set_, kept_, out_.limit,
        [&](int i, int32_t id) { return input_.compete(tags[i], kept_tags_[id]); },
        [&](int i) {
          kept_tags_[kept_] = tags[i];
          write_row(out_, kept_, input_.box(key_index(keys[i])), keys[i]);
        });
  }

  // Given the IoU tests that a candidate now takes in the grid. The kept boxes enter a tree too.
  bool tree_is_faster(int64_t tests) const {
    if (kept_set_.outgrows_cache()) tests += 2 * kTestsPerTreeBox;
    const int64_t unread = ranking_.finished() ? int64_t(slice_.size) : scores_ - tile_.reached;
    const double left = double(lesser(need(), unread));
    return double(tests) * left > kTestsPerTreeBox * (kept_ + left);
  }

  void finish_by_tree() {
    std::vector<Key> kept(kept_);
    for (int32_t row = 0; row < kept_; ++row) kept[row] = key_of_row(out_, row);
    // The kept boxes enter each tree again, so the rounds must grow.
    for (int64_t reached = tile_.reached; slice_.size > 0 || !ranking_.finished();) {
      const int64_t before = int64_t(kept.size());
      if (before >= out_.limit) break;
      ranking_.append(slice_, greater(likely_need(out_.limit, before, reached), reached / 2), kept);
      reached += int64_t(kept.size()) - before;
      sweep(input_, rule_, kept);
    }
    write_rows(out_, input_, kept);
  }

  const Input input_;
  const Rule rule_;
  const Detections out_;
  const int64_t scores_;
  Ranking ranking_;
  Slice slice_;
  KeptSet kept_set_;
  Buffer<Tag> kept_tags_;
  int32_t kept_ = 0;
  Tile tile_{rule_.iou_threshold};
};

}  // namespace asap::cpu
