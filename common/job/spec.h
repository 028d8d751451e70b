// The job spec's defaults and checks, and what follows from a spec alone.
#pragma once

#include <cstdint>

#include "absl/status/status.h"
#include "absl/time/time.h"
#include "ballast/v1/spec.pb.h"
#include "ballast/v1/state.pb.h"

namespace ballast {

inline constexpr int64_t kMaxSpecBytes = 256 << 10;
// Far beyond any useful scale, and safely inside fp32's range both ways.
inline constexpr double kMaxLossScale = 0x1p64;
// Every deadline for a hang is at most this, and the collectives' own timeout is above it.
inline constexpr absl::Duration kLongestHangTimeout = absl::Hours(12);

// Fills in defaults, then checks every field. An error has a line for each that is wrong, which
// begins with the path of the field, such as "training.steps".
absl::Status CompleteSpec(v1::JobSpec& spec);

// Refuses, by name, a change that would make saved state mean something else.
absl::Status CheckResumable(const v1::JobSpec& before, const v1::JobSpec& after);
// resources.memory_per_rank of a complete spec; 0 for no limit.
int64_t MemoryLimitBytes(const v1::JobSpec& spec);

inline int MinRanks(const v1::JobSpec& spec) {
  return spec.resources().has_min_ranks() ? spec.resources().min_ranks() : spec.resources().ranks();
}

bool HasValidation(const v1::JobSpec& spec);

// What stands in place of a secret.
inline constexpr char kHidden[] = "(hidden)";
// Of env's values and notify's addresses.
void HideSecrets(v1::JobSpec& spec);

// In lower case, with its port if it has one. Empty if that is no webhook's address.
std::string HostOfWebhook(const std::string& url);

}  // namespace ballast
