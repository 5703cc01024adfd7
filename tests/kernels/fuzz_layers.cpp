// Checks Winograd against a plain loop, and quantisation against its error bound, on seeded sizes.
// Fused multiply-adds differ between instruction sets, so Winograd's digest is its number of values.
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <random>
#include <vector>

#include "cpu/quantize.h"
#include "cpu/winograd.h"

namespace {

using namespace asap::cpu;
using std::vector;

std::mt19937 engine;

vector<float> noise(int64_t size) {
  vector<float> values(size);
  for (float& value : values) value = float(engine() >> 8) / (1 << 23) - 1;
  return values;
}

void expect(bool holds, const char* fault) {
  if (!holds) fprintf(stderr, "%s\n", fault), exit(1);
}

int64_t check_winograd() {
  const int64_t batch = 1 + engine() % 3, height = 1 + engine() % 19, width = 1 + engine() % 19;
  const int64_t inputs = engine() % 3 ? 1 + engine() % 20 : 16, outputs = 1 + engine() % 90;
  const int64_t strips = (outputs + kStrip - 1) / kStrip;
  const auto in = noise(batch * height * width * inputs), kernels = noise(outputs * inputs * 9);
  const auto bias = noise(strips * kStrip), shortcut = noise(batch * height * width * outputs);
  const float axis[6][3] = {{6, 0, 0}, {-4, -4, -4}, {-4, 4, -4}, {1, 2, 4}, {1, -2, 4}, {0, 0, 24}};
  vector<float> weights(strips * kPositions * inputs * kStrip), out = shortcut;
  for (int64_t i = 0; i < outputs * inputs * 9; ++i) {
    const int64_t k = i / 9 / inputs, c = i / 9 % inputs;
    for (int at = 0; at < kPositions; ++at) {
      weights[((k / kStrip * kPositions + at) * inputs + c) * kStrip + k % kStrip] +=
          axis[at / 6][i % 9 / 3] * axis[at % 6][i % 3] * kernels[i] / 576;
    }
  }
  const WinogradProblem problem{in.data(), weights.data(), bias.data(), out.data(), out.data(),
                                batch, height, width, inputs, outputs, Activation::kLeaky, 0.5f, 0};
  const int threads = 1 + engine() % 5;
  for (int64_t job = winograd_jobs(problem, threads); job--;) winograd(problem, threads, job);
  for (int64_t i = 0; i < int64_t(out.size()); i += 7) {
    const int64_t k = i % outputs, pixel = i / outputs, x = pixel % width, y = pixel / width % height;
    double sum = bias[k] + shortcut[i];
    for (int64_t tap = 0; tap < inputs * 9; ++tap) {
      const int64_t dy = tap % 9 / 3 - 1, dx = tap % 3 - 1;
      if (y + dy < 0 || y + dy >= height || x + dx < 0 || x + dx >= width) continue;
      sum += in[(pixel + dy * width + dx) * inputs + tap / 9] * kernels[k * inputs * 9 + tap];
    }
    expect(std::abs(out[i] - (sum < 0 ? sum / 2 : sum)) < 1e-3, "Winograd differs");
  }
  return out.size();
}

uint64_t check_quantize(uint64_t digest) {
  auto values = noise(engine() % 300);
  const float spreads[] = {0, 1e-42f, 1, 3e38f}, spread = spreads[engine() % 4];
  for (float& value : values) value *= spread;
  const bool is_spoilt = !values.empty() && engine() % 4 == 0;
  if (is_spoilt) values[engine() % values.size()] = engine() % 2 ? NAN : -INFINITY;
  Range range = range_of(values.data(), values.size() / 2);
  range.join(range_of(values.data() + values.size() / 2, values.size() - values.size() / 2));
  vector<uint8_t> bytes(values.size());
  quantize(values.data(), values.size(), range, bytes.data());
  expect(std::isnan(range.scale()) == is_spoilt, "a value that is not finite was missed");
  for (size_t i = 0; i < values.size() && !is_spoilt; ++i) {
    const double steps = double(values[i]) / range.scale() + range.zero_point();
    expect(std::abs(bytes[i] - steps) < 0.501, "a byte is too far from its value");
    digest = digest * 1099511628211u + bytes[i];
  }
  return digest;
}

}  // namespace

int main() {
  unsigned long long values = 0, digest = 0;
  for (int round = 0; round < 60; ++round) values += check_winograd();
  for (int round = 0; round < 2000; ++round) digest = check_quantize(digest);
  printf("winograd %llu\nquantize %llx\n", values, digest);
}
