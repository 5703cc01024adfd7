#pragma once

#include <utility>
#include <vector>

#include "cpu/buffer.h"

namespace asap::cpu {

// Calls visit(items, size) on each group of the items that share a label. They keep their order.
template <class Item, class Label, class Visit>
void for_each_group(Item* items, size_t size, int64_t max_groups, Label label_of, Visit visit) {
  if (size == 0) return;
  if (max_groups == 1) return visit(items, size);
  struct Group {
    int64_t label;
    uint32_t end;  // its size at first
  };
  std::vector<Group> groups;
  int bits = 1;
  while (int64_t(1) << bits < 2 * std::min(int64_t(size), max_groups)) ++bits;
  std::vector<int32_t> table(size_t(1) << bits, -1);  // of group numbers, hashed by label
  Buffer<int32_t> numbers(size);
  for (size_t i = 0; i < size; ++i) {
    const int64_t label = label_of(items[i]);
    size_t at = uint64_t(label) * 0x9e3779b97f4a7c15u >> (64 - bits);
    while (table[at] >= 0 && groups[table[at]].label != label) at = (at + 1) & (table.size() - 1);
    if (table[at] < 0) table[at] = int32_t(groups.size()), groups.push_back({label, 0});
    ++groups[numbers[i] = table[at]].end;
  }
  uint32_t start = 0;
  for (Group& group : groups) start += std::exchange(group.end, start);
  Buffer<Item> grouped(size);
  for (size_t i = 0; i < size; ++i) grouped[groups[numbers[i]].end++] = items[i];
  start = 0;
  for (const Group& group : groups) visit(&grouped[start], group.end - start), start = group.end;
}

}  // namespace asap::cpu
