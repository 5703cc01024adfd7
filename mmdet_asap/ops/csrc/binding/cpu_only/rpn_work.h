// See ops/proposals.py.
#pragma once

#include "binding/any_device/rpn_proposals.h"

namespace asap {
namespace {

ASAP_OP(rpn_work, rpn_proposals<true>, kRpnSchema)

}  // namespace
}  // namespace asap
