#include "common/job_file/foreign_names.h"

#include <map>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"

namespace ballast {

std::string AdviceOnForeignName(const std::string& key) {
  static const std::map<std::string_view, std::string_view> kOurs = {
      {"lr max_lr", "optimizer.learning_rate"},
      {"lr_scheduler lr_scheduler_type scheduler", "optimizer.schedule"},
      {"optim", "optimizer.type"},
      {"adam_beta1 adam_beta2", "optimizer.betas"},
      {"adam_epsilon eps", "optimizer.epsilon"},
      {"gradient_clipping clip_grad_norm", "optimizer.max_grad_norm"},
      {"r lora_r lora_rank", "model.lora.rank"},
      {"lora_alpha", "model.lora.alpha"},
      {"lora_dropout", "model.lora.dropout"},
      {"target_modules lora_target_modules lora_target", "model.lora.targets"},
      {"base_model model_name model_name_or_path model_id", "model.path"},
      {"load_in_4bit quantization_bit", "model.quantize: nf4"},
      {"num_epochs num_train_epochs", "training.epochs"},
      {"max_steps num_steps", "training.steps"},
      {"gradient_checkpointing activation_checkpointing", "training.recompute_activations"},
      {"gradient_accumulation_steps",
       "training.batch_size, the rows of a whole update, from which the accumulation follows"},
      {"per_device_train_batch_size", "training.micro_batch_size"},
      {"global_batch_size train_batch_size", "training.batch_size"},
      {"bf16 fp16 mixed_precision torch_dtype dtype", "training.precision"},
      {"eval_steps", "training.evaluate_every"},
      {"early_stopping_patience", "training.early_stopping.patience"},
      {"max_new_tokens", "training.sample_tokens"},
      {"max_length max_seq_length sequence_len cutoff_len block_size", "data.sequence_length"},
      {"train_file data_files", "data.train"},
      {"validation_file eval_dataset", "data.validation"},
      {"val_set_size val_size test_size", "data.validation_fraction"},
      {"dataset_name", "data.dataset"},
      {"dataset_config dataset_config_name subset", "data.config"},
      {"datasets", "data.sources"},
      {"chat_template", "data.template"},
      {"save_steps", "checkpoint.every_steps"},
      {"save_total_limit", "checkpoint.keep"},
      {"resume_from_checkpoint", "checkpoint.resume_from"},
      {"num_processes nproc_per_node world_size gpus", "resources.ranks"},
      {"run_name", "name"},
      {"tags", "labels"}};
  for (const auto& [theirs, ours] : kOurs) {
    for (const std::string_view name : absl::StrSplit(theirs, ' ')) {
      if (name == key) return absl::StrCat("Here that is ", ours, ".");
    }
  }
  return "";
}

}  // namespace ballast
