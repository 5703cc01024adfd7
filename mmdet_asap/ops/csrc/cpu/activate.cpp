// A bound that needs no exponential rules out most priors. The rest are activated a tile at a time,
// with a prior in each lane, so that sums run in the channels' order as they do on CUDA.
#include "cpu/activate.h"

#include <algorithm>
#include <cmath>

#include "cpu/planes.h"

namespace asap::cpu {
namespace {

constexpr int kTile = 16;

template <DType kDType>
class Activator {
 public:
  Activator(const HeadProblem& problem, const HeadLevel& level, int image, ScoreList& list)
      : problem_(problem),
        level_(level),
        image_(image),
        list_(list),
        // The margin is far above any rounding.
        least_log_(problem.floor > 0 ? std::log(problem.floor) - 0.01f : -infinity()),
        live_(level.priors()),
        rows_(problem.channels),
        hits_(problem.classes) {}

  void run() {
    const uint32_t priors = level_.priors();
    if (priors == 0) return;
    if (problem_.per_prior && problem_.has_factors && problem_.activation != Activation::kNone) {
      mark_by_factor();
    } else if (problem_.activation == Activation::kSoftmax) {
      has_planes(level_.scores) ? mark_by_planes() : mark_by_rows();
    } else {
      std::fill_n(live_.data(), priors, 1);
    }
    if (problem_.per_prior && problem_.activation == Activation::kSigmoid && !problem_.has_rois &&
        level_.templates == 1 && has_planes(level_.scores)) {
      return list_best_by_planes();
    }
    const uint8_t *live = live_.data(), *end = live + priors;
    int size = 0;
    for (const uint8_t* at = live; (at = static_cast<const uint8_t*>(memchr(at, 1, end - at))); ++at) {
      priors_[size++] = uint32_t(at - live);
      if (size == kTile) settle(size), size = 0;
    }
    if (size > 0) settle(size);
  }

 private:
  struct alignas(64) Row {
    float lanes[kTile];
  };

  struct Hit {
    int32_t label;
    uint32_t lanes;
  };

  ASAP_INLINE static float value(Maps maps, int64_t at) {
    maps.dtype = kDType;
    return maps.load(at);
  }

  int background() const { return problem_.first_class ? 0 : problem_.classes; }

  float floor_of(int label) const {
    return problem_.class_floors ? problem_.class_floors[label] : problem_.floor;
  }

  // live = test(site) for each prior.
  template <class Test>
  ASAP_INLINE void mark(Test test) {
    uint8_t* live = live_.data();
    const int height = level_.scores.height, width = level_.scores.width, depth = level_.templates;
    for (int y = 0; y < height; ++y) {
      for (int x = 0; x < width; ++x) {
        for (int shape = 0; shape < depth; ++shape) *live++ = test(Site{x, y, shape});
      }
    }
  }

  // A score is at most its factor, and sigmoid(x) is below e^x.
  void mark_by_factor() {
    const Maps maps = level_.factors;
    // Apart, so that it vectorises.
    if (level_.templates == 1 && maps.dtype == kDType && has_planes(maps)) {
      uint8_t* live = live_.data();
      const int64_t first = maps.offset(image_, 0, 0, 0), priors = level_.priors();
      const float least = least_log_;
      for (int64_t i = 0; i < priors; ++i) live[i] = value(maps, first + i) >= least;
      return;
    }
    mark([level = level_, image = image_, least = least_log_](const Site& site) {
      return factor_logit(level, image, site) >= least;
    });
  }

  // A softmax is below e^(logit - the background's logit).
  void mark_by_rows() {
    const Maps maps = level_.scores;
    const int64_t step = maps.channel_stride, first = problem_.first_class * step;
    const int64_t other = background() * step, classes = problem_.classes;
    mark([=, channels = problem_.channels, image = image_, least = least_log_](const Site& site) {
      const int64_t at = maps.offset(image, site.template_id * channels, site.y, site.x);
      const float bound = value(maps, at + other) + least;
      int any = 0;
      if (step == 1) {  // apart, so that it vectorises
        for (int64_t i = 0; i < classes; ++i) any |= value(maps, at + first + i) >= bound;
      } else {
        for (int64_t i = 0; i < classes; ++i) any |= value(maps, at + first + i * step) >= bound;
      }
      return any;
    });
  }

