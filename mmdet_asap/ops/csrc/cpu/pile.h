// Soft-NMS among candidates that all compete.
//
// Each kept box decays all the others, with vectors, and nothing is sorted: a crowd is gone in a few
// passes. Many candidates that outlast those move to a tree, where a box reaches only those near it.
#pragma once

#include "cpu/tree.h"

namespace asap::cpu {

class Pile {
 public:
  // Appends to `kept`, in no order.
  Pile(const Rule& rule, std::vector<Key>& kept) : rule_(rule), kept_(kept) {}

  // Replaces the candidates. box_of(index) gives a key's box.
  template <class BoxOf>
  void fill(const Key* keys, size_t size, BoxOf box_of) {
    clear(size);
    for (size_t start = 0; start < size; start += kFanOut) {
      Leaf& leaf = leaves_.emplace_back();
      const int count = int(lesser<size_t>(kFanOut, size - start));
      for (int i = 0; i < count; ++i) {
        const Key key = keys[start + i];
        leaf.set(i, {box_of(key_index(key)), key_score(key), key_index(key)});
      }
      admit(leaf, count);
    }
  }

  // Keeps at least the best `limit` keys up to `last`.
  void settle(float iou_threshold, int64_t limit, Key last);

 private:
  void clear(size_t capacity) {
    leaves_.clear(), leaves_.reserve(capacity / kFanOut + 1);
    size_ = 0;
  }

  void admit(Leaf& leaf, int count);
  template <Method kMethod> void settle_by();
  template <Method kMethod> void pass_over_all(int64_t passes);
  template <Method kMethod> void search_tree();
  template <Method kMethod> Key decay_under(int32_t number, const Box& box, uint32_t index);
  template <Method kMethod> bool decay_leaf(Leaf& leaf, const Box& box);
  bool keep(Key key);
  void collect(const std::vector<Leaf>& leaves);
  void refill(const std::vector<Leaf>& leaves);

  Rule rule_;
  float reach_ = 0;  // no lower IoU decays a score
  std::vector<Key>& kept_;
  std::vector<Leaf> leaves_;
  std::vector<Key> bests_;  // by leaf
  int64_t size_ = 0;  // of the candidates that are left
  int64_t room_ = 0;  // under the limit
  int64_t visits_ = 0;  // to nodes and leaves, for the last kept box
  Key last_ = 0;
  std::vector<Candidate> spare_;
  Tree tree_;
  std::vector<Scores> leaders_;  // the best of each child, by node
};

}  // namespace asap::cpu
