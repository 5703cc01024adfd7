// A hash of a run of bytes. Each 32-bit word is scrambled together with its position, and the
// results are summed. A sum has no order, so every vector width gives the same value.
#include "cpu/simd.h"

namespace asap::cpu {
namespace {

using Words = uint32_t __attribute__((vector_size(4 * kWidth)));

constexpr uint32_t kPositionStep = 0x9e3779b9;

// Every step can be undone, so one changed word always changes the sums.
template <class T>
ASAP_INLINE void add(T word, T position, T& low, T& high) {
  word += position;
  word = (word ^ word >> 16) * 0x7feb352du;
  word ^= word >> 15;
  low += word;
  word *= 0x846ca68bu;
  high += word ^ word >> 16;
}

}  // namespace

uint64_t hash_bytes(const char* bytes, int64_t size) {
  Words lows = {}, highs = {}, positions;
  for (int lane = 0; lane < kWidth; ++lane) positions[lane] = uint32_t(lane) * kPositionStep;
  int64_t at = 0;
  for (; at + 4 * kWidth <= size; at += 4 * kWidth, positions += kWidth * kPositionStep) {
    Words words;
    memcpy(&words, bytes + at, sizeof words);
    prefetch_ahead(bytes + at, 4096);
    add(words, positions, lows, highs);
  }
  uint32_t low = 0, high = 0, word;
  for (int lane = 0; lane < kWidth; ++lane) low += lows[lane], high += highs[lane];
  for (; at + 4 <= size; at += 4) {
    memcpy(&word, bytes + at, 4);
    add(word, uint32_t(at / 4) * kPositionStep, low, high);
  }
  if (at < size) {
    word = 0;
    memcpy(&word, bytes + at, size - at);
    add(word, uint32_t(at / 4) * kPositionStep, low, high);
  }
  return uint64_t(high) << 32 | low;
}

}  // namespace asap::cpu
