// For each query, one vector pass turns the points of all heads into four addresses and four
// factors each. A second pass sums the channels there, without a branch: a corner outside its map
// reads zeros.
#include "cpu/deformable_attention.h"

#include <vector>

#include "cpu/simd.h"

namespace asap::cpu {
namespace {

ASAP_INLINE Floats load_values(const float* values) { return load(values); }
ASAP_INLINE float load_value(const float* values) { return *values; }
ASAP_INLINE float load_value(const uint16_t* values) { return from_bfloat16(*values); }

ASAP_INLINE Floats load_values(const uint16_t* values) {
#if defined(__AVX512F__)  // g++ would widen each half on its own
  const __m256i halves = _mm256_loadu_si256(reinterpret_cast<const __m256i*>(values));
  return Floats(_mm512_slli_epi32(_mm512_cvtepu16_epi32(halves), 16));
#else
  using Halves = uint16_t __attribute__((vector_size(2 * kWidth)));
  using Words = uint32_t __attribute__((vector_size(4 * kWidth)));
  Halves halves;
  memcpy(&halves, values, sizeof halves);
  return Floats(__builtin_convertvector(halves, Words) << 16);
#endif
}

// Turns one query's offsets and logits into points and weights.
struct Projections {
  std::vector<float> points, weights, origins, steps;

  explicit Projections(const AttentionProblem& p)
      : points(2 * p.heads * p.levels * p.per_level),
        weights(points.size() / 2),
        origins(2 * p.levels * p.per_level),
        steps(origins.size()) {}

  void read(const AttentionProblem& p, int64_t query) {
    const int64_t per_head = p.levels * p.per_level, size = p.heads * per_head;
    for (int64_t level = 0, i = 0; level < p.levels; ++level) {
      const float* const own = p.references + (query * p.levels + level) * p.reference_size;
      const auto step = [&](int axis) {
        return p.reference_size == 4 ? own[2 + axis] * 0.5f / float(p.per_level)
                                     : 1 / float(p.shapes[2 * level + 1 - axis]);
      };
      const float across = step(0), down = step(1);
      for (int64_t point = 0; point < p.per_level; ++point, i += 2) {
        origins[i] = own[0], origins[i + 1] = own[1], steps[i] = across, steps[i + 1] = down;
      }
    }
    for (int64_t first = 0; first < size; first += per_head) {
      const float *const offsets = p.points + 2 * (query * size + first),
                  *const logits = p.weights + query * size + first;
      for (int64_t i = 0; i < 2 * per_head; ++i) {
        points[2 * first + i] = origins[i] + offsets[i] * steps[i];
      }
      float peak = logits[0];
      for (int64_t i = 1; i < per_head; ++i) peak = greater(peak, logits[i]);
      for (int64_t i = 0; i < per_head; ++i) weights[first + i] = logits[i] - peak;
    }
    for (float& weight : weights) weight = exponential(weight);
    for (int64_t first = 0; first < size; first += per_head) {
      float sum = 0;
      for (int64_t i = 0; i < per_head; ++i) sum += weights[first + i];
      for (int64_t i = 0; i < per_head; ++i) weights[first + i] *= 1 / sum;
    }
  }
};

// The level of each of a query's points, and what `find` makes of the points.
struct Corners {
  const int64_t size;
  std::vector<int32_t> heights, widths, starts;
  std::vector<uintptr_t> addresses;  // (4, size) of a cell's first channel
  std::vector<float> factors;

