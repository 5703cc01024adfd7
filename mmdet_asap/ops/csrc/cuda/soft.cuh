// Soft-NMS on one image, in rounds.
//
// The whole grid decays every candidate by the last round's kept boxes, in the order in which they
// were kept. The places that are equal modulo kTile then nominate their best. One block runs plain
// Soft-NMS on the nominees for as long as their leader beats every candidate that was left out.
#pragma once

#include "cuda/suppress.cuh"

namespace asap::cuda::soft {

constexpr uint32_t kTile = 256;

template <class Tag>
struct Kept {
  Entry<Tag> entry;  // with the offset
  uint32_t index;
};

template <class Tag>
struct Round {
  Key nominees[kTile];
  Key best_left_out;
  Kept<Tag> kept[kTile];
};

// Its Input must find an entry by the key alone.
template <class Input>
struct Plan {
  Input input;
  Candidates candidates;  // its keys follow the decays, and end as kNoKey
  Output out;             // its count is the boxes kept so far
  Rule rule;
  Round<typename Input::Tag>* round;
};

// kNoKey for the kept box itself, and below min_score.
template <class Input, class Tag>
ASAP_DEVICE Key decayed(const Plan<Input>& plan, Key key, const Entry<Tag>& own,
                        const Kept<Tag>& kept) {
  if (key == kNoKey || key_index(key) == kept.index) return kNoKey;
  if (!plan.input.compete(own.tag, kept.entry.tag)) return key;
  Rule rule = plan.rule;
  rule.iou_threshold = threshold_for(rule, own.tag);
  const Box box = with_offset(own.box, rule.offset);
  const bool touch = may_exceed(kept.entry.box, box, 0.f);
  if (!touch && !(rule.method == Method::kNaive && rule.iou_threshold <= 0)) return key;
  const float score = decay(key_score(key), iou(kept.entry.box, box), rule);
  return score < rule.min_score ? kNoKey : make_key(score, key_index(key));
}

template <class Input>
ASAP_DEVICE void nominate(const Plan<Input>& plan, uint32_t num_kept) {
  __shared__ Kept<typename Input::Tag> kept[kTile];
  if (threadIdx.x < num_kept) kept[threadIdx.x] = plan.round->kept[threadIdx.x];
  __syncthreads();
  const uint32_t count = plan.candidates.counts[0];
  Key best = kNoKey, left_out = kNoKey;
  for (uint32_t place = grid_thread(); place < count; place += grid_threads()) {
    Key key = plan.candidates.keys[place];
    if (key == kNoKey) continue;
    const auto own = plan.input.entry(place, key);
    if (!is_finite(own.box)) key = kNoKey;
    for (uint32_t i = 0; i < num_kept; ++i) key = decayed(plan, key, own, kept[i]);
    plan.candidates.keys[place] = key;
    left_out = lesser(left_out, greater(best, key));
    best = lesser(best, key);
  }
  if (best != kNoKey) {
    left_out = lesser(left_out, greater(best, offer(&plan.round->nominees[threadIdx.x], best)));
  }
  left_out = best_of_warp(left_out);
  if (lane() == 0 && left_out != kNoKey) offer(&plan.round->best_left_out, left_out);
}

ASAP_DEVICE Key best_of_block(Key key) {
  __shared__ Key warp_bests[kTile / kWarp];
  key = best_of_warp(key);
  if (lane() == 0) warp_bests[warp()] = key;
  __syncthreads();
  for (uint32_t i = 0; i < kTile / kWarp; ++i) key = lesser(key, warp_bests[i]);
  return key;
}

template <class Tag>
ASAP_DEVICE void reopen(Round<Tag>& round) {
  round.nominees[threadIdx.x] = kNoKey;
  if (threadIdx.x == 0) round.best_left_out = kNoKey;
}

// Keeps at least one box if there is a nominee.
template <class Input>
ASAP_DEVICE void settle(const Plan<Input>& plan, uint32_t kept_before) {
  using Tag = typename Input::Tag;
  __shared__ Kept<Tag> leader;
  Round<Tag>& round = *plan.round;
  const Key best_left_out = round.best_left_out;
  Key key = round.nominees[threadIdx.x];
  const Entry<Tag> own = key != kNoKey ? plan.input.entry(0, key) : Entry<Tag>{};
  uint32_t row = kept_before;
  for (; row < uint32_t(plan.out.limit); ++row) {
    const Key best = best_of_block(key);
    if (best >= best_left_out) break;
    if (key == best) {
      const Kept<Tag> kept{{with_offset(own.box, plan.rule.offset), own.tag}, key_index(key)};
      leader = round.kept[row - kept_before] = kept;
      plan.out.write(row, own.box, key);
    }
    __syncthreads();
    key = decayed(plan, key, own, leader);
  }
  reopen(round);
  if (threadIdx.x == 0) *plan.out.counts = row;
}

template <class Input>
__global__ void __launch_bounds__(kTile) kernel(ASAP_PLAN Plan<Input> plan) {
  const uint32_t limit = plan.out.limit;
  if (blockIdx.x == 0) reopen(*plan.round);
  sync_grid();
  uint32_t kept = 0, in_round = 0;
  do {
    nominate(plan, in_round);
    sync_grid();
    if (blockIdx.x == 0) settle(plan, kept);
    sync_grid();
    in_round = uint32_t(*plan.out.counts) - kept;
    kept += in_round;
  } while (in_round > 0 && kept < limit);
  for (uint32_t row = kept + grid_thread(); row < limit; row += grid_threads()) plan.out.pad(row);
}

// One launch. The rule's thresholds are on the device.
template <class Input>
void suppress(const Input& input, const Candidates& candidates, const Rule& rule, const Output& out,
              Queue& queue) {
  const Plan<Input> plan{input, candidates, out, rule,
                         queue.scratch<Round<typename Input::Tag>>(1)};
  launch_together(kernel<Input>, parts_of(candidates.room, kTile), kTile, plan, queue);
}

}  // namespace asap::cuda::soft
