#include "common/job_file/job_file.h"

#include <algorithm>
#include <climits>
#include <cstdlib>
#include <nlohmann/json.hpp>
#include <regex>

#include "absl/strings/ascii.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "common/base/proto_json.h"
#include "common/base/units.h"
#include "common/job/command_job.h"
#include "common/job/spec.h"
#include "common/job_file/sweep.h"
#include "common/job_file/yaml_reader.h"
#include "common/storage/object_store.h"

namespace ballast {
namespace {

namespace fs = std::filesystem;

// The fields that hold a folder or a name on the hub, of those that are set.
std::map<std::string, std::string*> ModelFields(v1::JobSpec& spec) {
  std::map<std::string, std::string*> fields;
  if (spec.model().has_path()) fields["model.path"] = spec.mutable_model()->mutable_path();
  if (spec.model().has_adapter()) fields["model.adapter"] = spec.mutable_model()->mutable_adapter();
  if (spec.data().has_tokenizer() && spec.data().tokenizer() != "bytes") {
    fields["data.tokenizer"] = spec.mutable_data()->mutable_tokenizer();
  }
  return fields;
}

void ResolvePaths(const v1::ParseJobRequest& request, v1::ParseJobResponse& parsed) {
  int64_t bytes = 0;
  const auto resolve = [&](const std::string& field, std::string& value) {
    const auto origin = parsed.origins().find(field);
    if (origin == parsed.origins().end() || value.empty()) return;
    if (IsS3(value)) {
      value.erase(std::max(value.find_last_not_of('/') + 1, kS3Scheme.size()));
      return;
    }
    if (bytes > kMaxSpecBytes) return;  // The spec is too large already, and will be refused.
    const Path start =
        origin->second == kOverride ? request.current_folder() : request.file_folder();
    const bool at_home = value.starts_with("~/") && !request.home_folder().empty();
    const Path path = (at_home ? Path(request.home_folder()) / value.substr(2) : start / value)
                          .lexically_normal();
    value = path.has_filename() ? path : path.parent_path();
    bytes += std::ssize(value);
  };
  v1::JobSpec& spec = *parsed.mutable_spec();
  if (spec.checkpoint().has_resume_from()) {
    resolve("checkpoint.resume_from", *spec.mutable_checkpoint()->mutable_resume_from());
  }
  if (spec.has_workdir()) {
    resolve("workdir", *spec.mutable_workdir());
  } else if (IsCommand(spec) && !request.has_base()) {
    // So the command's own relative paths start there too.
    spec.set_workdir(request.file().empty() ? request.current_folder() : request.file_folder());
  }
  if (spec.has_data()) {
    v1::DataSpec& data = *spec.mutable_data();
    for (std::string& file : *data.mutable_train()) resolve("data.train", file);
    for (std::string& file : *data.mutable_validation()) resolve("data.validation", file);
    for (auto& [name, source] : *data.mutable_sources()) {
      const std::string at = "data.sources." + name;
      for (std::string& file : *source.mutable_train()) resolve(at + ".train", file);
      for (std::string& file : *source.mutable_validation()) resolve(at + ".validation", file);
    }
    // A bare word is one of the built-in templates, or a slip for one.
    if (data.template_().find_first_of("./") != std::string::npos) {
      resolve("data.template", *data.mutable_template_());
    }
  }
  for (const auto& [field, value] : ModelFields(spec)) {
    if (!parsed.origins().contains(field)) continue;
    static const std::regex kHubName(R"(\w[\w.-]{0,95}(/\w[\w.-]{0,95})?)");
    const bool may_be_on_hub = std::regex_match(*value, kHubName);
    resolve(field, may_be_on_hub ? (*parsed.mutable_local_paths())[field] = *value : *value);
  }
}

// Puts where each field was set before each line that begins with one.
absl::Status Located(const absl::Status& status, const Origins& origins, const std::string& file) {
  if (status.ok()) return status;
  std::vector<std::string> lines = absl::StrSplit(status.message(), '\n');
  for (std::string& line : lines) {
    const auto origin = origins.find(line.substr(0, line.find_first_of(" :")));
    const std::string& where = origin == origins.end() ? file : origin->second;
    if (!where.empty()) line = absl::StrCat(where, ": ", line);
  }
  return Invalid(absl::StrJoin(lines, "\n"));
}

absl::Status AddTrials(const v1::ParseJobRequest& request, v1::ParseJobResponse& parsed) {
  constexpr size_t kMostBytes = 3 << 20;
  v1::SweepSpec& sweep = *parsed.mutable_spec()->mutable_sweep();
  RETURN_IF_ERROR(Located(CompleteSweep(sweep), parsed.origins(), AsUtf8(request.file())));
  size_t bytes = 0;
  for (const auto& settings : TrialsOf(sweep)) {
    v1::ParseJobResponse& trial = *parsed.add_trials();
    v1::JobSpec& spec = *trial.mutable_spec() = parsed.spec();
    spec.clear_sweep();
    spec.set_name(absl::StrCat(spec.has_name() ? spec.name() : "trial", "-", parsed.trials_size()));
    *trial.mutable_local_paths() = parsed.local_paths();
    for (const auto& [field, value] : settings) {
      const auto found = parsed.origins().find(
          absl::StrCat(sweep.grid().contains(field) ? "sweep.grid." : "sweep.random.", field));
      const std::string origin = found == parsed.origins().end() ? kOverride : found->second;
      Origins set;
      const absl::Status read = SpecReader(spec, set).Override(absl::StrCat(field, "=", value));
      if (!read.ok()) return Invalid(origin, absl::StripPrefix(read.message(), kOverride));
      for (const auto& [path, unused] : set) {
        (*trial.mutable_origins())[path] = origin;
        trial.mutable_local_paths()->erase(path);
      }
      (*trial.mutable_settings())[field] = value;
    }
    ResolvePaths(request, trial);
    if (bytes += trial.ByteSizeLong(); bytes > kMostBytes) {
      return Invalid("sweep: its trials' specs are together larger than the limit of ",
                     FormatBytes(kMostBytes), ".");
    }
  }
  return absl::OkStatus();
}

absl::StatusOr<v1::ParseJobResponse> ParseHere(v1::ParseJobRequest request,
                                               const std::vector<std::string>& overrides) {
  std::error_code ignored;
  request.mutable_overrides()->Assign(overrides.begin(), overrides.end());
  request.set_current_folder(fs::current_path(ignored));
  if (const char* home = std::getenv("HOME")) request.set_home_folder(home);
  return ParseJob(request);
}

absl::StatusOr<v1::ParseJobResponse> ParseFile(const Path& file,
                                               const std::vector<std::string>& overrides) {
  const absl::StatusOr<std::string> text = ReadFile(file, kMaxSpecBytes);
  if (!text.ok()) return Invalid(text.status().message());
  v1::ParseJobRequest request;
  request.set_file(file);
  request.set_text(*text);
  std::error_code ignored;
  request.set_file_folder(fs::weakly_canonical(fs::absolute(file).parent_path(), ignored));
  return ParseHere(std::move(request), overrides);
}

void AppendYaml(const nlohmann::ordered_json& object, const std::string& indent, std::string& out) {
  static const std::regex kPlain(R"([A-Za-z/][\w./-]{0,300})");
  const auto plain = [](const nlohmann::ordered_json& value) {
    const bool bare = value.is_string() && std::regex_match(value.get<std::string>(), kPlain) &&
                      value != "null" && value != "Null" && value != "NULL";
    return bare ? value.get<std::string>() : value.dump();
  };
  for (const auto& [key, value] : object.items()) {
    if (value.empty()) continue;
    absl::StrAppend(&out, indent, plain(key), ":");
    if (value.is_object()) {
      out += "\n";
      // These are maps, which come in no fixed order. nlohmann::json sorts its keys.
      const bool map = key == "env" || key == "columns" || key == "labels" || key == "sources" ||
                       key.ends_with("_pattern");
      AppendYaml(map ? nlohmann::ordered_json(nlohmann::json(value)) : value, indent + "  ", out);
    } else {
      const bool lone = value.is_array() && value.size() == 1 && key != "command";
      absl::StrAppend(&out, " ", plain(lone ? value[0] : value), "\n");
    }
  }
}

}  // namespace

absl::StatusOr<v1::ParseJobResponse> ParseJob(const v1::ParseJobRequest& request) {
  for (const std::string& path :
       {request.file(), request.file_folder(), request.current_folder(), request.home_folder()}) {
    if (path.size() > PATH_MAX) return Invalid("A path is longer than ", PATH_MAX, " bytes.");
  }
  v1::ParseJobResponse parsed;
  v1::JobSpec& spec = *parsed.mutable_spec() = request.base();
  SpecReader reader(spec, *parsed.mutable_origins());
  std::vector<std::string> errors;
  const auto note = [&](const absl::Status& status) {
    if (!status.ok()) errors.emplace_back(status.message());
  };
  if (!request.file().empty()) {
    const Path file = request.file();
    note(reader.ReadFile(request.text(), AsUtf8(file.native())));
    if (!spec.has_name()) spec.set_name(AsUtf8(file.stem().native().substr(0, 64)));
  }
  for (const std::string& assignment : request.overrides()) {
    if (errors.size() < 20) note(reader.Override(assignment));
  }
  if (!errors.empty()) return Invalid(absl::StrJoin(errors, "\n"));
  ResolvePaths(request, parsed);
  if (spec.has_sweep()) RETURN_IF_ERROR(AddTrials(request, parsed));
  return parsed;
}

absl::StatusOr<v1::JobSpec> CompleteJob(v1::ParseJobResponse parsed, const std::string& file,
                                        const PathTest& exists) {
  v1::JobSpec& spec = *parsed.mutable_spec();
  // As in transformers, a folder wins over a hub name.
  const std::map<std::string, std::string*> fields = ModelFields(spec);
  for (const auto& [field, path] : parsed.local_paths()) {
    if (fields.contains(field) && exists(path)) *fields.at(field) = path;
  }
  RETURN_IF_ERROR(Located(CompleteSpec(spec), parsed.origins(), file));
  return spec;
}

absl::StatusOr<v1::CreateSweepRequest> CompleteTrials(const v1::ParseJobResponse& parsed,
                                                      const std::string& file,
                                                      const PathTest& exists) {
  v1::CreateSweepRequest request;
  *request.mutable_spec() = parsed.spec();
  for (v1::ParseJobResponse each : parsed.trials()) {
    v1::CreateSweepRequest::Trial& trial = *request.add_trials();
    *trial.mutable_settings() = each.settings();
    each.mutable_origins()->insert(parsed.origins().begin(), parsed.origins().end());
    ASSIGN_OR_RETURN(*trial.mutable_spec(), CompleteJob(std::move(each), file, exists));
  }
  return request;
}

absl::StatusOr<v1::JobSpec> LoadJobFile(const Path& file,
                                        const std::vector<std::string>& overrides) {
  ASSIGN_OR_RETURN(v1::ParseJobResponse parsed, ParseFile(file, overrides));
  return CompleteJob(std::move(parsed), file, Exists);
}

absl::StatusOr<v1::CreateSweepRequest> LoadSweepFile(const Path& file,
                                                     const std::vector<std::string>& overrides) {
  ASSIGN_OR_RETURN(const v1::ParseJobResponse parsed, ParseFile(file, overrides));
  if (!parsed.spec().has_sweep()) {
    return absl::NotFoundError(file.native() +
                               " has no `sweep` section. `ballast run` takes it as it is.");
  }
  return CompleteTrials(parsed, file, Exists);
}

absl::StatusOr<v1::JobSpec> ChangeSpec(v1::JobSpec spec,
                                       const std::vector<std::string>& overrides) {
  v1::ParseJobRequest request;
  *request.mutable_base() = std::move(spec);
  ASSIGN_OR_RETURN(v1::ParseJobResponse parsed, ParseHere(std::move(request), overrides));
  return CompleteJob(std::move(parsed), "", Exists);
}

std::string_view FieldOf(std::string_view assignment) {
  return absl::StripAsciiWhitespace(assignment.substr(0, assignment.find('=')));
}

std::string SpecAsYaml(const v1::JobSpec& spec) {
  std::string yaml;
  AppendYaml(nlohmann::ordered_json::parse(ToJson(spec)), "", yaml);
  return yaml;
}

}  // namespace ballast