  explicit Corners(const AttentionProblem& p)
      : size(p.heads * p.levels * p.per_level), addresses(4 * size), factors(4 * size) {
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

  void find(const float* points, const float* weights, uintptr_t image, uint32_t cell_bytes,
            uintptr_t zeros) {
    const int32_t *const heights = this->heights.data(), *const widths = this->widths.data(),
                  *const starts = this->starts.data();
    uintptr_t* const addresses = this->addresses.data();
    float* const factors = this->factors.data();
    const int64_t size = this->size;
    // The bounds also take NaN outside the map, and keep the conversions defined.
    const auto bounded = [](float at, int32_t side) {
      return lesser(float(side) + 1, greater(-2.f, at * float(side) - 0.5f));
    };
#pragma GCC ivdep
    for (int64_t i = 0; i < size; ++i) {
      const float x = bounded(points[2 * i], widths[i]), y = bounded(points[2 * i + 1], heights[i]);
      const int32_t left = int32_t(x + 2) - 2, top = int32_t(y + 2) - 2;
      const float across = x - float(left), along = y - float(top);
#pragma GCC unroll 4
      for (int corner = 0; corner < 4; ++corner) {
        const int32_t down = corner / 2, right = corner % 2, column = left + right, row = top + down;
        const bool is_inside =
            (uint32_t(column) < uint32_t(widths[i])) & (uint32_t(row) < uint32_t(heights[i]));
        const uint32_t cell = starts[i] + row * widths[i] + column;
        const float factor = weights[i] * (right ? across : 1 - across) * (down ? along : 1 - along);
        addresses[corner * size + i] = is_inside ? image + uint64_t(cell) * cell_bytes : zeros;
        factors[corner * size + i] = is_inside ? factor : 0.f;
      }
    }
  }
};

// Calls add(corner, values, factor) for each corner of some points, from one channel on.
template <class Value, class Add>
ASAP_INLINE void for_each_corner(const Corners& corners, int64_t first, int64_t end,
                                 int64_t channel, Add add) {
  for (int64_t i = first; i < end; ++i) {
#pragma GCC unroll 4
    for (int corner = 0; corner < 4; ++corner) {
      const int64_t at = corner * corners.size + i;
      add(corner, reinterpret_cast<const Value*>(corners.addresses[at]) + channel,
          corners.factors[at]);
    }
  }
}

// Each corner has its own sums, so that the additions need not wait for each other.
template <int kVectors, class Value>
ASAP_INLINE void sum_channels(const Corners& corners, int64_t first, int64_t end, int64_t channel,
                              float* out) {
  Floats sums[4][kVectors] = {};
  const auto add = [&](int corner, const Value* own, float factor) {
    for (int v = 0; v < kVectors; ++v) sums[corner][v] += load_values(own + v * kWidth) * factor;
  };
  for_each_corner<Value>(corners, first, end, channel, add);
  for (int v = 0; v < kVectors; ++v) {
    store(out + channel + v * kWidth, (sums[0][v] + sums[1][v]) + (sums[2][v] + sums[3][v]));
  }
}

template <class Value>
void attend(const AttentionProblem& p, int64_t first_query, int64_t end_query) {
  Corners corners(p);
  Projections projections(p);
  const int64_t step = p.heads * p.channels, per_head = p.levels * p.per_level;
  const std::vector<Value> zeros(step);
  for (int64_t query = first_query; query < end_query; ++query) {
    const float *points = p.points + 2 * query * corners.size,
                *weights = p.weights + query * corners.size;
    if (p.references && corners.size) {
      projections.read(p, query);
      points = projections.points.data(), weights = projections.weights.data();
    }
    const Value* const image = static_cast<const Value*>(p.values) + query / p.queries * p.cells * step;
    corners.find(points, weights, uintptr_t(image), step * sizeof(Value), uintptr_t(zeros.data()));
    float* const out = p.out + query * step;
    for (int64_t head = 0; head < p.heads; ++head) {
      const int64_t first = head * per_head, end = first + per_head, last = (head + 1) * p.channels;
      int64_t c = head * p.channels;
      for (; c + 2 * kWidth <= last; c += 2 * kWidth) sum_channels<2, Value>(corners, first, end, c, out);
      for (; c + kWidth <= last; c += kWidth) sum_channels<1, Value>(corners, first, end, c, out);
      for (; c < last; ++c) {
        float sums[4] = {};
        for_each_corner<Value>(corners, first, end, c, [&](int corner, const Value* own, float factor) {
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
