// MaxpoolNMS. A template's five numbers are its window's width and height in cells, then the
// template of the next larger scale at its ratio (-1 for none) and the window that they share.
#include <algorithm>

#include "core/key.h"
#include "cpu/buffer.h"
#include "cpu/kernels.h"

namespace asap::cpu {
namespace {

constexpr Key kEmpty = UINT64_MAX;

// Tiles a map with windows, and holds the best key that was offered to each.
class Windows {
 public:
  Windows(const Maps& maps, int64_t width, int64_t height)
      : width(uint32_t(clamp<int64_t>(width, 1, maps.width))),
        height(uint32_t(clamp<int64_t>(height, 1, maps.height))),
        columns((maps.width + this->width - 1) / this->width),
        best(size_t(columns) * ((maps.height + this->height - 1) / this->height), kEmpty) {}

  Key& at(uint32_t x, uint32_t y) { return best[y / height * columns + x / width]; }

  const uint32_t width, height, columns;
  std::vector<Key> best;
};

// The best anchor of each window of one template. Rows are reduced first, as that vectorises.
std::vector<Key> pool_template(const Maps& maps, int image, int template_id,
                               const int64_t* window) {
  Windows windows(maps, window[0], window[1]);
  const uint32_t width = maps.width, height = maps.height, channels = maps.channels;
  Buffer<float> row(width);
  Buffer<Key> columns(width);
  Key* best = windows.best.data();
  for (uint32_t top = 0; top < height; top += windows.height) {
    std::fill_n(columns.data(), width, kEmpty);
    for (uint32_t y = top; y < lesser(top + windows.height, height); ++y) {
      const int64_t at = maps.offset(image, template_id, y, 0);
      const float* logits = row.data();
      if (maps.dtype == DType::kFloat && maps.x_stride == 1) {
        logits = static_cast<const float*>(maps.data) + at;
      } else {
        for (uint32_t x = 0; x < width; ++x) row[x] = maps.load(at + x * maps.x_stride);
      }
      Key* keys = columns.data();
      for (size_t x = 0; x < width; ++x) {
        const Key key = make_key(logits[x], (y * width + uint32_t(x)) * channels + template_id);
        keys[x] = lesser(keys[x], logits[x] == logits[x] ? key : kEmpty);
      }
    }
    for (uint32_t left = 0; left < width; left += windows.width, ++best) {
      for (uint32_t x = left; x < lesser(left + windows.width, width); ++x) {
        *best = lesser(*best, columns[x]);
      }
    }
  }
  return std::move(windows.best);
}

// Of two templates' survivors, leaves the best in each window.
void pool_pair(const Maps& maps, std::vector<Key>& a, std::vector<Key>& b, const int64_t* window) {
  Windows windows(maps, window[0], window[1]);
  for (std::vector<Key>* keys : {&a, &b}) {
    for (Key key : *keys) {
      if (key == kEmpty) continue;
      const Site site = site_of(key_index(key), maps.channels, maps.width);
      Key& best = windows.at(site.x, site.y);
      best = lesser(best, key);
    }
  }
  for (std::vector<Key>* keys : {&a, &b}) {
    for (Key& key : *keys) {
      if (key == kEmpty) continue;
      const Site site = site_of(key_index(key), maps.channels, maps.width);
      if (windows.at(site.x, site.y) != key) key = kEmpty;
    }
  }
}

}  // namespace

void maxpool(const Maps& logits, int image, const int64_t* windows, float* out) {
  if (logits.size() == 0) return;
  const int templates = logits.channels;
  std::vector<std::vector<Key>> survivors;
  for (int i = 0; i < templates; ++i) {
    survivors.push_back(pool_template(logits, image, i, windows + 5 * i));
  }
  for (int i = 0; i < templates; ++i) {
    const int64_t partner = windows[5 * i + 2];
    if (partner >= 0) pool_pair(logits, survivors[i], survivors[partner], windows + 5 * i + 3);
  }
  std::fill_n(out, logits.size(), not_a_number());
  for (int i = 0; i < templates; ++i) {
    float* plane = out + int64_t(i) * logits.height * logits.width;
    for (Key key : survivors[i]) {
      if (key != kEmpty) plane[key_index(key) / uint32_t(templates)] = key_score(key);
    }
  }
}

}  // namespace asap::cpu
