// Greedy NMS, a window of candidates at a time, until each image has reached its limit.
//
// The whole grid compares the window with the kept boxes and with itself, 32 x 32 pairs to a warp.
// One block an image then settles it from the bit masks. Only one window's masks exist at a time.
#pragma once

#include "cuda/suppress.cuh"

namespace asap::cuda::hard {

// A word is 32 candidates, or a bit for each of them.
constexpr uint32_t kWindow = 1024, kWords = kWindow / kWarp;

template <class Input>
struct Plan {
  using Item = Entry<typename Input::Tag>;

  Input input;
  Candidates candidates;
  Output out;  // its counts are the boxes kept so far
  Rule rule;
  uint32_t words;    // in the largest window
  Item* kept;        // (batch, limit)
  uint32_t* masks;   // (batch, words, 32 * words): whom of a word a candidate loses to, if kept
  uint32_t* struck;  // (batch, words): who lost to a box from an earlier window

  ASAP_DEVICE uint32_t& mask(int64_t image, uint32_t word, uint32_t candidate) const {
    return masks[(image * words + word) * words * kWarp + candidate];
  }
};

struct Window {
  int64_t image, first_place;
  uint32_t size;  // 0 once the image is finished
  uint32_t kept;  // before it
};

template <class Input>
ASAP_DEVICE uint32_t kept_before(const Plan<Input>& plan, int64_t image, uint32_t start) {
  return start > 0 ? uint32_t(plan.out.counts[image]) : 0;
}

template <class Input>
ASAP_DEVICE Window window_at(const Plan<Input>& plan, int64_t image, uint32_t start) {
  const uint32_t count = plan.candidates.counts[image], kept = kept_before(plan, image, start);
  const bool finished = start >= count || kept == uint32_t(plan.out.limit);
  return {image, image * plan.candidates.room + start,
          finished ? 0 : lesser(count - start, kWindow), kept};
}

// Past the window's end, its last candidate stands in.
template <class Input>
ASAP_DEVICE auto entry_of(const Plan<Input>& plan, const Window& window, uint32_t candidate) {
  const int64_t place = window.first_place + lesser(candidate, window.size - 1);
  return plan.input.entry(place, plan.candidates.keys[place]);
}

// A bit for each of the `wanted` lanes whose `other` would suppress this lane's `own`.
template <class Input, class Item>
ASAP_DEVICE uint32_t suppressors(const Plan<Input>& plan, const Item& own, const Item& other,
                                 uint32_t wanted) {
  __shared__ Item staged[kWindow];
  Item* others = staged + warp() * kWarp;
  others[lane()] = {with_offset(other.box, plan.rule.offset), other.tag};
  __syncwarp();
  const Box box = with_offset(own.box, plan.rule.offset);
  const float threshold = threshold_for(plan.rule, own.tag);
  uint32_t bits = 0;
#pragma unroll 8
  for (uint32_t i = 0; i < kWarp; ++i) {
    bits |= uint32_t(may_exceed(others[i].box, box, threshold)) << i;
  }
  bits &= wanted;
  for (uint32_t left = bits; left != 0; left &= left - 1) {
    const int i = __ffs(int(left)) - 1;
    if (!plan.input.compete(own.tag, others[i].tag) || !(iou(others[i].box, box) > threshold)) {
      bits ^= 1u << i;
    }
  }
  __syncwarp();
  return bits;
}

// `theirs` counts the window's words, then those of the kept boxes.
template <class Input>
ASAP_DEVICE void compare_words(const Plan<Input>& plan, const Window& window, uint32_t ours,
                               uint32_t theirs) {
  const uint32_t words = parts_of(window.size, kWarp), candidate = ours * kWarp + lane();
  const bool in_window = theirs < words;
  if (in_window && theirs > ours) return;
  const auto own = entry_of(plan, window, candidate);
  const uint32_t number = (in_window ? theirs : theirs - words) * kWarp + lane();
  const auto* kept = plan.kept + window.image * plan.out.limit;
  const auto other =
      in_window ? entry_of(plan, window, number) : kept[lesser(number, window.kept - 1)];
  const uint32_t bits = suppressors(plan, own, other, theirs == ours ? lower_lanes() : kAllLanes);
  if (in_window) {
    plan.mask(window.image, theirs, candidate) = bits;
  } else {
    const uint32_t struck = __ballot_sync(kAllLanes, bits != 0);
    if (lane() == 0 && struck != 0) {
      atomicOr(&plan.struck[window.image * plan.words + ours], struck);
    }
  }
}

// Returns false, in every thread, if all images are finished.
template <class Input>
ASAP_DEVICE bool compare(const Plan<Input>& plan, uint32_t start) {
  bool unfinished = false;
  uint32_t task = warp() * gridDim.x + blockIdx.x;  // a few tasks spread over all multiprocessors
  for (int64_t image = 0; image < plan.candidates.batch; ++image) {
    const Window window = window_at(plan, image, start);
    unfinished |= window.size > 0;
    if (window.size == 0 || plan.rule.iou_threshold >= 1) continue;
    const uint32_t words = parts_of(window.size, kWarp);
    const uint32_t tasks = words * (words + parts_of(window.kept, kWarp));
    for (; task < tasks; task += gridDim.x * kWords) {
      compare_words(plan, window, task % words, task / words);
    }
    task -= tasks;
  }
  return unfinished;
}

// The lanes of a warp that greedy NMS keeps. Each round fixes at least one more lane.
ASAP_DEVICE uint32_t settle_word(bool alive, uint32_t suppressors) {
  uint32_t kept = 0, guess;
  do {
    guess = kept;
    kept = __ballot_sync(kAllLanes, alive && (suppressors & guess) == 0);
  } while (kept != guess);
  return kept;
}

// A thread for each candidate. The warps take turns.
template <class Input>
ASAP_DEVICE void settle(const Plan<Input>& plan, const Window& window) {
  __shared__ uint32_t kept_words[kWords];
  if (window.size == 0) return;
  const uint32_t own = threadIdx.x, limit = plan.out.limit;
  const bool exists = own < window.size;
  uint32_t masks[kWords];
#pragma unroll
  for (uint32_t word = 0; word < kWords; ++word) {
    const bool compared = exists && word <= warp() && plan.rule.iou_threshold < 1;
    masks[word] = compared ? plan.mask(window.image, word, own) : 0;
  }
  const auto entry = entry_of(plan, window, own);
  uint32_t* struck = plan.struck + window.image * plan.words;
  bool alive = exists && is_finite(entry.box);
  if (alive && window.kept > 0) alive = (struck[warp()] >> lane() & 1) == 0;

  uint32_t total = window.kept, row = window.kept;
#pragma unroll
  for (uint32_t word = 0; word < kWords; ++word) {
    if (word * kWarp >= window.size || total >= limit) break;
    if (warp() == word) {
      const uint32_t kept = settle_word(alive, masks[word]);
      if (lane() == 0) kept_words[word] = kept;
    }
    __syncthreads();
    const uint32_t kept = kept_words[word];
    alive &= (masks[word] & kept) == 0;
    if (warp() >= word) row += __popc(warp() == word ? kept & lower_lanes() : kept);
    total += __popc(kept);
  }
  if (alive && row < limit) {
    plan.kept[window.image * limit + row] = entry;
    plan.out.write(window.image * limit + row, entry.box,
                   plan.candidates.keys[window.first_place + own]);
  }
  if (own < plan.words) struck[own] = 0;
  if (own == 0) plan.out.counts[window.image] = lesser(total, limit);
  __syncthreads();
}

template <class Input>
__global__ void __launch_bounds__(kWindow) kernel(ASAP_PLAN Plan<Input> plan) {
  const int64_t batch = plan.candidates.batch, limit = plan.out.limit;
  for (int64_t image = grid_thread(); image < batch; image += grid_threads()) {
    plan.out.counts[image] = 0;
  }
  uint32_t start = 0;
  for (; compare(plan, start); start += kWindow) {
    sync_grid();
    for (int64_t image = blockIdx.x; image < batch; image += gridDim.x) {
      settle(plan, window_at(plan, image, start));
    }
    sync_grid();
  }
  for (int64_t row = grid_thread(); row < batch * limit; row += grid_threads()) {
    if (row % limit >= kept_before(plan, row / limit, start)) plan.out.pad(row);
  }
}

inline Rule rule_of(float iou_threshold) { return {Method::kHard, iou_threshold, 0, 0, 0}; }

// One launch. The rule's thresholds are on the device.
template <class Input>
void suppress(const Input& input, const Candidates& candidates, const Rule& rule, const Output& out,
              Queue& queue) {
  const int64_t batch = candidates.batch;
  const uint32_t words = parts_of(lesser(candidates.room, kWindow), kWarp);
  const Plan<Input> plan{input,
                         candidates,
                         out,
                         rule,
                         words,
                         queue.scratch<typename Plan<Input>::Item>(batch * out.limit),
                         queue.scratch<uint32_t>(batch * words * words * kWarp),
                         queue.scratch<uint32_t>(batch * words)};
  // Four tasks occupy a multiprocessor's four schedulers.
  launch_together(kernel<Input>, parts_of(batch * words * words, 4), kWindow, plan, queue);
}

}  // namespace asap::cuda::hard
