#include "worker/trainer/engine/restore.h"

#include <algorithm>

#include "absl/strings/str_join.h"
#include "worker/trainer/base/activity.h"
#include "worker/trainer/checkpoint/scattered.h"
#include "worker/trainer/engine/failure.h"
#include "worker/trainer/policy/scaler.h"

namespace ballast {
namespace {

absl::StatusOr<v1::Manifest> LoadFiles(const v1::Assignment& job, const Stepper& stepper,
                                       Collectives& ranks) {
  if (!job.restore_folder().empty()) {
    RETURN_IF_ERROR(
        LoadScatteredState(job.restore_folder(), job.restore_shards(), stepper.state(), ranks));
    return ReadManifest(job.restore_folder());
  }
  ASSIGN_OR_RETURN(const CheckpointReader checkpoint, CheckpointReader::Open(job.checkpoint()));
  RETURN_IF_ERROR(checkpoint.Verify(ranks.rank(), ranks.size()));
  RETURN_IF_ERROR(LoadState(checkpoint, stepper.state()));
  return checkpoint.manifest();
}

absl::StatusOr<v1::TrainState> LoadCheckpoint(const v1::Assignment& job, const Stepper& stepper,
                                              Collectives& ranks) {
  const absl::StatusOr<v1::Manifest> manifest = LoadFiles(job, stepper, ranks);
  const absl::Status& status = manifest.status();
  if (absl::IsDataLoss(status)) {
    v1::RankFailure facts;
    facts.set_cause(v1::Attempt::STORAGE);
    facts.set_checkpoint_damaged(true);
    return Failure(facts, status.message());
  }
  RETURN_IF_ERROR(status);
  return StateToResume(*manifest, job.spec(), job.plan());
}

absl::Status LoadPiece(const InitialWeights& initial, const Parameter& parameter,
                       const Piece& piece, const at::Tensor& stored) {
  if (!parameter.quantized()) {
    return initial.Fill(parameter, piece.begin, stored.narrow(0, 0, piece.count));
  }
  ASSIGN_OR_RETURN(const at::Tensor groups, initial.Groups(parameter));
  stored.copy_(groups.narrow(0, piece.begin / nf4::kGroupValues, stored.size(0)));
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<WeightFiles> OpenNeededFiles(const v1::Assignment& job, Model& model,
                                            const Collectives& ranks) {
  v1::ModelSource source = job.plan().model();
  // Saved state replaces the trainable weights, so only the files of frozen ones are needed.
  if (IsRestoring(job)) {
    source.clear_adapter_files();
    if (!NeedsItsFiles(model, job.spec().model())) source.clear_files();
  }
  RETURN_IF_ERROR(VerifyWeightFiles(source, ranks.rank(), ranks.size()));
  return WeightFiles::Open(source, model);
}

absl::StatusOr<v1::Snapshot> LoadStartingState(const v1::Assignment& job, const Model& model,
                                               const InitialWeights& initial,
                                               const Stepper& stepper, Snapshots* snapshots,
                                               Collectives& ranks) {
  const bool from_slots = job.has_snapshot() && job.restore_folder().empty();
  if (snapshots != nullptr && !from_slots) snapshots->Await();
  if (!IsRestoring(job)) stepper.ZeroMoments();
  for (const Bucket& bucket : stepper.buckets()) {
    if (IsRestoring(job) && bucket.layout().trainable) continue;
    for (size_t i = 0; const Piece& piece : bucket.pieces()) {
      RETURN_IF_ERROR(
          LoadPiece(initial, model.parameters[piece.parameter], piece, bucket.stored()[i++]));
      NoteMove();
    }
  }
  v1::Snapshot start = job.snapshot();
  start.set_attempt(job.attempt());
  v1::TrainState& state = *start.mutable_state();
  if (job.has_snapshot() && !from_slots) {
    RETURN_IF_ERROR(
        LoadScatteredState(job.restore_folder(), job.restore_shards(), stepper.state(), ranks));
  } else if (job.has_snapshot()) {
    if (snapshots == nullptr) return absl::NotFoundError("it has no slots to start from");
    RETURN_IF_ERROR(snapshots->Restore(job.snapshot()));
  } else if (!job.checkpoint().empty()) {
    ASSIGN_OR_RETURN(state, LoadCheckpoint(job, stepper, ranks));
  }
  *state.mutable_scaler() = StartingScaler(job.spec(), state.scaler());
  for (const int64_t place : job.batches_to_skip()) {
    if (place >= state.rows_seen() && std::ranges::count(state.batches_to_skip(), place) == 0) {
      state.add_batches_to_skip(place);
    }
  }
  return start;
}

absl::Status CheckWeights(const v1::Assignment& job, const Model& model, const Stepper& stepper,
                          Collectives& ranks, AgentLink& agent) {
  const auto name_them = [&](at::ScalarType type) {
    constexpr size_t kNamed = 5;
    std::vector<std::string> names;
    const std::vector<int> found = WeightsOutOfRange(model, stepper.buckets(), type, ranks);
    for (size_t i = 0; i < std::min(kNamed, found.size()); ++i) {
      names.push_back(model.parameters[found[i]].name);
    }
    if (found.size() > kNamed) names.push_back(absl::StrCat(found.size() - kNamed, " more"));
    return absl::StrJoin(names, ", ");
  };
  if (const std::string names = name_them(at::kFloat); !names.empty()) {
    return Invalid("The model holds NaN or infinity in ", names, ".");
  }
  if (job.spec().training().precision() != "fp16") return absl::OkStatus();
  if (const std::string names = name_them(at::kHalf); !names.empty()) {
    agent.Announce(v1::Event::WARNING, 0,
                   absl::StrCat("Weights lie beyond fp16's range of 65504 in ", names,
                                ". Steps that they spoil are redone in a wider type; "
                                "training.precision: bf16 avoids that."));
  }
  return absl::OkStatus();
}

}  // namespace ballast
