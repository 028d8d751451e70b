// How the kinds of job differ. Code asks for the ability that it needs, not for the kind.
#pragma once

#include <string_view>

#include "ballast/v1/records.pb.h"

namespace ballast {

struct Abilities {
  // Its ranks are a command's, in its submitter's whole environment.
  bool runs_user_code = false;
  // Its inputs are fixed by content when it is prepared, so its length is known.
  bool has_fixed_inputs = false;
  // It reports every step, from the first.
  bool reports_steps = false;
  // It saves when asked, and always goes on from where the server says.
  bool resumes = false;
  // It reports which smaller layouts it could fall back to.
  bool estimates_memory = false;
  // It can roll back and leave a batch out.
  bool rolls_back = false;
  bool exports = false;
  // Its attempts write to the same files, so one must be dead before the next starts.
  bool shares_files = false;
  // Its state_reason meanwhile.
  std::string_view preparing;
  std::string_view starting;
};

inline const Abilities& AbilitiesOf(const v1::JobSpec& spec) {
  static constexpr Abilities kTrainer = {.has_fixed_inputs = true,
                                         .reports_steps = true,
                                         .resumes = true,
                                         .estimates_memory = true,
                                         .rolls_back = true,
                                         .exports = true,
                                         .preparing = "Checking the model and preparing the data.",
                                         .starting = "Loading the model."};
  static constexpr Abilities kCommand = {.runs_user_code = true,
                                         .shares_files = true,
                                         .preparing = "Looking for the command.",
                                         .starting = "Starting the command."};
  return spec.command().empty() ? kTrainer : kCommand;
}

// It may run only where commands are allowed.
inline bool NeedsCommandNode(const v1::JobSpec& spec) {
  return AbilitiesOf(spec).runs_user_code || spec.model().trust_remote_code();
}

// Otherwise its step of 0 means nothing.
inline bool HasSteps(const v1::Job& job) {
  return AbilitiesOf(job.spec()).reports_steps || job.step() > 0 || job.total_steps() > 0;
}

}  // namespace ballast
