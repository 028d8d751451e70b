// At each wait for a device, a process adds a line of JSON to PID.jsonl in the machine's folder for
// counts: the time, and by name the work that it has queued since the wait before.
#pragma once

#include <cstdint>
#include <string>

#include "tests/simulator/runtime/machine.h"

namespace ballast::simulator {

struct Cost {
  enum class Kind : uint8_t { kOther, kMatmul, kAttention, kTransfer, kPinning };

  Kind kind = Kind::kOther;
  int launches = 1;
  // Each argument once if it is read, and once if it is written.
  double bytes = 0;
  // Of matmuls only.
  double flops = 0;
  bool in_16_bits = false;
  // Whether a real card would add its terms in an order that varies from run to run.
  bool unordered = false;
};

void Count(const std::string& name, const Cost& cost, const Card& card);
void CountWait();

}  // namespace ballast::simulator
