// Each 4 x 4 tile of the result comes from a 6 x 6 tile of the input, with 36 multiplications for
// each pair of channels in place of 144. A job transforms a block of tiles, multiplies it with a
// panel of the weights at each of the 36 positions, and transforms those products back. The block
// and the products stay in the cache throughout, which a library's matrix product would not allow.
#include "cpu/winograd.h"

#include "cpu/buffer.h"
#include "cpu/simd.h"

namespace asap::cpu {
namespace {

constexpr int kRows = 6;                        // tiles whose sums are in registers at once
constexpr int kColumns = kWidth == 16 ? 4 : 2;  // and vectors of output channels
constexpr int kPanel = 64;                      // output channels between two inverse transforms
constexpr int kPad = 16;                        // keeps the 36 positions out of one cache set
// Each block of tiles reads all the weights, and a larger one leaves the cache. On ResNet-50's and
// FPN's layers, 30 to 60 were about equally fast.
constexpr int kBlock = 42;

ASAP_INLINE Floats multiply_add(Floats a, Floats b, Floats sum) {
#if defined(__AVX512F__)
  return _mm512_fmadd_ps(a, b, sum);
#elif defined(__FMA__)
  return _mm256_fmadd_ps(a, b, sum);
#else
  return a * b + sum;
#endif
}

// Of a vector's lanes, only `count` are in the map.
ASAP_INLINE Floats load_some(const float* values, int64_t count) {
  if (count >= kWidth) return load(values);
  Floats vector = {};
  memcpy(&vector, values, count * sizeof(float));
  return vector;
}

ASAP_INLINE void store_some(float* values, Floats vector, int64_t count) {
  count >= kWidth ? store(values, vector) : void(memcpy(values, &vector, count * sizeof(float)));
}

int64_t rounded_up(int64_t value, int64_t step) { return (value + step - 1) / step * step; }

struct Plan {
  int64_t across, down, tiles;  // of one image, and of the batch
  int64_t block, blocks;        // tiles of a job, and such blocks
  int64_t panels, shares;       // of the output channels, and the jobs that share them

  Plan(const WinogradProblem& p, int threads) {
    across = (p.width + 3) / 4, down = (p.height + 3) / 4, tiles = p.batch * across * down;
    panels = (p.out_channels + kPanel - 1) / kPanel;
    blocks = (tiles + kBlock - 1) / kBlock;
    if (blocks >= threads) blocks = rounded_up(blocks, threads);
    block = rounded_up((tiles + blocks - 1) / blocks, kRows);
    blocks = (tiles + block - 1) / block;
    shares = std::min(panels, (threads + blocks - 1) / blocks);
  }
};

struct Tile {
  int64_t y, x, pixel;  // of its first output, which has this number in the batch

