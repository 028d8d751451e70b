// What an export is made from. The command line and the server decide it alike.
#pragma once

#include <functional>
#include <optional>
#include <vector>

#include "absl/status/statusor.h"
#include "ballast/v1/export.pb.h"

namespace ballast {

// The name under which an agent runs `ballast` to make one.
inline constexpr char kExporterName[] = "ballast-export";

using FindEvaluation = std::function<std::optional<v1::Evaluation>(int step)>;

// Checks the options, chooses among the job's checkpoints, oldest first, and writes the model card.
absl::StatusOr<v1::ExportTask> PlanExport(v1::Job job, std::vector<v1::Checkpoint> checkpoints,
                                          v1::ExportOptions options,
                                          const FindEvaluation& find_evaluation);

inline bool HasAdapter(const v1::Job& job) {
  return job.spec().model().has_lora() || job.spec().model().has_adapter();
}
inline bool IsGguf(const v1::ExportOptions& options) { return options.format() == "gguf"; }
// As against only the adapter.
inline bool IsWholeModel(const v1::Job& job, const v1::ExportOptions& options) {
  return !HasAdapter(job) || options.merge() || IsGguf(options);
}

}  // namespace ballast
