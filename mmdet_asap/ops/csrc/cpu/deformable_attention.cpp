// For each query, one vector pass turns the points of all heads into four cells and four factors
// each. A second pass sums those cells' channels. A corner outside its map is left out.
#include "cpu/deformable_attention.h"

#include <vector>

#include "cpu/simd.h"

namespace asap::cpu {
namespace {

using Halves = uint16_t __attribute__((vector_size(2 * kWidth)));

ASAP_INLINE Floats load_values(const float* values) { return load(values); }
ASAP_INLINE float load_value(const float* values) { return *values; }
ASAP_INLINE float load_value(const uint16_t* values) { return from_bfloat16(*values); }

ASAP_INLINE Floats load_values(const uint16_t* values) {
  using Words = uint32_t __attribute__((vector_size(4 * kWidth)));
  Halves halves;
  memcpy(&halves, values, sizeof halves);
  return Floats(__builtin_convertvector(halves, Words) << 16);
}

// The level of each of a query's points, and what `find` makes of the points.
struct Corners {
  const int64_t size;
  std::vector<int32_t> heights, widths, starts;
  std::vector<int32_t> cells;  // (4, size). -1 is outside the map.
  std::vector<float> factors;

  explicit Corners(const AttentionProblem& p)
      : size(p.heads * p.levels * p.per_level), cells(4 * size), factors(4 * size) {
    for (int64_t head = 0; head < p.heads; ++head) {
      for (int64_t level = 0, start = 0; level < p.levels; ++level) {
        const int64_t height = p.shapes[2 * level], width = p.shapes[2 * level + 1];
        heights.insert(heights.end(), p.per_level, int32_t(height));
        widths.insert(widths.end(), p.per_level, int32_t(width));
        starts.insert(starts.end(), p.per_level, int32_t(start));
        start += height * width;
      }
    }
  }

  void find(const float* points, const float* weights) {
    for (int corner = 0; corner < 4; ++corner) {
      find(corner / 2, corner % 2, size, points, weights, heights.data(), widths.data(),
           starts.data(), cells.data() + corner * size, factors.data() + corner * size);
    }
  }

  static void find(int down, int right, int64_t size, const float* points, const float* weights,
                   const int32_t* heights, const int32_t* widths, const int32_t* starts,
                   int32_t* __restrict cells, float* __restrict factors) {
    // The bounds also take NaN outside the map, and keep the conversions defined.
    const auto bounded = [](float at, int32_t side) {
      return lesser(float(side) + 1, greater(-2.f, at * float(side) - 0.5f));
    };
    for (int64_t i = 0; i < size; ++i) {
      const float x = bounded(points[2 * i], widths[i]), y = bounded(points[2 * i + 1], heights[i]);
      const int32_t left = int32_t(x + 2) - 2, top = int32_t(y + 2) - 2;
      const float across = x - float(left), along = y - float(top);
      const int32_t column = left + right, row = top + down;
      const bool is_inside =
          (uint32_t(column) < uint32_t(widths[i])) & (uint32_t(row) < uint32_t(heights[i]));
      cells[i] = is_inside ? starts[i] + row * widths[i] + column : -1;
      factors[i] = weights[i] * (right ? across : 1 - across) * (down ? along : 1 - along);
    }
  }
};

// Calls add(corner, values, factor) for each corner of one head's points that is in its map.
template <class Value, class Add>
ASAP_INLINE void for_each_corner(const Corners& corners, int64_t first, int64_t end,
                                 const Value* values, int64_t step, Add add) {
  for (int64_t i = first; i < end; ++i) {
#pragma GCC unroll 4
    for (int corner = 0; corner < 4; ++corner) {
      const int64_t at = corner * corners.size + i, cell = corners.cells[at];
      if (cell >= 0) add(corner, values + cell * step, corners.factors[at]);
    }
  }
}

// Each corner has its own sums, so that the additions need not wait for each other.
template <int kVectors, class Value>
ASAP_INLINE void sum_channels(const Corners& corners, int64_t first, int64_t end,
                              const Value* values, int64_t step, float* out) {
  Floats sums[4][kVectors] = {};
  for_each_corner(corners, first, end, values, step, [&](int corner, const Value* own, float factor) {
    for (int v = 0; v < kVectors; ++v) sums[corner][v] += load_values(own + v * kWidth) * factor;
  });
  for (int v = 0; v < kVectors; ++v) {
    store(out + v * kWidth, (sums[0][v] + sums[1][v]) + (sums[2][v] + sums[3][v]));
  }
}

template <class Value>
void attend(const AttentionProblem& p, int64_t first_query, int64_t end_query) {
  Corners corners(p);
  const int64_t step = p.heads * p.channels, per_head = p.levels * p.per_level;
  for (int64_t query = first_query; query < end_query; ++query) {
    corners.find(p.points + 2 * query * corners.size, p.weights + query * corners.size);
    const Value* const image = static_cast<const Value*>(p.values) + query / p.queries * p.cells * step;
    for (int64_t head = 0; head < p.heads; ++head) {
      const int64_t first = head * per_head, end = first + per_head;
      const Value* const values = image + head * p.channels;
      float* const out = p.out + query * step + head * p.channels;
      int64_t c = 0;
      for (; c + 2 * kWidth <= p.channels; c += 2 * kWidth) {
        sum_channels<2>(corners, first, end, values + c, step, out + c);
      }
      for (; c + kWidth <= p.channels; c += kWidth) {
        sum_channels<1>(corners, first, end, values + c, step, out + c);
      }
      for (; c < p.channels; ++c) {
        float sums[4] = {};
        for_each_corner(corners, first, end, values + c, step,
                        [&](int corner, const Value* own, float factor) {
                          sums[corner] += load_value(own) * factor;
                        });
        out[c] = (sums[0] + sums[1]) + (sums[2] + sums[3]);
      }
    }
  }
}

}  // namespace

void deformable_attention(const AttentionProblem& problem, int64_t first, int64_t end) {
  (problem.bfloat16 ? attend<uint16_t> : attend<float>)(problem, first, end);
}

}  // namespace asap::cpu
