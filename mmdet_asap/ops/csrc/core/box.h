// Decoding, overlap and Soft-NMS decay, operation for operation as mmdet and mmcv compute them.
#pragma once

#include <type_traits>

#include "core/scalar.h"

namespace asap {

struct Box {
  float x1, y1, x2, y2;
};

ASAP_INLINE bool is_finite(const Box& box) {
  return int(is_finite(box.x1)) & int(is_finite(box.y1)) & int(is_finite(box.x2)) &
         int(is_finite(box.y2));
}

// Any other box overlaps nothing.
ASAP_INLINE bool is_solid(const Box& box) { return (box.x2 > box.x1) & (box.y2 > box.y1); }

ASAP_INLINE float area(const Box& box) { return (box.x2 - box.x1) * (box.y2 - box.y1); }

// mmcv's offset=1 counts a box's last pixel as inside it.
ASAP_INLINE Box with_offset(const Box& box, float offset) {
  return {box.x1, box.y1, box.x2 + offset, box.y2 + offset};
}

// 0 for a box that is empty, has swapped corners, or has an area outside fp32's normal range.
ASAP_INLINE float iou(const Box& a, const Box& b) {
  const float width = greater(lesser(a.x2, b.x2) - greater(a.x1, b.x1), 0.f);
  const float height = greater(lesser(a.y2, b.y2) - greater(a.y1, b.y1), 0.f);
  const float shared = width * height;
  const float ratio = shared / (area(a) + area(b) - shared);
  return (shared >= FLT_MIN) & (ratio > 0.f) ? ratio : 0.f;
}

// mmdet's DeltaXYWHBBoxCoder.
struct Coder {
  float means[4], stds[4];
  float max_log_ratio, min_log_ratio;
};

// What one image does to a decoded box: clip it, then scale it.
struct Frame {
  float low, width, height;  // -inf, inf, inf for no clipping
  float scale_x, scale_y;
};

ASAP_INLINE Box framed(const Box& box, const Frame& frame) {
  return {clamp(box.x1, frame.low, frame.width) * frame.scale_x,
          clamp(box.y1, frame.low, frame.height) * frame.scale_y,
          clamp(box.x2, frame.low, frame.width) * frame.scale_x,
          clamp(box.y2, frame.low, frame.height) * frame.scale_y};
}

ASAP_INLINE Box decode(const Box& anchor, float dx, float dy, float dw, float dh,
                       const Coder& coder, const Frame& frame) {
  const float width = anchor.x2 - anchor.x1, height = anchor.y2 - anchor.y1;
  const float low = coder.min_log_ratio, high = coder.max_log_ratio;
  const float x = (anchor.x1 + anchor.x2) * 0.5f + width * (dx * coder.stds[0] + coder.means[0]);
  const float y = (anchor.y1 + anchor.y2) * 0.5f + height * (dy * coder.stds[1] + coder.means[1]);
  const float half_width =
      width * exponential(clamp(dw * coder.stds[2] + coder.means[2], low, high)) * 0.5f;
  const float half_height =
      height * exponential(clamp(dh * coder.stds[3] + coder.means[3], low, high)) * 0.5f;
  return framed({x - half_width, y - half_height, x + half_width, y + half_height}, frame);
}

// min_size is -inf for no minimum.
ASAP_INLINE bool is_proposal(const Box& box, float min_size) {
  return int(is_finite(box)) & int(box.x2 - box.x1 > min_size) & int(box.y2 - box.y1 > min_size);
}

enum class Method : int32_t { kHard, kNaive, kLinear, kGaussian };

// What a kept box does to a weaker one. Hard NMS removes it above the threshold.
struct Rule {
  Method method;
  float iou_threshold;  // the least, if each class has its own
  float sigma;
  float min_score;  // Soft-NMS drops every box below this, decayed or not
  float offset;
  int32_t classes = 0;
  const float* class_thresholds = nullptr;  // (classes)
};

// Among the boxes with this tag. A tag that is a number is their label.
template <class Tag>
ASAP_INLINE float threshold_for(const Rule& rule, const Tag& tag) {
  if constexpr (std::is_integral_v<Tag>) {
    if (uint64_t(tag) < uint64_t(rule.classes)) return rule.class_thresholds[tag];
  }
  return rule.iou_threshold;
}

// A score after one kept box. It never rises: stopping at a limit is exact only then.
ASAP_INLINE float decay(float score, float overlap, const Rule& rule) {
  float weight = 1.f;
  if (rule.method == Method::kGaussian) {
    weight = exponential(-(overlap * overlap) / rule.sigma);
  } else if (overlap >= rule.iou_threshold) {
    weight = rule.method == Method::kLinear ? 1.f - overlap : 0.f;
  }
  return score <= 0.f ? score : weight > 0.f ? score * weight : 0.f;
}

}  // namespace asap
