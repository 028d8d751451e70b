#include "common/job_file/job_file.h"

#include <algorithm>
#include <climits>
#include <cstdlib>
#include <nlohmann/json.hpp>
#include <regex>

#include "common/base/proto_json.h"
#include "common/job/command_job.h"
#include "common/job/spec.h"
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
    // A bare word is one of the built-in templates, or a slip for one.
    if (data.template_().find_first_of("./") != std::string::npos) {
      resolve("data.template", *data.mutable_template_());
    }
  }
  for (const auto& [field, value] : ModelFields(spec)) {
    static const std::regex kHubName(R"(\w[\w.-]{0,95}(/\w[\w.-]{0,95})?)");
    const bool may_be_on_hub = std::regex_match(*value, kHubName);
    resolve(field, may_be_on_hub ? (*parsed.mutable_local_paths())[field] = *value : *value);
  }
}

absl::StatusOr<v1::JobSpec> ParseHere(v1::ParseJobRequest request,
                                      const std::vector<std::string>& overrides) {
  std::error_code ignored;
  request.mutable_overrides()->Assign(overrides.begin(), overrides.end());
  request.set_current_folder(fs::current_path(ignored));
  if (const char* home = std::getenv("HOME")) request.set_home_folder(home);
  ASSIGN_OR_RETURN(v1::ParseJobResponse parsed, ParseJob(request));
  v1::JobSpec& spec = *parsed.mutable_spec();
  // As in transformers, a folder wins over a hub name.
  for (const auto& [field, path] : parsed.local_paths()) {
    if (Exists(path)) *ModelFields(spec).at(field) = path;
  }
  const absl::Status status = CompleteSpec(spec);
  if (status.ok()) return spec;
  const std::string_view message = status.message();
  const auto origin = parsed.origins().find(message.substr(0, message.find_first_of(" :")));
  if (origin != parsed.origins().end()) return Within(origin->second, status);
  return request.file().empty() ? status : Within(request.file(), status);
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
      const bool map = key == "env" || key == "columns" || key.ends_with("_pattern");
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
  if (!request.file().empty()) {
    const Path file = request.file();
    RETURN_IF_ERROR(reader.ReadFile(request.text(), AsUtf8(file.native())));
    if (!spec.has_name()) spec.set_name(AsUtf8(file.stem().native().substr(0, 64)));
  }
  for (const std::string& assignment : request.overrides()) {
    RETURN_IF_ERROR(reader.Override(assignment));
  }
  ResolvePaths(request, parsed);
  return parsed;
}

absl::StatusOr<v1::JobSpec> LoadJobFile(const Path& file,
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

absl::StatusOr<v1::JobSpec> ChangeSpec(v1::JobSpec spec,
                                       const std::vector<std::string>& overrides) {
  v1::ParseJobRequest request;
  *request.mutable_base() = std::move(spec);
  return ParseHere(std::move(request), overrides);
}

std::string SpecAsYaml(const v1::JobSpec& spec) {
  std::string yaml;
  AppendYaml(nlohmann::ordered_json::parse(ToJson(spec)), "", yaml);
  return yaml;
}

}  // namespace ballast
