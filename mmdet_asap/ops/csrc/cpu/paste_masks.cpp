// A mask is made of cells, and the image of pixels. Bilinear sampling is separable: rows of cells
// are stretched across a strip of kLanes pixels, and each row of the strip then blends two of them.
#include "cpu/paste_masks.h"

#include <array>
#include <cmath>
#include <vector>

#include "cpu/buffer.h"
#include "cpu/simd.h"

namespace asap::cpu {
namespace {

// Zero cells on each side of a mask. A sample far outside it lies between two of them.
constexpr int kBorder = 2;

// The pixels along one axis that a box reaches, and where each one samples the bordered mask.
struct Axis {
  Axis(float low, float high, int pixels, int mask_size)
      : first(int(clamp(std::floor(low) - 1, 0.f, float(pixels)))),
        size(int(clamp(std::ceil(high) + 1, float(first), float(pixels))) - first),
        cells(size),
        spans(size),
        weights(size + kWidth) {
    for (int i = 0; i < size; ++i) {
      float grid = (float(first + i) + 0.5f - low) / (high - low) * 2 - 1;
      if (std::fabs(grid) == infinity()) grid = 0;  // a box without extent shows its middle
      const float at =
          clamp((grid + 1) * (float(mask_size) / 2) - 0.5f, -float(kBorder), float(mask_size));
      const float cell = at == at ? std::floor(at) : -kBorder;
      cells[i] = int(cell) + kBorder, weights[i] = at - cell;
    }
    for (int i = size - 1; i >= 0; --i) {
      spans[i] = i + 1 < size && cells[i + 1] == cells[i] ? spans[i + 1] + 1 : 1;
    }
  }

  const int first, size;
  Buffer<int32_t> cells;
  Buffer<int32_t> spans;       // how many pixels, from this one on, have its cell
  std::vector<float> weights;  // of the next cell. NaN, from 0 / 0, leaves the pixel unset.
};

// The pixels around one box. A strip is kLanes of its columns.
class Window {
 public:
  Window(const PasteProblem& problem, int64_t index)
      : Window(problem, index, is_finite(problem.boxes[index]) ? problem.boxes[index] : kNowhere) {}

  int strips() const { return (columns.size + kLanes - 1) / kLanes; }
  int strip_width(int strip) const { return lesser(columns.size - strip * kLanes, kLanes); }

  // Calls visit(row, count, lanes) down a strip: `count` rows have these pixels set.
  template <class Visit>
  void scan(int strip, Visit visit) const {
    const uint64_t inside = ~uint64_t(0) >> (kLanes - strip_width(strip));
    alignas(64) float lines[2][kLanes + kWidth] = {};
    float *upper = lines[0], *lower = lines[1];
    for (int row = 0; row < rows.size; row += rows.spans[row]) {
      const int cell = rows.cells[row], last = row + rows.spans[row] - 1;
      if (row > 0 && cell == rows.cells[row - 1] + 1) {
        std::swap(upper, lower);
      } else {
        stretch(cell, strip, upper);
      }
      stretch(cell + 1, strip, lower);
      const auto lanes = [&](int i) { return blend(upper, lower, rows.weights[i]) & inside; };
      // A blend is monotonic in its weight, even as rounded: ends that agree speak for the span.
      const uint64_t top = lanes(row);
      if (row == last || top == lanes(last)) {
        visit(row, rows.spans[row], top);
      } else {
        for (int i = row; i <= last; ++i) visit(i, 1, lanes(i));
      }
    }
  }

  const Axis columns, rows;

 private:
  static constexpr Box kNowhere{-1, -1, -1, -1};

  Window(const PasteProblem& problem, int64_t index, const Box& box)
      : columns(box.x1, box.x2, problem.width, problem.masks.width),
        rows(box.y1, box.y2, problem.height, problem.masks.height),
        threshold_(problem.threshold),
        pitch_(problem.masks.width + 2 * kBorder),
        cells_(pitch_ * (problem.masks.height + 2 * kBorder)) {
    const Maps masks = problem.masks;
    for (int y = 0; y < masks.height; ++y) {
      float* row = &cells_[(y + kBorder) * pitch_ + kBorder];
      for (int x = 0; x < masks.width; ++x) row[x] = masks.load(masks.offset(index, 0, y, x));
    }
  }

  // A vector may run past its span, where the next one overwrites it. That saves a gather.
  void stretch(int cell_row, int strip, float* __restrict line) const {
    const int left = strip * kLanes, width = strip_width(strip);
    for (int i = 0; i < width; i += lesser(columns.spans[left + i], kWidth)) {
      const float* pair = &cells_[cell_row * pitch_ + columns.cells[left + i]];
      const Floats values = pair[0] + (pair[1] - pair[0]) * load(&columns.weights[left + i]);
      memcpy(line + i, &values, sizeof values);
    }
  }

  ASAP_INLINE uint64_t blend(const float* upper, const float* lower, float weight) const {
    uint64_t lanes = 0;
    for (int i = 0; i < kLanes; i += kWidth) {
      const Floats values = load(upper + i) + (load(lower + i) - load(upper + i)) * weight;
      lanes |= uint64_t(bits(values >= threshold_)) << i;
    }
    return lanes;
  }

  const float threshold_;
  const size_t pitch_;
  std::vector<float> cells_;
};

// Each byte's bits as eight bytes.
constexpr auto kUnpacked = [] {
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
std::string compress(const std::vector<uint32_t>& ends) {
  const auto run = [&](size_t i) { return int64_t(ends[i]) - (i ? ends[i - 1] : 0); };
  std::string text;
  for (size_t i = 0; i < ends.size(); ++i) {
    int64_t number = run(i) - (i > 2 ? run(i - 2) : 0);
    for (; number < -16 || number > 15; number >>= 5) text += char('0' + 32 + (number & 31));
    text += char('0' + (number & 31));
  }
  return text;
}

}  // namespace

void paste_mask(const PasteProblem& problem, int64_t index, uint8_t* out) {
  const Window window(problem, index);
  const size_t width = problem.width, strips = window.strips(), rows = window.rows.size;
  // Kept as bits first, as memory is far quicker to write along rows than down strips.
  const Buffer<uint64_t> packed(strips * rows);
  for (size_t strip = 0; strip < strips; ++strip) {
    window.scan(strip, [&](int row, int count, uint64_t lanes) {
      std::fill_n(&packed[strip * rows + row], count, lanes);
    });
  }
  memset(out, 0, problem.height * width);
  for (size_t row = 0; row < rows; ++row) {
    uint8_t* pixels = out + (window.rows.first + row) * width + window.columns.first;
    for (size_t strip = 0; strip < strips; ++strip) {
      unpack(packed[strip * rows + row], window.strip_width(strip), pixels + strip * kLanes);
    }
  }
}

std::string paste_mask_rle(const PasteProblem& problem, int64_t index) {
  const Window window(problem, index);
  const uint32_t height = problem.height, total = height * problem.width;
  const size_t most_flips = window.rows.size + 1;
  const Buffer<uint32_t> flips(kLanes * most_flips);  // each column's rows unlike the one above
  std::vector<uint32_t> ends;                         // of the runs, which go down the columns
  for (int strip = 0; strip < window.strips(); ++strip) {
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
