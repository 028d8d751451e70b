#include "common/job/spec.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <vector>

#include "common/base/status.h"
#include "common/base/suggest.h"
#include "common/base/units.h"
#include "common/job/command_job.h"
#include "google/protobuf/text_format.h"
#include "google/protobuf/util/message_differencer.h"

namespace ballast {
namespace {

constexpr char kDefaults[] = R"pb(
  name: "job"
  priority: 0
  resources { ranks: 1 device: "auto" threads_per_rank: 1 }
  model { init: "pretrained" }
  data { template: "auto" overlap: 0 shuffle: true }
  training {
    batch_size: 8
    precision: "bf16"
    sharding: "auto"
    recompute_activations: false
    seed: 0
    deterministic: true
    kernels: "auto"
    engine: "auto"
    offload: "auto"
  }
  optimizer {
    type: "adamw"
    learning_rate: 1e-4
    epsilon: 1e-8
    weight_decay: 0
    max_grad_norm: 1
    schedule: "constant"
    warmup_steps: 0
    min_learning_rate_ratio: 0
  }
  loss_scale {
    initial: 65536
    growth_interval: 2000
    minimum: 1
    hysteresis: 1
    tolerance: 0
    on_overflow: "replay"
  }
  checkpoint { every: "10m" keep: 2 keep_best: 1 snapshots: true }
  recovery { max_restarts: 5 on_divergence: "fail" rollback_steps: 100 }
)pb";

void FillDefaults(v1::JobSpec& spec) {
  v1::JobSpec filled;
  std::ignore = google::protobuf::TextFormat::ParseFromString(kDefaults, &filled);
  if (IsCommand(spec)) {
    // The script has defaults of its own.
    filled.clear_model();
    filled.clear_data();
    filled.clear_training();
    filled.clear_optimizer();
  }
  filled.MergeFrom(spec);
  // Merging would append to lists, so their defaults come afterwards.
  if (!IsCommand(spec) && filled.optimizer().betas().empty()) {
    for (const double beta : {0.9, 0.999}) filled.mutable_optimizer()->add_betas(beta);
  }
  if (filled.model().quantize() == "none") filled.mutable_model()->clear_quantize();
  if (filled.model().has_lora()) {
    v1::LoraSpec& lora = *filled.mutable_model()->mutable_lora();
    if (!lora.has_rank()) lora.set_rank(8);
    if (!lora.has_alpha()) lora.set_alpha(16);
    if (!lora.has_dropout()) lora.set_dropout(0);
    if (lora.targets().empty() && lora.target_parameters().empty()) lora.add_targets("all-linear");
  }
  spec = std::move(filled);
}

// Remembers the first rule that is broken.
class Rules {
 public:
  template <typename... Parts>
  void Require(bool holds, const Parts&... message) {
    if (!holds) status_.Update(Invalid(message...));
  }
  void AtLeast(std::string_view field, double value, double least) {
    Require(value >= least && std::isfinite(value), field, " is ", value, "; it must be at least ",
            least, ".");
  }
  void Between(std::string_view field, double value, double least, double most) {
    Require(value >= least && value <= most, field, " is ", value, "; it must be from ", least,
            " to ", most, ".");
  }
  void Positive(std::string_view field, double value) {
    Require(value > 0 && std::isfinite(value), field, " is ", value, "; it must be above 0.");
  }
  void Share(std::string_view field, double value) {
    Require(value >= 0 && value < 1, field, " is ", value, "; it must be at least 0 and below 1.");
  }
  void OneOf(std::string_view field, const std::string& value,
             const std::vector<std::string>& choices) {
    if (std::ranges::find(choices, value) != choices.end()) return;
    Require(false, field, " cannot be \"", value, "\". ", Suggest(value, choices));
  }
  void Parses(std::string_view field, const absl::Status& parsed) {
    status_.Update(Within(field, parsed));
  }
  void Absolute(std::string_view field, const std::string& path) {
    Require(path.starts_with('/'), field, " is \"", path, "\"; it must be an absolute path.");
  }
  void Address(std::string_view field, const std::string& path) {
    if (!path.starts_with("s3://")) Absolute(field, path);
  }

