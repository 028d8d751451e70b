#include "server/api/comparison.h"

#include "common/base/status.h"
#include "common/job/spec.h"
#include "common/job/spec_fields.h"

namespace ballast {

namespace {

void AddDifferences(v1::Comparison& comparison) {
  std::map<std::string, std::vector<std::string>> values_by_field;
  for (int index = 0; index < comparison.jobs_size(); ++index) {
    const v1::Job& job = comparison.jobs(index);
    std::map<std::string, std::string> fields = FieldsOf(job.spec());
    fields.erase("name");
    // The same name on the hub may have meant other files.
    if (!job.model_revision().empty()) fields["model.revision"] = job.model_revision();
    for (const auto& [dataset, commit] : job.dataset_revisions())
      fields["revision of " + dataset] = commit;
    for (const auto& [field, value] : fields)
      values_by_field.try_emplace(field, comparison.jobs_size()).first->second[index] = value;
  }
  for (const auto& [field, values] : values_by_field) {
    if (std::ranges::count(values, values.front()) == std::ssize(values)) continue;
    v1::Comparison::Difference& difference = *comparison.add_differences();
    difference.set_field(field);
    difference.mutable_values()->Assign(values.begin(), values.end());
  }
}

}  // namespace

absl::Status Compare(Core& core, const v1::CompareJobsRequest& request, v1::Comparison& response) {
  if (request.ids_size() < 2 || request.ids_size() > 16)
    return Invalid("From 2 to 16 jobs can be compared, not ", request.ids_size(), ".");
  core.NoteClientCall();
  RETURN_IF_ERROR(core.Read([&](Store& store) -> absl::Status {
    for (const std::string& word : request.ids()) {
      ASSIGN_OR_RETURN(const std::string id, store.ResolveJob(word));
      v1::Job job = store.FindJob(id).value_or(v1::JobRecord()).job();
      HideSecrets(*job.mutable_spec());
      for (const v1::Job& earlier : response.jobs())
        *response.add_partings() = store.FindParting(earlier, job);
      *response.add_jobs() = std::move(job);
    }
    return absl::OkStatus();
  }));
  AddDifferences(response);
  return absl::OkStatus();
}

}  // namespace ballast
