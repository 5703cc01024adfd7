// Pastes seeded ordinary and hostile masks, checks each pixel against plain sampling and each RLE
// against the pixels, and prints digests as fuzz.cpp does.
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <random>
#include <vector>

#include "cpu/paste_masks.h"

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

}  // namespace

int main() {
  uint64_t pasted = 0, encoded = 0;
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
  }
  printf("paste_masks %016llx\npaste_masks_rle %016llx\n", static_cast<unsigned long long>(pasted),
         static_cast<unsigned long long>(encoded));
}