  const absl::Status& status() const { return status_; }

 private:
  absl::Status status_;
};

void Check(const v1::ResourceSpec& resources, Rules& rules) {
  rules.Between("resources.ranks", resources.ranks(), 1, 65536);
  if (resources.has_min_ranks())
    rules.Between("resources.min_ranks", resources.min_ranks(), 1, resources.ranks());
  rules.OneOf("resources.device", resources.device(), {"auto", "cpu", "cuda"});
  rules.Between("resources.threads_per_rank", resources.threads_per_rank(), 1, 1024);
  if (resources.has_memory_per_rank()) {
    rules.Parses("resources.memory_per_rank", ParseBytes(resources.memory_per_rank()).status());
  }
}

void Check(const v1::ModelSpec& model, Rules& rules) {
  rules.Require(!model.path().empty(),
                "model.path is required: a Hugging Face folder or hub name. Or give a command.");
  rules.OneOf("model.init", model.init(), {"pretrained", "random"});
  rules.Require(!model.has_adapter() || !model.adapter().empty(), "model.adapter is empty.");
  if (model.has_quantize()) {
    rules.OneOf("model.quantize", model.quantize(), {"nf4", "none"});
    rules.Require(model.has_lora() || model.has_adapter(),
                  "model.quantize needs model.lora or model.adapter: 4-bit weights are frozen.");
  }
  if (!model.has_lora()) return;
  rules.Require(!model.has_adapter(),
                "model.lora cannot be set with model.adapter, which brings its own settings.");
  rules.Between("model.lora.rank", model.lora().rank(), 1, 65536);
  rules.Positive("model.lora.alpha", model.lora().alpha());
  rules.Share("model.lora.dropout", model.lora().dropout());
  for (const auto& [pattern, rank] : model.lora().rank_pattern()) {
    rules.Between("model.lora.rank_pattern." + pattern, rank, 1, 65536);
  }
  for (const auto& [pattern, alpha] : model.lora().alpha_pattern()) {
    rules.Positive("model.lora.alpha_pattern." + pattern, alpha);
  }
}

void Check(const v1::DataSpec& data, Rules& rules) {
  rules.Require(!data.train().empty(), "data.train is required: a file, a glob or a list of them.");
  for (const std::string& path : data.train()) rules.Address("data.train", path);
  for (const std::string& path : data.validation()) rules.Address("data.validation", path);
  if (data.has_validation_fraction()) {
    rules.Require(data.validation().empty(),
                  "data.validation_fraction cannot be set with data.validation.");
    rules.Positive("data.validation_fraction", data.validation_fraction());
    rules.Share("data.validation_fraction", data.validation_fraction());
  }
  rules.Require(!data.has_tokenizer() || !data.tokenizer().empty(), "data.tokenizer is empty.");
  if (!data.template_().starts_with('/') && !data.template_().starts_with("s3://")) {
    rules.OneOf("data.template", data.template_(), {"auto", "none", "alpaca"});
  }
  // Unset, it is what plain text is cut into at most. Other rows have no overlap.
  const int length = data.has_sequence_length() ? data.sequence_length() : 1024;
  rules.Between("data.sequence_length", length, 2, 1 << 24);
  rules.Between("data.overlap", data.overlap(), 0, length - 1.0);
}

void Check(const v1::TrainingSpec& training, Rules& rules) {
  rules.Require(!training.has_steps() || !training.has_epochs(),
                "training.epochs cannot be set with training.steps; set one of them to null.");
  if (training.has_steps()) rules.AtLeast("training.steps", training.steps(), 1);
  if (training.has_epochs()) rules.AtLeast("training.epochs", training.epochs(), 1);
  if (training.has_batch_size()) {
    rules.Between("training.batch_size", training.batch_size(), 1, 1 << 20);
  }
  if (training.has_micro_batch_size()) {
    rules.AtLeast("training.micro_batch_size", training.micro_batch_size(), 1);
  }
  if (training.has_precision()) {
    rules.OneOf("training.precision", training.precision(), {"bf16", "fp16", "fp32"});
  }
  if (training.has_sharding()) {
    rules.OneOf("training.sharding", training.sharding(), {"auto", "full", "optimizer"});
  }
  if (training.has_engine()) {
    rules.OneOf("training.engine", training.engine(), {"auto", "native", "transformers"});
  }
  if (training.has_kernels()) {
    rules.OneOf("training.kernels", training.kernels(), {"auto", "fused", "libtorch"});
  }
  if (training.has_offload()) {
    rules.OneOf("training.offload", training.offload(), {"auto", "none", "optimizer", "all"});
  }
  if (training.has_evaluate_every()) {
    rules.AtLeast("training.evaluate_every", training.evaluate_every(), 1);
  }
}

void Check(const v1::OptimizerSpec& optimizer, Rules& rules) {
  rules.OneOf("optimizer.type", optimizer.type(), {"adamw", "adamw_8bit"});
  rules.AtLeast("optimizer.learning_rate", optimizer.learning_rate(), 0);
  rules.Require(optimizer.betas_size() == 2,
                "optimizer.betas must be two numbers, such as [0.9, 0.999].");
  for (const double beta : optimizer.betas()) rules.Share("optimizer.betas", beta);
  // The update is computed in fp32, where a smaller one is 0 and gives 0/0.
  rules.AtLeast("optimizer.epsilon", optimizer.epsilon(), 1e-37);
  rules.AtLeast("optimizer.weight_decay", optimizer.weight_decay(), 0);
  rules.AtLeast("optimizer.max_grad_norm", optimizer.max_grad_norm(), 0);
  rules.OneOf("optimizer.schedule", optimizer.schedule(),
              {"constant", "linear", "cosine", "cosine_with_restarts", "warmup_stable_decay"});
  rules.AtLeast("optimizer.warmup_steps", optimizer.warmup_steps(), 0);
  rules.Between("optimizer.warmup_ratio", optimizer.warmup_ratio(), 0, 1);
  rules.Require(optimizer.warmup_steps() == 0 || optimizer.warmup_ratio() == 0,
                "optimizer.warmup_ratio cannot be set with optimizer.warmup_steps.");
  rules.Between("optimizer.min_learning_rate_ratio", optimizer.min_learning_rate_ratio(), 0, 1);
  const auto belongs_to = [&](std::string_view schedule, std::string_view field, bool set,
                              int value) {
    const bool wanted = optimizer.schedule() == schedule;
    rules.Require(set || !wanted, field, " is required by the schedule ", schedule, ".");
    rules.Require(wanted || !set, field, " applies only to the schedule ", schedule, ".");
    if (set) rules.AtLeast(field, value, 1);
  };
  belongs_to("cosine_with_restarts", "optimizer.cycles", optimizer.has_cycles(),
             optimizer.cycles());
  belongs_to("warmup_stable_decay", "optimizer.decay_steps", optimizer.has_decay_steps(),
             optimizer.decay_steps());
}

void Check(const v1::LossScaleSpec& scale, Rules& rules) {
  rules.Between("loss_scale.minimum", scale.minimum(), 1 / kMaxLossScale, kMaxLossScale);
  rules.Between("loss_scale.initial", scale.initial(), scale.minimum(), kMaxLossScale);
  rules.AtLeast("loss_scale.growth_interval", scale.growth_interval(), 1);
  rules.AtLeast("loss_scale.hysteresis", scale.hysteresis(), 1);
  rules.Between("loss_scale.tolerance", scale.tolerance(), 0, 1);
  rules.OneOf("loss_scale.on_overflow", scale.on_overflow(), {"replay", "skip"});
}

void Check(const v1::CheckpointSpec& checkpoint, Rules& rules) {
  rules.Parses("checkpoint.every", ParseSpan(checkpoint.every()).status());
  if (checkpoint.has_every_steps()) {
    rules.AtLeast("checkpoint.every_steps", checkpoint.every_steps(), 1);
  }
  rules.AtLeast("checkpoint.keep", checkpoint.keep(), 1);
  rules.Between("checkpoint.keep_best", checkpoint.keep_best(), 0, 1000);
  if (checkpoint.has_resume_from()) {
    rules.Address("checkpoint.resume_from", checkpoint.resume_from());
  }
}

void Check(const v1::RecoverySpec& recovery, Rules& rules) {
  rules.AtLeast("recovery.max_restarts", recovery.max_restarts(), 0);
  if (recovery.has_hang_timeout()) {
    const absl::StatusOr<absl::Duration> timeout = ParseSpan(recovery.hang_timeout());
    rules.Parses("recovery.hang_timeout", timeout.status());
    rules.Require(
        !timeout.ok() || (*timeout >= absl::Seconds(1) && *timeout <= kLongestHangTimeout),
        "recovery.hang_timeout must be from 1s to ", FormatSpan(kLongestHangTimeout), ".");
  }
  rules.OneOf("recovery.on_divergence", recovery.on_divergence(), {"fail", "skip", "rollback"});
  rules.AtLeast("recovery.rollback_steps", recovery.rollback_steps(), 0);
  rules.Require(!recovery.has_spike_factor() ||
                    (recovery.spike_factor() > 1 && std::isfinite(recovery.spike_factor())),
                "recovery.spike_factor is ", recovery.spike_factor(), "; it must be above 1.");
}

void CheckTrainerJob(const v1::JobSpec& spec, Rules& rules) {
  rules.Require(spec.env().empty(), "env applies only to a job that has a command.");
  rules.Require(!spec.has_workdir(), "workdir applies only to a job that has a command.");
  rules.Require(!spec.recovery().has_resumable(),
                "recovery.resumable applies only to a job that has a command.");
  Check(spec.model(), rules);
  Check(spec.data(), rules);
  rules.Require(spec.training().has_steps() || spec.training().has_epochs(),
                "training.steps or training.epochs is required.");
  Check(spec.optimizer(), rules);
  constexpr std::string_view kNeedsValidation =
      " needs data.validation or data.validation_fraction.";
  rules.Require(HasValidation(spec) || !spec.training().has_evaluate_every(),
                "training.evaluate_every", kNeedsValidation);
  rules.Require(HasValidation(spec) || spec.checkpoint().keep_best() <= 1, "checkpoint.keep_best",
                kNeedsValidation);
}

void CheckCommandJob(const v1::JobSpec& spec, Rules& rules) {
  constexpr std::string_view kTrainers =
      " is for Ballast's own trainer, and cannot be set with command.";
  rules.Require(!spec.has_model(), "model", kTrainers);
  rules.Require(!spec.has_data(), "data", kTrainers);
  rules.Require(!spec.has_optimizer(), "optimizer", kTrainers);
  rules.Require(!spec.training().has_engine(), "training.engine", kTrainers);
  rules.Require(!spec.training().has_kernels(), "training.kernels", kTrainers);
  rules.Require(!spec.training().has_offload(), "training.offload", kTrainers);

  // Linux takes no longer argument or variable.
  constexpr size_t kMaxWordBytes = 128 << 10;
  const auto passes = [&](std::string_view field, std::string_view word) {
    rules.Require(word.find('\0') == std::string_view::npos, field, " holds a NUL character.");
    rules.Require(word.size() < kMaxWordBytes, field, " has a value past the limit of ",
                  FormatBytes(kMaxWordBytes), ".");
  };
  rules.Require(!spec.command(0).empty(), "command must begin with a program.");
  const std::string launcher = LauncherIn(spec);
  rules.Require(launcher.empty() || spec.resources().ranks() == 1,
                "command runs once for each rank, so it takes ", launcher,
                "'s place. Write it as [python, train.py].");
  for (const std::string& word : spec.command()) passes("command", word);
  for (const auto& [name, value] : spec.env()) {
    rules.Require(!name.empty() && name.find('=') == std::string::npos,
                  "env has a name that is empty or holds =. Write each as NAME: value.");
    rules.Require(!IsSetByBallast(name), "env.", name, " is set by Ballast for each rank.");
    passes("env." + name, absl::StrCat(name, "=", value));
  }
  if (spec.has_workdir()) rules.Absolute("workdir", spec.workdir());
  passes("workdir", spec.workdir());
}

int64_t BatchesLeft(const v1::TrainingSpec& training, int64_t rows, int64_t rows_seen) {
  const int64_t later_epochs = training.epochs() - (rows_seen / rows) - 1;
  if (later_epochs < 0) return 0;
  // Capped, so that an absurd product stays a large number.
  const int64_t per_epoch =
      std::min<int64_t>(CeilDiv(rows, training.batch_size()), std::numeric_limits<int32_t>::max());
  return CeilDiv(rows - (rows_seen % rows), training.batch_size()) + (later_epochs * per_epoch);
}

}  // namespace

