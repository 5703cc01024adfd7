// The kept boxes, listed by group and grid cell, oldest first, in chunks that a vector tests whole.
#pragma once

#include <vector>

#include "cpu/buffer.h"
#include "cpu/grid.h"
#include "cpu/simd.h"

namespace asap::cpu {

constexpr int kChunkSize = 16;

// Unused lanes hold empty boxes, which overlap nothing.
struct Chunk : BoxColumns<kChunkSize> {
  int32_t ids[kChunkSize];
  int32_t size, next;
};

class KeptSet {
 public:
  static constexpr int32_t kNone = 0;  // an empty chunk, so that a new list needs no special case

  struct List {
    int32_t first, last;
  };

  // Groups may share a list, so the caller compares the groups of the pairs that it finds.
  KeptSet(const Grid& grid, int64_t groups, int64_t capacity)
      : grid(grid), cells_(uint32_t(grid.columns * grid.rows)), group_span_((cells_ + 1) | 1) {
    const int64_t wanted = lesser(groups * group_span_, capacity / 2 + 16);
    size_t lists = 1;
    while (int64_t(lists) < wanted) lists *= 2;
    lists_.assign(lists, List{kNone, kNone});
    list_mask_ = uint32_t(lists - 1);
    chunks_.reserve(size_t(lesser(wanted, capacity) + capacity / 8 + 1));
    chunks_[kNone] = {};
  }

  // Whether groups 0 to `groups` - 1 share no list.
  bool parts(int64_t groups) const { return groups * group_span_ <= int64_t(lists_.size()); }

  // Whether the lists' last chunks, which are read and written at random, outgrow the cache.
  bool outgrows_cache() const { return lists_in_use_ > kListsInCache; }

  ASAP_INLINE const Chunk& chunk(int32_t number) const { return chunks_[number]; }
  ASAP_INLINE const List& list(uint32_t number) const { return lists_[number]; }

  ASAP_INLINE uint32_t list_of(uint32_t group, uint32_t cell) const {
    return (group * group_span_ + cell) & list_mask_;
  }

  // Calls visit(list), until it returns true, on the lists that a candidate has to search besides
  // that of its centre. A kept box may be in several.
  template <class Visit>
  ASAP_INLINE bool any_other_list(uint32_t group, const Box& box, Visit visit) const {
    if (has_large_ && visit(lists_[list_of(group, cells_)])) return true;
    if (grid.looks_in_one_cell() || cells_ == 1) return false;
    const Cells cells = grid.searched_by(box);
    const int32_t centre = grid.centre(box);
    for (int32_t y = cells.y1; y <= cells.y2; ++y) {
      for (int32_t x = cells.x1; x <= cells.x2; ++x) {
        const int32_t cell = y * grid.columns + x;
        if (cell != centre && visit(lists_[list_of(group, cell)])) return true;
      }
    }
    return false;
  }

  ASAP_INLINE void add(uint32_t group, const Box& box, int32_t id) {
    if (cells_ == 1) return append(list_of(group, 0), box, id);
    const Cells cells = grid.listed_in(box);
    if (cells.count() > kMaxCells) {
      has_large_ = true;
      return append(list_of(group, cells_), box, id);
    }
    // One loop and not two, as the end of each is a mispredicted branch.
    for (int32_t x = cells.x1, y = cells.y1; y <= cells.y2;) {
      append(list_of(group, y * grid.columns + x), box, id);
      const int32_t wraps = x >= cells.x2;
      y += wraps, x += 1 + (-wraps & (cells.x1 - x - 1));
    }
  }

  const Grid grid;

 private:
  // A box that reaches further goes to its group's extra list, which keeps memory linear.
  static constexpr int kMaxCells = 16;
  static constexpr int kListsInCache = 16000;  // 7 MB of chunks

  ASAP_INLINE void append(uint32_t number, const Box& box, int32_t id) {
    List& list = lists_[number];
    if (chunks_[list.last].size % kChunkSize == 0) extend(list);
    Chunk& chunk = chunks_[list.last];
    chunk.set_box(chunk.size, box);
    chunk.ids[chunk.size++] = id;
  }

  void extend(List& list) {
    chunks_.reserve(num_chunks_ + 1, num_chunks_);
    chunks_[num_chunks_] = chunks_[kNone];
    lists_in_use_ += list.last == kNone;
    (list.last == kNone ? list.first : chunks_[list.last].next) = num_chunks_;
    list.last = num_chunks_++;
  }

  const uint32_t cells_, group_span_;  // the span is odd, which spreads groups over the lists
  uint32_t list_mask_;
  bool has_large_ = false;
  int32_t num_chunks_ = 1, lists_in_use_ = 0;
  std::vector<List> lists_;
  Buffer<Chunk> chunks_;
};

}  // namespace asap::cpu
