#include "worker/trainer/checkpoint/export.h"

#include <unistd.h>

#include <iostream>
#include <map>
#include <nlohmann/json.hpp>
#include <ranges>

#include "absl/cleanup/cleanup.h"
#include "common/ipc/process.h"
#include "common/storage/job_folder.h"
#include "worker/trainer/checkpoint/reader.h"
#include "worker/trainer/format/scalar_type.h"
#include "worker/trainer/model/bitsandbytes.h"
#include "worker/trainer/model/families/registry.h"
#include "worker/trainer/model/initial_weights.h"
#include "worker/trainer/model/lora.h"
#include "worker/trainer/model/template_tokens.h"

namespace ballast {
namespace {

namespace fs = std::filesystem;

class Exporter {
 public:
  Exporter(const CheckpointReader& checkpoint, const Model& model, const WeightFiles& base,
           TransformersModel* module, DType type)
      : checkpoint_(checkpoint),
        model_(model),
        module_(module),
        initial_(model, base, module, checkpoint.manifest().spec().training().seed()),
        type_(type) {}

  // Adapters that the embedding and a tied head do not share make two tables of them.
  bool Unties() const {
    return model_.config.tied && (Adapter(model_.UnitName(0), kEmbeddingA) != nullptr ||
                                  Adapter(model_.head(), kLoraA) != nullptr ||
                                  Adapter(model_.head(), kTokenRows) != nullptr);
  }

  // The share of what the adapter changes that is left once the sum is rounded. The rest of the
  // rounding is noise, which the base has too.
  absl::StatusOr<double> ShareKept() const {
    double kept = 0;
    double whole = 0;
    for (const Parameter& parameter : model_.parameters) {
      if (parameter.trainable ||
          std::ranges::count(model_.parameters, parameter.name, &Parameter::adapts) == 0)
        continue;
      ASSIGN_OR_RETURN(const at::Tensor base, Read(parameter));
      const at::Tensor merged = base.clone();
      RETURN_IF_ERROR(
          Merge(model_.lora.value(), parameter.name, parameter.transposed ? merged.t() : merged));
      const at::Tensor rounded = merged.to(ToScalarType(type_)).to(at::kFloat).sub_(base);
      const at::Tensor change = merged.sub_(base);
      kept += rounded.mul_(change).sum(at::kDouble).item<double>();
      whole += change.square_().sum(at::kDouble).item<double>();
    }
    return whole == 0 ? 1 : kept / whole;
  }

  // Writes either what the adapter has trained, or all the model's tensors with that merged in.
  absl::Status Write(const Path& path, bool adapter) const {
    std::vector<std::pair<std::string, const Parameter*>> tensors;
    for (const Parameter& parameter : model_.parameters) {
      if (adapter ? parameter.trainable : !parameter.is_adapter()) {
        tensors.emplace_back(parameter.name, &parameter);
      }
    }
    // PEFT gives each saved module a copy of its own.
    if (adapter ? model_.config.tied && model_.embedding().trainable : Unties()) {
      tensors.emplace_back(model_.head_weight(), &model_.embedding());
    }
    if (module_ != nullptr) {
      const std::map<std::string, const Parameter*> by_name(tensors.begin(), tensors.end());
      const auto names = tensors | std::views::keys;
      return module_->Export(
          path.parent_path(), {names.begin(), names.end()},
          [&](const std::string& name) { return Finished(name, *by_name.at(name)); });
    }
    std::vector<TensorInfo> infos;
    infos.reserve(tensors.size());
    for (const auto& [name, parameter] : tensors) {
      infos.push_back({.name = absl::StrCat(adapter ? kPeftPrefix : "", name),
                       .type = type_,
                       .shape = parameter->shape});
    }
    ASSIGN_OR_RETURN(SafetensorsWriter writer, SafetensorsWriter::Create(path, infos));
    for (const auto& [name, parameter] : tensors) {
      ASSIGN_OR_RETURN(const at::Tensor rounded, Finished(name, *parameter));
      RETURN_IF_ERROR(writer.Append(rounded.data_ptr(), rounded.numel() * rounded.element_size()));
    }
    return writer.Finish().status();
  }

 private:
  // With its adapters merged in, and rounded.
  absl::StatusOr<at::Tensor> Finished(const std::string& name, const Parameter& parameter) const {
    ASSIGN_OR_RETURN(const at::Tensor exact, Read(parameter));
    if (model_.lora && !parameter.trainable) {
      RETURN_IF_ERROR(Merge(*model_.lora, name, parameter.transposed ? exact.t() : exact));
    }
    at::Tensor rounded = exact.to(ToScalarType(type_));
    if (type_ == DType::kF16 && rounded.isinf().any().item<bool>()) {
      return Invalid(name, " has values beyond fp16's range. Export as bf16 or fp32.");
    }
    return rounded;
  }

