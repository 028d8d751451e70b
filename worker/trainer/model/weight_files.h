// The safetensors files of a Hugging Face folder and of a PEFT adapter.
#pragma once

#include <deque>
#include <map>
#include <string>

#include "ballast/v1/plan.pb.h"
#include "worker/trainer/format/safetensors.h"
#include "worker/trainer/model/model.h"

namespace ballast {

// Whether a checkpoint is not all that a run of that model needs.
inline bool NeedsItsFiles(const Model& model, const v1::ModelSpec& spec) {
  return model.lora || spec.trust_remote_code() ||
         (model.module && model.module->has_other_tensors());
}

// Reads the configs in `source`'s folders into it.
absl::Status ReadModelConfigs(v1::ModelSource& source);
bool HasWeightFiles(const Path& folder);
// Finds the weight files that `spec` needs and lists them in `source`, without checksums.
absl::Status ListWeightFiles(const v1::ModelSpec& spec, v1::ModelSource& source);
// Reads the listed files whole, and records their checksums.
absl::Status FingerprintWeightFiles(v1::ModelSource& source);
// Refuses files that have changed since. `parts` callers can share the work.
absl::Status VerifyWeightFiles(const v1::ModelSource& source, int part, int parts);

// Where each parameter lies in the listed files.
class WeightFiles {
 public:
  struct Location {
    const SafetensorsReader* file = nullptr;
    const SafetensorsReader::Entry* entry = nullptr;
  };

  // The parts of a matrix that bitsandbytes has quantised.
  struct Nf4Location {
    Location codes;
    Location scales;
    // With double quantisation.
    Location nested_scales;
    float offset = 0;
  };

  // Refuses missing, misshapen and unexpected tensors by name, and gives each frozen parameter of
  // `model` its file's type; and if the files are quantised, its quantisation there.
  static absl::StatusOr<WeightFiles> Open(const v1::ModelSource& source, Model& model);

  // Null for a parameter that no file holds in that way.
  const Location* Find(const std::string& parameter) const;
  const Nf4Location* FindNf4(const std::string& parameter) const;

 private:
  using Records = google::protobuf::RepeatedPtrField<v1::FileRecord>;
  absl::Status Match(const Path& folder, const Records& records, bool adapter, Model& model);
  absl::Status Claim(const Location& location, Parameter& parameter,
                     std::map<std::string, Location>& unclaimed);

  // A deque, so that locations stay valid as it grows and moves.
  std::unique_ptr<std::deque<SafetensorsReader>> files_ =
      std::make_unique<std::deque<SafetensorsReader>>();
  std::map<std::string, Location> locations_;
  std::map<std::string, Nf4Location> nf4_locations_;
};

}  // namespace ballast
