// Hard and soft NMS over ranked candidates. An Input says what the candidates' indices stand for:
//
//   Box box(index)             its box; one that is not finite is dropped
//   Tag tag(index)             what decides whom it competes with
//   uint32_t group(tag)        equal for any two that compete
//   bool compete(tag, tag)
//   int64_t groups             an upper bound on their number
#pragma once

#include "cpu/hard.h"
#include "cpu/soft.h"

namespace asap::cpu {

// For a soft rule, tags are labels: candidates compete if theirs are equal.
template <class Input>
void suppress(const Input& input, const Source& source, float floor, const Rule& rule,
              const Detections& out) {
  if (rule.method == Method::kHard) return HardNms(input, source, floor, rule, out).run();
  write_rows(out, input, soften(input, source, floor, rule, out.limit));
}

}  // namespace asap::cpu