  absl::StatusOr<at::Tensor> Read(const Parameter& parameter) const {
    const at::Tensor values = at::empty({parameter.elements()});
    RETURN_IF_ERROR(parameter.trainable
                        ? checkpoint_.Read(StateName(kWeightsKind, parameter.name), DType::kF32, 0,
                                           values.numel(), values.data_ptr())
                        : initial_.Fill(parameter, 0, values));
    return values.view(parameter.shape);
  }

  const Parameter* Adapter(const std::string& module, const char* leaf) const {
    return model_.Find(module + leaf);
  }

  // A weight's adapters come in the order A, B, and DoRA's magnitudes.
  absl::Status Merge(const Lora& lora, const std::string& name, const at::Tensor& weight) const {
    using Role = Parameter::Role;
    at::Tensor down;
    for (const Parameter& adapter : model_.parameters) {
      if (adapter.adapts != name) continue;
      ASSIGN_OR_RETURN(const at::Tensor values, Read(adapter));
      if (adapter.role == Role::kLoraA || adapter.role == Role::kEmbeddingA) {
        down = values;
      } else if (adapter.role == Role::kTokenRows) {
        weight.index_copy_(0, at::tensor(lora.tokens, at::kLong), values);
      } else if (adapter.role == Role::kMagnitude) {
        weight.mul_((values / weight.norm(2, 1)).unsqueeze(1));
      } else if (weight.dim() == 3) {
        const int64_t experts = weight.size(0);
        weight.add_(at::einsum("ore,eri->eio", {values.unflatten(1, {-1, experts}),
                                                down.unflatten(0, {experts, -1})}),
                    adapter.scale);
      } else {
        const at::Tensor change = at::mm(values, down);
        weight.add_(adapter.role == Role::kEmbeddingB ? change.t() : change, adapter.scale);
      }
    }
    return absl::OkStatus();
  }

