#include "client/cli/job_file.h"

#include <algorithm>
#include <cstdlib>
#include <nlohmann/json.hpp>
#include <regex>

#include "client/cli/yaml_reader.h"
#include "common/base/proto_json.h"
#include "common/job/command_job.h"
#include "common/job/spec.h"

namespace ballast {
namespace {

namespace fs = std::filesystem;

class PathResolver {
 public:
  PathResolver(Path file_folder, const Origins& origins)
      : file_folder_(std::move(file_folder)), origins_(origins) {}

  void Resolve(v1::JobSpec& spec) const {
    if (spec.checkpoint().has_resume_from()) {
      Local("checkpoint.resume_from", *spec.mutable_checkpoint()->mutable_resume_from());
    }
    if (!IsCommand(spec)) {
      Resolve(*spec.mutable_model(), *spec.mutable_data());
    } else if (spec.has_workdir()) {
      Local("workdir", *spec.mutable_workdir());
    } else if (!file_folder_.empty()) {
      spec.set_workdir(file_folder_);  // So the command's own relative paths start there too.
    }
  }

 private:
  void Resolve(v1::ModelSpec& model, v1::DataSpec& data) const {
    for (std::string& file : *data.mutable_train()) Local("data.train", file);
    for (std::string& file : *data.mutable_validation()) Local("data.validation", file);
    if (model.has_path()) LocalOrHub("model.path", *model.mutable_path());
    if (model.has_adapter()) LocalOrHub("model.adapter", *model.mutable_adapter());
    if (data.has_tokenizer() && data.tokenizer() != "bytes") {
      LocalOrHub("data.tokenizer", *data.mutable_tokenizer());
    }
    // A bare word is one of the built-in templates, or a slip for one.
    if (data.template_().find_first_of("./") != std::string::npos) {
      Local("data.template", *data.mutable_template_());
    }
  }

  void Local(const std::string& field, std::string& value) const {
    const auto origin = origins_.find(field);
    if (origin == origins_.end() || value.empty()) return;
    Path path = (origin->second == kOverride ? fs::current_path() : file_folder_) / value;
    if (const char* home = std::getenv("HOME"); home != nullptr && value.starts_with("~/")) {
      path = Path(home) / value.substr(2);
    }
    path = path.lexically_normal();
    value = path.has_filename() ? path : path.parent_path();
  }

  // As in transformers, a folder wins over a hub name.
  void LocalOrHub(const std::string& field, std::string& value) const {
    static const std::regex kHubName(R"(\w[\w.-]{0,95}(/\w[\w.-]{0,95})?)");
    std::string local = value;
    Local(field, local);
    if (Exists(local) || !std::regex_match(value, kHubName)) value = local;
  }

  Path file_folder_;
  const Origins& origins_;
};

absl::StatusOr<v1::JobSpec> Finish(v1::JobSpec spec, const std::vector<std::string>& overrides,
                                   const Path& file, Origins origins) {
  for (const std::string& assignment : overrides) {
    RETURN_IF_ERROR(ApplyOverride(assignment, spec, origins));
  }
  std::error_code ignored;
  const Path folder =
      file.empty() ? "" : fs::weakly_canonical(fs::absolute(file).parent_path(), ignored);
  PathResolver(folder, origins).Resolve(spec);
  const absl::Status status = CompleteSpec(spec);
  if (status.ok()) return spec;
  const std::string_view message = status.message();
  const auto origin = origins.find(std::string(message.substr(0, message.find_first_of(" :"))));
  if (origin != origins.end()) return Within(origin->second, status);
  return file.empty() ? status : Within(file.native(), status);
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
      const bool map = key == "env" || key == "columns";
      AppendYaml(map ? nlohmann::ordered_json(nlohmann::json(value)) : value, indent + "  ", out);
    } else {
      const bool lone = value.is_array() && value.size() == 1 && key != "command";
      absl::StrAppend(&out, " ", plain(lone ? value[0] : value), "\n");
    }
  }
}

}  // namespace

absl::StatusOr<v1::JobSpec> LoadJobFile(const Path& file,
                                        const std::vector<std::string>& overrides) {
  const absl::StatusOr<std::string> text = ReadFile(file, kMaxSpecBytes);
  if (!text.ok()) return Invalid(text.status().message());
  v1::JobSpec spec;
  Origins origins;
  RETURN_IF_ERROR(ReadYaml(*text, file.native(), spec, origins));
  if (!spec.has_name()) spec.set_name(AsUtf8(file.stem().native().substr(0, 64)));
  return Finish(std::move(spec), overrides, file, std::move(origins));
}

absl::StatusOr<v1::JobSpec> ChangeSpec(v1::JobSpec spec,
                                       const std::vector<std::string>& overrides) {
  return Finish(std::move(spec), overrides, "", {});
}

std::string SpecAsYaml(const v1::JobSpec& spec) {
  std::string yaml;
  AppendYaml(nlohmann::ordered_json::parse(ToJson(spec)), "", yaml);
  return yaml;
}

}  // namespace ballast
