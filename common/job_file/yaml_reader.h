// Reads YAML or JSON into a spec by reflection, so a new field needs no code here.
#pragma once

#include <string>

#include "absl/status/status.h"
#include "ballast/v1/spec.pb.h"
#include "google/protobuf/map.h"
#include "google/protobuf/message.h"

namespace ballast {

// By a field's path, such as "training.steps": where it was set, such as "job.yaml:12".
using Origins = google::protobuf::Map<std::string, std::string>;
inline constexpr char kOverride[] = "--set";

bool IsWholeNumberField(const google::protobuf::Descriptor& type, const std::string& path);

// Lays each input over the spec. Null clears a field, and a list field takes a lone value too.
class SpecReader {
 public:
  SpecReader(v1::JobSpec& spec, Origins& origins) : spec_(spec), origins_(origins) {}

  // An error has a line for each mistake, which begins with `name` and the line.
  absl::Status ReadFile(const std::string& text, const std::string& name);
  // "path.to.field=VALUE", where the value is YAML. Its origin is kOverride. It clears
  // any field that could not stand beside it.
  absl::Status Override(const std::string& assignment);

 private:
  v1::JobSpec& spec_;
  Origins& origins_;
  // Of all values so far. An alias lets a short text stand for a very long one.
  int64_t bytes_ = 0;
};

}  // namespace ballast
