#pragma once

#include <cstdint>
#include <vector>

namespace ballast {

class Settings;

// Rotary position embeddings, whichever way the config spelt them.
struct Rope {
  // Radians per position, for each pair of a head's dimensions.
  std::vector<float> frequencies;
  // Multiplies the sines and cosines.
  double amplitude = 1;
};

// Errors go to `config`'s status.
Rope ReadRope(const Settings& config, int64_t head_size, int64_t max_positions);

}  // namespace ballast