absl::Status CompleteSpec(v1::JobSpec& spec) {
  if (spec.ByteSizeLong() > kMaxSpecBytes) {
    return Invalid("The spec is larger than the limit of ", FormatBytes(kMaxSpecBytes), ".");
  }
  FillDefaults(spec);
  Rules rules;
  rules.Require(!spec.name().empty() && spec.name().size() <= 200,
                "name must have from 1 to 200 bytes.");
  Check(spec.resources(), rules);
  IsCommand(spec) ? CheckCommandJob(spec, rules) : CheckTrainerJob(spec, rules);
  Check(spec.training(), rules);
  Check(spec.loss_scale(), rules);
  Check(spec.checkpoint(), rules);
  Check(spec.recovery(), rules);
  return rules.status();
}

absl::Status CheckResumable(const v1::JobSpec& before, const v1::JobSpec& after) {
  if (IsCommand(before) != IsCommand(after)) {
    return Invalid(
        "command cannot be added or taken away on a resume: a script and Ballast's own "
        "trainer cannot read each other's checkpoints.");
  }
  const auto fixed_part = [](const v1::JobSpec& spec) {
    v1::JobSpec part;
    *part.mutable_model() = spec.model();
    *part.mutable_data() = spec.data();
    part.mutable_data()->clear_validation();
    part.mutable_training()->set_seed(spec.training().seed());
    part.mutable_optimizer()->set_type(spec.optimizer().type());
    part.mutable_checkpoint()->set_resume_from(spec.checkpoint().resume_from());
    return part;
  };
  std::string report;
  {
    google::protobuf::util::MessageDifferencer differencer;
    differencer.ReportDifferencesToString(&report);
    if (differencer.Compare(fixed_part(before), fixed_part(after))) return absl::OkStatus();
  }
  // Its lines read "modified: data.train[0]: ...".
  const size_t start = report.find(' ') + 1;
  return Invalid(report.substr(start, report.find_first_of(":[", start) - start),
                 " cannot change on a resume: the saved state belongs to the old value. Submit a "
                 "new job instead.");
}

