#include "worker/trainer/model/bitsandbytes.h"

#include <algorithm>
#include <cmath>
#include <set>

#include "common/base/units.h"
#include "worker/trainer/kernels/code_book.h"
#include "worker/trainer/model/settings.h"

namespace ballast {
namespace {

using Location = WeightFiles::Location;

constexpr char kConfig[] = "quantization_config";
constexpr int64_t kMaxStateBytes = 1 << 16;

bool IsSkipped(const Parameter& parameter, const std::vector<std::string>& names) {
  const std::string module = parameter.module();
  return std::ranges::any_of(names, [&](const std::string& name) {
    return module.starts_with(name) || module.ends_with(name);
  });
}

// Its maker's rounding may differ from ours in the last place.
absl::StatusOr<bool> Holds(const Location& location, const std::vector<float>& wanted) {
  std::vector<float> found(wanted.size());
  RETURN_IF_ERROR(location.file->Read(*location.entry, 0, std::ssize(found), found.data()));
  return std::ranges::equal(found, wanted,
                            [](float a, float b) { return std::abs(a - b) <= 1e-6 * std::abs(b); });
}

absl::StatusOr<Settings> ReadState(const Location& location) {
  if (location.entry->type != DType::kU8 || location.entry->bytes() > kMaxStateBytes) {
    return Invalid("its quant_state is no JSON.");
  }
  std::string text(location.entry->bytes(), '\0');
  RETURN_IF_ERROR(location.file->Read(*location.entry, 0, std::ssize(text), text.data()));
  return Settings::Parse(text);
}

absl::StatusOr<WeightFiles::Nf4Location> Claim(const Location& codes, const Location& state_at,
                                               const Parameter& parameter,
                                               std::map<std::string, Location>& unclaimed) {
  const auto take = [&](const char* leaf, DType type, int64_t count) -> absl::StatusOr<Location> {
    const auto found = unclaimed.extract(codes.entry->name + leaf);
    if (found && found.mapped().entry->type == type &&
        found.mapped().entry->shape == Shape{count}) {
      return found.mapped();
    }
    return Invalid("its ", leaf + 1, " is missing, or has the wrong type or size.");
  };
  const auto take_book = [&](const char* leaf, const std::vector<float>& ours) -> absl::Status {
    ASSIGN_OR_RETURN(const Location book, take(leaf, DType::kF32, std::ssize(ours)));
    ASSIGN_OR_RETURN(const bool same, Holds(book, ours));
    return same ? absl::OkStatus() : Invalid("its ", leaf + 1, " is not that of NF4.");
  };
  ASSIGN_OR_RETURN(const Settings state, ReadState(state_at));
  const bool nested = state.Has("nested_offset");
  Shape shape = parameter.shape;
  if (parameter.transposed) std::ranges::reverse(shape);
  if (state.Raw("shape") != nlohmann::json(shape)) {
    state.Refuse("shape", absl::StrCat("the config calls for ", FormatShape(shape), "."));
  }
  if (state.Raw("blocksize") != nf4::kBlockValues) state.Refuse("blocksize", "only 64 is read.");
  if (nested && state.Raw("nested_blocksize") != nf4::kGroupBlocks) {
    state.Refuse("nested_blocksize", "only 256 is read.");
  }
  if (nested && !state.Raw("nested_offset").is_number()) {
    state.Refuse("nested_offset", "it must be a number.");
  }
  RETURN_IF_ERROR(state.status());
  // For FSDP's sake the bytes may be saved as any type.
  if (codes.entry->type == DType::kOther || codes.entry->bytes() != CeilDiv(Elements(shape), 2)) {
    return Invalid("it has not two codes in each byte.");
  }
  const int64_t blocks = CeilDiv(Elements(shape), nf4::kBlockValues);
  WeightFiles::Nf4Location found{.codes = codes, .scales = {}, .nested_scales = {}};
  ASSIGN_OR_RETURN(found.scales, take(".absmax", nested ? DType::kU8 : DType::kF32, blocks));
  RETURN_IF_ERROR(take_book(".quant_map", Nf4Levels()));
  if (!nested) return found;
  ASSIGN_OR_RETURN(found.nested_scales,
                   take(".nested_absmax", DType::kF32, CeilDiv(blocks, nf4::kGroupBlocks)));
  RETURN_IF_ERROR(take_book(".nested_quant_map", Nf4ScaleBook()));
  found.offset = state.Raw("nested_offset").get<float>();
  return found;
}

}  // namespace

absl::StatusOr<Quantization> StoredQuantization(const v1::ModelSource& source) {
  ASSIGN_OR_RETURN(const Settings json, Settings::Parse(source.config_json()));
  if (!json.IsOn(kConfig)) return Quantization::kNone;
  const Settings config = json.Child(kConfig);
  const bool nested = config.Flag("bnb_4bit_use_double_quant", false);
  if (config.Text("quant_method", "bitsandbytes") != "bitsandbytes" ||
      !config.Flag("load_in_4bit", false) || config.Text("bnb_4bit_quant_type", "") != "nf4") {
    json.Refuse(kConfig,
                "of quantised weights, only bitsandbytes' NF4 are read. Use the original.");
  }
  RETURN_IF_ERROR(Within(source.folder() + "/config.json", json.status()));
  return nested ? Quantization::kDoubleNf4 : Quantization::kNf4;
}

absl::Status ChooseQuantized(const v1::ModelSpec& spec, const v1::ModelSource& source,
                             Model& model) {
  ASSIGN_OR_RETURN(const Quantization stored, StoredQuantization(source));
  if (stored == Quantization::kNone && !spec.has_quantize()) return absl::OkStatus();
  if (!model.lora) {
    return Invalid(source.folder(), "/config.json has a ", kConfig,
                   ", and 4-bit weights are frozen. Set model.lora, or use the original.");
  }
  const std::vector<std::string> skipped = Settings::Parse(source.config_json())
                                               .value_or(Settings())
                                               .Child(kConfig)
                                               .Texts("llm_int8_skip_modules");
  std::set<std::string_view> plain_layers;
  for (const auto& each : source.module().parameters()) {
    if (each.quantizable()) plain_layers.insert(each.name());
  }
  const bool from_files = stored != Quantization::kNone && spec.init() == "pretrained";
  for (Parameter& each : model.parameters) {
    if (each.role != Parameter::Role::kLinear || each.trainable || IsSkipped(each, skipped) ||
        (model.module && !plain_layers.contains(each.name))) {
      continue;
    }
    each.quantization = from_files ? stored : Quantization::kDoubleNf4;
  }
  return absl::OkStatus();
}

absl::StatusOr<std::optional<WeightFiles::Nf4Location>> ClaimNf4(
    const Location& codes, const Parameter& parameter, std::map<std::string, Location>& unclaimed) {
  const auto state = unclaimed.extract(codes.entry->name + ".quant_state.bitsandbytes__nf4");
  if (!state) return std::nullopt;
  const absl::StatusOr<WeightFiles::Nf4Location> found =
      Claim(codes, state.mapped(), parameter, unclaimed);
  RETURN_IF_ERROR(
      Within(absl::StrCat(codes.file->path().native(), ": ", codes.entry->name), found.status()));
  return *found;
}

}  // namespace ballast
