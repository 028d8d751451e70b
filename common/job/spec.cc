#include "common/job/spec.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <regex>
#include <set>
#include <vector>

#include "common/base/status.h"
#include "common/base/units.h"
#include "common/job/command_job.h"
#include "common/job/rules.h"
#include "common/job/spec_fields.h"
#include "google/protobuf/text_format.h"

namespace ballast {
namespace {

constexpr char kDefaults[] = R"pb(
  name: "job"
  priority: 0
  resources { ranks: 1 device: "auto" }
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

void FillDefaults(v1::TrainingSpec& training) {
  if (!training.samples().empty() && !training.has_sample_tokens()) training.set_sample_tokens(32);
  if (!training.has_early_stopping()) return;
  v1::EarlyStoppingSpec& stopping = *training.mutable_early_stopping();
  if (!stopping.has_patience()) stopping.set_patience(3);
  if (!stopping.has_min_delta()) stopping.set_min_delta(0);
}

void FillDefaults(v1::JobSpec& spec) {
  v1::JobSpec filled;
  std::ignore = google::protobuf::TextFormat::ParseFromString(kDefaults, &filled);
  if (IsCommand(spec)) {
    // The script has defaults of its own.
    filled.clear_model();
    filled.clear_data();
    filled.clear_training();
    filled.clear_optimizer();
    filled.mutable_resources()->set_threads_per_rank(1);
  } else if (spec.model().has_lora() || spec.model().has_adapter()) {
    filled.mutable_optimizer()->set_learning_rate(2e-4);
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
    if (!lora.has_alpha()) lora.set_alpha(2.0 * lora.rank());
    if (!lora.has_dropout()) lora.set_dropout(0);
    if (lora.targets().empty() && lora.target_parameters().empty()) lora.add_targets("all-linear");
  }
  if (filled.model().has_job() && !filled.has_after()) filled.set_after(filled.model().job());
  if (!IsCommand(spec)) FillDefaults(*filled.mutable_training());
  spec = std::move(filled);
}

void Check(const v1::ResourceSpec& resources, Rules& rules) {
  rules.Between("resources.ranks", resources.ranks(), 1, 65536);
  if (resources.has_min_ranks())
    rules.Between("resources.min_ranks", resources.min_ranks(), 1, resources.ranks());
  rules.OneOf("resources.device", resources.device(), {"auto", "cpu", "cuda"});
  if (resources.has_threads_per_rank()) {
    rules.Between("resources.threads_per_rank", resources.threads_per_rank(), 1, 1024);
  }
  if (resources.has_memory_per_rank()) {
    rules.Parses("resources.memory_per_rank", ParseBytes(resources.memory_per_rank()).status());
  }
}

void Check(const v1::ModelSpec& model, Rules& rules) {
  rules.Require(
      !model.has_job() || (!model.has_path() && !model.has_revision() && model.init() != "random"),
      "model.job cannot be set with model.path, model.revision or a random model.init.");
  rules.Require(!model.path().empty() || model.has_job(),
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

// What a DataSpec and a SourceSpec both have. `at` ends with a dot.
template <typename Source>
void CheckSource(const std::string& at, const Source& source, Rules& rules) {
  for (const std::string& path : source.train()) rules.Address(at + "train", path);
  for (const std::string& path : source.validation()) rules.Address(at + "validation", path);
  if (source.has_validation_fraction()) {
    rules.Require(source.validation().empty() && !source.has_validation_split(), at,
                  "validation_fraction cannot be set with ", at,
                  source.has_validation_split() ? "validation_split." : "validation.");
    rules.Positive(at + "validation_fraction", source.validation_fraction());
    rules.Share(at + "validation_fraction", source.validation_fraction());
  }
  rules.Require(source.validation().empty() || !source.has_validation_split(), at,
                "validation_split cannot be set with ", at, "validation.");
  rules.Require(source.train().empty() || !source.has_dataset(), at, "dataset cannot be set with ",
                at, "train.");
  static const std::regex kHubName(R"(\w[\w.-]{0,95}(/\w[\w.-]{0,95})?)");
  rules.Require(
      !source.has_dataset() || std::regex_match(source.dataset().substr(0, 200), kHubName), at,
      "dataset is \"", source.dataset(),
      "\"; it must be a name on the hub, such as openai/gsm8k. Files go in ", at, "train.");
  for (const auto& [field, is_set] : {std::pair("config", source.has_config()),
                                      {"split", source.has_split()},
                                      {"validation_split", source.has_validation_split()},
                                      {"revision", source.has_revision()}}) {
    rules.Require(!is_set || source.has_dataset(), at, field, " needs ", at, "dataset.");
  }
}

// It may stand in a field's path, a label of Prometheus or a tracker's name for a metric.
bool IsPlainName(const std::string& name, std::string_view also, size_t most_bytes) {
  return !name.empty() && name.size() <= most_bytes && std::ranges::all_of(name, [&](char each) {
    return absl::ascii_isalnum(each) || also.find(each) != std::string_view::npos;
  });
}

void CheckMixture(const v1::DataSpec& data, Rules& rules) {
  rules.Require(data.sources_size() <= 32, "data.sources has more than the limit of 32.");
  rules.Require(data.train().empty() && data.validation().empty() && !data.has_dataset(),
                "data.sources cannot be set with data.train, data.validation or data.dataset: each "
                "source has its own.");
  const bool weighted = std::ranges::any_of(
      data.sources(), [](const auto& each) { return each.second.has_weight(); });
  for (const auto& [name, source] : std::map(data.sources().begin(), data.sources().end())) {
    const std::string at = absl::StrCat("data.sources.", name, ".");
    rules.Require(IsPlainName(name, "_-", 40), "data.sources has the name \"", name,
                  "\"; it must be 1 to 40 letters, digits, _ or -.");
    rules.Require(!source.train().empty() || source.has_dataset(), at,
                  "train or dataset is required.");
    CheckSource(at, source, rules);
    rules.Require(source.has_weight() == weighted, at,
                  "weight is required, since another source has one.");
    if (weighted) rules.Between(at + "weight", source.weight(), 1e-6, 1e6);
  }
}

void Check(const v1::DataSpec& data, Rules& rules) {
  rules.Require(!data.train().empty() || data.has_dataset() || !data.sources().empty(),
                "data.train is required: a file, a glob or a list of them. Or give data.dataset or "
                "data.sources.");
  CheckSource("data.", data, rules);
  if (!data.sources().empty()) CheckMixture(data, rules);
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
  if (training.has_epochs()) {
    rules.Positive("training.epochs", training.epochs());
    rules.Between("training.epochs", training.epochs(), 0, std::numeric_limits<int32_t>::max());
  }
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
    rules.AtLeast("training.evaluate_every", training.evaluate_every(), 0);
  }
  rules.Require(training.samples_size() <= 16,
                "training.samples has more than the limit of 16 prompts.");
  for (const std::string& prompt : training.samples()) {
    rules.Require(!prompt.empty() && prompt.size() <= 4096,
                  "training.samples must each have from 1 to 4,096 bytes.");
  }
  if (training.has_sample_tokens())
    rules.Between("training.sample_tokens", training.sample_tokens(), 1, 1024);
  if (training.has_early_stopping()) {
    rules.AtLeast("training.early_stopping.patience", training.early_stopping().patience(), 1);
    rules.AtLeast("training.early_stopping.min_delta", training.early_stopping().min_delta(), 0);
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
  const v1::TrainingSpec& training = spec.training();
  rules.Require(
      HasValidation(spec) || !training.samples().empty() || training.evaluate_every() == 0,
      "training.evaluate_every", kNeedsValidation);
  rules.Require(HasValidation(spec) || !training.has_early_stopping(), "training.early_stopping",
                kNeedsValidation);
  rules.Require(!training.has_early_stopping() || !training.has_evaluate_every() ||
                    training.evaluate_every() != 0,
                "training.early_stopping needs evaluations, and training.evaluate_every is 0.");
  rules.Require(!spec.model().has_job() || spec.after() == spec.model().job(),
                "after must be left out, or name the same job as model.job.");
  rules.Require(!spec.model().has_job() || !spec.checkpoint().has_resume_from(),
                "checkpoint.resume_from cannot be set with model.job.");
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

  rules.Require(spec.training().samples().empty(), "training.samples", kTrainers);
  rules.Require(!spec.training().has_early_stopping(), "training.early_stopping", kTrainers);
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

void CheckReporting(const v1::JobSpec& spec, Rules& rules) {
  rules.Require(spec.labels_size() <= 64, "labels has more than the limit of 64.");
  for (const auto& [name, value] : spec.labels()) {
    rules.Require(IsPlainName(name, "_-./", 63), "labels has the name \"", name,
                  "\"; it must be 1 to 63 letters, digits, or any of _ - . /");
    rules.Require(value.size() <= 200, "labels.", name, " has more than 200 bytes.");
  }
  for (const std::string& tracker : spec.report_to()) {
    rules.OneOf("report_to", tracker, {"tensorboard", "mlflow", "wandb"});
    rules.Require(std::ranges::count(spec.report_to(), tracker) == 1, "report_to has ", tracker,
                  " twice.");
  }
  rules.Require(spec.notify_size() <= 8, "notify has more than the limit of 8 webhooks.");
  // The address is a secret, so no message repeats it.
  for (const std::string& url : spec.notify()) {
    rules.Require(
        url == kHidden || !HostOfWebhook(url).empty(),
        "notify must be an http:// or https:// address of at most 1,000 bytes, with no user name.");
  }
  rules.Require(!spec.has_after() || !spec.after().empty(), "after is empty.");
  rules.Require(!spec.has_sweep(),
                "sweep makes many jobs of this file. Run it with `ballast sweep`.");
}

}  // namespace

std::string HostOfWebhook(const std::string& url) {
  static const std::regex kUrl(
      R"(https?://((?:[A-Za-z0-9.-]+|\[[0-9A-Fa-f:]+\])(?::\d{1,5})?)(?:/[!-~]*)?)");
  std::smatch parts;
  return url.size() <= 1000 && std::regex_match(url, parts, kUrl)
             ? absl::AsciiStrToLower(parts.str(1))
             : "";
}

void HideSecrets(v1::JobSpec& spec) {
  for (auto& [name, value] : *spec.mutable_env()) value = kHidden;
  for (std::string& url : *spec.mutable_notify()) url = kHidden;
}

bool HasValidation(const v1::JobSpec& spec) {
  const auto has = [](const auto& source) {
    return source.validation_size() > 0 || source.has_validation_fraction() ||
           source.has_validation_split();
  };
  return has(spec.data()) || std::ranges::any_of(spec.data().sources(), [&](const auto& each) {
           return has(each.second);
         });
}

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
  CheckReporting(spec, rules);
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
  const std::vector<v1::Change> changes = ChangesBetween(fixed_part(before), fixed_part(after));
  if (changes.empty()) return absl::OkStatus();
  return Invalid(changes.front().field(),
                 " cannot change on a resume or a fork: the saved state belongs to the old value (",
                 DescribeChange(changes.front()),
                 "). Submit a "
                 "new job instead; model.job starts one from this one's model.");
}

int64_t MemoryLimitBytes(const v1::JobSpec& spec) {
  return ParseBytes(spec.resources().memory_per_rank()).value_or(0);
}

}  // namespace ballast