absl::Status CheckLength(const v1::JobSpec& spec, int64_t rows, const v1::TrainState& saved) {
  const v1::TrainingSpec& training = spec.training();
  if (training.has_steps() && training.steps() < saved.step()) {
    return Invalid("training.steps is ", training.steps(), ", but the job has done ", saved.step(),
                   ". It is the total, not the number to add.");
  }
  if (training.has_epochs() && training.epochs() < CeilDiv(saved.rows_seen(), rows)) {
    return Invalid("training.epochs is ", training.epochs(), ", but the job has reached epoch ",
                   CeilDiv(saved.rows_seen(), rows), ". It is the total, not the number to add.");
  }
  if (TotalSteps(spec, rows, saved) > std::numeric_limits<int32_t>::max()) {
    return Invalid("training.epochs makes more steps than the limit of 2^31 - 1.");
  }
  return absl::OkStatus();
}

bool IsFinished(const v1::JobSpec& spec, int64_t rows, const v1::TrainState& state) {
  return state.step() >= TotalSteps(spec, rows, state);
}

int64_t TotalSteps(const v1::JobSpec& spec, int64_t rows, const v1::TrainState& state) {
  if (spec.training().has_steps()) return spec.training().steps();
  return state.step() + BatchesLeft(spec.training(), rows, state.rows_seen());
}

int64_t MemoryLimitBytes(const v1::JobSpec& spec) {
  return ParseBytes(spec.resources().memory_per_rank()).value_or(0);
}

}  // namespace ballast
