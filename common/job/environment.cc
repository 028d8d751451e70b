#include "common/job/environment.h"

#include <unistd.h>

#include <algorithm>
#include <array>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"

namespace ballast {
namespace {

void Add(std::string_view entry, Environment& all) {
  all.insert(std::pair<std::string, std::string>(absl::StrSplit(entry, absl::MaxSplits('=', 1))));
}

std::vector<std::string> TakeList(const std::string& name, Environment& all) {
  const auto found = all.extract(name);
  if (found.empty()) return {};
  return absl::StrSplit(found.mapped(), ':');
}

}  // namespace

Environment OwnEnvironment() {
  Environment all;
  for (char** entry = environ; *entry != nullptr; ++entry) Add(*entry, all);
  return all;
}

Environment FromProto(const v1::Environment& environment) {
  Environment all;
  for (const std::string& entry : environment.variables()) Add(entry, all);
  return all;
}

v1::Environment ToProto(const Environment& environment) {
  v1::Environment message;
  for (const std::string& entry : EntriesOf(environment)) message.add_variables(entry);
  return message;
}

std::vector<std::string> EntriesOf(const Environment& environment) {
  std::vector<std::string> entries;
  for (const auto& [name, value] : environment) entries.push_back(absl::StrCat(name, "=", value));
  return entries;
}

Environment WithoutDev(Environment environment) {
  for (const std::string& name : TakeList("BALLAST_DEV_VARIABLES", environment)) {
    environment.erase(name);
  }
  const std::vector<std::string> added = TakeList("BALLAST_DEV_PATH", environment);
  if (added.empty()) return environment;
  std::vector<std::string> path = TakeList("PATH", environment);
  std::ranges::stable_partition(
      path, [&](const std::string& folder) { return std::ranges::count(added, folder) == 0; });
  environment["PATH"] = absl::StrJoin(path, ":");
  return environment;
}

Environment WithoutBucketSecrets(Environment environment) {
  std::erase_if(environment, [](const auto& entry) {
    const std::string& name = entry.first;
    return name.starts_with("AWS_") &&
           std::ranges::any_of(std::array{"KEY", "TOKEN", "CREDENTIALS"},
                               [&](const char* word) { return absl::StrContains(name, word); });
  });
  return environment;
}

bool IsTrackerSetting(std::string_view name) {
  return name.starts_with("MLFLOW_") || name.starts_with("WANDB_");
}

bool IsHubSetting(std::string_view name) {
  return name.starts_with("HF_") || name.starts_with("HUGGING") || name.starts_with("SSL_CERT_") ||
         absl::EndsWithIgnoreCase(name, "_proxy");
}

}  // namespace ballast
