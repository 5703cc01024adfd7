// A mask is made of cells, and the image of pixels. Bilinear sampling is separable: rows of cells
// are stretched across a strip of kLanes pixels, and each row of the strip then blends two of them.
#include "cpu/paste_masks.h"

#include <cmath>
#include <vector>

#include "cpu/mask_writers.h"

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

// The pixels around one box, as mask_writers.h reads them.
class Window {
 public:
  Window(const PasteProblem& problem, int64_t index)
      : Window(problem, index, is_finite(problem.boxes[index]) ? problem.boxes[index] : kNowhere) {}

  template <class Visit>
  void scan(int strip, Visit visit) const {
    const uint64_t inside = first_lanes(strip_width(columns.size, strip));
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
    const int left = strip * kLanes, width = strip_width(columns.size, strip);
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

}  // namespace

void paste_mask(const PasteProblem& problem, int64_t index, uint8_t* out) {
  write_pixels(Window(problem, index), problem.height, problem.width, out);
}

std::string paste_mask_rle(const PasteProblem& problem, int64_t index) {
  return write_rle(Window(problem, index), problem.height, problem.width);
}

}  // namespace asap::cpu
