// A map is made of cells, and the image of pixels. Rows of cells are stretched across a strip of
// pixels, and each row of the strip then blends three of them. Where all those cells lie on one side
// of the threshold, so do the pixels, and nothing is computed.
#include "cpu/resize_masks.h"

#include "cpu/mask_writers.h"

namespace asap::cpu {
namespace {

static_assert(kStripWidth == kLanes);

struct Sample {
  int places[2];
  float weights[2];
};

Sample sample_at(float at, int size) {
  const int low = lesser(int(at = greater(at, 0.f)), size - 1);
  const float share = lesser(at - float(low), 1.f);
  return {{low, lesser(low + 1, size - 1)}, {1 - share, share}};
}

// As torch's interpolate, without align_corners.
Sample bilinear(int pixel, int from, int to) {
  return sample_at(float(from) / float(to) * (float(pixel) + 0.5f) - 0.5f, from);
}

// As MMDetection's aligned_bilinear.
Sample aligned_bilinear(int pixel, int from, int to) {
  const int factor = to / from;
  return sample_at(float(pixel - factor / 2) / float(factor), from);
}

// The resized values of one map in one strip. Rows must be asked for from the top down.
class Strip {
 public:
  enum Side { kMixed = 0, kAbove = 1, kBelow = 2 };

  Strip(const ResizeProblem& problem, int64_t index, int strip)
      : width(strip_width(problem.columns.size, strip)),
        rows_(problem.rows),
        columns_(problem.columns),
        map_(problem.maps + index * rows_.num_cells * columns_.num_cells),
        left_(strip * kLanes),
        threshold_(problem.threshold) {}

  // Where all the cells that a row of pixels reads lie.
  ASAP_INLINE int side(int row) {
    int shared = kAbove | kBelow;
    for (const auto& cells : rows_.cells) shared &= line_of(cells[row]).side;
    return shared;
  }

  // Calls take(lane, values) for each vector of `count` rows from `row` on, which share their cells,
  // and done(row) after each.
  template <class Take, class Done>
  ASAP_INLINE void blend(int row, int count, Take take, Done done) {
    const float *a = stretched(rows_.cells[0][row]), *b = stretched(rows_.cells[1][row]);
    const float* c = stretched(rows_.cells[2][row]);
    for (const int end = row + count; row < end; ++row) {
      const float u = rows_.weights[0][row], v = rows_.weights[1][row], w = rows_.weights[2][row];
      for (int i = 0; i < kLanes; i += kWidth) {
        take(i, load(a + i) * u + load(b + i) * v + load(c + i) * w);
      }
      done(row);
    }
  }

  // How many rows, from this one on, read its cells.
  ASAP_INLINE int span(int row) const {
    int end = row + 1;
    while (end < rows_.size && rows_.cells[0][end] == rows_.cells[0][row]) ++end;
    return end - row;
  }

  const int width;

 private:
  struct Line {
    alignas(64) float values[kLanes];
    int cell = -1, side;
    bool is_stretched;
  };

  ASAP_INLINE Line& line_of(int cell) {
    Line& line = lines_[cell % 4];
    if (line.cell == cell) return line;
    const int first = columns_.cells[0][left_], end = columns_.cells[2][left_ + width - 1] + 1;
    const float* cells = map_ + int64_t(cell) * columns_.num_cells;
    int above = 0;
    for (int i = first; i < end; ++i) above += cells[i] > threshold_;
    line.cell = cell, line.is_stretched = false;
    line.side = above == 0 ? kBelow : above == end - first ? kAbove : kMixed;
    return line;
  }

  ASAP_INLINE const float* stretched(int cell) {
    Line& line = line_of(cell);
    const float* cells = map_ + int64_t(cell) * columns_.num_cells;
    for (int i = 0; !line.is_stretched && i < kLanes; i += kWidth) {
      const auto tap = [&](int t) {
        return gather(cells, &columns_.cells[t][left_ + i]) * load(&columns_.weights[t][left_ + i]);
      };
      store(line.values + i, tap(0) + tap(1) + tap(2));
    }
    line.is_stretched = true;
    return line.values;
  }

  const Taps &rows_, &columns_;
  const float* const map_;
  const int left_;
  const float threshold_;
  Line lines_[4];
};

// One mask as mask_writers.h reads it. It notes the mask's box and score on the way.
class Window {
 public:
  Window(const ResizeProblem& problem, int64_t index)
      : rows(problem.rows), columns(problem.columns), problem_(problem), index_(index) {}