  Tile(const WinogradProblem& p, const Plan& plan, int64_t number)
      : y(number / plan.across % plan.down * 4),
        x(number % plan.across * 4),
        pixel((number / plan.across / plan.down * p.height + y) * p.width + x) {}
};

// One axis of the input's transform, for the points 0, 1, -1, 2, -2 and infinity.
ASAP_INLINE void forward(const Floats* d, int step, Floats* v) {
  const Floats a = multiply_add(splat(-4), d[2 * step], d[4 * step]);
  const Floats b = multiply_add(splat(-4), d[step], d[3 * step]);
  const Floats c = d[4 * step] - d[2 * step], e = d[3 * step] - d[step];
  v[0] = multiply_add(splat(4), d[0] - d[2 * step], c);
  v[1] = a + b, v[2] = a - b;
  v[3] = multiply_add(splat(2), e, c), v[4] = multiply_add(splat(-2), e, c);
  v[5] = multiply_add(splat(-4), e, d[5 * step] - d[3 * step]);
}

// One axis of the inverse transform.
ASAP_INLINE void inverse(const Floats* m, int step, Floats* y) {
  const Floats a = m[step] + m[2 * step], b = m[step] - m[2 * step];
  const Floats c = m[3 * step] + m[4 * step], d = m[3 * step] - m[4 * step];
  y[0] = m[0] + a + c;
  y[1] = multiply_add(splat(2), d, b);
  y[2] = multiply_add(splat(4), c, a);
  y[3] = multiply_add(splat(8), d, b) + m[5 * step];
}

// Writes a tile's row of channels at each position, `step` values apart.
template <bool kInside>
void transform_input(const WinogradProblem& p, const Tile& tile, float* out, int64_t step) {
  const int64_t channels = p.in_channels;
  for (int64_t c = 0; c < channels; c += kWidth) {
    Floats rows[6][6], pixels[6], column[6];
    for (int i = 0; i < 6; ++i) {
      for (int j = 0; j < 6; ++j) {
        const int64_t y = tile.y + i - 1, x = tile.x + j - 1;
        const int64_t at = (tile.pixel + (i - 1) * p.width + j - 1) * channels + c;
        if (kInside) {
          pixels[j] = load(p.in + at);
          if (j > 1) prefetch_ahead(p.in + at, int(16 * channels));  // the next tile's
        } else {
          const bool is_inside = y >= 0 && y < p.height && x >= 0 && x < p.width;
          pixels[j] = is_inside ? load_some(p.in + at, channels - c) : Floats{};
        }
      }
      forward(pixels, 1, rows[i]);
    }
    for (int j = 0; j < 6; ++j) {
      forward(&rows[0][0] + j, 6, column);
      for (int i = 0; i < 6; ++i) store(out + (6 * i + j) * step + c, column[i]);
    }
  }
}

// Multiplies kRows tiles with kVectors vectors of output channels, at one position. It also asks
// the memory for the weights that come next, as those are too many for the cache.
template <int kVectors>
void multiply(const float* tiles, int64_t row_step, int64_t channels, const float* weights,
              int64_t strip_step, float* products, const float* next) {
  Floats sums[kRows][kVectors] = {};
  for (int64_t c = 0; c < channels; ++c, weights += kStrip) {
    Floats own[kVectors];
    for (int v = 0; v < kVectors; ++v) {
      own[v] = load(weights + v * kWidth / kStrip * strip_step + v * kWidth % kStrip);
    }
    __builtin_prefetch(next + c * kStrip, 0, 2);
    for (int row = 0; row < kRows; ++row) {
      const Floats value = splat(tiles[row * row_step + c]);
      for (int v = 0; v < kVectors; ++v) sums[row][v] = multiply_add(value, own[v], sums[row][v]);
    }
  }
  for (int row = 0; row < kRows; ++row) {
    for (int v = 0; v < kVectors; ++v) store(products + row * kPanel + v * kWidth, sums[row][v]);
  }
}

ASAP_INLINE Floats activated(const WinogradProblem& p, Floats y) {
  switch (p.activation) {  // A NaN in the second argument passes through `least` and `most`.
    case Activation::kClamp: return least(splat(p.high), most(splat(p.low), y));
    case Activation::kLeaky: return y < 0 ? y * p.low : y;
    case Activation::kHardswish: return y * least(most(y + 3, Floats{}), splat(6)) * (1.f / 6);
    default: {
      float lanes[kWidth];
      store(lanes, y);
      for (float& lane : lanes) lane *= sigmoid(lane);
      return load(lanes);
    }
  }
}

// Finishes a tile's output channels from `first` to `end`, from their products.
void transform_output(const WinogradProblem& p, const Tile& tile, const float* products,
                      int64_t step, int64_t first, int64_t end) {
  const int64_t height = std::min<int64_t>(4, p.height - tile.y);
  const int64_t width = std::min<int64_t>(4, p.width - tile.x);
  for (int64_t k = first; k < end; k += kWidth) {
    Floats columns[6][4], sums[6], row[4];
    for (int j = 0; j < 6; ++j) {
      for (int i = 0; i < 6; ++i) sums[i] = load(products + (6 * i + j) * step + k - first);
      inverse(sums, 1, columns[j]);
    }
    for (int i = 0; i < height; ++i) {
      inverse(&columns[0][0] + i, 4, row);
      for (int j = 0; j < width; ++j) {
        const int64_t at = (tile.pixel + i * p.width + j) * p.out_channels + k;
        Floats y = row[j] + load(p.bias + k);
        if (p.shortcut) y += load_some(p.shortcut + at, end - k);
        prefetch_ahead(p.out + at, int(16 * p.out_channels));
        store_some(p.out + at, activated(p, y), end - k);
      }
    }
  }
}

float* aligned(const Buffer<float>& buffer) {
  return buffer.data() + (-reinterpret_cast<uintptr_t>(buffer.data()) & 63) / sizeof(float);
}

}  // namespace

int64_t winograd_jobs(const WinogradProblem& problem, int threads) {
  const Plan plan(problem, threads);
  return plan.blocks * plan.shares;
}

void winograd(const WinogradProblem& p, int threads, int64_t job) {
  const Plan plan(p, threads);
  const int64_t start = job / plan.shares * plan.block, share = job % plan.shares;
  const int64_t count = std::min(plan.block, plan.tiles - start), rows = rounded_up(count, kRows);
  const int64_t channels = p.in_channels, row_step = rounded_up(channels, kPad) + kPad;
  const int64_t tile_step = (rows * row_step / kPad | 1) * kPad;
  const int64_t product_step = rows * kPanel + kPad;
  const Buffer<float> memory(kPositions * (tile_step + product_step) + kPad);
  float *const tiles = aligned(memory), *const products = tiles + kPositions * tile_step;

  for (int64_t t = 0; t < count; ++t) {
    const Tile tile(p, plan, start + t);
    const bool is_inside = tile.y && tile.x && tile.y + 5 <= p.height && tile.x + 5 <= p.width;
    // A pixel's last vector may run on into the next pixels. No product reads those lanes.
    const int64_t reach = (tile.pixel + 4 * p.width + 4) * channels + rounded_up(channels, kWidth);
    const bool has_room = reach <= p.batch * p.height * p.width * channels;
    const auto transform = is_inside && has_room ? transform_input<true> : transform_input<false>;
    transform(p, tile, tiles + t * row_step, tile_step);
  }
  for (int position = 0; position < kPositions; ++position) {
    float* const own = tiles + position * tile_step;
    std::fill(own + count * row_step, own + rows * row_step, 0.f);
  }

  const int64_t position_step = channels * kStrip, strip_step = kPositions * position_step;
  for (int64_t panel = share; panel < plan.panels; panel += plan.shares) {
    const int64_t first = panel * kPanel, end = std::min(first + kPanel, p.out_channels);
    const int64_t size = rounded_up(end - first, kStrip);
    for (int position = 0; position < kPositions; ++position) {
      const float* const weights = p.weights + first / kStrip * strip_step + position * position_step;
      const float* const next = weights + (position + 1 < kPositions) * position_step;
      int64_t calls = 0;
      for (int64_t k = 0; k < size; k += kColumns * kWidth) {
        constexpr decltype(&multiply<1>) kernels[] = {multiply<1>, multiply<2>,
                                                      multiply<std::min(3, kColumns)>,
                                                      multiply<kColumns>};
        const auto kernel = kernels[std::min<int64_t>(kColumns, (size - k) / kWidth) - 1];
        for (int64_t row = 0; row < rows; row += kRows, ++calls) {
          kernel(tiles + position * tile_step + row * row_step, row_step, channels,
                 weights + k / kStrip * strip_step + k % kStrip, strip_step,
                 products + position * product_step + row * kPanel + k,
                 next + std::min(calls, size / kStrip - 1) * strip_step);
        }
      }
    }
    for (int64_t t = 0; t < count; ++t) {
      transform_output(p, Tile(p, plan, start + t), products + t * kPanel, product_step, first, end);
    }
  }
}

}  // namespace asap::cpu
