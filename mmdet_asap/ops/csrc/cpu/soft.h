// Soft-NMS. Scores only fall, so boxes are kept in the order of their last keys, and a candidate
// has no say in what is kept ahead of its first key. So with a limit the best few are tried alone.
#pragma once

#include "cpu/groups.h"
#include "cpu/pile.h"
#include "cpu/ranking.h"
#include "cpu/sort.h"

namespace asap::cpu {

// The kept keys with their decayed scores, ranked. The first `limit` are exact.
template <class Input>
std::vector<Key> soften(const Input& input, const Source& source, float floor, const Rule& rule,
                        int32_t limit) {
  const auto label_of = [&](Key key) { return input.tag(key_index(key)); };
  const auto box_of = [&](uint32_t index) { return with_offset(input.box(index), rule.offset); };
  Ranking ranking(&source, 1, greater(floor, rule.min_score));
  Slice slice{nullptr, 0};
  std::vector<Key> tried, kept;
  Pile pile(rule, kept);
  for (int64_t wanted = int64_t(limit) + limit / 2; limit > 0;) {
    if (2 * wanted >= source.maps.size()) {  // all are tried, so no order is needed
      tried.insert(tried.end(), slice.keys, slice.keys + slice.size);
      slice = ranking.rest();
      wanted = kMaxCandidates;
    }
    ranking.append(slice, wanted - int64_t(tried.size()), tried);
    const bool all = slice.size == 0 && ranking.finished();
    const Key last = all ? UINT64_MAX : tried.back();
    kept.clear();
    for_each_group(tried.data(), tried.size(), input.groups, label_of, [&](Key* keys, size_t size) {
      pile.fill(keys, size, box_of);
      pile.settle(threshold_for(rule, label_of(keys[0])), limit, last);
    });
    const auto is_unsure = [last](Key key) { return key > last; };
    kept.erase(std::remove_if(kept.begin(), kept.end(), is_unsure), kept.end());
    if (all || kept.size() >= size_t(limit)) break;
    const int64_t need = likely_need(limit, int64_t(kept.size()), wanted);
    // A round repeats the last one, so rounds grow. Where hardly any is kept, one round does all.
    wanted += need > 4 * source.maps.size() ? need : clamp(need, wanted / 2, 2 * wanted);
  }
  sort_keys(kept.data(), tried.data(), kept.size());
  return kept;
}

}  // namespace asap::cpu
