// Runs every CPU kernel on seeded ordinary and hostile input, and prints a digest of each one's
// output. It needs no torch, so it runs under a sanitizer or an emulator. Buffers are exactly as
// large as their contents, so that the sanitizer sees any overrun.
#include <cstdio>
#include <cstdlib>
#include <deque>
#include <numeric>
#include <random>
#include <utility>

#include "cpu/kernels.h"
#include "cpu/tree.h"

namespace {

using namespace asap;
using std::vector;

std::mt19937 engine;  // its distributions differ between standard libraries, so none is used
uint64_t digest;

int below(int bound) { return int(engine() % uint32_t(bound)); }
float fraction() { return float(below(1 << 20)) / (1 << 20); }

template <class T>
T pick(std::initializer_list<T> choices) {
  return choices.begin()[below(int(choices.size()))];
}

int edge_size() { return pick({0, 1, 2, 3, 4, 5, 7, 8, 9, 15, 16, 17, 31, 33, 63, 64, 65, 127, 129}); }

float spoiled(float value) {
  if (below(20)) return value;
  return pick({not_a_number(), infinity(), -infinity(), 0.f, -0.f, FLT_MAX, -FLT_MAX, 1e-42f});
}

vector<float> numbers(size_t size, float scale = 8) {
  vector<float> values(size);
  const int kind = below(6);
  for (size_t i = 0; i < size; ++i) {
    const float value = (fraction() - 0.4f) * scale;
    values[i] = kind == 0   ? 0.5f
                : kind == 1 ? float(below(3))
                : kind == 2 ? float(i) / float(size)
                : kind == 3 ? spoiled(value)
                            : value;
  }
  return values;
}

vector<Box> boxes(size_t size) {
  vector<Box> result(size);
  const int kind = below(6);
  const float field = pick({30.f, 500.f, 5000.f}), unit = pick({1.f, 1.f, 1e-3f, 1e-22f, 1e30f});
  for (Box& box : result) {
    const float x = fraction() * field, y = fraction() * field;
    box = {x * unit, y * unit, (x + fraction() * 60 - 2) * unit, (y + fraction() * 60 - 2) * unit};
    if (kind == 0) box = {3, 4, 50, 60};
    if (kind == 1 && !below(30)) box = {0, 0, field * unit, field * unit};
    if (kind == 2) box = {spoiled(box.x1), spoiled(box.y1), spoiled(box.x2), spoiled(box.y2)};
  }
  return result;
}

template <class T>
void absorb(const vector<T>& values) {
  const auto* bytes = reinterpret_cast<const unsigned char*>(values.data());
  for (size_t i = 0; i < values.size() * sizeof(T); ++i) digest = (digest ^ bytes[i]) * 1099511628211u;
}

float threshold() { return pick({0.f, 0.1f, 0.4f, 0.5f, 0.7f, 0.7f, 0.95f, 1.f}); }
int limit_for(int size) { return lesser(size, pick({1, 16, 300, size, size})); }

Rule rule() {
  static const vector<float> by_class{0.9f, 0.2f, 0.5f};  // fewer than some cases have labels
  Rule rule{Method(pick({0, 0, 1, 2, 3})), threshold(), 0.5f, pick({-1.f, 1e-3f, 0.3f}),
            float(below(2))};
  if (!below(3)) rule.iou_threshold = 0.2f, rule.classes = 3, rule.class_thresholds = by_class.data();
  return rule;
}

// Owns what Maps and Lattice point to.
class Store {
 public:
  Maps maps(int channels, int height, int width, float scale = 8) {
    const vector<float>& values = floats_.emplace_back(numbers(channels * height * width, scale));
    Maps maps{values.data(), DType(pick({0, 0, 1, 2})), channels, height, width, 0,
              height * width, width, 1};
    if (below(2)) maps.channel_stride = 1, maps.x_stride = channels, maps.y_stride *= channels;
    if (maps.dtype != DType::kFloat) {
      vector<uint16_t>& halves = halves_.emplace_back(values.size());
      for (size_t i = 0; i < values.size(); ++i) halves[i] = uint16_t(to_bits(values[i]) >> 16);
      maps.data = halves.data();
    }
    return maps;
  }

