#include "worker/plan/engine_choice.h"

#include "absl/strings/strip.h"
#include "common/ipc/process.h"
#include "common/job/plan_child.h"
#include "worker/trainer/model/families/registry.h"

namespace ballast {

absl::Status ChooseEngine(const v1::JobSpec& spec, v1::ModelSource& source) {
  const std::string& wanted = spec.training().engine();
  const bool is_named = wanted == "transformers";
  absl::Status native = CheckIsNative(spec.model(), source);
  source.clear_module();
  source.set_engine_reason(is_named ? "training.engine says so."
                                    : "A native family covers every setting of the model.");
  if (wanted == "native" || (!is_named && native.ok())) return native;

  const std::string why_not(absl::StripPrefix(native.message(), source.folder() + "/"));
  if (!is_named) source.set_engine_reason(why_not);
  v1::PlanRequest request;
  *request.mutable_spec() = spec;
  *request.mutable_previous()->mutable_model() = source;
  absl::Status status =
      AskChild({TransformersProgram(), "describe"}, request, [&](v1::PlanReport& report) {
        *source.mutable_module() = report.model().module();
        return true;
      });
  if (!absl::IsInvalidArgument(status) || is_named) return status;
  return Invalid(status.message(), " No native family takes it either: ", why_not);
}

}  // namespace ballast
