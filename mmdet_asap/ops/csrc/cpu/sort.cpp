// Two radix passes deal the keys into many more buckets than there are keys, which leaves little
// for an insertion sort. A comparison sort would spend its time on mispredicted branches.
#include "cpu/sort.h"

#include <algorithm>

#include "cpu/buffer.h"

namespace asap::cpu {
namespace {

constexpr size_t kFew = 24;
constexpr int kMaxDigitBits = 11;

int bit_width(uint64_t value) { return 64 - __builtin_clzll(value | 1); }

ASAP_INLINE void insertion_sort(Key* keys, size_t size) {
  for (size_t i = 1; i < size; ++i) {
    const Key key = keys[i];
    if (keys[i - 1] <= key) continue;
    size_t at = i;
    for (; at > 0 && keys[at - 1] > key; --at) keys[at] = keys[at - 1];
    keys[at] = key;
  }
}

// `bucket` maps keys, in order, to numbers of 2 * bits bits.
template <class Bucket>
void bucket_sort(Key* keys, Key* spare, size_t size, int bits, Bucket bucket) {
  Buffer<uint32_t> buffer(2 * size);
  uint32_t *buckets = buffer.data(), *spare_buckets = buckets + size;
  for (size_t i = 0; i < size; ++i) buckets[i] = bucket(keys[i]);

  const uint32_t digits = 1u << bits, mask = digits - 1;
  uint32_t low[1 << kMaxDigitBits], high[1 << kMaxDigitBits];
  std::fill_n(low, digits, 0);
  std::fill_n(high, digits, 0);
  for (size_t i = 0; i < size; ++i) ++low[buckets[i] & mask], ++high[buckets[i] >> bits];
  for (uint32_t digit = 0, lows = 0, highs = 0; digit < digits; ++digit) {
    const uint32_t low_count = low[digit], high_count = high[digit];
    low[digit] = lows, high[digit] = highs;
    lows += low_count, highs += high_count;
  }
  for (size_t i = 0; i < size; ++i) {
    const uint32_t number = buckets[i], at = low[number & mask]++;
    spare[at] = keys[i], spare_buckets[at] = number;
  }
  for (size_t i = 0; i < size; ++i) {
    const uint32_t number = spare_buckets[i], at = high[number >> bits]++;
    keys[at] = spare[i], buckets[at] = number;
  }

  // A crowded bucket has a narrower range, so it spreads out when it is sorted alone.
  for (size_t i = 0; i + kFew < size; i += kFew) {
    if (buckets[i] != buckets[i + kFew]) continue;
    const auto crowd = std::equal_range(buckets, buckets + size, buckets[i]);
    sort_keys(keys + (crowd.first - buckets), spare, crowd.second - crowd.first);
    i = crowd.second - buckets - kFew;
  }
  insertion_sort(keys, size);
}

}  // namespace

void sort_keys(Key* keys, Key* spare, size_t size) {
  if (size <= kFew) return insertion_sort(keys, size);
  if (std::is_sorted(keys, keys + size)) return;  // as a head's candidates are, on their way to NMS
  Key first = keys[0], last = keys[0];
  for (size_t i = 0; i < size; ++i) first = lesser(first, keys[i]), last = greater(last, keys[i]);
  const int bits = lesser((bit_width(size) + 5) / 2, kMaxDigitBits);

  // Around zero, where logits lie, a float's bits would waste most buckets on tiny magnitudes.
  const float top = key_score(first), bottom = key_score(last);
  const float last_bucket = float((1 << 2 * bits) - 1), scale = last_bucket / (top - bottom);
  if (top > 0 && bottom < 0 && scale >= FLT_MIN && is_finite(scale)) {
    return bucket_sort(keys, spare, size, bits, [=](Key key) {
      return uint32_t(int32_t(lesser((top - key_score(key)) * scale, last_bucket)));
    });
  }
  const int shift = greater(bit_width(last - first) - 2 * bits, 0);
  bucket_sort(keys, spare, size, bits, [=](Key key) { return uint32_t((key - first) >> shift); });
}

}  // namespace asap::cpu
