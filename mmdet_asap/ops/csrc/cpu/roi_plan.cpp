// Levels and sample positions round as in MMDetection and mmcv, step for step.
#include "cpu/roi_plan.h"

#include <algorithm>
#include <cmath>
#include <tuple>

namespace asap::cpu::roi {
namespace {

constexpr float kMaxSamples = 1 << 24;  // along a bin; fp32 cannot count further

// Negative for a negative area, which MMDetection puts on no level.
int level_of(const RoiAlignProblem& problem, const Box& box) {
  if (problem.num_levels == 1) return 0;
  const float size = std::sqrt((box.x2 - box.x1) * (box.y2 - box.y1));
  // An fp32 logarithm reaches a whole number just before its power of two.
  const float octave = float(std::log2(double(size / problem.finest_scale + 1e-6f)));
  return octave == octave ? int(clamp(octave, 0.f, float(problem.num_levels - 1))) : -1;
}

// An RoI's samples along one side, in cells.
struct Axis {
  float start = 0, bin_size = 0;
  int32_t samples = 0;  // in each bin

  Axis() = default;

  Axis(const RoiAlignProblem& problem, int level, float low, float high, int bins) {
    if (problem.rescale) {
      const float middle = (low + high) * 0.5f;
      const float half = (high - low) * problem.roi_scale_factor * 0.5f;
      low = middle - half, high = middle + half;
    }
    const float scale = problem.scales[level], offset = problem.aligned ? 0.5f : 0.f;
    start = low * scale - offset;
    const float size = high * scale - offset - start;
    bin_size = (problem.aligned ? size : greater(size, 1.f)) / float(bins);
    const float count =
        problem.sampling_ratio > 0 ? float(problem.sampling_ratio) : std::ceil(bin_size);
    if (is_finite(size) && bin_size >= 0 && count <= kMaxSamples) samples = int32_t(count);
  }

  float position(int bin, int32_t sample) const {
    return start + float(bin) * bin_size + (float(sample) + 0.5f) * bin_size / float(samples);
  }

  // Skips the samples before the map by bisection, as a huge RoI has millions.
  int32_t first_inside(int bin) const {
    int32_t low = 0, high = samples;
    for (int32_t probe = 0; low < high; probe = (low + high) / 2) {
      position(bin, probe) < -1 ? low = probe + 1 : high = probe;
    }
    return low;
  }

  // Cells without weight get no tap, so that a NaN in one stays out of the bin.
  void add_taps(int bin, int32_t cells, std::vector<Tap>& taps) const {
    int32_t cell = 0;
    double own = 0, next = 0;  // weights of `cell` and of the one after it
    const auto advance = [&] {
      const float weight = float(own / samples);
      if (weight > 0) taps.push_back({cell, weight});
      ++cell, own = next, next = 0;
    };
    for (int32_t sample = first_inside(bin); sample < samples && cells > 0; ++sample) {
      float at = position(bin, sample);
      if (at > float(cells)) break;
      at = clamp(at, 0.f, float(cells - 1));
      while (cell < int32_t(at) && own + next > 0) advance();
      cell = int32_t(at);
      own += 1 - (at - float(cell)), next += at - float(cell);
    }
    while (own + next > 0) advance();
  }
};

// Returns the range of cells that the bins read.
std::pair<int32_t, int32_t> add_bins(Plan& plan, const Axis& axis, int bins, int32_t cells) {
  const size_t first = plan.taps.size();
  for (int bin = 0; bin < bins; ++bin) {
    axis.add_taps(bin, cells, plan.taps);
    plan.bins.push_back(plan.taps.size());
  }
  int32_t begin = cells, end = 0;
  for (size_t i = first; i < plan.taps.size(); ++i) {
    begin = lesser(begin, plan.taps[i].at), end = greater(end, plan.taps[i].at + 1);
  }
  return {lesser(begin, end), end};
}

// An RoI that cannot be pooled has no taps, which gives zeros.
void add_footprint(Plan& plan, const RoiAlignProblem& problem, int32_t roi) {
  const auto& [image, box] = problem.rois[roi];
  const int level = level_of(problem, box);
  Footprint own{roi, 0, 0, 0, 0, 0, 0, plan.bins.size() - 1};
  Axis rows, columns;
  if (level >= 0 && image >= 0 && double(image) < problem.batch) {
    own.image = int32_t(image), own.level = level;
    rows = Axis(problem, level, box.y1, box.y2, problem.height);
    columns = Axis(problem, level, box.x1, box.x2, problem.width);
  }
  const Maps& maps = problem.levels[own.level];
  std::tie(own.top, own.bottom) = add_bins(plan, rows, problem.height, maps.height);
  std::tie(own.left, own.right) = add_bins(plan, columns, problem.width, maps.width);
  plan.footprints.push_back(own);
}

void add_sweep(Plan& plan, const RoiAlignProblem& problem, size_t begin, size_t end) {
  Sweep sweep{begin, end, 1, 0, {}};
  int32_t bottom = 0;
  for (size_t i = begin; i < end; ++i) {
    Footprint& own = plan.footprints[i];
    own.right += (own.left - own.right) & (kRun - 1);
    plan.widest = greater(plan.widest, size_t(own.right - own.left));
    sweep.rows = greater(sweep.rows, own.bottom - own.top), bottom = greater(bottom, own.bottom);
    sweep.blocks = greater(sweep.blocks, (own.right + kBlock - 1) / kBlock);
  }
  sweep.touched.resize(size_t(bottom) * sweep.blocks);
  for (size_t i = begin; i < end; ++i) {
    const Footprint& own = plan.footprints[i];
    for (int32_t block = own.left / kBlock; block * kBlock < own.right; ++block) {
      for (int32_t y = own.top; y < own.bottom; ++y) sweep.touched[y * sweep.blocks + block] = 1;
    }
    const size_t *rows = &plan.bins[own.first_bin], *columns = rows + problem.height;
    for (size_t t = *rows; t < *columns; ++t) plan.taps[t].at = sweep.slot(plan.taps[t].at);
    for (size_t t = *columns; t < columns[problem.width]; ++t) plan.taps[t].at -= own.left;
  }
  plan.window = greater(plan.window, size_t(sweep.rows) * sweep.pitch());
  plan.sweeps.push_back(std::move(sweep));
}

}  // namespace

Plan::Plan(const RoiAlignProblem& problem) {
  for (int32_t roi = 0; roi < problem.size; ++roi) add_footprint(*this, problem, roi);
  std::sort(footprints.begin(), footprints.end(), [](const Footprint& a, const Footprint& b) {
    return std::tie(a.level, a.image, a.top, a.left) < std::tie(b.level, b.image, b.top, b.left);
  });
  for (size_t begin = 0, end = 1; begin < footprints.size(); ++end) {
    const Footprint& first = footprints[begin];
    if (end == footprints.size() || footprints[end].level != first.level ||
        footprints[end].image != first.image) {
      add_sweep(*this, problem, begin, end), begin = end;
    }
  }
}

}  // namespace asap::cpu::roi
