#include "worker/trainer/model/weight_files.h"

#include <algorithm>
#include <regex>
#include <set>

#include "common/base/proto_json.h"
#include "worker/trainer/model/bitsandbytes.h"
#include "worker/trainer/model/lora.h"
#include "worker/trainer/model/settings.h"
#include "worker/trainer/model/template_tokens.h"

namespace ballast {
namespace {

constexpr char kSingleFile[] = "model.safetensors";
constexpr char kIndexFile[] = "model.safetensors.index.json";
constexpr int64_t kMaxConfigBytes = 1 << 20;
constexpr int64_t kMaxIndexBytes = 32 << 20;

// A bad model file is the user's input, whatever the reader called it.
absl::Status AsInvalid(const absl::Status& status) {
  return absl::IsUnavailable(status) ? status : Invalid(status.message());
}

absl::StatusOr<std::string> ReadConfig(const Path& path) {
  absl::StatusOr<std::string> text = ReadFile(path, kMaxConfigBytes);
  if (!text.ok()) return AsInvalid(text.status());
  // transformers 4 wrote an infinity bare, which is no JSON. This is how 5 writes it.
  static const std::regex kBare(R"(([:,\[]\s{0,64})(-?Infinity)\b)");
  if (!nlohmann::json::accept(*text))
    *text = std::regex_replace(*text, kBare, R"($1{"__float__": "$2"})");
  RETURN_IF_ERROR(Within(path.native(), Settings::Parse(*text).status()));
  return text;
}

absl::StatusOr<std::set<std::string>> BaseFileNames(const Path& folder) {
  if (Exists(folder / kSingleFile)) return std::set<std::string>{kSingleFile};
  const Path index_path = folder / kIndexFile;
  if (!Exists(index_path)) {
    return Invalid(
        folder.native(),
        " has no model.safetensors. To start from random weights, set model.init to random.");
  }
  ASSIGN_OR_RETURN(const std::string text, ReadFile(index_path, kMaxIndexBytes));
  const absl::StatusOr<Settings> index = Settings::Parse(text);
  RETURN_IF_ERROR(Within(index_path.native(), index.status()));
  std::set<std::string> names;
  for (const nlohmann::json& name : index->Raw("weight_map")) {
    if (name.is_string()) names.insert(name.get<std::string>());
  }
  if (names.empty()) return Invalid(index_path.native(), ": weight_map names no files.");
  return names;
}

// Constants that old releases of transformers saved among the weights.
bool IsBuffer(const std::string& name) {
  return name.ends_with(".rotary_emb.inv_freq") || name.ends_with(".attn.bias") ||
         name.ends_with(".attn.masked_bias");
}

absl::StatusOr<bool> SameBytes(const WeightFiles::Location& a, const WeightFiles::Location& b) {
  if (a.entry->type != b.entry->type || a.entry->shape != b.entry->shape) return false;
  constexpr int64_t kChunk = 1 << 20;
  const int64_t elements = Elements(a.entry->shape);
  for (int64_t begin = 0; begin < elements; begin += kChunk) {
    const int64_t count = std::min(kChunk, elements - begin);
    std::string left(count * SizeOf(a.entry->type), '\0');
    std::string right = left;
    RETURN_IF_ERROR(a.file->Read(*a.entry, begin, count, left.data()));
    RETURN_IF_ERROR(b.file->Read(*b.entry, begin, count, right.data()));
    if (left != right) return false;
  }
  return true;
}

absl::Status CheckFits(const WeightFiles::Location& location, const Parameter& parameter) {
  const SafetensorsReader::Entry& entry = *location.entry;
  const std::string where = absl::StrCat(location.file->path().native(), ": ", entry.name);
  if (entry.shape != parameter.shape) {
    return Invalid(where, " has the shape ", FormatShape(entry.shape),
                   ", but the config calls for ", FormatShape(parameter.shape), ".");
  }
  if (entry.type == DType::kU8 || entry.type == DType::kOther) {
    return Invalid(where, " is stored as ", entry.type_name, "; weights must be F32, F16 or BF16.");
  }
  return absl::OkStatus();
}

}  // namespace

absl::Status ReadModelConfigs(v1::ModelSource& source) {
  ASSIGN_OR_RETURN(*source.mutable_config_json(),
                   ReadConfig(Path(source.folder()) / "config.json"));
  if (const Path path = Path(source.folder()) / kGenerationConfig; Exists(path)) {
    const absl::StatusOr<std::string> text = ReadFile(path, kMaxConfigBytes);
    if (!text.ok()) return AsInvalid(text.status());
    source.set_generation_config_json(AsUtf8(*text));
  }
  if (source.adapter_folder().empty()) return absl::OkStatus();
  ASSIGN_OR_RETURN(*source.mutable_adapter_config_json(),
                   ReadConfig(Path(source.adapter_folder()) / "adapter_config.json"));
  return absl::OkStatus();
}

bool HasWeightFiles(const Path& folder) {
  return Exists(folder / kSingleFile) || Exists(folder / kIndexFile);
}

absl::Status ListWeightFiles(const v1::ModelSpec& spec, v1::ModelSource& source) {
  if (spec.init() == "pretrained" && !source.weights_absent()) {
    ASSIGN_OR_RETURN(const std::set<std::string> names, BaseFileNames(source.folder()));
    for (const std::string& name : names) source.add_files()->set_path(name);
  }
  // A restart must not run other code than was proved.
  if (spec.trust_remote_code()) {
    std::set<std::string> names = {"config.json"};
    std::error_code ignored;
    for (const auto& entry : std::filesystem::directory_iterator(source.folder(), ignored)) {
      if (entry.path().extension() == ".py") names.insert(entry.path().filename());
    }
    for (const std::string& name : names) source.add_files()->set_path(name);
  }
  if (spec.has_adapter()) {
    source.add_adapter_files()->set_path("adapter_model.safetensors");
  }
  return absl::OkStatus();
}

absl::Status FingerprintWeightFiles(v1::ModelSource& source) {
  for (v1::FileRecord& file : *source.mutable_files()) {
    ASSIGN_OR_RETURN(file, RecordFile(source.folder(), file.path()));
  }
  for (v1::FileRecord& file : *source.mutable_adapter_files()) {
    ASSIGN_OR_RETURN(file, RecordFile(source.adapter_folder(), file.path()));
  }
  return absl::OkStatus();
}

absl::Status VerifyWeightFiles(const v1::ModelSource& source, int part, int parts) {
  absl::Status status;
  for (int i = part; i < source.files_size(); i += parts) {
    status.Update(VerifyFile(source.folder(), source.files(i)));
  }
  for (int i = part; i < source.adapter_files_size(); i += parts) {
    status.Update(VerifyFile(source.adapter_folder(), source.adapter_files(i)));
  }
  if (!absl::IsDataLoss(status)) return status;
  return Invalid("The model has changed since the job was prepared: ", status.message(),
                 " Put the old file back, or submit a new job.");
}

absl::StatusOr<WeightFiles> WeightFiles::Open(const v1::ModelSource& source, Model& model) {
  WeightFiles files;
  absl::Status status = files.Match(source.folder(), source.files(), false, model);
  status.Update(files.Match(source.adapter_folder(), source.adapter_files(), true, model));
  if (!status.ok()) return AsInvalid(status);
  if (files.nf4_locations_.empty()) return files;
  // The files say better than their config which layers were left alone.
  for (Parameter& each : model.parameters) {
    const Nf4Location* found = files.FindNf4(each.name);
    each.quantization = Quantization::kNone;
    if (found == nullptr || each.trainable || each.role != Parameter::Role::kLinear) continue;
    each.quantization =
        found->nested_scales.file != nullptr ? Quantization::kDoubleNf4 : Quantization::kNf4;
  }
  return files;
}

absl::Status WeightFiles::Claim(const Location& location, Parameter& parameter,
                                std::map<std::string, Location>& unclaimed) {
  ASSIGN_OR_RETURN(const std::optional<Nf4Location> nf4, ClaimNf4(location, parameter, unclaimed));
  if (nf4) {
    nf4_locations_[parameter.name] = *nf4;
    return absl::OkStatus();
  }
  RETURN_IF_ERROR(CheckFits(location, parameter));
  if (!parameter.trainable) parameter.type = location.entry->type;
  locations_[parameter.name] = location;
  return absl::OkStatus();
}

absl::Status WeightFiles::Match(const Path& folder, const Records& records, bool adapter,
                                Model& model) {
  if (records.empty()) return absl::OkStatus();
  std::map<std::string, Location> unclaimed;
  for (const v1::FileRecord& record : records) {
    if (record.path().ends_with(".py") || record.path().ends_with(".json")) continue;
    ASSIGN_OR_RETURN(SafetensorsReader opened, SafetensorsReader::Open(folder / record.path()));
    const SafetensorsReader& file = files_->emplace_back(std::move(opened));
    for (const auto& [name, entry] : file.entries()) {
      if (IsBuffer(name)) continue;
      if (!unclaimed.emplace(name, Location{.file = &file, .entry = &entry}).second) {
        return Invalid(folder.native(), " holds ", name, " in two files.");
      }
    }
  }

  // ballast-transformers has matched them already.
  if (model.module && !adapter) {
    std::map<std::string_view, const v1::ModuleDescription::Parameter*> described;
    for (const auto& each : model.module->parameters()) described[each.name()] = &each;
    for (Parameter& parameter : model.parameters) {
      if (parameter.is_adapter()) continue;
      const auto& stored = *described.at(parameter.name);
      if (!parameter.trainable) parameter.type = DTypeOfPrecision(stored.stored_type());
      const auto found =
          unclaimed.find(stored.stored_as().empty() ? stored.name() : stored.stored_as());
      if (stored.converted() || found == unclaimed.end()) continue;
      RETURN_IF_ERROR(Claim(found->second, parameter, unclaimed));
    }
    return absl::OkStatus();
  }

  const std::string_view prefix = adapter ? kPeftPrefix : "";
  const std::string head = absl::StrCat(prefix, model.head_weight());
  for (Parameter& parameter : model.parameters) {
    if (adapter ? !parameter.trainable : parameter.is_adapter()) continue;
    const std::string name = absl::StrCat(prefix, parameter.name);
    const bool is_tied = model.config.tied && &parameter == &model.embedding();
    auto found = unclaimed.extract(name);
    // GPT-2's own files leave out "transformer.", and a tied pair is saved under either name.
    if (!found) found = unclaimed.extract(name.substr(name.find('.') + 1));
    if (!found && is_tied) found = unclaimed.extract(head);
    if (!found) return Invalid(folder.native(), " lacks the tensor ", name, ".");
    RETURN_IF_ERROR(Claim(found.mapped(), parameter, unclaimed));

    if (const auto twin = is_tied ? unclaimed.extract(head) : decltype(found)()) {
      ASSIGN_OR_RETURN(const bool same, SameBytes(found.mapped(), twin.mapped()));
      if (!same) {
        return Invalid(folder.native(), ": tie_word_embeddings is true, but ", model.head_weight(),
                       " differs from ", name, ". Set it to false in config.json.");
      }
    }
  }
  // PEFT saves a copy of each table that has an adapter.
  for (const std::string& table : {model.UnitName(0), model.head()}) {
    const auto copy = unclaimed.find(absl::StrCat(kPeftPrefix, table, ".base_layer.weight"));
    const Location* base = Find(model.config.tied ? model.embedding().name : table + ".weight");
    if (copy == unclaimed.end()) continue;
    ASSIGN_OR_RETURN(const bool same,
                     base == nullptr ? absl::StatusOr<bool>(true) : SameBytes(*base, copy->second));
    if (same) unclaimed.erase(copy);
  }
  if (unclaimed.empty()) return absl::OkStatus();
  return Invalid(folder.native(), " holds the tensor ", unclaimed.begin()->first,
                 ", which its config has no place for.");
}

const WeightFiles::Location* WeightFiles::Find(const std::string& parameter) const {
  const auto found = locations_.find(parameter);
  return found == locations_.end() ? nullptr : &found->second;
}

const WeightFiles::Nf4Location* WeightFiles::FindNf4(const std::string& parameter) const {
  const auto found = nf4_locations_.find(parameter);
  return found == nf4_locations_.end() ? nullptr : &found->second;
}

}  // namespace ballast