  template <class Visit>
  void scan(int number, Visit visit) {
    Strip strip(problem_, index_, number);
    const uint64_t inside = first_lanes(strip.width);
    const float threshold = problem_.threshold;
    const bool scored = problem_.scored;
    alignas(64) float values[kLanes];
    double sums[kLanes] = {};
    uint64_t lanes = 0, any = 0;
    const auto note = [&](int row, int count, uint64_t set) {
      if (set) top_ = lesser(top_, row), bottom_ = greater(bottom_, row + count), any |= set;
      visit(row, count, set);
    };
    const auto take = [&](int i, Floats vector) {
      store(values + i, vector);
      lanes |= uint64_t(bits(vector > threshold)) << i;
    };
    const auto done = [&](int row) {
      note(row, 1, lanes &= inside);
      if (scored && lanes) {
        area_ += __builtin_popcountll(lanes);
        for (int i = 0; i < kLanes; ++i) sums[i] += values[i] > threshold ? sigmoid(values[i]) : 0.f;
      }
      lanes = 0;
    };
    for (int row = 0, count; row < rows.size; row += count) {
      count = strip.span(row);
      const int side = strip.side(row);
      if (side == Strip::kBelow || (side == Strip::kAbove && !scored)) {
        note(row, count, side == Strip::kAbove ? inside : 0);
      } else {
        strip.blend(row, count, take, done);
      }
    }
    for (int i = 0; i < strip.width; ++i) sum_ += sums[i];
    if (!any) return;
    left_ = lesser(left_, number * kLanes + first_lane(any));
    right_ = (number + 1) * kLanes - __builtin_clzll(any);
  }

  MaskSummary summary() const {
    if (bottom_ == 0) return {};
    const Box box{float(left_), float(top_), float(right_), float(bottom_)};
    return {box, float(sum_ / (double(area_) + 1e-6))};
  }

  const Taps &rows, &columns;

 private:
  const ResizeProblem& problem_;
  const int64_t index_;
  int left_ = INT32_MAX, top_ = INT32_MAX, right_ = 0, bottom_ = 0;
  int64_t area_ = 0;
  double sum_ = 0;
};

}  // namespace

Taps::Taps(const AxisSizes& sizes, bool aligned) : size(sizes.size), num_cells(sizes.cells) {
  const int room = count_strips(size) * kLanes;
  for (int t = 0; t < kCount; ++t) cells[t].resize(room), weights[t].resize(room);
  const auto upsample = aligned ? aligned_bilinear : bilinear;
  for (int pixel = 0; pixel < size; ++pixel) {
    const Sample second = bilinear(pixel, sizes.cropped, sizes.resized);
    const int lowest = upsample(second.places[0], num_cells, sizes.upsampled).places[0];
    for (int t = 0; t < kCount; ++t) cells[t][pixel] = lesser(lowest + t, num_cells - 1);
    for (int i = 0; i < 2; ++i) {
      const Sample own = upsample(second.places[i], num_cells, sizes.upsampled);
      for (int j = 0; j < 2; ++j) {
        // Only rounding reaches a fourth cell, and then with next to no weight.
        const int t = lesser(own.places[j] - lowest, kCount - 1);
        weights[t][pixel] += second.weights[i] * own.weights[j];
      }
    }
  }
}

MaskSummary resize_mask(const ResizeProblem& problem, int64_t index, uint8_t* out) {
  Window window(problem, index);
  write_pixels(window, problem.rows.size, problem.columns.size, out);
  return window.summary();
}

MaskSummary resize_mask_rle(const ResizeProblem& problem, int64_t index, std::string& out) {
  Window window(problem, index);
  out = write_rle(window, problem.rows.size, problem.columns.size);
  return window.summary();
}

void assign_pixels(const ResizeProblem& problem, const float* scores, int32_t masks, int number,
                   int32_t* owners, int64_t* areas) {
  const size_t height = problem.rows.size;
  const int width = strip_width(problem.columns.size, number);
  std::vector<float> bests(height * kLanes, -infinity());
  std::vector<int32_t> leaders(height * kLanes);
  for (int32_t mask = 0; mask < masks; ++mask) {
    Strip strip(problem, mask, number);
    alignas(64) float values[kLanes];
    int32_t counts[kLanes] = {};
    const float score = scores[mask];
    const auto take = [&](int i, Floats vector) { store(values + i, vector); };
    const auto done = [&](int row) {
      float* __restrict best = &bests[size_t(row) * kLanes];
      int32_t* __restrict leader = &leaders[size_t(row) * kLanes];
      for (int i = 0; i < kLanes; ++i) {
        const float claim = score * sigmoid(values[i]);
        const int32_t is_set = values[i] >= 0;
        leader[i] = claim > best[i] ? 2 * mask + is_set : leader[i];
        best[i] = claim > best[i] ? claim : best[i];
        counts[i] += is_set;
      }
    };
    for (int row = 0, count; row < int(height); row += count) {
      strip.blend(row, count = strip.span(row), take, done);
    }
    areas[2 * mask] = areas[2 * mask + 1] = 0;
    for (int i = 0; i < width; ++i) areas[2 * mask + 1] += counts[i];
  }
  for (size_t row = 0; row < height; ++row) {
    const int32_t* leader = &leaders[row * kLanes];
    std::copy_n(leader, width, owners + row * problem.columns.size + number * kLanes);
    for (int i = 0; i < width; ++i) ++areas[leader[i] & ~1];
  }
}

}  // namespace asap::cpu
