// Pastes, resizes and packs seeded ordinary and hostile masks, checks each pixel against plain
// sampling and each RLE against the pixels, and prints digests as fuzz.cpp does.
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <random>
#include <vector>

#include "cpu/mask_bits.h"
#include "cpu/paste_masks.h"
#include "cpu/resize_masks.h"

namespace {

using namespace asap;
using std::vector;

std::mt19937 engine;
uint32_t seed;

float between(float low, float high) {
  return low + (high - low) * float(engine() >> 8) / (1 << 24);
}

template <class T, size_t kSize>
T one_of(const T (&choices)[kSize]) {
  return choices[engine() % kSize];
}

float hostile() {
  return one_of({not_a_number(), infinity(), -infinity(), FLT_MAX, -FLT_MAX, 3e9f, -3e9f, 1e-42f,
                 0.f, 0.5f});
}

void expect(bool holds, const char* fault) {
  if (!holds) fprintf(stderr, "seed %u: %s\n", seed, fault), exit(1);
}

void draw_side(int pixels, float& low, float& high) {
  low = between(-20, pixels + 5), high = low + between(0, one_of({3.f, 40.f, 400.f}));
  switch (engine() % 12) {
    case 0: low = high = std::floor(low) + 0.5f; break;
    case 1: high = low; break;
    case 2: high = low - between(0, 5); break;
    case 3: low = hostile(); break;
    case 4: high = hostile(); break;
    case 5: low = hostile(), high = hostile(); break;
    case 6: low = -pixels, high = 2 * pixels; break;
  }
}

// Where a pixel samples the mask, or NaN if it is not pasted.
float source(int pixel, float low, float high, int size) {
  if (pixel < std::floor(low) - 1 || pixel >= std::ceil(high) + 1) return not_a_number();
  const float grid = (pixel + 0.5f - low) / (high - low) * 2 - 1;
  return clamp(((std::isinf(grid) ? 0 : grid) + 1) * (size / 2.f) - 0.5f, -9.f, size + 9.f);
}

bool is_set(const cpu::PasteProblem& problem, int row, int column) {
  const Maps& masks = problem.masks;
  const Box& box = problem.boxes[0];
  const float x = source(column, box.x1, box.x2, masks.width);
  const float y = source(row, box.y1, box.y2, masks.height);
  if (!is_finite(box) || x != x || y != y) return false;
  const int left = int(std::floor(x)), top = int(std::floor(y));
  const auto cell = [&](int i, int j) {
    const bool inside = i >= 0 && i < masks.height && j >= 0 && j < masks.width;
    return inside ? masks.load(masks.offset(0, 0, i, j)) : 0.f;
  };
  const auto mix = [](float a, float b, float weight) { return a + (b - a) * weight; };
  const auto line = [&](int i) { return mix(cell(i, left), cell(i, left + 1), x - left); };
  return mix(line(top), line(top + 1), y - top) >= problem.threshold;
}

// The pixels of an RLE, column by column.
vector<uint8_t> expand(const std::string& text) {
  vector<int64_t> runs;
  vector<uint8_t> pixels;
  for (size_t at = 0; at < text.size();) {
    int64_t run = 0, unit = 1, digit;
    do digit = text[at++] - '0', run += (digit & 31) * unit, unit *= 32;
    while (digit & 32);
    if (digit & 16) run -= unit;
    if (runs.size() > 2) run += runs[runs.size() - 2];
    expect(run > 0 || (run == 0 && runs.empty()), "an empty run");
    pixels.insert(pixels.end(), run, runs.size() % 2);
    runs.push_back(run);
  }
  return pixels;
}

template <class Bytes>
void mix_in(uint64_t& digest, const Bytes& bytes) {
  for (uint8_t byte : bytes) digest = digest * 1000003 + byte;
}

cpu::AxisSizes draw_sizes(bool aligned) {
  const int cells = one_of({1, 2, 5, 23});
  const int upsampled = cells * one_of({1, 4, 8}) + (aligned ? 0 : one_of({0, 0, 1, 3}));
  const int resized = one_of({1, 7, 63, 64, 65, 150});
  const auto crop = [](int side) { return greater(side - int(one_of({0, 0, 1, 9})), 1); };
  return {cells, upsampled, crop(upsampled), resized, crop(resized)};
}

// Two plain resizes along one axis of the values that `cell` gives.
template <class Cell>
double resized_at(int pixel, const cpu::AxisSizes& sizes, bool aligned, Cell cell) {
  const auto mix = [](double at, int size, auto value) {
    const int low = int(at = clamp<double>(at, 0, size - 1));
    return value(low) * (1 - (at - low)) + value(lesser(low + 1, size - 1)) * (at - low);
  };
  return mix((pixel + 0.5) * sizes.cropped / sizes.resized - 0.5, sizes.cropped, [&](int i) {
    const int factor = sizes.upsampled / sizes.cells;
    const double at = (i + 0.5) * sizes.cells / sizes.upsampled - 0.5;
    return mix(aligned ? double(i - factor / 2) / factor : at, sizes.cells, cell);
  });
}

// Two maps, as masks of their own and as rivals for the pixels.
void fuzz_resizing(uint64_t& masks, uint64_t& assigned) {
  const bool aligned = engine() % 4 == 0, is_hostile = engine() % 5 == 0;
  const cpu::AxisSizes rows = draw_sizes(aligned), columns = draw_sizes(aligned);
  const int height = rows.size, width = columns.size, each = rows.cells * columns.cells;
  vector<float> cells(2 * each);
  const float shift = one_of({0.f, 0.f, 2.9f, -2.9f});  // which leaves wide areas on one side
  for (float& cell : cells) cell = is_hostile && engine() % 10 == 0 ? hostile() : between(-3, 3) + shift;
  const cpu::ResizeProblem problem{cells.data(), {rows, aligned}, {columns, aligned},
                                   one_of({0.f, 0.5f, -1.f}), bool(engine() % 2)};
  const auto value = [&](int mask, int y, int x) {
    return resized_at(y, rows, aligned, [&](int i) {
      const float* line = &cells[mask * each + i * columns.cells];
      return resized_at(x, columns, aligned, [&](int j) { return double(line[j]); });
    });
  };
  vector<uint8_t> pixels(height * width, 7);
  std::string text;
  const cpu::MaskSummary summary = cpu::resize_mask(problem, 1, pixels.data());
  const cpu::MaskSummary again = cpu::resize_mask_rle(problem, 1, text);
  expect(!memcmp(&summary, &again, sizeof again), "RLE has another box or score");
  const vector<uint8_t> expanded = expand(text);
  expect(expanded.size() == pixels.size(), "the runs do not fill the image");
  const float scores[] = {0.8f, 0.9f};
  vector<int32_t> owners(height * width, -1);
  int64_t areas[4], owned = 0;
  for (int strip = 0; strip * cpu::kStripWidth < width; ++strip) {
    cpu::assign_pixels(problem, scores, 2, strip, owners.data(), areas);
    owned += areas[0] + areas[2];
  }
  expect(owned == height * width, "the areas do not fill the image");
  for (int y = 0; y < height; ++y) {
    for (int x = 0; x < width; ++x) {
      const int at = y * width + x;
      expect(pixels[at] == expanded[x * height + y], "a run is wrong");
      expect(owners[at] >= 0 && owners[at] < 4, "a pixel has no owner");
      if (is_hostile) continue;
      const double own = value(1, y, x), margin = own - problem.threshold;
      expect(pixels[at] == (margin > 0) || std::fabs(margin) < 1e-4, "a resized pixel is wrong");
      const double lead = 0.9 / (1 + std::exp(-own)) - 0.8 / (1 + std::exp(-value(0, y, x)));
      expect(owners[at] / 2 == (lead > 0) || std::fabs(lead) < 1e-4, "an owner is wrong");
    }
  }
  mix_in(masks, text), mix_in(assigned, owners);
  masks += to_bits(summary.score) + to_bits(area(summary.box));
}

void fuzz_bits(uint64_t& digest) {
  const int size = one_of({0, 1, 63, 64, 65, 300}), each = (size + 63) / 64;
  vector<float> cells(2 * size);
  for (float& cell : cells) cell = engine() % 50 ? between(0, 1) : hostile();
  vector<uint64_t> words(2 * each);
  float areas[2], sums[2], shared[2];
  for (int i = 0; i < 2; ++i) {
    cpu::pack_mask(cells.data() + i * size, size, 0.5f, words.data() + i * each, areas[i], sums[i]);
  }
  const int64_t labels[] = {3, 3};
  cpu::count_overlaps(words.data(), 2, each, labels, 0, shared);
  int first = 0, both = 0;
  for (int i = 0; i < size; ++i) first += cells[i] > 0.5f, both += cells[i] > 0.5f && cells[size + i] > 0.5f;
  expect(areas[0] == first && shared[0] == 0 && shared[1] == both, "a count of bits is wrong");
  digest = digest * 1000003 + to_bits(sums[0]) + both;
}

}  // namespace