  // The same as `mark_by_rows`, in the order of memory.
  void mark_by_planes() {
    const Maps maps = level_.scores;
    const std::vector<int32_t> starts = vector_starts(maps);
    const Buffer<Floats> buffer(starts.size());
    Floats* peaks = buffer.data();
    const int64_t depth = level_.templates;
    std::fill_n(live_.data(), level_.priors(), 0);
    for (int shape = 0; shape < depth; ++shape) {
      const int64_t first = maps.offset(image_, shape * problem_.channels, 0, 0);
      std::fill_n(peaks, starts.size(), splat(-infinity()));
      fold_planes<kDType>(maps, first + problem_.first_class * maps.channel_stride, problem_.classes,
                          starts, peaks,
                          [](Floats& peak, Floats values, int) { peak = most(values, peak); });
      const int64_t other = first + background() * maps.channel_stride;
      for (size_t i = 0; i < starts.size(); ++i) {
        uint32_t lanes = bits(peaks[i] >= load_cells<kDType>(maps, other + starts[i]) + least_log_);
        for (; lanes; lanes &= lanes - 1) live_[(starts[i] + first_lane(lanes)) * depth + shape] = 1;
      }
    }
  }

  // For one prior a cell. A sigmoid keeps the order, so only the best logit needs one.
  void list_best_by_planes() {
    const Maps maps = level_.scores;
    std::vector<int32_t> starts = vector_starts(maps);
    const auto is_dead = [&](int32_t start) { return !memchr(live_.data() + start, 1, kWidth); };
    starts.erase(std::remove_if(starts.begin(), starts.end(), is_dead), starts.end());
    std::vector<Leaders> leaders(starts.size());
    const int64_t first = maps.offset(image_, 0, 0, 0);
    fold_planes<kDType>(maps, first, problem_.classes, starts, leaders.data(),
                        [](Leaders& own, Floats values, int label) { own.meet(values, label); });
    list_.make_room(starts.size() * kWidth);
    int32_t done = 0;
    for (size_t i = 0; i < starts.size(); done = starts[i++] + kWidth) {
      float scores[kWidth], rivals[kWidth];
      store(scores, leaders[i].best), store(rivals, leaders[i].second);
#pragma GCC unroll 1
      for (int j = 0; j < kWidth; ++j) scores[j] = sigmoid(scores[j]), rivals[j] = sigmoid(rivals[j]);
      uint32_t lanes = 0;
      for (int j = 0; j < kWidth; ++j) lanes |= uint32_t(live_[starts[i] + j]) << j;
      for (lanes &= ~0u << greater(done - starts[i], 0); lanes; lanes &= lanes - 1) {
        const int lane = first_lane(lanes), prior = starts[i] + lane;
        int32_t label = leaders[i].plane[lane];
        float score = scores[lane];
        // Rounding may give a lesser logit an equal sigmoid, or even a greater one.
        if (leaders[i].has_nan[lane] || !(rivals[lane] * 1.00001f < score)) {
          for (int other = 0; other < problem_.classes; ++other) {
            const float own = sigmoid(value(maps, first + other * maps.channel_stride + prior));
            if (other == 0 || beats(own, score)) score = own, label = other;
          }
        }
        if (problem_.has_factors) score *= sigmoid(factor_logit(level_, image_, level_.site(prior)));
        offer(prior, label, score);
      }
    }
  }

  ASAP_INLINE void offer(uint32_t prior, int32_t label, float score) {
    list_.indices[list_.size] = level_.first_index + prior * problem_.classes + label;
    list_.scores[list_.size] = score;
    list_.size += score >= floor_of(label);
  }

  void settle(int size) {
    gather(size);
    Row* rows = rows_.data();
    if (problem_.activation == Activation::kSoftmax) softmax(rows, problem_.channels);
    if (problem_.activation == Activation::kSigmoid) {
      for (int channel = 0; channel < problem_.channels; ++channel) {
        each_lane([&](int i) { rows[channel].lanes[i] = sigmoid(rows[channel].lanes[i]); });
      }
    }
    rows += problem_.first_class;
    problem_.per_prior ? list_best(rows, size) : list_all(rows, size);
  }

