// Rotary position embeddings, whichever way the config spelt them. Errors go to its status.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

namespace ballast {

class Settings;

struct Rope {
  // Radians per position, for each pair of a head's first dimensions. The rest are not rotated.
  std::vector<float> frequencies;
  // Multiplies the sines and cosines.
  double amplitude = 1;
  // If not empty, those of a row of more than `short_context` tokens.
  std::vector<float> long_frequencies = {};
  int64_t short_context = 0;

  bool operator==(const Rope&) const = default;
};

// What a config says outside its RoPE settings.
struct RopeBasis {
  // The dimensions that are rotated.
  int64_t size = 0;
  int64_t max_positions = 0;
  // Unless the settings have their own.
  double theta = 0;
  // The length of pretraining, which goes before the settings' own.
  std::optional<double> context = std::nullopt;
};

// For a model whose layers all rotate whole heads alike.
Rope ReadRope(const Settings& config, int64_t head_size, int64_t max_positions);
void RefusePartialRope(const Settings& settings);

// transformers 4 writes rope_scaling and "type"; 5 writes rope_parameters and "rope_type".
Settings RopeSettingsIn(const Settings& config);
const char* RopeKindKey(const Settings& rope);

// Of the kinds default, linear, llama3 and yarn.
Rope ScaledRope(const Settings& rope, const RopeBasis& basis);
Rope LongRope(const Settings& rope, const RopeBasis& basis);

}  // namespace ballast
