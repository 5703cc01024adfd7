// A sample of the scores suggests where a slice should end. One vector pass then collects the
// scores above that. A poor guess costs another pass or a longer sort, never a wrong order.
#include "cpu/ranking.h"

#include <cmath>

#include "cpu/simd.h"
#include "cpu/sort.h"

namespace asap::cpu {
namespace {

constexpr int64_t kSamplesPerSlice = 12;
constexpr int64_t kMinSlice = 256;
constexpr int64_t kScansPerSort = 128;  // scanning this many scores costs about as much as sorting one

// Scores that are evenly spaced both in memory and in index.
struct Run {
  int64_t offset, stride, size;
  uint32_t index, index_step;
  int32_t x;  // the column of a run along the channels
};

// Covers a source with runs that are as long, and as dense in memory, as its layout allows.
template <class Visit>
void for_each_run(const Source& source, Visit visit) {
  const Maps& maps = source.maps;
  const uint32_t channels = maps.channels, width = maps.width, height = maps.height;
  const auto run = [&](uint32_t channel, uint32_t y, uint32_t x, int64_t stride, int64_t size,
                       uint32_t index_step) {
    visit(Run{maps.offset(source.image, channel, y, x), stride, size,
              source.first_index + (y * width + x) * channels + channel, index_step, int32_t(x)});
  };
  const auto step = [&](uint32_t channel) {
    return source.lattice ? uint32_t(source.lattice->step(channel)) : 1;
  };
  bool strided = false;
  if (source.lattice) {
    for (uint32_t channel = 0; channel < channels; ++channel) strided |= step(channel) > 1;
  }
  const bool joined_rows = height == 1 || maps.y_stride == width * maps.x_stride;
  const bool channels_last = maps.channel_stride == 1 && !strided;

  if (channels_last && joined_rows && maps.x_stride == channels && !source.factors) {
    run(0, 0, 0, 1, maps.size(), 1);
  } else if (source.factors || (channels_last && channels >= 16)) {
    for (uint32_t y = 0; y < height; ++y) {
      for (uint32_t x = 0; x < width; ++x) run(0, y, x, maps.channel_stride, channels, 1);
    }
  } else {
    for (uint32_t channel = 0; channel < channels; ++channel) {
      const uint32_t skip = step(channel);
      if (skip == 1 && joined_rows) {
        run(channel, 0, 0, maps.x_stride, int64_t(height) * width, channels);
        continue;
      }
      for (uint32_t y = 0; y < height; y += skip) {
        run(channel, y, 0, maps.x_stride * skip, (width + skip - 1) / skip, channels * skip);
      }
    }
  }
}

ASAP_INLINE float factored(const Source& source, const Run& run, float score) {
  return score >= source.factor_floor ? score * source.factors[run.x] : not_a_number();
}

template <class T, class Convert>
ASAP_INLINE void convert(const T* from, int64_t stride, int size, float* to, Convert to_float) {
  if (stride == 1) {  // apart, so that it vectorises
    for (int i = 0; i < size; ++i) to[i] = to_float(from[i]);
  } else {
    for (int i = 0; i < size; ++i) to[i] = to_float(from[i * stride]);
  }
}

// Up to 64 scores of a run as dense floats.
void stage(const Source& source, const Run& run, int64_t start, int size, float* block) {
  const int64_t at = run.offset + start * run.stride;
  const auto* halves = static_cast<const uint16_t*>(source.maps.data);
  switch (source.maps.dtype) {
    case DType::kFloat:
      convert(static_cast<const float*>(source.maps.data) + at, run.stride, size, block,
              [](float value) { return value; });
      break;
    case DType::kHalf:
      convert(halves + at, run.stride, size, block, [](uint16_t bits) { return from_half(bits); });
      break;
    case DType::kBFloat16:
      convert(halves + at, run.stride, size, block,
              [](uint16_t bits) { return from_bfloat16(bits); });
  }
  if (source.factors) {
    for (int i = 0; i < size; ++i) block[i] = factored(source, run, block[i]);
  }
}

// Calls visit(block, lanes, start) for each block of a run that has scores of at least `floor`,
// which `visit` may raise.
template <class Visit>
ASAP_INLINE void scan(const Source& source, const Run& run, const float& floor, Visit visit) {
  const bool dense = source.maps.dtype == DType::kFloat && run.stride == 1 && !source.factors;
  if (dense && run.size >= kLanes) {
    const float* scores = static_cast<const float*>(source.maps.data) + run.offset;
    const int64_t last = run.size - kLanes;
    int64_t start = 0;
    for (; start < last; start += kLanes) {
      prefetch_block(scores + start);
      if (const uint64_t lanes = at_least(scores + start, floor)) visit(scores + start, lanes, start);
    }
    // The last block overlaps the one before it.
    const uint64_t lanes = at_least(scores + last, floor) & ~uint64_t(0) << (start - last);
    if (lanes) visit(scores + last, lanes, last);
    return;
  }
  float block[kLanes] = {};
  for (int64_t start = 0; start < run.size; start += kLanes) {
    const int size = int(lesser<int64_t>(kLanes, run.size - start));
    stage(source, run, start, size, block);
    const uint64_t lanes = at_least(block, floor) & ~uint64_t(0) >> (kLanes - size);
    if (lanes) visit(block, lanes, start);
  }
}

}  // namespace

Ranking::Ranking(const Source* sources, int num_sources, float floor)
    : sources_(sources), num_sources_(num_sources), floor_(floor) {
  for (int i = 0; i < num_sources; ++i) {
    left_[i] = lesser(sources[i].quota, sources[i].maps.size());
    scores_ += sources[i].maps.size();
  }
}

Slice Ranking::next(int64_t wanted) {
  while (!finished_) {
    // Slices grow, so that the number of passes is logarithmic at worst.
    // The first is most often enough, so it may cost half as much as a pass.
    const int64_t worth_a_pass = scores_ / kScansPerSort / (done_ == 0 ? 2 : 1);
    wanted = std::max({wanted, kMinSlice, worth_a_pass, handed_out_ / 2});
    const float floor = choose_floor(wanted);
    keys_.reserve(size_t(lesser(2 * wanted, scores_) + kLanes));
    size_t size = 0;
    for (int i = 0; i < num_sources_; ++i) {
      if (left_[i] > 0) size = harvest(i, floor, size);
    }
    done_ = make_key(floor, UINT32_MAX);
    spare_.reserve(size);
    sort_keys(keys_.data(), spare_.data(), size);
    size = apply_quotas(size);
    finished_ = floor <= floor_ || *std::max_element(left_, left_ + num_sources_) == 0;
    handed_out_ += size;
    if (size > 0) return {keys_.data(), size};
    wanted *= 2;
  }
  return {nullptr, 0};
}

void Ranking::append(Slice& slice, int64_t count, std::vector<Key>& keys) {
  while (count > 0 && (slice.size > 0 || (slice = next(count)).size > 0)) {
    const size_t size = lesser(slice.size, size_t(count));
    const Key* first = slice.take(size);
    keys.insert(keys.end(), first, first + size);
    count -= int64_t(size);
  }
}

Slice Ranking::rest() {
  if (finished_) return {nullptr, 0};
  finished_ = true;
  keys_.reserve(size_t(scores_ - handed_out_ + kLanes));
  const size_t size = harvest(0, floor_, 0);
  return {keys_.data(), size};
}

float Ranking::choose_floor(int64_t wanted) {
  if (wanted >= scores_ / 2) return floor_;
  if (spacing_ == 0) take_samples(wanted);
  int64_t room[kMaxLevels], all_room = 0;
  for (int i = 0; i < num_sources_; ++i) {
    // With a margin, as falling just short of a quota costs a pass.
    all_room += room[i] = left_[i] > 0 ? left_[i] + left_[i] / 2 + 2 * spacing_ : 0;
  }
  while (next_sample_ < num_samples_) {
    const Key sample = samples_[next_sample_++];
    int64_t& source_room = room[key_index(sample) % kMaxLevels];
    if (source_room <= 0 || sample <= done_) continue;
    all_room -= lesser(source_room, spacing_);
    source_room -= spacing_;
    wanted -= spacing_;
    if (wanted <= 0 || all_room <= 0) return key_score(sample);
  }
  return floor_;
}

void Ranking::take_samples(int64_t wanted) {
  spacing_ = wanted / kSamplesPerSlice;
  samples_.reserve(size_t(2 * scores_ / spacing_ + 2));
  int64_t skip = spacing_ / 2;
  uint32_t noise = 0;
  size_t taken = 0;
  for (int i = 0; i < num_sources_; ++i) {
    const Source& source = sources_[i];
    for_each_run(source, [&](const Run& run) {
      while (skip < run.size) {
        float score = source.maps.load(run.offset + skip * run.stride);
        if (source.factors) score = factored(source, run, score);
        if (!source.passes(score, run.index + uint32_t(skip) * run.index_step)) score = not_a_number();
        samples_[taken] = make_key(score, uint32_t(taken * kMaxLevels + i));
        ++taken;
        // Uneven steps, as even ones could stay on one column or class.
        noise += 0x9e3779b9u;
        skip += (spacing_ + 1) / 2 + int64_t(uint64_t(noise) * uint64_t(spacing_) >> 32);
      }
      skip -= run.size;
    });
  }
  // Apart, as a store whose place depends on a sample keeps the cache misses from overlapping.
  for (size_t i = 0; i < taken; ++i) {
    const Key sample = samples_[i];
    samples_[num_samples_] = sample, num_samples_ += key_score(sample) >= floor_;
  }
  spare_.reserve(num_samples_);
  sort_keys(samples_.data(), spare_.data(), num_samples_);
}

// Appends a source's new keys with scores of at least `floor` at `start`, and returns their end.
size_t Ranking::harvest(int number, float floor, size_t start) {
  const Source& source = sources_[number];
  const size_t quota = size_t(left_[number]), crowded = start + 4 * quota + 1024;
  const Key done = done_;
  Key worst = UINT64_MAX;
  size_t end = start;
  for_each_run(source, [&](const Run& run) {
    scan(source, run, floor, [&](const float* block, uint64_t lanes, int64_t position) {
      keys_.reserve(end + kLanes, end);
      Key* keys = keys_.data();
      const uint32_t step = run.index_step, index = run.index + uint32_t(position) * step;
      size_t size = end;
      for (uint64_t left = source.class_floors ? lanes : 0; left; left &= left - 1) {
        const int lane = first_lane(left);
        lanes ^= uint64_t(!source.passes(block[lane], index + lane * step)) << lane;
      }
      for (const Key bound = worst; lanes; lanes &= lanes - 1) {
        const int lane = first_lane(lanes);
        const Key key = make_key(block[lane], index + lane * step);
        keys[size] = key;
        size += (key > done) & (key < bound);
      }
      if (size >= crowded) {  // keeps memory linear in the quota
        std::nth_element(keys + start, keys + start + quota - 1, keys + size);
        size = start + quota;
        worst = keys[size - 1];
        floor = key_score(worst);
      }
      end = size;
    });
  });
  return end;
}

size_t Ranking::apply_quotas(size_t size) {
  if (num_sources_ == 1) {
    size = lesser(size, size_t(left_[0]));
    left_[0] -= size;
    return size;
  }
  Key* keys = keys_.data();
  size_t kept = 0;
  for (size_t i = 0; i < size; ++i) {
    int64_t& left = left_[source_of(keys[i])];
    keys[kept] = keys[i];
    kept += left > 0;
    left -= left > 0;
  }
  return kept;
}

}  // namespace asap::cpu
