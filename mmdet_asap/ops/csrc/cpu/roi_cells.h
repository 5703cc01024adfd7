// Moves a tile of channels between a tensor, of any layout and type, and cells of fp32.
#pragma once

#include <algorithm>
#include <utility>

#include "core/problems.h"
#include "cpu/simd.h"

namespace asap::cpu::roi {

constexpr int kTile = 16;   // channels; with 32, the window outgrows a 1 MB cache
constexpr int kBlock = 16;  // cells that are read together

struct alignas(64) Cell {
  float channels[kTile];
};

using Words = uint32_t __attribute__((vector_size(4 * kWidth)));
using Shorts = uint16_t __attribute__((vector_size(2 * kWidth)));

using cpu::store;

// Rounds to the nearest bf16, ties to even.
template <class T>
ASAP_INLINE T to_bfloat16(T bits) {
  return (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

ASAP_INLINE void store(uint16_t* to, Floats values) {
  const Shorts rounded = __builtin_convertvector(to_bfloat16(Words(values)), Shorts);
  memcpy(to, &rounded, sizeof rounded);
}

ASAP_INLINE void store(float* to, float value) { *to = value; }
ASAP_INLINE void store(uint16_t* to, float value) { *to = uint16_t(to_bfloat16(to_bits(value))); }

ASAP_INLINE void prefetch(uintptr_t address) {
  __builtin_prefetch(reinterpret_cast<const void*>(address), 0, /*into L2*/ 2);
}

template <DType kType>
ASAP_INLINE Floats widen(const void* data, int64_t at) {
  if constexpr (kType == DType::kFloat) return load(static_cast<const float*>(data) + at);
  Shorts narrow;
  memcpy(&narrow, static_cast<const uint16_t*>(data) + at, sizeof narrow);
  const Words bits = __builtin_convertvector(narrow, Words);
  if constexpr (kType == DType::kBFloat16) return Floats(bits << 16);
  // from_half, on a vector
  const Flags magnitude = Flags(bits & 0x7fff);
  const Floats subnormal = __builtin_convertvector(magnitude, Floats) * (1.f / (1 << 24));
  const Flags normal = (magnitude << 13) + (112 << 23) + ((magnitude >= 0x7c00) & (112 << 23));
  return Floats((bits & 0x8000) << 16 | Words(magnitude < 0x400 ? Flags(subnormal) : normal));
}

// Swaps the lanes of `a` that have bit kStep with the lanes of `b` that lack it.
template <int kStep, int... kLane>
ASAP_INLINE void swap_lanes(Floats& a, Floats& b, std::integer_sequence<int, kLane...>) {
#ifdef __clang__
#define ASAP_SHUFFLE(...) __builtin_shufflevector(a, b, __VA_ARGS__)
#else
#define ASAP_SHUFFLE(...) __builtin_shuffle(a, b, Flags{__VA_ARGS__})
#endif
  const Floats low = ASAP_SHUFFLE((kLane & kStep ? kLane + kWidth - kStep : kLane)...);
  b = ASAP_SHUFFLE((kLane & kStep ? kLane + kWidth : kLane + kStep)...), a = low;
#undef ASAP_SHUFFLE
}

template <int kStep = kWidth / 2>
ASAP_INLINE void transpose(Floats (&square)[kWidth]) {
#pragma GCC unroll 16
  for (int i = 0; i < kWidth; ++i) {
    if (i & kStep) continue;
    swap_lanes<kStep>(square[i], square[i + kStep], std::make_integer_sequence<int, kWidth>());
  }
  if constexpr (kStep > 1) transpose<kStep / 2>(square);
}

// Reads kBlock cells of a row from `at` on, of which `cells` lie in the map. The rest become 0.
template <DType kType>
void read_block(const Maps& maps, int64_t at, int cells, int channels, Cell* to) {
  // Asks for the block below. That may lie past the maps, where a pointer is undefined.
  constexpr int64_t kBytes = kType == DType::kFloat ? 4 : 2;
  const int64_t step = maps.channel_stride == 1 ? maps.x_stride : maps.channel_stride;
  const uintptr_t below = reinterpret_cast<uintptr_t>(maps.data) + (at + maps.y_stride) * kBytes;
  for (int i = 0; i < kBlock; ++i) prefetch(below + i * step * kBytes);

  if (channels == kTile && maps.channel_stride == 1) {
    for (int x = 0; x < kBlock; ++x) {
      for (int c = 0; c < kTile; c += kWidth) {
        store(to[x].channels + c,
              x < cells ? widen<kType>(maps.data, at + x * maps.x_stride + c) : Floats{});
      }
    }
  } else if (channels == kTile && maps.x_stride == 1 && cells >= kBlock) {
    for (int c = 0; c < kTile; c += kWidth) {
      for (int x = 0; x < kBlock; x += kWidth) {
        Floats square[kWidth];
#pragma GCC unroll 16
        for (int i = 0; i < kWidth; ++i) {
          square[i] = widen<kType>(maps.data, at + (c + i) * maps.channel_stride + x);
        }
        transpose(square);
#pragma GCC unroll 16
        for (int i = 0; i < kWidth; ++i) store(to[x + i].channels + c, square[i]);
      }
    }
  } else {
    std::fill_n(to, kBlock, Cell{});
    for (int c = 0; c < channels; ++c) {
      for (int x = 0; x < lesser(cells, kBlock); ++x) {
        to[x].channels[c] = maps.load(at + c * maps.channel_stride + x * maps.x_stride);
      }
    }
  }
}

template <class Out>
void write_cells(const Cell* cell, size_t bins, int channels, Out* out, size_t stride) {
  for (size_t bin = 0; bin < bins; ++bin, ++cell, out += stride) {
    if (channels == kTile) {
      for (int c = 0; c < kTile; c += kWidth) store(out + c, load(cell->channels + c));
    } else {
      for (int c = 0; c < channels; ++c) store(out + c, cell->channels[c]);
    }
  }
}

template <class Out>
void write_planes(const Cell* cells, size_t bins, int channels, Out* out) {
  size_t bin = 0;
  for (; channels == kTile && bin + kWidth <= bins; bin += kWidth) {
    for (int c = 0; c < kTile; c += kWidth) {
      Floats square[kWidth];
#pragma GCC unroll 16
      for (int i = 0; i < kWidth; ++i) square[i] = load(cells[bin + i].channels + c);
      transpose(square);
#pragma GCC unroll 16
      for (int i = 0; i < kWidth; ++i) store(out + (c + i) * bins + bin, square[i]);
    }
  }
  for (; bin < bins; ++bin) {
    for (int c = 0; c < channels; ++c) store(out + c * bins + bin, cells[bin].channels[c]);
  }
}

}  // namespace asap::cpu::roi