  Lattice lattice(float stride) {
    const int size = pick({1, 3, 15});
    vector<Box> templates(size);
    vector<int64_t> steps(size);
    for (int i = 0; i < size; ++i) {
      const float x = stride * (0.5f + 6 * fraction()), y = stride * (0.5f + 6 * fraction());
      templates[i] = {-x, -y, x, y}, steps[i] = pick({1, 1, 1, 2});
    }
    vector<double> counts(size);
    const cpu::TableProblem problem{templates.data(), steps.data(), size, stride * pick({1.f, 1.5f}),
                                    stride, pick({0., 1e-9, 0.3, 0.6, 1.})};
    const auto& words = words_.emplace_back(cpu::neighbor_table(problem, counts.data()));
    absorb(words), absorb(counts);
    return {words.data(), size, (int(words.size()) / size - Lattice::kHeader) / size};
  }

 private:
  std::deque<vector<float>> floats_;
  std::deque<vector<uint16_t>> halves_;
  std::deque<vector<int32_t>> words_;
};

template <class Problem>
void detect(void (*kernel)(const Problem&), Problem problem, int candidates) {
  const int limit = limit_for(candidates);
  vector<float> dets(5 * limit);
  vector<int64_t> indices(limit), count(1);
  problem.out = {limit, dets.data(), indices.data(), count.data()};
  kernel(problem);
  absorb(dets), absorb(indices), absorb(count);
}

void fuzz_nms() {
  const int size = below(4) ? edge_size() : 1500, classes = pick({0, 3, 500});
  const vector<Box> corners = boxes(size);
  const vector<float> scores = numbers(size);
  vector<int64_t> labels(classes ? size : 0);
  for (int64_t& label : labels) label = int64_t(below(classes) - 1) * (int64_t(1) << 40);
  const NmsProblem problem{corners.data(), scores.data(), classes ? labels.data() : nullptr,
                           size, pick({-infinity(), 0.2f}), rule(), {}};
  detect(cpu::nms, problem, size);
}

void fuzz_match_boxes() {
  const int size = below(4) ? edge_size() : 1500;
  const vector<Box> corners = boxes(size);
  const vector<float> scores = numbers(size);
  vector<int64_t> labels(below(2) ? size : 0), rows(size);
  for (int64_t& label : labels) label = below(5) - 1;
  const NmsProblem input{corners.data(), scores.data(), labels.empty() ? nullptr : labels.data(),
                         size, pick({-infinity(), 0.2f}), rule(), {}};
  MatchProblem problem{input, bool(below(2)), bool(below(2)), rows.data()};
  const int limit = limit_for(size);
  vector<float> dets(5 * limit);
  vector<int64_t> indices(limit), count(1);
  problem.nms.out = {limit, dets.data(), indices.data(), count.data()};
  cpu::match_boxes(problem);
  absorb(dets), absorb(indices), absorb(count), absorb(rows);
}

void fuzz_multiclass_nms() {
  Store store;
  const int rows = edge_size(), classes = below(2) ? 3 : edge_size() % 100;
  const bool shared = below(2);
  const vector<Box> corners = boxes(shared ? rows : rows * classes);
  const vector<float> factors = numbers(rows);
  const MulticlassProblem problem{corners.data(), store.maps(classes, 1, rows),
                                  below(2) ? factors.data() : nullptr, shared,
                                  classes < 4 && below(2), 0.4f, -infinity(), rule(), {}};
  detect(cpu::multiclass_nms, problem, rows * classes);
}

void fuzz_asap_nms() {
  Store store;
  const int size = below(4) ? edge_size() : 1500;
  const vector<Box> corners = boxes(size);
  const vector<float> scores = numbers(size);
  vector<int64_t> anchors(size);
  AsapProblem problem{corners.data(), scores.data(), anchors.data(), size, {}, pick({1, 3}), 0,
                      threshold(), {}};
  for (int i = 0; i < problem.num_levels; ++i) {
    problem.levels[i] = {store.lattice(8), edge_size(), problem.num_anchors};
    problem.num_anchors += problem.levels[i].lattice.templates * problem.levels[i].width * below(9);
  }
  for (int64_t& anchor : anchors) anchor = below(problem.num_anchors + 2) - 1;
  detect(cpu::asap_nms, problem, size);
}

void require(bool holds, const char* claim) {
  if (!holds) fprintf(stderr, "Not so: %s\n", claim), exit(1);
}

// The kept keys, by the rule's plain statement.
template <class Compete>
vector<Key> plain_nms(const vector<Box>& corners, const vector<float>& scores, const Rule& rule,
                      size_t limit, Compete compete) {
  const bool hard = rule.method == Method::kHard;
  const auto box = [&](Key key) { return with_offset(corners[key_index(key)], rule.offset); };
  vector<Key> left, kept;
  const auto offer = [&](float score, uint32_t index) {
    if (score >= (hard ? -infinity() : rule.min_score)) left.push_back(make_key(score, index));
  };
  for (uint32_t i = 0; i < scores.size(); ++i) {
    if (is_finite(box(i))) offer(scores[i], i);
  }
  while (!left.empty() && kept.size() < limit) {
    const Key best = kept.emplace_back(*std::min_element(left.begin(), left.end()));
    for (const Key key : std::exchange(left, {})) {
      if (key == best) continue;
      if (!compete(key_index(best), key_index(key))) {
        left.push_back(key);
      } else if (const float overlap = iou(box(key), box(best)); !hard) {
        offer(decay(key_score(key), overlap, rule), key_index(key));
      } else if (overlap <= rule.iou_threshold) {
        left.push_back(key);
      }
    }
  }
  return kept;
}

// Checks a kernel against plain_nms, and counts the trees that it built.
template <class Problem, class Compete>
int64_t check(void (*kernel)(const Problem&), Problem problem, const vector<Box>& corners,
              const vector<float>& scores, const Rule& rule, int limit, Compete compete) {
  vector<float> dets(5 * limit);
  vector<int64_t> indices(limit), count(1);
  problem.out = {limit, dets.data(), indices.data(), count.data()};
  const int64_t before = cpu::Tree::builds;
  kernel(problem);
  vector<Key> kept(count[0]);
  for (size_t i = 0; i < kept.size(); ++i) kept[i] = make_key(dets[5 * i + 4], uint32_t(indices[i]));
  require(kept == plain_nms(corners, scores, rule, limit, compete), "NMS gives the plain result");
  absorb(dets);
  return cpu::Tree::builds - before;
}

// Checks an input on which NMS leaves its grid, or its passes, for a tree. Counts the trees.
int64_t tree_case(Rule rule, int size, int limit, int classes, float field, bool with_asap = false) {
  vector<Box> corners(size);
  vector<float> scores(size);
  vector<int64_t> labels(size);
  const float unit = rule.offset ? 1 : pick({1.f, 1e-3f, 1e12f}), steps = pick({20.f, 1e6f});
  for (int i = 0; i < size; ++i) {
    // A fifth lie far away, which crowds the others into one cell. Some are thin, and some copies.
    const float far = below(5) ? 0 : 3e6f * fraction();
    const float x = far + field * fraction(), y = far + field * fraction();
    const float longest = pick({1.f, 30.f, 30.f, 200.f});
    const float width = longest * fraction(), height = 60 * fraction() - 1;
    corners[i] = {spoiled(x * unit), y * unit, (x + width) * unit, spoiled((y + height) * unit)};
    if (i > 0 && !below(8)) corners[i] = corners[below(i)];
    scores[i] = spoiled(float(int(fraction() * steps)) / steps - 0.05f);
    // A pile in the middle ranks makes the first guess at what a limit needs too low.
    if (limit < size && scores[i] > 0.2f && scores[i] < 0.6f) corners[i] = {0, 0, unit, unit};
    labels[i] = int64_t(below(classes)) << 40;
  }
  if (with_asap) {
    // The same boxes as those of anchors that are not all neighbours.
    const Box shape{-40, -40, 40, 40};
    const int64_t step = 1;
    double neighbors;
    const vector<int32_t> words = cpu::neighbor_table({&shape, &step, 1, 2, 2, 0.3}, &neighbors);
    const Lattice lattice{words.data(), 1, int(words.size()) - Lattice::kHeader};
    vector<int64_t> anchors(size);
    std::iota(anchors.begin(), anchors.end(), 0);
    const AsapProblem problem{corners.data(), scores.data(), anchors.data(), size,
                              {{lattice, 50, 0}}, 1, size, rule.iou_threshold, {}};
    const auto compete = [&](int a, int b) {
      return lattice.are_neighbors(site_of(a, 1, 50), site_of(b, 1, 50));
    };
    require(check(cpu::asap_nms, problem, corners, scores, rule, limit, compete), "ASAP uses a tree");
  }
  const NmsProblem problem{corners.data(), scores.data(), classes > 1 ? labels.data() : nullptr,
                           size, -infinity(), rule, {}};
  return check(cpu::nms, problem, corners, scores, rule, limit,
               [&](int a, int b) { return labels[a] == labels[b]; });
}

// A grid fits these pairs of copies, but outgrows the cache.
void check_many_pairs() {
  const int pairs = 60000;
  vector<Box> corners(2 * pairs);
  vector<float> scores(2 * pairs), dets(10 * pairs);
  vector<int64_t> indices(2 * pairs), count(1);
  vector<Key> expected(pairs, UINT64_MAX);
  for (int i = 0; i < 2 * pairs; ++i) {
    const float x = float(i / 2 % 250 * 10), y = float(i / 2 / 250 * 10);
    corners[i] = {x, y, x + 11, y + 11}, scores[i] = fraction();
    expected[i / 2] = lesser(expected[i / 2], make_key(scores[i], i));
  }
  const int64_t before = cpu::Tree::builds;
  cpu::nms({corners.data(), scores.data(), nullptr, 2 * pairs, -infinity(),
            {Method::kHard, 0.5f, 0, 0, 0}, {2 * pairs, dets.data(), indices.data(), count.data()}});
  require(cpu::Tree::builds == before + 1, "a grid that outgrows the cache gives way to a tree");
  std::sort(expected.begin(), expected.end());
  const auto is_row = [](Key key, int64_t index) { return key_index(key) == index; };
  require(count[0] == pairs && std::equal(expected.begin(), expected.end(), indices.begin(), is_row),
          "the better of each pair is kept");
}

void fuzz_trees() {
  check_many_pairs();
  const auto hard = [](float threshold, float offset = 0) {
    return Rule{Method::kHard, threshold, 0, 0, offset};
  };
  for (const Rule& rule : {hard(0), hard(0.1f, 1), hard(0.95f)}) {
    require(tree_case(rule, 5000, 5000, 1, 4000) == 1, "hard NMS uses a tree");
  }
  require(tree_case(hard(0.5f), 4000, 4000, 1, 1500, true) == 1, "ASAP's boxes use a tree");
  require(tree_case(hard(0.5f), 8000, 8000, 2, 1500) == 2, "each label has a tree");
  require(tree_case(hard(0.7f), 9000, 3000, 1, 1500) > 1, "a limit takes several trees");
  for (const Method method : {Method::kNaive, Method::kLinear, Method::kGaussian}) {
    for (const float min_score : {-1.f, 0.02f}) {
      const Rule rule{method, pick({0.1f, 0.5f}), 0.5f, min_score, float(below(2))};
      require(tree_case(rule, 2000, 2000, 1, 1000) == 1, "Soft-NMS uses a tree");
    }
  }
  const Rule linear{Method::kLinear, 0, 0, 1e-3f, 0}, gentle{Method::kGaussian, 0, 50, 1e-3f, 0};
  require(tree_case(linear, 4000, 4000, 2, 500) == 2, "each label has a tree, in Soft-NMS");
  require(tree_case(linear, 5000, 1100, 1, 500) > 1, "a limit takes several trees, in Soft-NMS");
  require(tree_case(gentle, 2500, 2500, 1, 5) > 1, "Soft-NMS leaves a tree that does not help");
}

void fuzz_rpn_proposals() {
  Store store;
  RpnProblem problem{};
  problem.num_levels = pick({1, 2, 5}), problem.batch = 1;
  const int height = pick({1, 1, 7, 20}), width = edge_size(), quota = pick({1, 100, 3000});
  int anchors = 0, candidates = 0;
  for (int i = 0; i < problem.num_levels; ++i) {
    RpnLevel& level = problem.levels[i];
    level.lattice = store.lattice(float(8 << i));
    level.logits = store.maps(level.lattice.templates, height >> i, width >> i);
    level.deltas = store.maps(4 * level.lattice.templates, height >> i, width >> i, 0.5f);
    level.first_anchor = anchors, anchors += int(level.logits.size());
    candidates += level.quota = lesser(quota, int(level.logits.size()));
  }
  const Frame frame = pick({Frame{0, 8.f * width, 8.f * height, 1, 0.5f},
                            Frame{-infinity(), infinity(), infinity(), 1, 1}});
  const int limit = problem.limit = limit_for(candidates);
  vector<Box> corners(limit);
  vector<float> scores(limit);
  vector<int64_t> ids(limit), count(1);
  problem.coder = {{0, 0, 0, 0}, {1, 1, 1, 1}, 4.135f, -4.135f};
  problem.iou_threshold = threshold(), problem.min_size = pick({-infinity(), 0.f, 9.f});
  problem.frames = &frame, problem.boxes = corners.data(), problem.scores = scores.data();
  problem.anchors = ids.data(), problem.counts = count.data();
  cpu::rpn_proposals(problem, 0);
  absorb(corners), absorb(scores), absorb(ids), absorb(count);
}

void fuzz_select() {
  Store store;
  const int channels = pick({1, 3, 16, 80}), height = pick({1, 9});  // arguments have no order
  const Maps maps = store.maps(channels, height, edge_size());
  const int limit = limit_for(int(maps.size()));
  vector<float> values(limit);
  vector<int64_t> indices(limit), count(1);
  const float floor = pick({-infinity(), 0.5f});
  cpu::select({{maps}, 1, 1, limit, floor, values.data(), indices.data(), count.data()}, 0, 0);
  absorb(values), absorb(indices), absorb(count);
}

void fuzz_detect() {
  Store store;
  HeadProblem problem{};
  problem.has_rois = !below(4), problem.batch = 1;
  problem.activation = Activation(below(3)), problem.classes = pick({1, 3, 18});
  const bool dense = !problem.has_rois, background = !dense || problem.activation == Activation::kSoftmax;
  problem.channels = problem.classes + background, problem.first_class = background && below(2);
  problem.num_levels = dense ? pick({1, 3}) : 1, problem.num_steps = pick({1, 8, kMaxSteps});
  problem.coding = dense ? Coding(below(5)) : pick({Coding::kDelta, Coding::kPrior});
  problem.has_factors = dense && below(2), problem.per_prior = dense && !below(3);
  const int per_cell = dense ? pick({1, 2}) : 1, height = dense ? pick({1, 5}) : 1;
  const int width = below(20) ? 1 + edge_size() : 2100 / height, quota = pick({1, 100, 3000});
  const int per_label = dense ? 0 : pick({0, 4});
  const int codes = problem.coding == Coding::kDistribution ? 4 * problem.num_steps
                                                            : 4 + per_label * (problem.classes - 1);
  const vector<Box> templates = boxes(per_cell);
  const vector<float> steps = numbers(problem.num_steps);
  vector<HeadLevel> levels(problem.num_levels);
  int indices = 0, candidates = 0;
  for (int i = 0; i < problem.num_levels; ++i) {
    HeadLevel& level = levels[i];
    level.scores = store.maps(per_cell * problem.channels, height, width >> i);
    level.codes = store.maps(per_cell * codes, height, width >> i, 2);
    level.factors = store.maps(per_cell, height, width >> i);
    level.rois = store.maps(pick({4, 5}), 1, width, 100);
    level.templates = per_cell, level.stride_x = level.stride_y = float(8 << i);
    level.codes_per_label = per_label, level.first_index = indices;
    indices += level.priors() * problem.classes;
    candidates += level.quota = lesser(quota, level.priors() * problem.classes);
  }
  const Frame frame = pick({Frame{0, 8.f * width, 60, 1, 0.5f},
                            Frame{-infinity(), infinity(), infinity(), 1, 1}});
  const int limit = problem.limit = lesser(limit_for(candidates), 300);
  vector<Box> corners(limit);
  vector<float> scores(limit);
  vector<int64_t> labels(limit), count(1);
  problem.levels = levels.data(), problem.templates = templates.data();
  problem.frames = &frame, problem.steps = steps.data();
  problem.floor = pick({-infinity(), 0.05f, 0.6f}), problem.class_quota = pick({5, INT32_MAX});
  vector<float> floors(problem.classes);
  for (float& floor : floors) floor = greater(problem.floor, fraction());
  problem.class_floors = below(3) ? nullptr : floors.data();
  problem.coder = {{0, 0, 0, 0}, {1, 1, 1, 1}, 4.135f, -4.135f};
  problem.min_size = pick({-infinity(), 0.f, 9.f}), problem.rule = rule();
  problem.nms_floor = pick({-infinity(), 0.2f}), problem.class_agnostic = !below(3);
  problem.boxes = corners.data(), problem.scores = scores.data();
  problem.labels = labels.data(), problem.counts = count.data();
  cpu::detect(problem, 0);
  absorb(corners), absorb(scores), absorb(labels), absorb(count);
}

void fuzz_maxpool() {
  Store store;
  const int height = pick({0, 1, 9});
  const Maps maps = store.maps(3, height, edge_size());
  vector<int64_t> windows(15);
  for (size_t i = 0; i < windows.size(); ++i) windows[i] = i % 5 == 2 ? below(4) - 1 : edge_size();
  vector<float> out(maps.size());
  cpu::maxpool(maps, 0, windows.data(), out.data());
  absorb(out);
}

}  // namespace

int main() {
  const std::pair<const char*, void (*)()> kernels[] = {
      {"nms", fuzz_nms},           {"multiclass_nms", fuzz_multiclass_nms},
      {"asap_nms", fuzz_asap_nms}, {"rpn_proposals", fuzz_rpn_proposals},
      {"select", fuzz_select},     {"maxpool", fuzz_maxpool},
      {"detect", fuzz_detect},     {"match_boxes", fuzz_match_boxes}};
  for (const auto& [name, fuzz] : kernels) {
    digest = 0;
    for (uint32_t seed = 0; seed < 300; ++seed) engine.seed(seed), fuzz();
    printf("%s %016llx\n", name, static_cast<unsigned long long>(digest));
  }
  digest = 0, engine.seed(0), fuzz_trees();
  printf("trees %016llx\n", static_cast<unsigned long long>(digest));
}
