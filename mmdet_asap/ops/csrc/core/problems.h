// What the binding hands to a kernel on any device: sizes it has checked, and raw pointers.
// Kernels fill every output element. Padding is 0, or -1 for indices and labels.
#pragma once

#include "core/lattice.h"

namespace asap {

constexpr int kMaxLevels = 16;
constexpr int64_t kMaxCandidates = INT32_MAX;  // per image: an index is half a Key

enum class DType : int32_t { kFloat, kHalf, kBFloat16 };

// A (batch, channels, height, width) tensor in any layout. Within an image, an element's index
// is (y * width + x) * channels + channel.
struct Maps {
  const void* data;
  DType dtype;
  int32_t channels, height, width;
  int64_t image_stride, channel_stride, y_stride, x_stride;

  ASAP_INLINE int64_t size() const { return int64_t(channels) * height * width; }

  ASAP_INLINE int64_t offset(int64_t image, int64_t channel, int64_t y, int64_t x) const {
    return image * image_stride + channel * channel_stride + y * y_stride + x * x_stride;
  }

  ASAP_INLINE float load(int64_t at) const {
    if (dtype == DType::kFloat) return static_cast<const float*>(data)[at];
    const uint16_t bits = static_cast<const uint16_t*>(data)[at];
    return dtype == DType::kHalf ? from_half(bits) : from_bfloat16(bits);
  }
};

struct RpnLevel {
  Maps logits, deltas;
  Lattice lattice;
  int32_t first_anchor;  // anchors on the levels before this one
  int32_t quota;         // nms_pre, at most the level's size
};

struct RpnProblem {
  RpnLevel levels[kMaxLevels];
  int32_t num_levels, batch;
  int32_t limit;  // rows of output per image
  Coder coder;
  float iou_threshold, min_size;
  bool frames_on_host;
  const Frame* frames;  // (batch)
  Box* boxes;           // (batch, limit)
  float* scores;        // (batch, limit)
  int64_t* anchors;     // (batch, limit)
  int64_t* counts;      // (batch)
  int64_t* work;        // (batch, 2) or null: candidates reached, IoU tests made. CPU only.
};

// The best `limit` values of each image and level that are at least `floor`, best first.
struct SelectProblem {
  Maps levels[kMaxLevels];
  int32_t num_levels, batch, limit;
  float floor;
  float* values;     // (batch, num_levels, limit)
  int64_t* indices;  // (batch, num_levels, limit)
  int64_t* counts;   // (batch, num_levels)
};

struct Detections {
  int32_t limit;
  float* dets;       // (limit, 5)
  int64_t* indices;  // (limit)
  int64_t* count;    // (1)
};

// nms, soft_nms and batched_nms.
struct NmsProblem {
  const Box* boxes;
  const float* scores;
  const int64_t* labels;  // or null: one group
  int32_t size;
  float floor;  // lower scores are no candidates
  Rule rule;
  Detections out;
};

// Boxes of tiles. A kept box claims those whose overlap with it is at least the threshold.
struct MatchProblem {
  NmsProblem nms;
  bool over_smaller;  // the overlap is a share of the smaller box, and not of the union
  bool merges;        // a kept box grows to hold those that it claims
  int64_t* rows;      // (size): the row of the result that holds each box, or -1
};

// A candidate's index is row * classes + class.
struct MulticlassProblem {
  const Box* boxes;      // (rows) if shared, else (rows, classes)
  Maps scores;           // channels = classes, height = 1, width = rows
  const float* factors;  // (rows) or null; they multiply the scores that pass `floor`
  bool shared_boxes, class_agnostic;
  float floor;           // for scores
  float factored_floor;  // for scores times factors
  Rule rule;
  Detections out;
};

struct AsapLevel {
  Lattice lattice;
  int32_t width, first_anchor;
};

struct AsapProblem {
  const Box* boxes;
  const float* scores;
  const int64_t* anchors;  // a box whose anchor is not in [0, num_anchors) is no candidate
  int32_t size;
  AsapLevel levels[kMaxLevels];
  int32_t num_levels, num_anchors;
  float iou_threshold;
  Detections out;
};

}  // namespace asap
