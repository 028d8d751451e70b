// Reads YAML or JSON into any message by reflection, so a new field needs no code here.
#pragma once

#include <map>
#include <string>

#include "absl/status/status.h"
#include "google/protobuf/message.h"

namespace ballast {

// By a field's path, such as "training.steps": where it was set, such as "job.yaml:12".
using Origins = std::map<std::string, std::string>;

// Errors begin with `name` and the line. Null clears a field, and a list field
// takes a lone value too.
absl::Status ReadYaml(const std::string& text, const std::string& name,
                      google::protobuf::Message& message, Origins& origins);

// Applies "path.to.field=VALUE", where the value is YAML. Its origin is kOverride.
absl::Status ApplyOverride(const std::string& assignment, google::protobuf::Message& message,
                           Origins& origins);
inline constexpr char kOverride[] = "--set";

}  // namespace ballast
