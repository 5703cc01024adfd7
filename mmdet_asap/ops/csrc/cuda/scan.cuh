// Reads a map's keys in the order of its memory, whatever its layout and dtype.
#pragma once

#include "cuda/ranking.cuh"

namespace asap::cuda {

constexpr int kKeysPerThread = 6;  // about what the registers hold

struct KeyRange {
  Key low, high;  // both inside it
};

// A map's three axes, the densest first.
class Walk {
 public:
  ASAP_DEVICE explicit Walk(const Maps& maps) {
    const uint32_t channels = maps.channels, width = maps.width;
    const Axis channel{channels, 1, maps.channel_stride}, x{width, channels, maps.x_stride};
    const Axis y{uint32_t(maps.height), width * channels, maps.y_stride};
    const bool channels_last = maps.channel_stride < maps.x_stride;
    inner_ = channels_last ? channel : x;
    middle_ = channels_last ? x : y;
    outer_ = channels_last ? y : channel;
  }

  ASAP_DEVICE void locate(uint32_t number, uint32_t& index, int64_t& offset) const {
    const uint32_t line = number / inner_.size, a = number - line * inner_.size;
    const uint32_t c = line / middle_.size, b = line - c * middle_.size;
    index = a * inner_.index_step + b * middle_.index_step + c * outer_.index_step;
    offset = a * inner_.stride + b * middle_.stride + c * outer_.stride;
  }

 private:
  struct Axis {
    uint32_t size, index_step;
    int64_t stride;
  };

  Axis inner_, middle_, outer_;
};

// With the dtype constant, no branch lies between the loads, so they overlap.
template <DType kDType, int kSize>
ASAP_DEVICE void load_as(Maps maps, int64_t base, const int64_t (&offsets)[kSize],
                         float (&values)[kSize]) {
  maps.dtype = kDType;
#pragma unroll
  for (int i = 0; i < kSize; ++i) values[i] = maps.load(base + offsets[i]);
}

template <int kSize>
ASAP_DEVICE void load_all(const Maps& maps, int64_t base, const int64_t (&offsets)[kSize],
                          float (&values)[kSize]) {
  if (maps.dtype == DType::kFloat) return load_as<DType::kFloat>(maps, base, offsets, values);
  if (maps.dtype == DType::kHalf) return load_as<DType::kHalf>(maps, base, offsets, values);
  load_as<DType::kBFloat16>(maps, base, offsets, values);
}

ASAP_DEVICE Key key_within(const Scores& scores, const Source& source, float score, uint32_t index,
                           const KeyRange& range) {
  const uint32_t channels = source.maps.channels;
  if (scores.factors) {
    score =
        score >= scores.factor_floor ? score * scores.factors[index / channels] : not_a_number();
  }
  const Key key = make_key(score, source.first_index + index);
  if (score != score || key < range.low || key > range.high) return kNoKey;
  if (scores.class_floors && !(score >= scores.class_floors[index % scores.classes])) return kNoKey;
  const Lattice& lattice = source.lattice;
  const bool strided = lattice.packed && lattice.step(index % channels) > 1;
  return strided && !lattice.is_placed(site_of(index, channels, source.maps.width)) ? kNoKey : key;
}

// The block reads one of `parts` equal parts of a segment. All its threads call visit(keys) equally
// often. A key is kNoKey unless it is a candidate's and lies in `range`.
template <class Visit>
ASAP_DEVICE void scan(const Scores& scores, int64_t image, int level, uint32_t part, uint32_t parts,
                      const KeyRange& range, Visit visit) {
  const Source& source = scores.sources[level];
  const Walk walk(source.maps);
  const uint32_t size = uint32_t(source.maps.size()), tile = kKeysPerThread * blockDim.x;
  for (uint32_t start = part * tile; start < size; start += parts * tile) {
    const uint32_t first = start + threadIdx.x;
    uint32_t indices[kKeysPerThread];
    int64_t offsets[kKeysPerThread];
#pragma unroll
    for (int i = 0; i < kKeysPerThread; ++i) {
      walk.locate(lesser(first + i * blockDim.x, size - 1), indices[i], offsets[i]);
    }
    float values[kKeysPerThread];
    load_all(source.maps, image * source.maps.image_stride, offsets, values);
    Key keys[kKeysPerThread];
#pragma unroll
    for (int i = 0; i < kKeysPerThread; ++i) {
      const bool exists = first + i * blockDim.x < size;
      keys[i] = exists ? key_within(scores, source, values[i], indices[i], range) : kNoKey;
    }
    visit(keys);
  }
}

}  // namespace asap::cuda