  // The last prior fills the spare lanes.
  void gather(int size) {
    const Maps maps = level_.scores;
    int64_t offsets[kTile];
    for (int i = 0; i < kTile; ++i) {
      sites_[i] = level_.site(priors_[lesser(i, size - 1)]);
      offsets[i] = problem_.first_score(level_, image_, sites_[i]);
    }
    Row* rows = rows_.data();
    for (int channel = 0, channels = problem_.channels; channel < channels; ++channel) {
      const int64_t plane = channel * maps.channel_stride;
      for (int i = 0; i < kTile; ++i) rows[channel].lanes[i] = value(maps, plane + offsets[i]);
    }
  }

  template <class Job>
  ASAP_INLINE static void each_lane(Job job) {
#pragma GCC unroll 1  // a loop that is unrolled early is not vectorised
    for (int i = 0; i < kTile; ++i) job(i);
  }

  static void softmax(Row* rows, int channels) {
    Row* const end = rows + channels;
    for (int at = 0; at < kTile; at += kWidth) {
      Floats peaks = load(rows->lanes + at);
      for (Row* row = rows; row < end; ++row) peaks = most(load(row->lanes + at), peaks);
      for (Row* row = rows; row < end; ++row) store(row->lanes + at, load(row->lanes + at) - peaks);
    }
    float* values = reinterpret_cast<float*>(rows);
    for (int64_t i = 0; i < int64_t(channels) * kTile; ++i) values[i] = exponential(values[i]);
    for (int at = 0; at < kTile; at += kWidth) {
      Floats sums = {};
      for (Row* row = rows; row < end; ++row) sums += load(row->lanes + at);
      sums = 1.f / sums;
      for (Row* row = rows; row < end; ++row) store(row->lanes + at, load(row->lanes + at) * sums);
    }
  }

  void list_all(const Row* rows, int size) {
    const int classes = problem_.classes;
    Hit* hits = hits_.data();
    int count = 0;
    for (int label = 0; label < classes; ++label) {
      const Floats floor = splat(floor_of(label));
      uint32_t lanes = 0;
      for (int i = 0; i < kTile; i += kWidth) lanes |= bits(load(rows[label].lanes + i) >= floor) << i;
      hits[count] = {label, lanes}, count += lanes != 0;
    }
    list_.make_room(size_t(size) * count);
    size_t end = list_.size;
    for (int i = 0; i < size; ++i) {
      const uint32_t first = level_.first_index + priors_[i] * classes;
      for (const Hit* hit = hits; hit < hits + count; ++hit) {
        list_.indices[end] = first + hit->label, list_.scores[end] = rows[hit->label].lanes[i];
        end += hit->lanes >> i & 1;
      }
    }
    list_.size = end;
  }

  void list_best(const Row* rows, int size) {
    const int classes = problem_.classes;
    Row best = rows[0];
    int32_t labels[kTile] = {};
    for (int label = 1; label < classes; ++label) {
      each_lane([&](int i) {
        const bool wins = beats(rows[label].lanes[i], best.lanes[i]);
        best.lanes[i] = wins ? rows[label].lanes[i] : best.lanes[i];
        labels[i] = wins ? label : labels[i];
      });
    }
    if (problem_.has_factors) {
      Row factors;
      for (int i = 0; i < kTile; ++i) factors.lanes[i] = factor_logit(level_, image_, sites_[i]);
      each_lane([&](int i) { best.lanes[i] *= sigmoid(factors.lanes[i]); });
    }
    list_.make_room(size);
    for (int i = 0; i < size; ++i) offer(priors_[i], labels[i], best.lanes[i]);
  }

  const HeadProblem& problem_;
  const HeadLevel& level_;
  const int image_;
  ScoreList& list_;
  const float least_log_;
  Buffer<uint8_t> live_;  // for each prior: may it have a candidate?
  Buffer<Row> rows_;      // for each channel
  Buffer<Hit> hits_;
  uint32_t priors_[kTile];
  Site sites_[kTile];
};

}  // namespace

void activate(const HeadProblem& problem, const HeadLevel& level, int image, ScoreList& list) {
  switch (level.scores.dtype) {
    case DType::kFloat:
      return Activator<DType::kFloat>(problem, level, image, list).run();
    case DType::kHalf:
      return Activator<DType::kHalf>(problem, level, image, list).run();
    case DType::kBFloat16:
      return Activator<DType::kBFloat16>(problem, level, image, list).run();
  }
}

}  // namespace asap::cpu
