// The ops in which boxes compete by label.
#include "cuda/hard.cuh"
#include "cuda/soft.cuh"
#include "cuda/upload.cuh"

namespace asap::cuda {
namespace {

struct LabelledBoxes {
  using Tag = int64_t;

  const Box* boxes;
  uint32_t indices_per_box;
  const int64_t* labels;  // if null, a label is its index modulo `classes`
  uint32_t classes;

  ASAP_DEVICE Entry<Tag> entry(int64_t, Key key) const {
    const uint32_t index = key_index(key);
    return {boxes[index / indices_per_box], labels ? labels[index] : index % classes};
  }

  ASAP_DEVICE bool compete(Tag a, Tag b) const { return a == b; }
};

void suppress(const LabelledBoxes& input, Scores scores, const Rule& given, const Detections& out,
              Queue& queue) {
  const Rule rule = uploaded(given, queue);
  if (rule.method != Method::kHard) scores.floor = greater(scores.floor, rule.min_score);
  const Candidates candidates = candidates_of(rank(scores, queue));
  if (rule.method == Method::kHard) {
    hard::suppress(input, candidates, rule, output_of(out), queue);
  } else {
    soft::suppress(input, candidates, rule, output_of(out), queue);
  }
}

}  // namespace

void nms(const NmsProblem& problem, Queue& queue) {
  suppress({problem.boxes, 1, problem.labels, 1},
           all_of(problem.scores, problem.size, problem.floor), problem.rule, problem.out, queue);
}

void multiclass_nms(const MulticlassProblem& problem, Queue& queue) {
  const float floor =
      problem.factors ? problem.factored_floor : greater(problem.floor, problem.factored_floor);
  Scores scores = all_of(problem.scores, floor);
  scores.factors = problem.factors, scores.factor_floor = problem.floor;
  const uint32_t classes = problem.scores.channels;
  const LabelledBoxes input{problem.boxes, problem.shared_boxes ? classes : 1, nullptr,
                            problem.class_agnostic ? 1 : classes};
  suppress(input, scores, problem.rule, problem.out, queue);
}

}  // namespace asap::cuda
