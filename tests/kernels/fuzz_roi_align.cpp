// Runs RoIAlign on seeded ordinary and hostile input, checks it against a sum over every sample,
// and prints a digest of its output. Buffers are exactly as large as their contents.
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <random>

#include "cpu/roi_align.h"

namespace {

using namespace asap;
using namespace asap::cpu;
using std::vector;

std::mt19937 engine;
uint32_t seed;

int below(int bound) { return int(engine() % uint32_t(bound)); }
float fraction() { return float(below(1 << 20)) / (1 << 20); }

template <class T>
T pick(std::initializer_list<T> choices) {
  return choices.begin()[below(int(choices.size()))];
}

void require(bool holds, const char* claim) {
  if (!holds) fprintf(stderr, "Seed %u: it is false that %s\n", seed, claim), exit(1);
}

// One map's values in three layouts: contiguous, channels-last, and with gaps.
struct Level {
  Maps layouts[3];
  vector<uint16_t> narrow[3];
  vector<float> wide[3];

  Level(DType dtype, int batch, int channels, bool spoiled) {
    const int h = pick({0, 1, 2, 9, 20, 33}), w = pick({0, 1, 7, 16, 17, 32, 41});
    const int size = channels * h * w;
    layouts[0] = {nullptr, dtype, channels, h, w, size, h * w, w, 1};
    layouts[1] = {nullptr, dtype, channels, h, w, size, 1, w * channels, channels};
    layouts[2] = {nullptr, dtype, channels, h, w, 2 * size, 2 * h, 2, 2 * h * channels};
    for (int i = 0; i < 3; ++i) {
      const size_t count = size_t(batch * layouts[i].image_stride);
      dtype == DType::kFloat ? wide[i].resize(count) : narrow[i].resize(count);
      layouts[i].data = dtype == DType::kFloat ? (void*)wide[i].data() : narrow[i].data();
    }
    for (int at = 0; at < batch * size; ++at) {
      const bool odd = spoiled && !below(50);
      const float value = odd ? pick({INFINITY, -INFINITY, -NAN}) : fraction() - 0.5f;
      const uint16_t half = uint16_t(odd ? 0x7c00 + below(2) : below(0x3800));
      const uint16_t bits = dtype == DType::kHalf ? half | below(2) << 15 : to_bits(value) >> 16;
      for (int i = 0; i < 3; ++i) {
        const int64_t to = layouts[i].offset(at / size, at % size / (h * w), at / w % h, at % w);
        if (dtype == DType::kFloat) wide[i][to] = value;
        if (dtype != DType::kFloat) narrow[i][to] = bits;
      }
    }
  }
};

Roi ordinary_roi(int batch) {
  const float x = fraction() * 50 - 10, y = fraction() * 40 - 10, side = pick({2.f, 20.f, 70.f});
  return {float(below(batch)), {x, y, x + fraction() * side, y + fraction() * side}};
}

float hostile(float value) {
  if (below(3)) return value;
  return pick({not_a_number(), infinity(), -infinity(), 0.f, -1.f, 3.f, 1e-42f, 1e5f, -1e5f, 3e7f,
               -3e7f, 3e9f, 1e30f, -1e30f, FLT_MAX, -FLT_MAX});
}

// The mean of one bin's bilinear samples on the first level.
double plain_bin(const RoiAlignProblem& problem, const Roi& roi, int channel, int row, int column) {
  const auto samples = [&](float low, float high, int bin, int bins) {
    const float scale = problem.scales[0], offset = problem.aligned ? 0.5f : 0.f;
    const float start = low * scale - offset, size = high * scale - offset - start;
    const float step = (problem.aligned ? size : greater(size, 1.f)) / bins;
    vector<float> at(problem.sampling_ratio > 0 ? problem.sampling_ratio : int(std::ceil(step)));
    const size_t count = at.size();
    for (size_t i = 0; i < count; ++i) at[i] = start + bin * step + (i + 0.5f) * step / count;
    return at;
  };
  const Maps& maps = problem.levels[0];
  const vector<float> ys = samples(roi.box.y1, roi.box.y2, row, problem.height);
  const vector<float> xs = samples(roi.box.x1, roi.box.x2, column, problem.width);
  double sum = 0;
  for (float y : ys) {
    for (float x : xs) {
      if (y < -1 || y > maps.height || x < -1 || x > maps.width || !maps.size()) continue;
      const double v = clamp(y, 0.f, maps.height - 1.f), u = clamp(x, 0.f, maps.width - 1.f);
      for (int corner = 0; corner < 4; ++corner) {
        const int i = int(v) + corner / 2, j = int(u) + corner % 2;
        const double weight = (1 - std::abs(v - i)) * (1 - std::abs(u - j));
        if (weight > 0) sum += weight * maps.load(maps.offset(int(roi.image), channel, i, j));
      }
    }
  }
  return sum / double(greater<size_t>(ys.size() * xs.size(), 1));
}

// The bits of the output as contiguous fp32.
vector<uint32_t> pooled(RoiAlignProblem problem, const vector<Roi>& rois) {
  const size_t channels = problem.levels[0].channels, bins = problem.height * problem.width;
  vector<uint32_t> result(rois.size() * channels * bins);
  vector<float> wide(problem.bfloat16 ? 0 : result.size(), 9);
  vector<uint16_t> narrow(problem.bfloat16 ? result.size() : 0, 0x4110);
  problem.rois = rois.data(), problem.size = int32_t(rois.size());
  problem.out = problem.bfloat16 ? (void*)narrow.data() : wide.data();
  roi_align(problem, [](int64_t count, const auto& work) {
    while (count--) work();
  });
  for (size_t i = 0; i < result.size(); ++i) {
    const size_t own = i % (channels * bins);
    const size_t at = problem.channels_last ? i - own + own % bins * channels + own / bins : i;
    result[i] = problem.bfloat16 ? uint32_t(narrow[at]) << 16 : to_bits(wide[at]);
    require(!is_finite(from_bits(result[i])) || from_bits(result[i]) < 1, "all is written");
  }
  return result;
}

vector<uint32_t> fuzz() {
  RoiAlignProblem problem{};
  problem.num_levels = pick({1, 1, 2, 4}), problem.batch = 1 + below(2);
  problem.height = pick({1, 2, 7, 8, 9, 17}), problem.width = pick({1, 3, 7, 14});
  problem.sampling_ratio = pick({0, 0, -1, 1, 2, 5}), problem.aligned = below(2);
  problem.finest_scale = 6, problem.roi_scale_factor = 1.5f;
  problem.rescale = problem.num_levels > 1 && below(2);
  const int channels = pick({1, 3, 16, 17, 35});
  const bool spoiled = !below(3);
  vector<Level> levels;
  levels.reserve(problem.num_levels);
  for (int i = 0; i < problem.num_levels; ++i) {
    const DType dtype = DType(below(3));
    problem.levels[i] = levels.emplace_back(dtype, problem.batch, channels, spoiled).layouts[0];
    problem.scales[i] = pick({1.f, 0.5f, 0.3f});
  }
  vector<Roi> rois(pick({0, 1, 6}));
  for (Roi& roi : rois) roi = ordinary_roi(problem.batch);
  const vector<uint32_t> alone = pooled(problem, rois);
  const int bins = problem.height * problem.width;
  for (size_t i = 0; i < alone.size() && problem.num_levels == 1; i += 1 + below(9)) {
    const float value = from_bits(alone[i]);
    const double expected = plain_bin(problem, rois[i / bins / channels], int(i / bins % channels),
                                      int(i % bins) / problem.width, int(i % problem.width));
    require(std::isfinite(expected) ? std::abs(value - expected) < 1e-6 : !is_finite(value),
            "a bin is the mean of its samples");
  }

  for (int i = 0; i < 6; ++i) {
    const auto [image, box] = ordinary_roi(problem.batch);
    rois.push_back({below(4) ? image : hostile(image),
                    {hostile(box.x1), hostile(box.y1), hostile(box.x2), hostile(box.y2)}});
  }
  const vector<uint32_t> all = pooled(problem, rois);
  require(std::equal(alone.begin(), alone.end(), all.begin()), "hostile RoIs harm no others");
  for (int layout : {1, 2}) {
    for (int i = 0; i < problem.num_levels; ++i) problem.levels[i] = levels[i].layouts[layout];
    problem.channels_last = layout == 1;
    require(pooled(problem, rois) == all, "all layouts give the same bits");
  }
  problem.bfloat16 = true, problem.channels_last = below(2);
  const vector<uint32_t> rounded = pooled(problem, rois);
  for (size_t i = 0; i < all.size(); ++i) {
    require(std::abs(int64_t(rounded[i]) - all[i]) <= 0x8000, "bf16 output is the nearest");
  }
  return all;
}

}  // namespace

int main() {
  uint64_t digest = 0;
  for (seed = 0; seed < 300; ++seed) {
    engine.seed(seed);
    for (uint32_t bits : fuzz()) digest = (digest ^ bits) * 1099511628211u;
  }
  printf("roi_align %016llx\n", static_cast<unsigned long long>(digest));
}
