// Checks Winograd against a plain loop, and quantisation against its error bound, on seeded sizes.
// Deformable attention gets hostile points.
// Fused multiply-adds differ between instruction sets, so Winograd's digest is its number of values.
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <random>
#include <vector>

#include "cpu/deformable_attention.h"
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

uint64_t check_attention(uint64_t digest) {
  const int64_t heads = 1 + engine() % 3, channels = 1 + engine() % 50, points = 1 + engine() % 5;
  const int64_t shapes[] = {int64_t(engine() % 6), int64_t(engine() % 6), 1, int64_t(engine() % 4)};
  const int64_t cells = shapes[0] * shapes[1] + shapes[3], queries = 3;
  const auto values = noise(2 * cells * heads * channels);
  const auto weights = noise(2 * queries * heads * 2 * points);
  auto locations = noise(2 * weights.size());
  const float hostile[] = {NAN, INFINITY, -INFINITY, 3e38f, -3e9f, 0, 1};
  for (float& at : locations) at = engine() % 5 ? at * 0.7f + 0.5f : hostile[engine() % 7];
  vector<float> out(2 * queries * heads * channels, NAN);
  const int64_t corners = 2 * (engine() % 3);  // of the references, if there are any
  const auto references = noise(2 * queries * 2 * corners);
  deformable_attention({values.data(), shapes, locations.data(), weights.data(), out.data(), cells,
                        queries, heads, channels, 2, points, false,
                        corners ? references.data() : nullptr, corners},
                       0, 2 * queries);
  for (float sum : out) {
    expect(std::abs(sum) <= 2 * points, "a hostile point harmed the sum");
    digest = digest * 1099511628211u + int64_t(sum * (1 << 24));
  }
  return digest;
}

}  // namespace

int main() {
  unsigned long long values = 0, digest = 0, sums = 0;
  for (int round = 0; round < 60; ++round) values += check_winograd();
  for (int round = 0; round < 2000; ++round) digest = check_quantize(digest);
  for (int round = 0; round < 500; ++round) sums = check_attention(sums);
  printf("winograd %llu\nquantize %llx\nattention %llx\n", values, digest, sums);
}