int main() {
  uint64_t pasted = 0, encoded = 0, resized = 0, assigned = 0, packed = 0;
  for (seed = 0; seed < 2000; ++seed) {
    engine.seed(seed);
    const int rows = one_of({1, 2, 7, 28}), columns = one_of({1, 3, 28, 70});
    vector<float> cells(rows * columns);
    const int kind = engine() % 4;
    for (float& cell : cells) {
      cell = kind == 0 ? 1 : kind == 1 && engine() % 10 == 0 ? hostile() : between(0, 1);
    }
    vector<uint16_t> halves(cells.size());
    for (size_t i = 0; i < cells.size(); ++i) halves[i] = uint16_t(to_bits(cells[i]) >> 16);
    Maps masks{cells.data(), DType(one_of({0, 0, 1, 2})), 1, rows, columns, 0, 0, columns, 1};
    if (masks.dtype != DType::kFloat) masks.data = halves.data();
    if (engine() % 2) masks.y_stride = 1, masks.x_stride = rows;

    const int height = one_of({1, 2, 33, 90}), width = one_of({1, 7, 16, 63, 64, 65, 128, 201});
    Box box;
    draw_side(width, box.x1, box.x2), draw_side(height, box.y1, box.y2);
    const cpu::PasteProblem problem{masks, &box, height, width, one_of({0.f, 0.3f, 0.5f, 1.f})};
    vector<uint8_t> pixels(height * width, 7);
    cpu::paste_mask(problem, 0, pixels.data());
    const std::string text = cpu::paste_mask_rle(problem, 0);
    const vector<uint8_t> expanded = expand(text);
    expect(expanded.size() == pixels.size(), "the runs do not fill the image");
    for (int y = 0; y < height; ++y) {
      for (int x = 0; x < width; ++x) {
        expect(pixels[y * width + x] == is_set(problem, y, x), "a pixel is wrong");
        expect(pixels[y * width + x] == expanded[x * height + y], "a run is wrong");
      }
    }
    mix_in(pasted, pixels), mix_in(encoded, text);
    if (seed % 8 == 0) fuzz_resizing(resized, assigned), fuzz_bits(packed);
  }
  const auto print = [](const char* op, unsigned long long digest) { printf("%s %016llx\n", op, digest); };
  print("paste_masks", pasted), print("paste_masks_rle", encoded), print("resize_masks", resized);
  print("assign_pixels", assigned), print("pack_masks", packed);
}