  const CheckpointReader& checkpoint_;
  const Model& model_;
  TransformersModel* module_;
  InitialWeights initial_;
  DType type_;
};

DType TypeOfBase(const Model& model, const v1::JobSpec& spec, const v1::ModelSource& source) {
  // 4-bit values have the type that training dequantised them to.
  if (model.IsQuantized()) return DTypeOfPrecision(spec.training().precision());
  const auto config = nlohmann::json::parse(source.config_json());
  for (const char* key : {"dtype", "torch_dtype"}) {
    if (config.value(key, nlohmann::json()) == "bfloat16") return DType::kBF16;
    if (config.value(key, nlohmann::json()) == "float16") return DType::kF16;
  }
  return DType::kF32;
}

// transformers loads the weights in the type that the config names.
std::string ConfigFor(const std::string& original, DType type, bool unties, bool has_code) {
  constexpr std::array kNames = {"float32", "float16", "bfloat16"};
  auto config = nlohmann::ordered_json::parse(original);
  config["dtype"] = config["torch_dtype"] = kNames.at(static_cast<size_t>(type));
  if (unties) config["tie_word_embeddings"] = false;
  if (unties && config.contains("text_config"))
    config["text_config"]["tie_word_embeddings"] = false;
  config.erase("quantization_config");
  if (!has_code) config.erase("auto_map");  // The files that it names are not exported.
  return config.dump(2) + "\n";
}

absl::Status CopyInto(const Path& folder, const Path& file) {
  constexpr int64_t kMaxBytes = int64_t{1} << 30;
  ASSIGN_OR_RETURN(const std::string content, ReadFile(file, kMaxBytes));
  return PublishFile(folder / file.filename(), content);
}

// Returns what to tell the user, if there was a choice.
absl::StatusOr<std::string> ChooseBase(const std::string& wanted, const v1::ModelSource& source,
                                       Model& model) {
  if (!model.IsQuantized()) {
    if (wanted == "quantized") return Invalid("--merge-base: the job's base was not quantised.");
    return "";
  }
  if (wanted != "original") {
    return "The adapter was merged into the 4-bit base that it was trained on, dequantised, so the "
           "loss is that of training.\n";
  }
  if (StoredQuantization(source).value_or(Quantization::kNone) != Quantization::kNone) {
    return Invalid("--merge-base: ", source.folder(), " holds only the quantised weights.");
  }
  for (Parameter& parameter : model.parameters) parameter.quantization = Quantization::kNone;
  return "The adapter was merged into the original weights. It was trained on their 4-bit values, "
         "so the loss differs from training's.\n";
}

// Returns what to tell the user.
absl::StatusOr<std::string> WriteFolder(const ExportRequest& request, const Path& folder,
                                        const OpenTransformers& open_module) {
  ASSIGN_OR_RETURN(const CheckpointReader checkpoint, CheckpointReader::Open(request.checkpoint));
  const v1::ModelSpec& spec = checkpoint.manifest().spec().model();
  v1::Plan plan = checkpoint.manifest().plan();
  // It lies in STORAGE/JOB/attempt-N.
  FollowStorage(fs::absolute(request.checkpoint).parent_path().parent_path().parent_path(), plan);
  ASSIGN_OR_RETURN(Model model, DescribeModel(spec, plan.model()));

  const bool whole = !model.lora || request.merge;
  if (model.module && whole && !open_module) return absl::UnimplementedError("");
  ASSIGN_OR_RETURN(std::string said,
                   request.merge ? ChooseBase(request.base, plan.model(), model) : "");
  RETURN_IF_ERROR(checkpoint.Verify(0, 1));
  WeightFiles base;
  if (whole && NeedsItsFiles(model, spec)) {
    v1::ModelSource source = plan.model();
    source.clear_adapter_files();  // Training has replaced what they hold.
    RETURN_IF_ERROR(VerifyWeightFiles(source, 0, 1));
    ASSIGN_OR_RETURN(base, WeightFiles::Open(source, model));
  }
  const std::unique_ptr<TransformersModel> module =
      model.module && whole ? open_module(model, checkpoint.manifest().spec(), plan.model())
                            : nullptr;
  DType type = request.precision == "auto" ? DType::kF32 : DTypeOfPrecision(request.precision);
  if (const DType own = TypeOfBase(model, checkpoint.manifest().spec(), plan.model());
      request.precision == "auto" && request.merge && own != type) {
    constexpr double kLeastKept = 0.98;
    ASSIGN_OR_RETURN(const double kept,
                     Exporter(checkpoint, model, base, module.get(), own).ShareKept());
    if (std::abs(kept - 1) <= 1 - kLeastKept) {
      type = own;
    } else {
      absl::StrAppendFormat(&said,
                            "It is in fp32, since the base's own type would keep only %.0f%% of "
                            "what the adapter changes. --dtype overrides that.\n",
                            100 * kept);
    }
  }
  const Exporter exporter(checkpoint, model, base, module.get(), type);
  RETURN_IF_ERROR(MakeFolders(folder));
  if (model.lora && !whole) {
    RETURN_IF_ERROR(PublishFile(folder / "adapter_config.json",
                                PeftConfig(model, *model.lora, spec, plan.model())));
    RETURN_IF_ERROR(exporter.Write(folder / "adapter_model.safetensors", true));
  } else {
    RETURN_IF_ERROR(PublishFile(
        folder / "config.json",
        ConfigFor(plan.model().config_json(), type, exporter.Unties(), spec.trust_remote_code())));
    RETURN_IF_ERROR(exporter.Write(folder / "model.safetensors", false));
  }
  // The first release did not record it.
  const Path original = Path(plan.model().folder()) / kGenerationConfig;
  if (const std::string generation = GenerationConfig(plan); !generation.empty()) {
    RETURN_IF_ERROR(PublishFile(folder / kGenerationConfig, generation));
  } else if (Exists(original)) {
    RETURN_IF_ERROR(CopyInto(folder, original));
  }
  if (plan.tokenizer_folder().empty()) return said;
  std::error_code error;
  for (const fs::directory_entry& file : fs::directory_iterator(plan.tokenizer_folder(), error)) {
    if (file.is_regular_file()) RETURN_IF_ERROR(CopyInto(folder, file.path()));
  }
  if (error)
    return Invalid("The job's tokenizer, ", plan.tokenizer_folder(), ": ", error.message());
  return said;
}

}  // namespace

absl::Status Export(const ExportRequest& request, const OpenTransformers& open_module) {
  std::error_code error;
  Path folder = fs::weakly_canonical(fs::absolute(request.folder), error);
  if (!folder.has_filename()) folder = folder.parent_path();
  if (Exists(folder) && !(fs::is_directory(folder, error) && fs::is_empty(folder, error))) {
    return Invalid(folder.native(), " exists and is not an empty folder. Choose another.");
  }
  const Path draft = absl::StrCat(folder.native(), ".draft-", getpid());
  const absl::Cleanup tidy = [&] { fs::remove_all(draft, error); };
  ASSIGN_OR_RETURN(const std::string said, WriteFolder(request, draft, open_module));
  if (rename(draft.c_str(), folder.c_str()) != 0) return Errno(folder.native());
  std::cout << said << std::flush;
  return SyncFolder(folder.parent_path());
}

int RunExport(const std::vector<std::string>& words, const OpenTransformers& open_module) {
  absl::Status status = Export({.checkpoint = words.at(1),
                                .folder = words.at(2),
                                .precision = words.at(3),
                                .merge = words.at(4) != "plain",
                                .base = words.at(4) == "merged" ? "" : words.at(4)},
                               open_module);
  if (absl::IsUnimplemented(status) && !open_module) {
    const Path program = TransformersProgram();
    execl(program.c_str(), program.c_str(), "export", words[1].c_str(), words[2].c_str(),
          words[3].c_str(), words[4].c_str(), nullptr);
    status = Errno(program.native());
  }
  if (status.ok()) return 0;
  std::cerr << status.message() << '\n';
  return absl::IsInvalidArgument(status) ? 2 : 1;
}

}  // namespace ballast
