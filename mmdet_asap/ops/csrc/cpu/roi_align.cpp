// Lanes are channels, and every layout is summed from the same window, so all give the same bits.
#include "cpu/roi_align.h"

#include <atomic>

#include "cpu/buffer.h"
#include "cpu/roi_plan.h"

namespace asap::cpu {
namespace {

using namespace roi;

constexpr size_t kScratchBytes = 16 << 20;  // that any call may take, over all its threads

// Sums a run of cells for each tap, `spacing` apart for each step of its `at`, and writes the sums
// `stride` apart. Processors differ in the NaN that they make, so the last pass makes all alike.
template <bool kLast>
ASAP_INLINE void sum_runs(const Tap* begin, const Tap* end, const Cell* cells, size_t spacing,
                          Cell* to, size_t stride) {
  constexpr int kSums = 8, kParts = kTile / kWidth;  // enough sums to hide an addition's latency
  for (int first = 0; first < kRun; first += kSums / kParts) {
    Floats sums[kSums] = {};
    for (const Tap* tap = begin; tap < end; ++tap) {
      const float* run = reinterpret_cast<const float*>(cells + tap->at * spacing + first);
#pragma GCC unroll 8
      for (int i = 0; i < kSums; ++i) sums[i] += tap->weight * load(run + i * kWidth);
    }
#pragma GCC unroll 8
    for (int i = 0; i < kSums; ++i) {
      const Floats sum = !kLast ? sums[i] : sums[i] == sums[i] ? sums[i] : splat(not_a_number());
      store(to[(first + i / kParts) * stride].channels + i % kParts * kWidth, sum);
    }
  }
}

// One thread's scratch memory, and the steps of a job.
class Worker {
 public:
  Worker(const RoiAlignProblem& problem, const Plan& plan)
      : problem_(problem),
        plan_(plan),
        window_(plan.window),
        columns_(plan.widest * kRun),
        bins_(size_t(problem.height + kRun) * problem.width) {
    std::fill_n(columns_.data(), plan.widest * kRun, Cell{});
  }

  template <class Out>
  void run(const Sweep& sweep, int32_t channel) {
    const Footprint* footprints = plan_.footprints.data();
    const Maps& maps = problem_.levels[footprints[sweep.begin].level];
    const int channels = lesser(kTile, maps.channels - channel);
    const size_t bins = size_t(problem_.height) * problem_.width;
    Out* tile = static_cast<Out*>(problem_.out) + channel * (problem_.channels_last ? 1 : bins);
    int32_t y = 0;
    for (size_t i = sweep.begin; i < sweep.end; ++i) {
      const Footprint& own = footprints[i];
      for (y = greater(y, own.top); y < own.bottom; ++y) {
        read_row(sweep, maps, maps.offset(own.image, channel, y, 0), y, channels);
      }
      Out* out = tile + own.roi * bins * maps.channels;
      const size_t step = problem_.channels_last ? maps.channels : channels;
      pool(own, reinterpret_cast<uintptr_t>(out), step * sizeof(Out));
      problem_.channels_last ? write_cells(bins_.data(), bins, channels, out, step)
                             : write_planes(bins_.data(), bins, channels, out);
    }
  }

 private:
  void read_row(const Sweep& sweep, const Maps& maps, int64_t row, int y, int channels) {
    const auto read = maps.dtype == DType::kFloat  ? read_block<DType::kFloat>
                      : maps.dtype == DType::kHalf ? read_block<DType::kHalf>
                                                   : read_block<DType::kBFloat16>;
    Cell* slot = window_.data() + sweep.slot(y);
    for (int block = 0, x = 0; block < sweep.blocks; ++block, x += kBlock) {
      if (!sweep.touched[y * sweep.blocks + block]) continue;
      read(maps, row + x * maps.x_stride, maps.width - x, channels, slot + x);
    }
  }

  // Fills bins_, and meanwhile fetches the output's lines, which lie `step` bytes apart.
  void pool(const Footprint& own, uintptr_t out, size_t step) {
    const int height = problem_.height, width = problem_.width;
    const Tap* taps = plan_.taps.data();
    const size_t *rows = &plan_.bins[own.first_bin], *columns = rows + height;
    const Cell* window = window_.data();
    Cell *sums = columns_.data(), *bins = bins_.data();
    const int left = own.left, right = own.right;
    for (int band = 0; band < height; band += kRun) {
      for (int y = band; y < lesser(band + kRun, height); ++y) {
        for (int x = 0; x < width; ++x, out += step) prefetch(out);
        const Tap *begin = taps + rows[y], *end = taps + rows[y + 1];
        for (int x = left; x < right; x += kRun) {
          sum_runs<false>(begin, end, window + x, 1, sums + (x - left) * kRun + y - band, kRun);
        }
      }
      for (int x = 0; x < width; ++x) {
        sum_runs<true>(taps + columns[x], taps + columns[x + 1], sums, kRun,
                       bins + band * width + x, width);
      }
    }
  }

  const RoiAlignProblem& problem_;
  const Plan& plan_;
  Buffer<Cell> window_;   // a ring of the map's rows
  Buffer<Cell> columns_;  // for each column of an RoI, its sums in kRun rows of bins
  Buffer<Cell> bins_;
};

}  // namespace

void roi_align(const RoiAlignProblem& problem, const Spread& spread) {
  const Plan plan(problem);
  const size_t tiles = (size_t(problem.levels[0].channels) + kTile - 1) / kTile;
  const size_t jobs = plan.sweeps.size() * tiles, bins = size_t(problem.height) * problem.width;
  // MMDetection holds a level's share of the output twice, so that much is room for scratch.
  const size_t share = problem.size * bins * tiles / problem.num_levels;
  const size_t room = greater(kScratchBytes / sizeof(Cell), share);
  const size_t workers = greater<size_t>(room / (plan.window + plan.widest * kRun + bins), 1);
  std::atomic<size_t> next{0};
  spread(int64_t(lesser(jobs, workers)), [&] {
    size_t job = next++;
    if (job >= jobs) return;
    for (Worker worker(problem, plan); job < jobs; job = next++) {
      const Sweep& sweep = plan.sweeps[job / tiles];
      const int32_t channel = int32_t(job % tiles * kTile);
      problem.bfloat16 ? worker.run<uint16_t>(sweep, channel) : worker.run<float>(sweep, channel);
    }
  });
}

}  // namespace asap::cpu
