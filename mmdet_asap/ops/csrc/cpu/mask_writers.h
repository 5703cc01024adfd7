// Writes a mask that is worked out a strip of kLanes columns at a time, as pixels or as RLE.
//
// A window is the part of the image outside which no pixel is set. Its `rows` and `columns` each
// have a `first` and a `size`. Its scan(strip, visit) calls visit(row, count, lanes) down a strip,
// which says that `count` rows have the pixels of these bits set.
#pragma once

#include <array>
#include <string>
#include <vector>

#include "cpu/buffer.h"
#include "cpu/simd.h"

namespace asap::cpu {

ASAP_INLINE int count_strips(int columns) { return (columns + kLanes - 1) / kLanes; }
ASAP_INLINE int strip_width(int columns, int strip) { return lesser(columns - strip * kLanes, kLanes); }
ASAP_INLINE uint64_t first_lanes(int count) { return ~uint64_t(0) >> (kLanes - count); }

// Each byte's bits as eight bytes.
inline constexpr auto kUnpacked = [] {
  std::array<std::array<uint8_t, 8>, 256> table{};
  for (int byte = 0; byte < 256; ++byte) {
    for (int bit = 0; bit < 8; ++bit) table[byte][bit] = byte >> bit & 1;
  }
  return table;
}();

// Sets, in zeroed pixels, those of `lanes`, which lie in the first `width`.
ASAP_INLINE void unpack(uint64_t lanes, int width, uint8_t* pixels) {
  if (lanes == ~uint64_t(0)) return void(memset(pixels, 1, kLanes));
  int x = 0;
  for (; lanes && x + 8 <= width; x += 8, lanes >>= 8) {
    memcpy(pixels + x, &kUnpacked[lanes & 255], 8);
  }
  for (; lanes; ++x, lanes >>= 1) pixels[x] = lanes & 1;
}

// COCO's text for the runs that end at `ends`. From the fourth on, a run is stored less the one
// two before it. Numbers are signed, five bits to a character, and a sixth says that more follow.
inline std::string compress(const std::vector<uint32_t>& ends) {
  const auto run = [&](size_t i) { return int64_t(ends[i]) - (i ? ends[i - 1] : 0); };
  std::string text;
  for (size_t i = 0; i < ends.size(); ++i) {
    int64_t number = run(i) - (i > 2 ? run(i - 2) : 0);
    for (; number < -16 || number > 15; number >>= 5) text += char('0' + 32 + (number & 31));
    text += char('0' + (number & 31));
  }
  return text;
}

// Fills the image's (height, width) bytes with 0 or 1.
template <class Window>
void write_pixels(Window&& window, size_t height, size_t width, uint8_t* out) {
  const size_t strips = count_strips(window.columns.size), rows = window.rows.size;
  // Kept as bits first, as memory is far quicker to write along rows than down strips.
  const Buffer<uint64_t> packed(strips * rows);
  for (size_t strip = 0; strip < strips; ++strip) {
    window.scan(strip, [&](int row, int count, uint64_t lanes) {
      std::fill_n(&packed[strip * rows + row], count, lanes);
    });
  }
  memset(out, 0, height * width);
  for (size_t row = 0; row < rows; ++row) {
    uint8_t* pixels = out + (window.rows.first + row) * width + window.columns.first;
    for (size_t strip = 0; strip < strips; ++strip) {
      const int count = strip_width(window.columns.size, strip);
      unpack(packed[strip * rows + row], count, pixels + strip * kLanes);
    }
  }
}

// The same mask as the `counts` of COCO's compressed RLE.
template <class Window>
std::string write_rle(Window&& window, uint32_t height, uint32_t width) {
  const uint32_t total = height * width;
  const size_t most_flips = window.rows.size + 1;
  const Buffer<uint32_t> flips(kLanes * most_flips);  // each column's rows unlike the one above
  std::vector<uint32_t> ends;                         // of the runs, which go down the columns
  for (int strip = 0; strip < count_strips(window.columns.size); ++strip) {
    int counts[kLanes] = {};
    uint64_t above = 0;
    const auto note_flips = [&](int row, int, uint64_t lanes) {
      for (uint64_t flipped = lanes ^ above; flipped; flipped &= flipped - 1) {
        const int lane = first_lane(flipped);
        flips[lane * most_flips + counts[lane]++] = window.rows.first + row;
      }
      above = lanes;
    };
    window.scan(strip, note_flips);
    note_flips(window.rows.size, 1, 0);
    for (int lane = 0; lane < kLanes; ++lane) {
      const uint32_t column = window.columns.first + strip * kLanes + lane;
      for (int i = 0; i < counts[lane]; ++i) {
        const uint32_t end = column * height + flips[lane * most_flips + i];
        if (!ends.empty() && ends.back() == end) {
          ends.pop_back();  // the run goes on from the foot of one column to the top of the next
        } else {
          ends.push_back(end);
        }
      }
    }
  }
  if (ends.empty() || ends.back() != total) ends.push_back(total);
  return compress(ends);
}

}  // namespace asap::cpu
